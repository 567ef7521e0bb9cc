// BatchNorm, backward. With g the gradient before the activation and xhat the normalised input:
// d_input = gain * (g - mean(g) - xhat * mean(g * xhat)), and d_residual = g.
#include "channel_elements.h"

namespace normops::cpu {
namespace {

template <class T>
class Backward {
  using A = Compute<T>;
  using V = Vec<T>;
  using Any = Span<AnyLike<A>>;

 public:
  Backward(const Cut& cut, Work work, const ChannelArguments& a)
      : a(a),
        slots_(work.reduces ? cut.slots() : 0),
        scratch_(kCoefficients + kSumRows * slots_, cut.step()),
        kept_(cut, work, a) {}

  // The forward's coefficients.
  NORMOPS_FLAT void start(const Unit& unit) {
    unit_ = unit;
    const Any weight(a.weight, unit.first_channel), bias(a.bias, unit.first_channel);
    const Span<A> stats(a.stats, unit.first_channel);
    each_vector<A>(unit.channels, [&](int64_t i, auto lanes) {
      const V rstd = stats.load(a.channels + i, lanes);
      stats.load(i, lanes).store(scratch_[kMean] + i);
      (weight ? rstd * weight.load(i, lanes) : rstd).store(scratch_[kGain] + i);
      (bias ? bias.load(i, lanes) : V(0)).store(scratch_[kOffset] + i);
    });
  }

  void reduce(const Block& b, int64_t) { reduce_gradients<T>(a, b, scratch_, kept_, partials()); }

  // The parameters' gradients and the last two coefficients, from the partial sums or from the means over all ranks.
  NORMOPS_FLAT void merge() {
    const int64_t first = unit_.first_channel;
    const Any d_weight(a.d_weight, first), d_bias(a.d_bias, first);
    const Span<A> stats(a.stats, first), means(a.means, first), own(a.own_means, first);
    each_vector<A>(unit_.channels, [&](int64_t i, auto lanes) {
      const V rstd = stats.load(a.channels + i, lanes), gain = load(scratch_[kGain] + i, Full{});
      V mean_dy(0), mean_dy_xhat(0);
      if (means) {
        mean_dy = means.load(i, lanes), mean_dy_xhat = means.load(a.channels + i, lanes);
      } else if (slots_) {
        const Sums<A> sums = merge_gradients(partials(), slots_, i, lanes);
        const V sum_dy = sums.a, sum_dy_xhat = sums.b * rstd;
        if (d_bias) d_bias.store(i, sum_dy, lanes);
        if (d_weight) d_weight.store(i, sum_dy_xhat, lanes);
        const V count = at::vec::maximum(stats.load(2 * a.channels + i, lanes), V(1));
        mean_dy = sum_dy / count, mean_dy_xhat = sum_dy_xhat / count;
        if (own) own.store(i, mean_dy, lanes), own.store(a.channels + i, mean_dy_xhat, lanes);
      }
      (mean_dy_xhat * rstd * gain).store(scratch_[kSlope] + i);
      (mean_dy * gain).store(scratch_[kIntercept] + i);
    });
  }

  void apply(const Block& b) { apply_backward<T>(a, b, scratch_, kept_); }

 private:
  Table<A> partials() const { return Table<A>(scratch_).from(kCoefficients, 0); }

  const ChannelArguments& a;
  int64_t slots_;
  Scratch<A> scratch_;  // the coefficients, and then the partial sums
  KeptGradient<T> kept_;
  Unit unit_;
};

}  // namespace

NORMOPS_CPU_KERNEL(channel_backward, ChannelArguments) {
  const bool needs_sums = a.d_weight.data || a.d_bias.data || a.own_means.data || (a.training && a.d_input.data);
  with_type(a.input.dtype, [&]<class T>(T) {
    const Work work{needs_sums && !a.means.data, a.d_input.data || a.d_residual.data, cost_of(a.activation)};
    run_steps<Backward<T>>(channel_cut<T>(a, work.reduces), work, a);
  });
}

}  // namespace normops::cpu
