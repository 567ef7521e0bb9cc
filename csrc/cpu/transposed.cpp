// LayerNorm and RMSNorm of channels-first input. Neighbouring rows are adjacent in memory, so each lane takes one row.
#include "row_affine.h"
#include "row_forms.h"
#include "row_gradients.h"

namespace normops::cpu {
namespace {

// A group is long enough in memory for the prefetcher, and small enough to stay in the second-level cache.
constexpr int64_t kMostRows = 512, kFewestRows = 64, kGroupElements = 65536;

int64_t run_rows(const RowArguments& a) {
  return std::clamp(kGroupElements / a.width / kFewestRows * kFewestRows, kFewestRows, kMostRows);
}

// body(column, columns) for blocks of `most` columns, which share the loads of the rows' statistics, and then the rest.
template <int most, class Body>
void each_block(int64_t from, int64_t to, Body body) {
  for (; from + most <= to; from += most) body(from, std::integral_constant<int, most>{});
  for (; from < to; ++from) body(from, std::integral_constant<int, 1>{});
}

// A number for each row of a group, with room for whole pairs.
template <class A>
struct PerRow {
  alignas(64) A values[kMostRows];

  Pair<A> get(int64_t i) const { return load_pair(values + i, Full{}); }
  void put(int64_t i, Pair<A> x) { store_pair(values + i, x, Full{}); }
};

// A group's rows of one tensor, seen as columns: in get(column, i, lanes), `i` counts the rows.
template <class T>
Rows<T> columns_of(const Matrix& m, const Group& g) {
  Rows<T> columns(m, g);
  columns.step = m.col;
  return columns;
}

// How many elements after this group the next one starts.
int64_t next_group(const RowArguments& a, const Matrix& m, const Group& g) {
  return g.place + g.count < a.split ? g.count : m.outer - g.place;
}

// Threads take whole planes, or long pieces of them. Two that shared a short plane would fight over its cache lines.
struct Pieces {
  int64_t plane, per_plane, count, rows;  // `rows` is the size of a piece, to within one

  explicit Pieces(const RowArguments& a)
      : plane(a.split),
        per_plane(std::max<int64_t>(1, plane / kMostRows)),
        count(a.rows / plane * per_plane),
        rows(plane / per_plane) {}

