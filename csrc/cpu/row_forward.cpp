// LayerNorm and RMSNorm, forward. A group of rows is read from memory once, and from the cache after that.
//
// A group takes three passes: its sum gives a rough mean, its centred squares give the statistics, and the last pass
// applies them. RMSNorm skips the first. Where the rows are narrow enough, one loop runs each pass on another group,
// so that reading memory, arithmetic and writing memory overlap:
//
//   loop      1    2    3    4    5
//   sum       g0   g1   g2
//   squares        g0   g1   g2
//   apply               g0   g1   g2
//
// The order of a row's additions depends on the width alone, so its result does not depend on the rows around it.
#include "activations.h"
#include "row_affine.h"
#include "row_dropout.h"
#include "row_forms.h"
#include "row_quantize.h"

namespace normops::cpu {
namespace {

// Three groups, the weight and the bias fit the first-level cache.
constexpr int64_t kGroupBytes = 8192;

enum Pass { kSum = 1, kSquares = 2, kApply = 4 };

// h = input_scale * dropout(input) + residual_scale * residual, rounded once. `factors` has room for dropout's.
template <class T, bool plain>
NORMOPS_FLAT void add(const RowArguments& a, const Group& g, Compute<T>* factors) {
  const Rows<T> input(a.input, g), residual(a.residual, g), sum(a.sum, g);
  const Rows<T> input_scale = plain ? Rows<T>() : Rows<T>::by_sample(a, a.input_scale, g);
  const Vec<T> residual_scale(a.residual_scale);
  for (int64_t k = 0, count = g.count, width = a.width; k < count; ++k) {
    if (!plain && factors) dropout_factors(a, g.first + k, factors);
    each_pair<T>(width, [&](int64_t i, auto lanes) {
      input.expect_beyond(k, i), sum.expect_beyond(k, i);
      auto h = input.get(k, i, lanes);
      if (!plain && factors) h = dropped(h, load_pair(factors + i, lanes));
      if (input_scale) h = h * input_scale.get(k, i, lanes);
      if (plain || residual) residual.expect_beyond(k, i), h = fmadd(residual_scale, residual.get(k, i, lanes), h);
      sum.put(k, i, h, lanes);
    });
  }
}

// A group's rows, and what is known so far of each: see Normalizer. At first the mean is the rough one.
template <class T>
struct Statistics {
  Group group;
  Rows<T> h, output;
  alignas(64) Compute<T> mean[kMostGroupRows], rstd[kMostGroupRows], correction[kMostGroupRows];
};

// One thread's part of a call.
template <class T, Form form>
class Forward {
  using A = Compute<T>;
  using V = Vec<T>;

 public:
  Forward(const RowArguments& a, int64_t begin, int64_t end)
      : a(a), affine_(a, !only_scales(form)), row_(begin), end_(end), streams_(streams(a, end - begin)) {
    const int64_t column_bytes =
        only_scales(form) ? sizeof(A) + 3 * kElementBytes<T> : 2 * sizeof(A) + 4 * kElementBytes<T>;
    // Rows that wait for main memory gain more from overlapping than they lose by overflowing the cache a little.
    wide_ = a.width * column_bytes > (streams_ ? 3 * kCacheBytes / 2 : kCacheBytes);
    most_ = wide_ && form != Form::General ? kBlockRows : group_rows<T>(a, kGroupBytes);
    if (a.dropout) factors_.emplace(1, a.width + 64);
    if (a.quantized.data) unquantized_.emplace(std::min(most_, end - begin), a.width);
  }

  void run() {
    if constexpr (form != Form::General) {
      if (!wide_ && end_ - row_ > most_) overlapped();
    }
    in_turn();  // takes any rows that are left
    if (streams_) finish_streaming();
  }

 private:
  bool center() const { return form == Form::General ? a.center : form == Form::Layer; }

  // Takes the next rows into `s`, and adds their residual.
  void admit(Statistics<T>& s) {
    s.group = {a, row_, end_, most_}, row_ += s.group.count;
    if (!s.group.count) return;
    s.h = {a.sum.data ? a.sum : a.input, s.group}, s.output = {a.output, s.group};
    if constexpr (std::is_same_v<T, Mixed>) {
      if (unquantized_) s.output = Rows<T>(*unquantized_);
    }
    if (!a.sum.data) return;
    if (a.residual.data && !a.dropout && !a.input_scale.data) add<T, true>(a, s.group, nullptr);
    else add<AnyLike<T>, false>(a, s.group, factors_ ? (*factors_)[0] : nullptr);
  }

