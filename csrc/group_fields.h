// The arguments of the group kernels. abi.h defines the types, and makes a struct of this list.
// The names are those of normops/families/groups/ and backends/groups.py. Each Matrix is [batch, channels].
#pragma once

// clang-format off
#define NORMOPS_GROUP_FIELDS(F)                                                                              \
  F(Vector, input) F(Vector, output) F(Vector, d_output) F(Vector, d_input)                                  \
  F(Vector, weight) F(Vector, bias) F(Vector, d_weight) F(Vector, d_bias)                                    \
  F(Matrix, scale) F(Matrix, shift) F(Matrix, d_scale) F(Matrix, d_shift)                                    \
  F(Vector, running_mean) F(Vector, running_var) F(Vector, stats) F(Vector, partials)                        \
  F(int64_t, batch) F(int64_t, channels) F(int64_t, groups) F(int64_t, plane) F(int64_t, channels_last)      \
  F(Activation, activation) F(double, negative_slope) F(double, eps) F(double, momentum)
// clang-format on