  int64_t first_row(int64_t piece) const {
    return piece / per_plane * plane + chunk_start(piece % per_plane, per_plane, plane);
  }
};

// For each of `count` rows, the sums of add(first, second, column, i, lanes) over the columns.
// Eight columns at a time are added in registers, and 256 before they join the total.
template <class T, bool both, class Add>
NORMOPS_FLAT void sum_columns(int64_t width, int64_t count, PerRow<Compute<T>>& firsts, PerRow<Compute<T>>& seconds,
                              const Add add) {
  using P = Pair<Compute<T>>;
  const P zero(Vec<T>(-0.f));
  PerRow<Compute<T>> recent_firsts, recent_seconds;
  for (int64_t start = 0; start < width; start += 256) {
    for (int64_t i = 0; i < count; i += kPairLanes<T>) recent_firsts.put(i, zero), recent_seconds.put(i, zero);
    each_block<8>(start, std::min(width, start + 256), [&](int64_t column, auto columns) {
      each_pair<T>(count, [&](int64_t i, auto lanes) {
        P first = zero, second = zero;
#pragma GCC unroll 8
        for (int j = 0; j < columns(); ++j) add(first, second, column + j, i, lanes);
        recent_firsts.put(i, recent_firsts.get(i) + first);
        if (both) recent_seconds.put(i, recent_seconds.get(i) + second);
      });
    });
    for (int64_t i = 0; i < count; i += kPairLanes<T>) {
      firsts.put(i, (start ? firsts.get(i) : zero) + recent_firsts.get(i));
      if (both) seconds.put(i, (start ? seconds.get(i) : zero) + recent_seconds.get(i));
    }
  }
}

template <class T, Form form>
NORMOPS_FLAT void normalise(const RowArguments& a, const Group& g, const Affine<Compute<T>>& affine) {
  using A = Compute<T>;
  using V = Vec<T>;
  using P = Pair<A>;
  const Rows<T> input = columns_of<T>(a.input, g), output = columns_of<T>(a.output, g);
  const int64_t width = a.width, count = g.count;
  const V size(width);
  PerRow<A> means, remainders, rstds;
  if (a.center) {
    sum_columns<T, false>(width, count, means, means, [=](P& sum, P&, int64_t column, int64_t i, auto lanes) {
      sum = sum + input.get(column, i, lanes);
    });
  }
  for (int64_t i = 0; i < count; i += kPairLanes<T>) means.put(i, a.center ? means.get(i) / size : V(0));
  sum_columns<T, true>(width, count, remainders, rstds,
                       [=, &means](P& sum, P& squares, int64_t column, int64_t i, auto lanes) {
                         const P d = input.get(column, i, lanes) - means.get(i);
                         sum = sum + d, squares = fmadd(d, d, squares);
                       });
  PerRow<A>& corrections = remainders;
  for (int64_t i = 0; i < ceil_div(count, kPairLanes<T>) * kPairLanes<T>; i += kLanes<T>) {
    const V remainder = a.center ? V::loadu(remainders.values + i) / size : V(0);
    const Normalizer<A> n(V::loadu(means.values + i), remainder, V::loadu(rstds.values + i) / size, a.eps);
    n.mean.store(means.values + i), n.rstd.store(rstds.values + i), n.correction.store(corrections.values + i);
  }
  if (const Span<A> kept(a.mean, g.first); kept) std::copy_n(means.values, count, kept.data);
  if (const Span<A> kept(a.rstd, g.first); kept) std::copy_n(rstds.values, count, kept.data);

  const int64_t next_input = next_group(a, a.input, g);
  const A *weight = affine.weight, *bias = affine.bias;
  const DType round_to = a.round_to;
  each_block<4>(0, width, [&](int64_t column, auto columns) {
    V w[columns()], b[columns()];
    for (int j = 0; j < columns(); ++j) w[j] = V(weight[column + j]), b[j] = V(bias[column + j]);
    each_pair<T>(count, [&](int64_t i, auto lanes) {
      const P mean = means.get(i), rstd = rstds.get(i), correction = corrections.get(i);
#pragma GCC unroll 4
      for (int j = 0; j < columns(); ++j) {
        input.expect(column + j, next_input + i);
        output.expect(column + j + columns(), i);
        const P n = fmadd(input.get(column + j, i, lanes) - mean, rstd, correction);
        output.put(column + j, i, fmadd(rounded_in<T, form>(n, round_to), w[j], b[j]), lanes);
      }
    });
  });
}

template <class T, Form form>
NORMOPS_FLAT void differentiate(const RowArguments& a, const Group& g, const Compute<T>* weight, Compute<T>* d_weight,
                                Compute<T>* d_bias) {
  using A = Compute<T>;
  using V = Vec<T>;
  using P = Pair<A>;
  const Rows<T> input = columns_of<T>(a.input, g), d_output = columns_of<T>(a.d_output, g),
                d_input = columns_of<T>(a.d_input, g);
  const int64_t width = a.width, count = g.count;
  PerRow<A> means, rstds, minus_means_dy_xhat, minus_means_dy;
  each_pair<T>(count, [&](int64_t i, auto lanes) {
    means.put(i, a.center ? load_pair(Span<A>(a.mean, g.first), i, lanes) : V(0));
    rstds.put(i, load_pair(Span<A>(a.rstd, g.first), i, lanes));
  });
  if (d_input) {
    sum_columns<T, true>(width, count, minus_means_dy_xhat, minus_means_dy,
                         [=, &means](P& dy_xhat, P& dy, int64_t column, int64_t i, auto lanes) {
                           const P d_normed = d_output.get(column, i, lanes) * V(weight[column]);
                           dy_xhat = fmadd(d_normed, input.get(column, i, lanes) - means.get(i), dy_xhat),
                           dy = dy + d_normed;
                         });
    for (int64_t i = 0; i < count; i += kPairLanes<T>) {
      minus_means_dy_xhat.put(i, minus_means_dy_xhat.get(i) / V(-width) * rstds.get(i));
      minus_means_dy.put(i, a.center ? minus_means_dy.get(i) / V(-width) : V(0));
    }
  }
  const DType round_to = a.round_to;
  const int64_t next_input = next_group(a, a.input, g), next_d_output = next_group(a, a.d_output, g);
  RowLanes<A> weight_lanes, bias_lanes;  // for a vector's worth of columns
  for (int64_t start = 0; start < width; start += kLanes<T>) {
    const int64_t taken = std::min(kLanes<T>, width - start);
    each_block<2>(start, start + taken, [&](int64_t column, auto columns) {
      V w[columns()], dy_xhat[columns()], dy[columns()];
      for (int j = 0; j < columns(); ++j) w[j] = V(weight[column + j]), dy_xhat[j] = dy[j] = V(0);
      each_pair<T>(count, [&](int64_t i, auto lanes) {
        const P mean = means.get(i), rstd = rstds.get(i);
#pragma GCC unroll 4
        for (int j = 0; j < columns(); ++j) {
          input.expect(column + j, next_input + i), d_output.expect(column + j, next_d_output + i);
          const P n = (input.get(column + j, i, lanes) - mean) * rstd, grad = d_output.get(column + j, i, lanes);
          dy_xhat[j] = dy_xhat[j] + folded_product(grad, rounded_in<T, form>(n, round_to)),
          dy[j] = dy[j] + folded(grad);
          if (!d_input) continue;
          d_input.expect(column + j + columns(), i);
          const P d_h = fmadd(n, minus_means_dy_xhat.get(i), grad * w[j] + minus_means_dy.get(i));
          d_input.put(column + j, i, d_h * rstd, lanes);
        }
      });
      for (int j = 0; j < columns(); ++j)
        weight_lanes.keep(column + j - start, dy_xhat[j]), bias_lanes.keep(column + j - start, dy[j]);
    });
    store(d_weight + start, load(d_weight + start, taken) + weight_lanes.combined(0, taken), taken);
    store(d_bias + start, load(d_bias + start, taken) + bias_lanes.combined(0, taken), taken);
  }
}

template <class T, Form form>
void forward(const RowArguments& a) {
  const Pieces pieces(a);
  parallel(pieces.count, pieces.rows * a.width, [&](int64_t begin, int64_t end) {
    const Affine<Compute<T>> affine(a, true);
    for (int64_t row = pieces.first_row(begin), last = pieces.first_row(end); row < last;) {
      const Group g(a, row, last, run_rows(a));
      normalise<T, form>(a, g, affine);
      row += g.count;
    }
  });
}

template <class T, Form form>
void backward(const RowArguments& a) {
  const Pieces pieces(a);
  const int64_t longest = std::max<int64_t>(1, 32 / ceil_div(pieces.rows, run_rows(a)));  // about 32 groups
  const int64_t chunks = chunk_count(pieces.count, pieces.rows * a.width, longest);
  auto first_row = [&](int64_t chunk) { return pieces.first_row(chunk_start(chunk, chunks, pieces.count)); };
  const Scratch<Compute<T>> partials(2 * chunks, a.width);
  parallel(chunks, ceil_div(a.rows, chunks) * a.width, [&](int64_t begin, int64_t end) {
    const Affine<Compute<T>> affine(a, false);
    std::fill(partials[2 * begin], partials[2 * end], 0);
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      for (int64_t row = first_row(chunk), last = first_row(chunk + 1); row < last;) {
        const Group g(a, row, last, run_rows(a));
        differentiate<T, form>(a, g, affine.weight, partials[2 * chunk], partials[2 * chunk + 1]);
        row += g.count;
      }
    }
  });
  if (wants_parameter_gradients(a)) merge_parameter_gradients(a, partials, chunks);
}

// body(T{}, form). One form serves both norms here, and the general one adds rounding and mixed dtypes.
template <class Body>
void with_column_form(const RowArguments& a, Body body) {
  with_type(a.input.dtype, [&](auto type) {
    if (!mixes_dtypes(a) && a.round_to == DType::None) body(type, FormConstant<Form::Layer>{});
    else body(AnyLike<decltype(type)>{}, FormConstant<Form::General>{});
  });
}

}  // namespace

NORMOPS_CPU_KERNEL(transposed_forward, RowArguments) {
  with_column_form(a, [&](auto type, auto form) { forward<decltype(type), decltype(form)::value>(a); });
}

NORMOPS_CPU_KERNEL(transposed_backward, RowArguments) {
  with_column_form(a, [&](auto type, auto form) { backward<decltype(type), decltype(form)::value>(a); });
}

}  // namespace normops::cpu