  // After a group's last pass.
  void retire(Statistics<T>& s) {
    if constexpr (std::is_same_v<T, Mixed>) {
      if (unquantized_ && s.group.count) quantize(a, s.group, *unquantized_);
    }
    s.group.count = 0;
  }

  // Each group runs all its passes before the next one starts.
  void in_turn() {
    for (Statistics<T> s; row_ < end_;) {
      admit(s);
      if constexpr (!only_scales(form)) {
        if (center()) sweep<kSum>(s, s, s, 0, s.group.count), finish_sum(s);
      }
      sweep<kSquares>(s, s, s, 0, s.group.count), finish_squares(s);
      affine_.move_to(s.group);
      const int64_t blocked = form == Form::General ? 0 : s.group.count / kBlockRows * kBlockRows;
      if constexpr (form != Form::General) sweep<kApply, kBlockRows>(s, s, s, 0, blocked);
      sweep<kApply>(s, s, s, blocked, s.group.count);
      retire(s);
    }
  }

  void overlapped() {
    constexpr bool sums = form == Form::Layer;
    Statistics<T> ring[3], *summed = ring, *squared = ring + 1, *applied = ring + 2;
    while (row_ < end_ || squared->group.count || applied->group.count) {
      Statistics<T>& newest = sums ? *summed : *squared;
      admit(newest);
      if (applied->group.count) affine_.move_to(applied->group);
      const int64_t shared = std::min({newest.group.count, squared->group.count, applied->group.count});
      sweep<(sums ? kSum : 0) | kSquares | kApply>(*summed, *squared, *applied, 0, shared);
      if constexpr (sums) sweep<kSum>(*summed, *squared, *applied, shared, summed->group.count);
      sweep<kSquares>(*summed, *squared, *applied, shared, squared->group.count);
      finish_squares(*squared);
      if constexpr (sums) finish_sum(*summed);
      sweep<kApply>(*summed, *squared, *applied, shared, applied->group.count);
      retire(*applied);
      std::swap(applied, squared);
      if (sums) std::swap(squared, summed);
    }
  }

  // Runs each of `passes` over rows `from` to `to` of its own group. The last pass takes `rows` rows at a time.
  template <int passes, int rows = 1>
  void sweep(const Statistics<T>& summed, const Statistics<T>& squared, const Statistics<T>& applied, int64_t from,
             int64_t to) {
    if (from >= to) return;
    if constexpr (overlap(passes)) {
      with_few_pairs<T>(a.width,
                        [&](auto pairs) { sweep_rows<passes, rows, pairs>(summed, squared, applied, from, to); });
    } else {
      sweep_rows<passes, rows, 0>(summed, squared, applied, from, to);
    }
  }

