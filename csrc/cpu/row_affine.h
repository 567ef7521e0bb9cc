// The weight and bias of a row norm, as its loops read them.
#pragma once

#include "rows.h"

namespace normops::cpu {

// y = n * weight + bias, in the compute type. The weight offset, and a per-sample scale and shift, are folded in.
template <class A>
class Affine {
 public:
  const A *weight = nullptr, *bias = nullptr;

  Affine(const RowArguments& a, bool with_bias)
      : a_(a), by_sample_(a.rows_per_sample && (a.scale.data || a.shift.data)) {
    auto ready = [&](const Vector& v) {
      return !by_sample_ && v.dtype == (sizeof(A) == 4 ? DType::Float32 : DType::Float64);
    };
    fills_weight_ = !ready(a.weight) || a.weight_offset != 0, fills_bias_ = with_bias && !ready(a.bias);
    if (fills_weight_ || fills_bias_) scratch_.emplace(1 + fills_bias_, a.width);
    weight = fills_weight_ ? (*scratch_)[0] : static_cast<const A*>(a.weight.data);
    bias = fills_bias_ ? (*scratch_)[1] : static_cast<const A*>(a.bias.data);
    if (scratch_ && !by_sample_) fill(0);
  }

  void move_to(const Group& g) {
    if (by_sample_ && g.first / a_.rows_per_sample != sample_) fill(sample_ = g.first / a_.rows_per_sample);
  }

 private:
  NORMOPS_FLAT void fill(int64_t sample) {
    const Span<AnyLike<A>> w(a_.weight, 0), b(a_.bias, 0);
    Span<AnyLike<A>> scale, shift;
    if (by_sample_) scale = {a_.scale, sample * a_.scale.outer}, shift = {a_.shift, sample * a_.shift.outer};
    const Pair<A> zero(Vec<A>(0)), one(Vec<A>(1)), offset{Vec<A>(a_.weight_offset)};
    A *weights = fills_weight_ ? (*scratch_)[0] : nullptr, *biases = fills_bias_ ? (*scratch_)[1] : nullptr;
    each_pair<A>(a_.width, [&](int64_t i, auto lanes) {
      Pair<A> gain = w ? load_pair(w, i, lanes) + offset : one, bias = biases && b ? load_pair(b, i, lanes) : zero;
      if (scale) {
        const Pair<A> factor = one + load_pair(scale, i, lanes);
        gain = gain * factor, bias = bias * factor;
      }
      if (weights) store_pair(weights + i, gain, lanes);
      if (biases) store_pair(biases + i, shift ? bias + load_pair(shift, i, lanes) : bias, lanes);
    });
  }

  const RowArguments& a_;
  bool by_sample_, fills_weight_, fills_bias_;
  std::optional<Scratch<A>> scratch_;
  int64_t sample_ = -1;
};

}  // namespace normops::cpu
