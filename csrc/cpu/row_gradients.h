// The last step of a row norm's backward: from each chunk's partial sums to the parameters' gradients.
#pragma once

#include "rows.h"

namespace normops::cpu {

// From the sums over rows of g * n and of g, which lie in `partials` in pairs of rows, `count` pairs for each sample.
template <class A>
NORMOPS_FLAT void parameter_gradients(const RowArguments& a, const Scratch<A>& partials, int64_t count, int64_t from,
                                      int64_t to) {
  using V = Vec<A>;
  using Any = Span<AnyLike<A>>;
  const Any weight(a.weight, from), bias(a.bias, from), d_weight(a.d_weight, from), d_bias(a.d_bias, from);
  const int64_t samples = a.rows_per_sample ? a.rows / a.rows_per_sample : 1, stride = 2 * partials.stride();
  if (!a.rows_per_sample) {
    for (int which = 0; which < 2; ++which) {
      const Any out = which ? d_bias : d_weight;
      const A* first = partials[which] + from;
      if (!out) continue;
      if (count == 1)
        each_vector<A>(to - from, [&](int64_t i, auto lanes) { out.store(i, load(first + i, lanes), lanes); });
      else
        each_vector<A>(to - from, [&](int64_t i, auto lanes) {
          out.store(i, sum_partials(first + i, count, stride, lanes), lanes);
        });
    }
    return;
  }
  each_vector<A>(to - from, [&](int64_t i, auto lanes) {
    V weight_sum(0), bias_sum(0);
    for (int64_t sample = 0; sample < samples; ++sample) {
      const V sum_dy_xhat = sum_partials(partials[2 * sample * count] + from + i, count, stride, lanes);
      const V sum_dy = sum_partials(partials[2 * sample * count + 1] + from + i, count, stride, lanes);
      V factor(1);
      if (const Any scale(a.scale, sample * a.scale.outer + from); scale) factor = factor + scale.load(i, lanes);
      if (const Any out(a.d_shift, sample * a.d_shift.outer + from); out) out.store(i, sum_dy, lanes);
      if (const Any out(a.d_scale, sample * a.d_scale.outer + from); out) {
        const V v = weight ? sum_dy_xhat * (weight.load(i, lanes) + V(a.weight_offset)) : sum_dy_xhat;
        out.store(i, bias ? v + sum_dy * bias.load(i, lanes) : v, lanes);
      }
      weight_sum = weight_sum + sum_dy_xhat * factor, bias_sum = bias_sum + sum_dy * factor;
    }
    if (d_weight) d_weight.store(i, weight_sum, lanes);
    if (d_bias) d_bias.store(i, bias_sum, lanes);
  });
}

inline bool wants_parameter_gradients(const RowArguments& a) {
  return a.d_weight.data || a.d_bias.data || (a.rows_per_sample && (a.d_scale.data || a.d_shift.data));
}

template <class A>
void merge_parameter_gradients(const RowArguments& a, const Scratch<A>& partials, int64_t count) {
  const int64_t samples = a.rows_per_sample ? a.rows / a.rows_per_sample : 1;
  parallel(ceil_div(a.width, 64), 64 * count * samples, [&](int64_t begin, int64_t end) {
    parameter_gradients(a, partials, count, 64 * begin, std::min(a.width, 64 * end));
  });
}

}  // namespace normops::cpu
