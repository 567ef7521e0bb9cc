// LayerNorm and RMSNorm, backward. With g the gradient of n * weight + bias:
//
//   d_h = (g * weight - mean(g * weight) - n * mean(g * weight * n)) * rstd
//
// A group of rows takes two passes: one projects, which gives the two means, and one applies them. Where the rows are
// narrow enough, one loop projects a group and applies the one before, as the forward overlaps its passes.
// Each chunk of rows leaves its partial sums of the parameters' gradients.
#include "activations.h"
#include "row_affine.h"
#include "row_dropout.h"
#include "row_forms.h"
#include "row_gradients.h"

namespace normops::cpu {
namespace {

// A sum over rows restarts after about this many, and a chunk adds up to 32 such chains, so that the error stays small.
constexpr int64_t kChainRows = 128, kLongestChunk = 32 * kChainRows;

// Two groups of h and of d_output, the weight and the sums fit the first-level cache.
constexpr int64_t kGroupBytes = 4096;
// A page and a cache line of floats, so that the rows which it parts do not share their sets in the cache.
constexpr int64_t kGap = 1040;

enum Pass { kProject = 1, kApply = 2 };

template <class A>
void accumulate(A* sums, Pair<A> terms) {
  store_pair(sums, load_pair(sums, Full{}) + terms, Full{});
}

// How the rows are cut into chunks, and each chunk's sums over its rows. No chunk spans two samples.
template <class A>
struct Chunks {
  int64_t rows_per_sample, per_sample, count;
  int64_t padded_width;                   // whole pairs, since a load must wait for a masked store to reach the cache
  std::optional<Scratch<A>> affine_sums;  // two rows for each chunk: the sums of g * n and of g
  std::optional<Scratch<A>> input_scale_sums;  // one row for each chunk

  Chunks(const RowArguments& a, int64_t row_cost) : rows_per_sample(a.rows_per_sample ? a.rows_per_sample : a.rows) {
    const int64_t samples = a.rows / rows_per_sample;
    per_sample = chunk_count(rows_per_sample, row_cost, kLongestChunk, samples);
    count = samples * per_sample, padded_width = ceil_div(a.width, kPairLanes<A>) * kPairLanes<A>;
    // Without a gap after them, a core that walks its sums would prefetch the next core's away from it, at every row.
    const int64_t gap = count == 1 ? 0 : std::min<int64_t>(a.rows / count * a.width / 16, kGap);
    if (wants_parameter_gradients(a)) affine_sums.emplace(2 * count, padded_width + gap);
    if (a.rows_per_sample && a.d_input_scale.data) input_scale_sums.emplace(count, padded_width + gap);
  }

  int64_t first_row(int64_t chunk) const {
    return chunk / per_sample * rows_per_sample + chunk_start(chunk % per_sample, per_sample, rows_per_sample);
  }
};

// A group's rows, where its chunk's sums go, and the negated means of each row. A sum that nothing needs is null.
template <class T>
struct Projections {
  using A = Compute<T>;

  Group group;
  Rows<T> h, d_output, g, d_sum, d_input;
  const A *mean, *rstd;
  bool ends_chunk;
  A *sum_dy_xhat, *sum_dy, *sum_d_input_scale;
  alignas(64) A minus_mean_dy_xhat[kMostGroupRows], minus_mean_dy[kMostGroupRows];
};

// One thread's part of a call.
template <class T, Form form>
class Backward {
  using A = Compute<T>;
  using V = Vec<T>;

