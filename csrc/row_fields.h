// The arguments of the row kernels. abi.h defines the types, and makes a struct of this list.
// The names are those of normops/families/rows/ and backends/rows.py. The last lines are CUDA's.
//
// The add:  sum = input_scale * dropout(input) + residual_scale * residual
//   input_scale    is addressed as `scale` and `shift` are, and shares their `rows_per_sample`. If that is 0, it has
//                  a row for each row. Otherwise row r reads the row at r / rows_per_sample * outer. There is a `sum`.
//   unscaled       is the forward's `input`, in the backward (whose own `input` is the sum). It is there at least
//                  when d_input_scale is. With d_h the whole gradient of the sum, d_sum included:
//                    d_input = dropout(d_h * input_scale)    d_input_scale = d_h * dropout(unscaled)
//   d_input_scale  is laid out as d_scale is: with `rows_per_sample`, it is summed over each sample's rows. It may be
//                  the only gradient that is wanted.
//
// The gate: y is multiplied by sigmoid(gate) if `sigmoid_gate`, and else by silu(gate).
//
// Quantisation is forward only. The input is never float64 or transposed, and `output`, `mean` and `rstd` are null.
//   quantized        takes the place of `output`: y / scale, from the float32 y, rounded to nearest even. It saturates
//                    at -128 and 127, at 448 (e4m3) or at 57344 (e5m2), infinities too. NaN stays NaN, or is 0 in int8.
//                    A kernel may multiply by 1 / scale.
//   static_scale     is one float32, the scale of every element. If it is null, there is a `quantized_scale`.
//   quantized_scale  is float32, and is written: max(largest |y| / (127, 448 or 57344), FLT_MIN), or NaN if a y is.
//                    The scale of block b of row r lies at b * rows + r.
//   block            is the columns that share a scale: 0 for the whole row, or a power of two from 16 to 512 that is
//                    less than `width`. The last block of a row may be shorter.
#pragma once

// clang-format off
#define NORMOPS_ROW_FIELDS(F)                                                                                \
  F(Matrix, input) F(Matrix, residual) F(Matrix, scale) F(Matrix, shift) F(Matrix, gate)                     \
  F(Matrix, output) F(Matrix, sum) F(Matrix, d_output) F(Matrix, d_sum)                                      \
  F(Matrix, d_input) F(Matrix, d_residual) F(Matrix, d_scale) F(Matrix, d_shift) F(Matrix, d_gate)           \
  F(Matrix, input_scale) F(Matrix, unscaled) F(Matrix, d_input_scale) F(int64_t, sigmoid_gate)               \
  F(QuantizedMatrix, quantized) F(Vector, quantized_scale) F(Vector, static_scale) F(int64_t, block)         \
  F(Vector, weight) F(Vector, bias) F(Vector, d_weight) F(Vector, d_bias)                                    \
  F(Int64Vector, seed) F(Vector, mean) F(Vector, rstd)                                                       \
  F(int64_t, rows) F(int64_t, width) F(int64_t, split) F(int64_t, rows_per_sample) F(int64_t, center)        \
  F(DType, round_to) F(int64_t, dropout) F(int64_t, drop_below)                                              \
  F(double, eps) F(double, weight_offset) F(double, residual_scale) F(double, keep_scale)                    \
  F(Vector, partials) F(Vector, projections) F(int64_t, mixed) F(int64_t, packed)                            \
  F(int64_t, threads_x) F(int64_t, threads_y) F(int64_t, slices) F(int64_t, programs)
// clang-format on
