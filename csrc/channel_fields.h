// The arguments of the channel kernels. abi.h defines the types, and makes a struct of this list.
// The names are those of normops/families/channels/ and backends/channels.py. The last lines are CUDA's.
#pragma once

// clang-format off
#define NORMOPS_CHANNEL_FIELDS(F)                                                                            \
  F(Vector, input) F(Vector, residual) F(Vector, output) F(UInt8Vector, mask)                                \
  F(Vector, d_output) F(Vector, d_input) F(Vector, d_residual)                                               \
  F(Vector, weight) F(Vector, bias) F(Vector, d_weight) F(Vector, d_bias)                                    \
  F(Vector, running_mean) F(Vector, running_var) F(Int64Vector, batches) F(Int64Vector, seen)                \
  F(Vector, stats) F(Vector, moments) F(Vector, own_moments) F(Vector, means) F(Vector, own_means)           \
  F(int64_t, outer) F(int64_t, channels) F(int64_t, inner) F(int64_t, ranks) F(int64_t, training)            \
  F(Activation, activation) F(double, negative_slope) F(double, eps) F(double, momentum)                                               \
  F(Vector, partials) F(int64_t, packed)                                                                     \
  F(int64_t, threads_x) F(int64_t, threads_y) F(int64_t, slices) F(int64_t, programs)
// clang-format on