  template <int passes, int rows, int pairs>
  NORMOPS_FLAT void sweep_rows(const Statistics<T>& summed, const Statistics<T>& squared, const Statistics<T>& applied,
                               int64_t from, int64_t to) {
    const bool center = this->center(), sigmoid_gate = a.sigmoid_gate, streams = streams_;
    HeldRows<T, pairs> summed_h = summed.h, squared_h = squared.h, applied_h = applied.h,
                       outputs = (passes & kApply ? applied : squared).output;
    Rows<T> scale, shift, gate;
    if constexpr (form == Form::General) {
      gate = {a.gate, applied.group};
      if (!a.rows_per_sample) scale = {a.scale, applied.group}, shift = {a.shift, applied.group};
    }
    const A *weight = affine_.weight, *bias = affine_.bias;
    const DType round_to = a.round_to;
    const int64_t width = a.width;
    // The output is prefetched a pass early, unless a centred float32 row already keeps the second-level cache busy.
    constexpr bool expects_early = !overlap(passes) && (only_scales(form) || kElementBytes<T> == 2);
    // Wide plain rows are better left to the processor's own prefetcher.
    constexpr bool expects_input = overlap(passes) || form == Form::General;

    enum { kValues, kRemainders, kCentredSquares, kSums };
    for (int64_t k = from; k < to; k += rows) {
      const Rows<T> to_sum = summed_h.from(k), to_square = squared_h.from(k), to_apply = applied_h.from(k),
                    output = outputs.from(k);
      const V rough(passes & kSquares && center ? squared.mean[k] : 0);
      V mean[rows], rstd[rows], correction[rows];
      for (int j = 0; passes & kApply && j < rows; ++j) {
        rstd[j] = V(applied.rstd[k + j]);
        if (center) mean[j] = V(applied.mean[k + j]), correction[j] = V(applied.correction[k + j]);
      }
      const auto sums = sum_pairs<T, kSums, pairs>(width, [&](auto& sums, int64_t i, auto lanes) {
        if constexpr (passes & kSum) {
          if (expects_input) to_sum.expect_beyond(0, i);
          sums[kValues] = sums[kValues] + to_sum.get_folded(0, i, lanes);
        }
        if constexpr (passes & kSquares) {
          if (!center && expects_input) to_square.expect_beyond(0, i);
          if (expects_early && !streams) output.expect(0, i);
          auto d = to_square.get(0, i, lanes);
          if (center) d = only(d - rough, lanes), sums[kRemainders] = sums[kRemainders] + folded(d);
          sums[kCentredSquares] = sums[kCentredSquares] + folded_product(d, d);
        }
        if constexpr (passes & kApply) {
          const auto w = load_pair(weight + i, lanes), b = only_scales(form) ? w : load_pair(bias + i, lanes);
#pragma GCC unroll 4
          for (int j = 0; j < rows; ++j) {
            if (!expects_early && !streams) output.expect_beyond(j, i);
            auto n = to_apply.get(j, i, lanes);
            n = rounded_in<T, form>(center ? fmadd(n - mean[j], rstd[j], correction[j]) : n * rstd[j], round_to);
            auto y = only_scales(form) ? n * w : fmadd(n, w, b);
            if (scale) y = y * (scale.get(k, i, lanes) + V(1));
            if (shift) y = y + shift.get(k, i, lanes);
            if (gate) {
              gate.expect_beyond(k, i);
              const auto z = gate.get(k, i, lanes);
              y = y * each_half([&](V z) { return (sigmoid_gate ? V(1) : z) / sigmoid_divisor(z); }, z);
            }
            output.put(j, i, y, lanes, streams);
          }
        }
      });
      if constexpr (passes & kSum) values_.keep(k, sums[kValues]);
      if constexpr (passes & kSquares) {
        if (center) remainders_.keep(k, sums[kRemainders]);
        squares_.keep(k, sums[kCentredSquares]);
      }
    }
  }

  NORMOPS_FLAT void finish_sum(Statistics<T>& s) const {
    for (int64_t k = 0; k < s.group.count; k += kLanes<T>) {
      (values_.combined(k, s.group.count) / V(a.width)).store(s.mean + k);
    }
  }

  NORMOPS_FLAT void finish_squares(Statistics<T>& s) const {
    const V size(a.width);
    const Span<A> kept_mean(a.mean, s.group.first), kept_rstd(a.rstd, s.group.first);
    for (int64_t k = 0, count = s.group.count; k < count; k += kLanes<T>) {
      const int64_t lanes = std::min(kLanes<T>, count - k);
      const V remainder = center() ? remainders_.combined(k, count) / size : V(0);
      const Normalizer<A> n(center() ? V::loadu(s.mean + k) : V(0), remainder, squares_.combined(k, count) / size,
                            a.eps);
      n.rstd.store(s.rstd + k);
      if (kept_rstd) kept_rstd.store(k, n.rstd, lanes);
      if (!center()) continue;
      n.mean.store(s.mean + k), n.correction.store(s.correction + k);
      if (kept_mean) kept_mean.store(k, n.mean, lanes);
    }
  }

  const RowArguments& a;
  Affine<A> affine_;
  int64_t row_, end_, most_;  // the next row, the end of this thread's rows, and the size of a group
  bool streams_, wide_;
  RowLanes<A> values_, remainders_, squares_;
  std::optional<Scratch<A>> factors_, unquantized_;
};

}  // namespace

NORMOPS_CPU_KERNEL(row_forward, RowArguments) {
  with_form(a, true, [&](auto type, auto form) {
    parallel(a.rows, row_cost(a, form),
             [&](int64_t begin, int64_t end) { Forward<decltype(type), decltype(form)::value>(a, begin, end).run(); });
  });
}

}  // namespace normops::cpu
