// GroupNorm and InstanceNorm, forward.
#include "channel_moments.h"
#include "groups.h"

namespace normops::cpu {
namespace {

template <class T>
class Forward {
  using A = Compute<T>;
  using V = Vec<T>;

 public:
  // `samples` gets each sample's means and unbiased variances, as two rows, if there are running statistics.
  Forward(const Cut& cut, Work, const GroupArguments& a, Table<A> samples)
      : a(a),
        samples_(samples),
        as_columns_(cut.as_columns()),
        blocks_(cut.blocks()),
        scratch_(kPartialRows + kMomentRows * blocks_, (as_columns_ || blocks_ == 1 ? cut.step() : 1) + kLanes<A>),
        table_(kForwardCoefficients, cut.step() + kLanes<A>) {}

  void start(const Unit& unit) { unit_ = unit; }

  void reduce(Block b, int64_t index) {
    if (!as_columns_) {  // the planes of a group are adjacent, and make one long plane
      const int64_t groups = Groups(a, unit_).count;
      b.inner = b.width() / groups, b.channels = groups;
    }
    block_moments<T>(a.input, b, rows(kPartialRows + kMomentRows * index));
  }

  NORMOPS_FLAT void merge() {
    const Groups groups(a, unit_);
    Table<A> moments = rows(kPartialRows);
    if (blocks_ > 1) {
      each_vector<A>(as_columns_ ? unit_.channels : groups.count, [&](int64_t i, auto lanes) {
        merge_moments(moments, blocks_, i, lanes).store(moments, i, lanes);
      });
    }
    if (as_columns_ && groups.size > 1) {
      pool_moments(moments, groups.count, groups.size, rows(kPooledRows));
      moments = rows(kPooledRows);
    }
    const Span<A> stats(a.stats, groups.first);
    each_vector<A>(groups.count, [&](int64_t i, auto lanes) {
      const auto [count, mean, squares] = Moments<A>::load(moments, i, lanes);
      const V rstd = (squares / count + V(a.eps)).rsqrt();
      rstd.store(scratch_[kRstdRow] + i);
      if (stats) stats.store(i, mean, lanes), stats.store(a.batch * a.groups + i, rstd, lanes);
      if (a.running_mean.data) {
        const Table<A> own = samples_.from(2 * unit_.sample, unit_.first_channel);
        store(own[0] + i, mean, lanes), store(own[1] + i, squares / (count - V(1)), lanes);
      }
    });
    fold_coefficients<A>(a, unit_, moments[kMeanRow], scratch_[kRstdRow], table_, table_[kGain]);
  }

  void apply(const Block& b) { apply_forward<T>(a, b, table_); }

 private:
  // Where each part of the scratch starts: the groups' rstd, their moments, and the blocks' moments.
  static constexpr int64_t kRstdRow = 0, kPooledRows = 1, kPartialRows = kPooledRows + kMomentRows;

  Table<A> rows(int64_t first) const { return Table<A>(scratch_).from(first, 0); }

  const GroupArguments& a;
  Table<A> samples_;
  bool as_columns_;
  int64_t blocks_;
  Scratch<A> scratch_, table_;
  Unit unit_;
};

// InstanceNorm's running statistics move towards the batch's mean of those of its samples.
template <class A>
void move_running_stats(const GroupArguments& a, Table<A> samples) {
  using V = Vec<A>;
  const Span<AnyLike<A>> running_mean(a.running_mean, 0), running_var(a.running_var, 0);
  sum_over_batch(a, samples, [&](int64_t i, auto lanes, const Sums<A>& sums) {
    auto move = [&](const auto& running, V sum) {
      running.store(i, V(1 - a.momentum) * running.load(i, lanes) + V(a.momentum) * (sum / V(a.batch)), lanes);
    };
    move(running_mean, sums.a), move(running_var, sums.b);
  });
}

}  // namespace

NORMOPS_CPU_KERNEL(group_forward, GroupArguments) {
  with_type(a.input.dtype, [&]<class T>(T) {
    using A = Compute<T>;
    const Scratch<A> samples(a.running_mean.data ? 2 * a.batch : 0, a.channels);
    run_steps<Forward<T>>(group_cut<T>(a), Work{true, true, cost_of(a.activation)}, a, Table<A>(samples));
    if (a.running_mean.data) move_running_stats<A>(a, samples);
  });
}

}  // namespace normops::cpu
