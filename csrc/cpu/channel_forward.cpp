// BatchNorm, forward.
#include "channel_elements.h"
#include "channel_moments.h"

namespace normops::cpu {
namespace {

template <class T>
class Forward {
  using A = Compute<T>;
  using V = Vec<T>;

 public:
  Forward(const Cut& cut, Work work, const ChannelArguments& a)
      : a(a),
        slots_(work.reduces ? cut.slots() : 0),
        scratch_(kForwardCoefficients + kMomentRows * slots_, cut.step()) {}

  void start(const Unit& unit) { unit_ = unit; }

  void reduce(const Block& b, int64_t) {
    block_moments<T>(a.input, b, partials().from(kMomentRows * b.slot, b.channel));
  }

  // The coefficients, from the partial moments, those of all ranks, or the running statistics. Stores the statistics,
  // and moves the running ones.
  NORMOPS_FLAT void merge() {
    using Any = Span<AnyLike<A>>;
    const int64_t first = unit_.first_channel;
    const Any weight(a.weight, first), bias(a.bias, first);
    const Any running_mean(a.running_mean, first), running_var(a.running_var, first);
    const Span<A> stats(a.stats, first), own(a.own_moments, first), gathered(a.moments, first);
    const V step(a.seen.data ? 1.0 / (*static_cast<const int64_t*>(a.seen.data) + 1) : a.momentum);
    each_vector<A>(unit_.channels, [&](int64_t i, auto lanes) {
      V count(0), mean, var;
      if (a.training) {
        const Table<A> parts = gathered ? Table<A>(gathered.data, a.channels) : partials();
        const auto moments = merge_moments(parts, gathered ? a.ranks : slots_, i, lanes);
        if (own) return moments.store({own.data, a.channels}, i, lanes);
        count = moments.count, mean = moments.mean, var = moments.squares / at::vec::maximum(count, V(1));
        auto move = [&](const Any& running, V value) {
          const V old = running.load(i, lanes);
          running.store(i, V::blendv(old, (V(1) - step) * old + step * value, count > V(0)), lanes);
        };
        if (running_mean)
          move(running_mean, mean), move(running_var, moments.squares / at::vec::maximum(count - V(1), V(1)));
      } else {
        mean = running_mean.load(i, lanes), var = running_var.load(i, lanes);
      }
      const V rstd = (var + V(a.eps)).rsqrt();
      if (stats)
        stats.store(i, mean, lanes), stats.store(a.channels + i, rstd, lanes),
            stats.store(2 * a.channels + i, count, lanes);
      mean.store(scratch_[kMean] + i);
      (weight ? rstd * weight.load(i, lanes) : rstd).store(scratch_[kGain] + i);
      (bias ? bias.load(i, lanes) : V(0)).store(scratch_[kOffset] + i);
    });
  }

  void apply(const Block& b) { apply_forward<T>(a, b, scratch_); }

 private:
  Table<A> partials() const { return Table<A>(scratch_).from(kForwardCoefficients, 0); }

  const ChannelArguments& a;
  int64_t slots_;
  Scratch<A> scratch_;  // the coefficients, and then the partial moments
  Unit unit_;
};

// Where two planes share a byte of the mask, two threads could write it. So the mask is then read off the output.
template <class T>
void store_unaligned_mask(const ChannelArguments& a) {
  const ReluMask<T> mask(a);
  if (!mask || mask.aligned) return;
  const Span<T> output(a.output, 0);
  const int64_t elements = a.outer * a.channels * a.inner;
  parallel(ceil_div(elements, 8), 8, [&](int64_t begin, int64_t end) {
    each_vector<T>(std::min(8 * end, elements) - 8 * begin, [mask, output, first = 8 * begin](int64_t i, auto lanes) {
      mask.store(first + i, output.load(first + i, lanes), lanes);
    });
  });
}

}  // namespace

NORMOPS_CPU_KERNEL(channel_forward, ChannelArguments) {
  with_type(a.input.dtype, [&]<class T>(T) {
    const bool any = a.outer * a.inner > 0;  // a rank with no samples still merges the moments of the others
    const Work work{any && a.training && !a.moments.data, any && a.output.data, cost_of(a.activation)};
    run_steps<Forward<T>>(channel_cut<T>(a, work.reduces), work, a);
    store_unaligned_mask<T>(a);
  });
  if (a.batches.data) ++*static_cast<int64_t*>(a.batches.data);
}

}  // namespace normops::cpu