 public:
  Backward(const RowArguments& a, const Chunks<A>& chunks, int64_t begin, int64_t end)
      : a(a),
        chunks_(chunks),
        affine_(a, modulates_each_row(a)),
        chunk_(begin - 1),
        row_(chunks.first_row(begin)),
        chunk_end_(row_),
        end_(chunks.first_row(end)),
        streams_(streams(a, end_ - row_)) {
    const int64_t column_bytes = (only_scales(form) ? 2 : 3) * sizeof(A) + 5 * kElementBytes<T>;
    wide_ = a.width * column_bytes > kCacheBytes;
    most_ = wide_ && form != Form::General ? kBlockRows : group_rows<T>(a, kGroupBytes);
    if (a.dropout) factors_.emplace(1, a.width + 64);
    if (form == Form::General && modulates_each_row(a)) unmodulated_.emplace(most_, a.width);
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
  bool reaches_the_add() const { return a.d_input.data || a.d_residual.data || a.d_input_scale.data; }

  // Takes the next rows into `p`. A chunk's sums start at zero.
  void admit(Projections<T>& p) {
    const bool starts = row_ == chunk_end_ && row_ < end_;
    if (starts) chunk_end_ = chunks_.first_row(++chunk_ + 1);
    p.group = {a, row_, chunk_end_, most_}, row_ += p.group.count, p.ends_chunk = row_ == chunk_end_;
    if (!p.group.count) return;
    p.h = {a.input, p.group}, p.d_output = {a.d_output, p.group}, p.g = p.d_output;
    p.d_sum = {a.d_sum, p.group}, p.d_input = {a.d_input, p.group};
    if constexpr (form == Form::General) {
      if (unmodulated_) p.g = Rows<T>(*unmodulated_);
    }
    p.mean = Span<A>(a.mean, p.group.first).data, p.rstd = Span<A>(a.rstd, p.group.first).data;
    const auto &affine = chunks_.affine_sums, &input_scale = chunks_.input_scale_sums;
    p.sum_dy_xhat = affine ? (*affine)[2 * chunk_] : nullptr;
    p.sum_dy = affine && (!only_scales(form) || a.rows_per_sample) ? (*affine)[2 * chunk_ + 1] : nullptr;
    p.sum_d_input_scale = input_scale ? (*input_scale)[chunk_] : nullptr;
    for (A* sums : {p.sum_dy_xhat, p.sum_dy, p.sum_d_input_scale}) {
      if (starts && sums) std::fill_n(sums, chunks_.padded_width, 0);
    }
  }

  // After a group is applied: sets a full chain of sums aside, and takes the chains back at the end of the chunk.
  void retire(const Projections<T>& p) {
    if (!p.group.count) return;
    chain_rows_ += p.group.count;
    if (p.ends_chunk ? has_earlier_ : chain_rows_ >= kChainRows) move_chains(p);
    if (p.ends_chunk) chain_rows_ = 0;
  }

  NORMOPS_FLAT void move_chains(const Projections<T>& p) {
    if (!earlier_) earlier_.emplace(3, chunks_.padded_width);
    const bool has_earlier = has_earlier_, ends = p.ends_chunk;
    int which = 0;
    for (A* sums : {p.sum_dy_xhat, p.sum_dy, p.sum_d_input_scale}) {
      A* earlier = (*earlier_)[which++];
      each_vector<A>(sums ? chunks_.padded_width : 0, [&](int64_t i, auto) {
        const V total = has_earlier ? V::loadu(earlier + i) + V::loadu(sums + i) : V::loadu(sums + i);
        total.store(earlier + i), (ends ? total : V(0)).store(sums + i);
      });
    }
    has_earlier_ = !ends, chain_rows_ = 0;
  }

  // Each group runs both passes before the next one starts.
  void in_turn() {
    for (Projections<T> p{}; row_ < end_;) {
      admit(p);
      affine_.move_to(p.group);
      if (reaches_the_add() || unmodulated_) sweep<kProject>(p, p, 0, p.group.count), finish(p);
      const int64_t blocked = form == Form::General ? 0 : p.group.count / kBlockRows * kBlockRows;
      if constexpr (form != Form::General) sweep<kApply, kBlockRows>(p, p, 0, blocked);
      sweep<kApply>(p, p, blocked, p.group.count);
      retire(p);
    }
  }

  void overlapped() {
    Projections<T> ring[2] = {}, *projected = ring, *applied = ring + 1;
    for (; row_ < end_ || applied->group.count; std::swap(projected, applied)) {
      admit(*projected);
      // Both passes read the weight, which may change with the sample.
      const bool same_sample = !a.rows_per_sample || projected->group.first % a.rows_per_sample;
      const int64_t shared = same_sample ? std::min(projected->group.count, applied->group.count) : 0;
      sweep<kProject | kApply>(*projected, *applied, 0, shared);
      sweep<kApply>(*projected, *applied, shared, applied->group.count);
      if (projected->group.count) affine_.move_to(projected->group);
      sweep<kProject>(*projected, *applied, shared, projected->group.count);
      finish(*projected), retire(*applied);
    }
  }

  // Runs each of `passes` over rows `from` to `to` of its own group. The last pass takes `rows` rows at a time.
  template <int passes, int rows = 1>
  void sweep(const Projections<T>& projected, const Projections<T>& applied, int64_t from, int64_t to) {
    if (from >= to) return;
    if constexpr (overlap(passes)) {
      with_few_pairs<T>(a.width, [&](auto pairs) { sweep_rows<passes, rows, pairs>(projected, applied, from, to); });
    } else {
      sweep_rows<passes, rows, 0>(projected, applied, from, to);
    }
  }

  // The gate, and a scale and shift that differ from row to row.
  struct Modulation {
    Rows<T> scale, shift, gate, d_scale, d_shift, d_gate;
    bool sigmoid_gate, streams;

    Modulation(const RowArguments& a, const Group& g, bool streams)
        : gate(a.gate, g), d_gate(a.d_gate, g), sigmoid_gate(a.sigmoid_gate), streams(streams) {
      if (!a.rows_per_sample)
        scale = {a.scale, g}, shift = {a.shift, g}, d_scale = {a.d_scale, g}, d_shift = {a.d_shift, g};
    }

    // From the output's gradient to that of y = n * weight + bias. It writes the gradients that it meets on the way.
    template <class Lanes>
    Pair<A> backward(int64_t k, int64_t i, Lanes lanes, Pair<A> grad, Pair<A> y) const {
      const Pair<A> one(V(1)), factor = scale ? one + scale.get(k, i, lanes) : one;
      if (gate) {
        gate.expect_beyond(k, i);
        const Pair<A> z = gate.get(k, i, lanes), s = each_half([](V z) { return logistic(z); }, z);
        if (d_gate) {
          const Pair<A> gated = shift ? y * factor + shift.get(k, i, lanes) : y * factor;
          d_gate.put(k, i, grad * gated * s * (sigmoid_gate ? one - s : one + z * (one - s)), lanes, streams);
        }
        grad = (sigmoid_gate ? grad : grad * z) * s;
      }
      if (d_shift) d_shift.put(k, i, grad, lanes);
      if (d_scale) d_scale.put(k, i, grad * y, lanes);
      return grad * factor;
    }
  };

  // The terms of h = input_scale * dropout(input) + residual_scale * residual.
  struct Terms {
    Rows<T> d_residual, input_scale, unscaled, d_input_scale;
    V residual_scale;
    bool streams;
    A *factors = nullptr, *sum_d_input_scale = nullptr;

    Terms(const RowArguments& a, const Projections<T>& p, A* dropout_factors, bool streams) : streams(streams) {
      if (form != Form::General) return;
      d_residual = {a.d_residual, p.group}, residual_scale = V(a.residual_scale), factors = dropout_factors;
      input_scale = Rows<T>::by_sample(a, a.input_scale, p.group);
      if (a.d_input_scale.data) unscaled = {a.unscaled, p.group}, sum_d_input_scale = p.sum_d_input_scale;
      if (!a.rows_per_sample) d_input_scale = {a.d_input_scale, p.group};
    }

    // From the gradient of h to that of the input. It writes the gradients that it meets on the way.
    template <class Lanes>
    Pair<A> backward(int64_t k, int64_t i, Lanes lanes, Pair<A> d_h) const {
      auto dropout = [&](Pair<A> x) { return factors ? dropped(x, load_pair(factors + i, lanes)) : x; };
      if (d_residual) d_residual.put(k, i, d_h * residual_scale, lanes, streams);
      if (unscaled) {
        const Pair<A> term = d_h * dropout(unscaled.get(k, i, lanes));
        if (d_input_scale) d_input_scale.put(k, i, term, lanes);
        else accumulate(sum_d_input_scale + i, term);
      }
      return dropout(input_scale ? d_h * input_scale.get(k, i, lanes) : d_h);
    }
  };

  template <int passes, int rows, int pairs>
  NORMOPS_FLAT void sweep_rows(const Projections<T>& projected, const Projections<T>& applied, int64_t from,
                               int64_t to) {
    const bool center = this->center(), modulated = form == Form::General && unmodulated_;
    const bool reaches_the_add = form != Form::General || this->reaches_the_add(), streams = streams_;
    const Projections<T>& last = passes & kApply ? applied : projected;
    HeldRows<T, pairs> projected_h = projected.h, d_outputs = projected.d_output;
    HeldRows<T, pairs> applied_h = last.h, gs = last.g, d_sums = last.d_sum, d_inputs = last.d_input;
    A *sum_dy_xhat = last.sum_dy_xhat, *sum_dy = last.sum_dy;
    const Modulation modulation(a, projected.group, streams);
    const Terms terms(a, applied, factors_ ? (*factors_)[0] : nullptr, streams);
    const A *weight = affine_.weight, *bias = affine_.bias;
    const DType round_to = a.round_to;
    const int64_t width = a.width;

    enum { kDyXhat, kDy, kSums };
    for (int64_t k = from; k < to; k += rows) {
      const Rows<T> to_project = projected_h.from(k), d_output = d_outputs.from(k);
      const Rows<T> to_apply = applied_h.from(k), g = gs.from(k), d_sum = d_sums.from(k), d_input = d_inputs.from(k);
      const V projected_mean(passes & kProject && center ? projected.mean[k] : 0);
      V mean[rows], rstd[rows], minus_mean_dy_xhat[rows], minus_mean_dy[rows];
      for (int j = 0; passes & kApply && j < rows; ++j) {
        rstd[j] = V(applied.rstd[k + j]), minus_mean_dy_xhat[j] = V(applied.minus_mean_dy_xhat[k + j]);
        if (center) mean[j] = V(applied.mean[k + j]), minus_mean_dy[j] = V(applied.minus_mean_dy[k + j]);
      }
      if (passes & kApply && terms.factors) dropout_factors(a, applied.group.first + k, terms.factors);
      const auto sums = sum_pairs<T, kSums, pairs>(width, [&](auto& sums, int64_t i, auto lanes) {
        const Pair<A> w = load_pair(weight + i, lanes);
        if constexpr (passes & kProject) {
          if (overlap(passes) || form == Form::General) to_project.expect_beyond(0, i), d_output.expect_beyond(0, i);
          if (!overlap(passes)) {
            if (!streams) d_input.expect(0, i);
            if (d_sum) d_sum.expect(0, i);
          }
          Pair<A> centred = to_project.get(0, i, lanes), grad = d_output.get(0, i, lanes);
          if (center) centred = centred - projected_mean;
          if (modulated) {
            const Pair<A> n = rounded_in<T, form>(only(centred, lanes) * V(projected.rstd[k]), round_to);
            grad = modulation.backward(k, i, lanes, grad, fmadd(n, w, load_pair(bias + i, lanes)));
            g.put(0, i, grad, lanes);
          }
          sums[kDyXhat] = sums[kDyXhat] + folded_product(grad * w, centred);
          if (center) sums[kDy] = sums[kDy] + folded(grad * w);
        }
        if constexpr (passes & kApply) {
          Pair<A> dy_xhat = V(-0.f), dy = V(-0.f);
#pragma GCC unroll 4
          for (int j = 0; j < rows; ++j) {
            const Pair<A> h = to_apply.get(j, i, lanes), grad = g.get(j, i, lanes);
            const Pair<A> n = (center ? h - mean[j] : h) * rstd[j];
            dy_xhat = fmadd(grad, rounded_in<T, form>(n, round_to), dy_xhat), dy = dy + grad;
            if (!reaches_the_add) continue;
            Pair<A> d_h = fmadd(n, minus_mean_dy_xhat[j], center ? grad * w + minus_mean_dy[j] : grad * w) * rstd[j];
            if (d_sum) {
              if (overlap(passes)) d_sum.expect_beyond(j, i);
              d_h = d_h + d_sum.get(j, i, lanes);
            }
            d_h = terms.backward(k, i, lanes, d_h);
            if (overlap(passes) && !streams) d_input.expect_beyond(j, i);
            if (form != Form::General || d_input) d_input.put(j, i, d_h, lanes, streams);
          }
          if (!sum_dy_xhat) return;
          accumulate(sum_dy_xhat + i, dy_xhat);
          if (!only_scales(form)) accumulate(sum_dy + i, dy);
        }
      });
      if constexpr (passes & kProject) {
        dy_xhat_.keep(k, sums[kDyXhat]);
        if (center) dy_.keep(k, sums[kDy]);
      }
    }
  }

  NORMOPS_FLAT void finish(Projections<T>& p) const {
    const Span<A> rstd(a.rstd, p.group.first);
    const V minus_size(-a.width);
    for (int64_t k = 0, count = p.group.count; k < count; k += kLanes<T>) {
      const V gain = rstd.load(k, std::min(kLanes<T>, count - k));
      (dy_xhat_.combined(k, count) / minus_size * gain).store(p.minus_mean_dy_xhat + k);
      if (center()) (dy_.combined(k, count) / minus_size).store(p.minus_mean_dy + k);
    }
  }

  const RowArguments& a;
  const Chunks<A>& chunks_;
  Affine<A> affine_;
  int64_t chunk_, row_, chunk_end_, end_, most_;
  bool streams_, wide_;
  int64_t chain_rows_ = 0;
  bool has_earlier_ = false;
  std::optional<Scratch<A>> earlier_;  // the sums of the chunk's finished chains
  RowLanes<A> dy_xhat_, dy_;
  std::optional<Scratch<A>> factors_, unmodulated_;  // dropout's factors for a row, and g for a group
};

// d_input_scale, where a sample's rows share theirs.
template <class A>
void merge_input_scale_gradient(const RowArguments& a, const Chunks<A>& chunks) {
  const Scratch<A>& sums = *chunks.input_scale_sums;
  const int64_t count = chunks.per_sample;
  parallel(chunks.count / count, count * a.width, [&](int64_t begin, int64_t end) {
    for (int64_t sample = begin; sample < end; ++sample) {
      const Span<AnyLike<A>> out(a.d_input_scale, sample * a.d_input_scale.outer);
      each_vector<A>(a.width, [&](int64_t i, auto lanes) {
        out.store(i, sum_partials(sums[sample * count] + i, count, sums.stride(), lanes), lanes);
      });
    }
  });
}

}  // namespace

NORMOPS_CPU_KERNEL(row_backward, RowArguments) {
  const bool plain = a.d_input.data && !a.d_residual.data && !a.dropout && !a.input_scale.data;
  with_form(a, plain, [&](auto type, auto form) {
    using T = decltype(type);
    const Chunks<Compute<T>> chunks(a, row_cost(a, form));
    parallel(chunks.count, ceil_div(a.rows, chunks.count) * row_cost(a, form),
             [&](int64_t begin, int64_t end) { Backward<T, decltype(form)::value>(a, chunks, begin, end).run(); });
    if (chunks.affine_sums) merge_parameter_gradients(a, *chunks.affine_sums, chunks.per_sample);
    if (chunks.input_scale_sums) merge_input_scale_gradient(a, chunks);
  });
}

}  // namespace normops::cpu
