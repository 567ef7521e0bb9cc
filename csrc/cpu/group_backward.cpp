// GroupNorm and InstanceNorm, backward. With g the gradient before the activation, xhat the normalised input,
// d_xhat = g * weight * (1 + scale), and each mean taken over a group of a sample:
// d_input = rstd * (d_xhat - mean(d_xhat) - xhat * mean(d_xhat * xhat)).
#include "groups.h"

namespace normops::cpu {
namespace {

template <class T>
class Backward {
  using A = Compute<T>;
  using V = Vec<T>;

 public:
  // `samples` gets each sample's terms of d_bias and d_weight, as two rows, if either is wanted.
  Backward(const Cut& cut, Work work, const GroupArguments& a, Table<A> samples)
      : a(a),
        samples_(samples),
        slots_(cut.slots()),
        scratch_(kPartialRows + kSumRows * slots_, cut.step() + kLanes<A>),
        kept_(cut, work, a) {}

  void start(const Unit& unit) {
    unit_ = unit;
    const A* mean = static_cast<const A*>(a.stats.data) + Groups(a, unit).first;
    fold_coefficients<A>(a, unit, mean, mean + a.batch * a.groups, scratch_, scratch_[kRstdRow]);
  }

  void reduce(const Block& b, int64_t) { reduce_gradients<T>(a, b, scratch_, kept_, rows(kPartialRows)); }

  NORMOPS_FLAT void merge() {
    const Affine<A> affine(a, unit_);
    const Span<AnyLike<A>> d_scale(a.d_scale, unit_.sample * a.d_scale.row + unit_.first_channel);
    const Span<AnyLike<A>> d_shift(a.d_shift, unit_.sample * a.d_shift.row + unit_.first_channel);
    const Groups groups(a, unit_);
    const V count(groups.size * a.plane);
    each_vector<A>(unit_.channels, [&](int64_t i, auto lanes) {
      const V rstd = load(scratch_[kRstdRow] + i, lanes), gain = load(scratch_[kGain] + i, lanes);
      const Sums<A> sums = merge_gradients(rows(kPartialRows), slots_, i, lanes);
      const V sum_dy = sums.a, sum_dy_xhat = sums.b * rstd;
      if (d_shift) d_shift.store(i, sum_dy, lanes);
      if (d_scale)
        d_scale.store(i, sum_dy_xhat * affine.weight_at(i, lanes) + sum_dy * affine.bias_at(i, lanes), lanes);
      if (a.d_weight.data || a.d_bias.data) {
        const Table<A> own = samples_.from(2 * unit_.sample, unit_.first_channel);
        const V modulation = affine.modulation_at(i, lanes);
        store(own[0] + i, sum_dy * modulation, lanes), store(own[1] + i, sum_dy_xhat * modulation, lanes);
      }
      // The channel's terms of its group's coefficients.
      (sum_dy_xhat * gain / count * rstd).store(scratch_[kSlope] + i);
      (sum_dy * gain / count).store(scratch_[kIntercept] + i);
    });
    if (groups.size == 1 || !a.d_input.data) return;
    const A *slopes = scratch_[kSlope], *intercepts = scratch_[kIntercept];
    const Table<A> pooled = rows(kPartialRows);
    sum_planes<0>(Block{0, 1, 0, groups.count, groups.size}, Table<A>(), pooled,
                  [&](Sums<A>& s, Place place, auto lanes, const auto&) {
                    s += {load(slopes + place.at, lanes), load(intercepts + place.at, lanes)};
                  });
    groups.spread(pooled[0], scratch_[kSlope]), groups.spread(pooled[1], scratch_[kIntercept]);
  }

  void apply(const Block& b) { apply_backward<T>(a, b, scratch_, kept_); }

 private:
  // Where each part of the scratch starts, after the coefficients: the channels' rstd, and the blocks' sums.
  static constexpr int64_t kRstdRow = kCoefficients, kPartialRows = kRstdRow + 1;

  Table<A> rows(int64_t first) const { return Table<A>(scratch_).from(first, 0); }

  const GroupArguments& a;
  Table<A> samples_;
  int64_t slots_;
  Scratch<A> scratch_;
  KeptGradient<T> kept_;
  Unit unit_;
};

}  // namespace

NORMOPS_CPU_KERNEL(group_backward, GroupArguments) {
  with_type(a.input.dtype, [&]<class T>(T) {
    using A = Compute<T>;
    const Span<AnyLike<A>> d_weight(a.d_weight, 0), d_bias(a.d_bias, 0);
    const Scratch<A> samples(d_weight || d_bias ? 2 * a.batch : 0, a.channels);
    const Work work{true, a.d_input.data != nullptr, cost_of(a.activation)};
    run_steps<Backward<T>>(group_cut<T>(a), work, a, Table<A>(samples));
    if (!d_weight && !d_bias) return;
    sum_over_batch<A>(a, samples, [&](int64_t i, auto lanes, const Sums<A>& sums) {
      if (d_bias) d_bias.store(i, sums.a, lanes);
      if (d_weight) d_weight.store(i, sums.b, lanes);
    });
  });
}

}  // namespace normops::cpu
