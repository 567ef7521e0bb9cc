// The forward's reduce and merge: each channel's count, mean and sum of centred squares.
#pragma once

#include "channel_loops.h"

namespace normops::cpu {

// The rows of a table of moments. A table of several partial results repeats them.
enum MomentRow { kCountRow, kMeanRow, kSquaresRow, kMomentRows };

template <class A>
struct Moments {
  using V = Vec<A>;
  V count, mean, squares;

  template <class Lanes>
  static Moments load(Table<A> table, int64_t i, Lanes lanes) {
    const auto rows = of_columns<kMomentRows>(table, i, lanes);
    return {rows[kCountRow], rows[kMeanRow], rows[kSquaresRow]};
  }

  template <class Lanes>
  void store(Table<A> table, int64_t i, Lanes lanes) const {
    cpu::store(table[kCountRow] + i, count, lanes);
    cpu::store(table[kMeanRow] + i, mean, lanes);
    cpu::store(table[kSquaresRow] + i, squares, lanes);
  }

  // From a rough mean, and the sums of the differences from it and of their squares.
  static Moments corrected(V count, V rough, V sum, V sum_of_squares) {
    const V remainder = sum / at::vec::maximum(count, V(1)), excess = sum * remainder;
    const V squares = at::vec::clamp_min(sum_of_squares - excess, V(0));
    // Beside an outlier the remainder is only the rounding of its own sum, and `rough` is the better mean.
    constexpr A epsilon = std::numeric_limits<A>::epsilon();
    return {count, V::blendv(rough + remainder, rough, excess < squares * V(epsilon * epsilon)), squares};
  }
};

// Merges `count` partial results, for the channels from `i` on.
template <class A, class Lanes>
Moments<A> merge_moments(Table<A> partials, int64_t count, int64_t i, Lanes lanes) {
  using V = Vec<A>;
  if (count == 1) return Moments<A>::load(partials, i, lanes);
  auto sum = [&](auto add) {  // in two levels, so that the error stays small
    Sums<A> sums;
    for (int64_t start = 0; start < count; start += 16) {
      Sums<A> recent;
      for (int64_t k = start; k < std::min(count, start + 16); ++k)
        add(recent, Moments<A>::load(partials.from(kMomentRows * k, 0), i, lanes));
      sums += recent;
    }
    return sums;
  };
  const auto weighted = sum([](Sums<A>& s, const Moments<A>& m) { s += {m.count, m.count * m.mean}; });
  const V rough = weighted.b / at::vec::maximum(weighted.a, V(1));
  const auto apart = sum([&](Sums<A>& s, const Moments<A>& m) {
    const V d = m.mean - rough;
    s += {m.count * d, at::vec::fmadd(m.count * d, d, m.squares)};
  });
  return Moments<A>::corrected(weighted.a, rough, apart.a, apart.b);
}

// Two passes over each of a block's planes, up to its element `end`. add_value(sums, ...) adds up what the mean is
// taken of, and add_centred(sums, ...) its differences from that mean and their squares. Each value stands for `weight`
// elements.
template <class A, class AddValue, class AddCentred>
void two_passes(const Block& b, int64_t end, int64_t ahead, A weight, Table<A> out, AddValue add_value,
                AddCentred add_centred) {
  using V = Vec<A>;
  alignas(64) A rough[kBlockChannels], memory[2 * kBlockChannels];
  const Table<A> sums(memory, kBlockChannels);
  const V count(b.rows * end);
  sum_planes<0>(b, 0, end, ahead, Table<A>(), sums, add_value);
  each_vector<A>(b.channels, [&](int64_t c, auto lanes) { (load(sums[0] + c, lanes) / count).store(rough + c); });
  sum_planes<1>(b, 0, end, ahead, Table<A>(rough, 0), sums, add_centred);
  each_vector<A>(b.channels, [&](int64_t c, auto lanes) {
    const auto [sum, squares] = of_columns<2>(sums, c, lanes);
    Moments<A>::corrected(count * V(weight), load(rough + c, lanes), sum * V(weight), squares).store(out, c, lanes);
  });
}

// Merges each `size` adjacent columns of `columns`, which have the same count, into one of `count` columns of `out`.
template <class A>
NORMOPS_FLAT void pool_moments(Table<A> columns, int64_t count, int64_t size, Table<A> out) {
  using V = Vec<A>;
  const A weight = columns[kCountRow][0], *means = columns[kMeanRow], *squares = columns[kSquaresRow];
  for (int64_t start = 0; start < count; start += kBlockChannels) {
    two_passes(
        Block{start * size, 1, 0, std::min(kBlockChannels, count - start), size}, size, 0, weight, out.from(0, start),
        [&](Sums<A>& s, Place place, auto lanes, const auto&) { s.a = s.a + load(means + place.at, lanes); },
        [&](Sums<A>& s, Place place, auto lanes, const auto& rough) {
          const V d = only(load(means + place.at, lanes) - rough[0], lanes);
          s += {d, at::vec::fmadd(d * V(weight), d, load(squares + place.at, lanes))};
        });
  }
}

// A block of at most `kBlockChannels` channels, whose planes fit the cache. Where there are many elements, only a
// quarter takes two passes. The others are centred on its mean, so their correction cancels at most two bits.
template <class T>
NORMOPS_FLAT void plane_moments(Span<T> input, const Block b, Table<Compute<T>> out) {
  using A = Compute<T>;
  using V = Vec<T>;
  auto add_value = [&](Sums<A>& s, Place place, auto lanes, const auto&) {
    if (place.ahead != b.next) prefetch(input, place);  // the second pass is soon enough for the next block
    s.a = s.a + input.load(place.at, lanes);
  };
  auto add_centred = [&](Sums<A>& s, Place place, auto lanes, const auto& mean) {
    prefetch(input, place);
    const V d = only(input.load(place.at, lanes) - mean[0], lanes);
    s.a = s.a + d, s.b = at::vec::fmadd(d, d, s.b);
  };
  Block head = b, tail = b;
  int64_t head_end = b.inner, tail_begin = 0;
  if (b.count() < 1024) tail.rows = 0;
  else if (b.rows >= 3) head.rows = ceil_div(b.rows, 4), tail.rows -= head.rows, tail.first += head.rows * b.stride;
  else head_end = tail_begin = ceil_div(b.inner, 4 * 32) * 32;
  two_passes(head, head_end, b.reduce_ahead(), A(1), out, add_value, add_centred);
  if (!tail.rows) return;
  alignas(64) A centres[kBlockChannels], memory[2 * kBlockChannels];
  const Table<A> sums(memory, kBlockChannels);
  // The centre is rounded to a quarter or so of the spread. Otherwise an outlier would make every difference large.
  each_vector<A>(b.channels, [&](int64_t c, auto lanes) {
    const auto first = Moments<A>::load(out, c, lanes);
    const V rounder = (first.squares / first.count).sqrt() * V(0.25 / std::numeric_limits<A>::epsilon());
    (first.mean + rounder - rounder).store(centres + c);
  });
  sum_planes<1>(tail, tail_begin, b.inner, b.reduce_ahead(), Table<A>(centres, 0), sums, add_centred);
  each_vector<A>(b.channels, [&](int64_t c, auto lanes) {
    const auto [sum, squares] = of_columns<2>(sums, c, lanes);
    const auto first = Moments<A>::load(out, c, lanes);
    const V centre = load(centres + c, lanes), d = first.mean - centre, first_sum = first.count * d;
    const V all_squares = at::vec::fmadd(first_sum, d, first.squares) + squares;
    Moments<A>::corrected(V(b.count()), centre, first_sum + sum, all_squares).store(out, c, lanes);
  });
}

// The moments of each column, by Welford's method on tiles of rows. Each tile is centred on the mean of the rows before
// it, which are at least as many, so its correction cancels at most one bit.
template <class T>
NORMOPS_FLAT void column_moments(Span<T> input, const Columns columns, int64_t height, Table<Compute<T>> out) {
  using A = Compute<T>;
  using V = Vec<T>;
  // `remainders` are the sums of the differences from `means`, which hold what rounding the mean has lost.
  A *const means = out[kMeanRow], *const squares = out[kSquaresRow], *const remainders = out[kCountRow];
  auto start = [&]<int rows>(std::integral_constant<int, rows>) -> int64_t {  // the first rows are centred in registers
    each_vector<T>(columns.width, [&](int64_t i, auto lanes) {
      std::array<V, rows> x;
      auto sum = [&] {  // exact for a constant
        if constexpr (rows == 1) return x[0];
        else return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
      };
      unrolled<rows>([&](int k) {
        const int64_t at = columns.first + k * columns.stride + i;
        input.prefetch(at + 8 * columns.stride), x[k] = input.load(at, lanes);
      });
      const V mean = sum() * V(A(1) / rows);
      V sum_of_squares(0);
      for (V& d : x) d = d - mean, sum_of_squares = at::vec::fmadd(d, d, sum_of_squares);
      store(means + i, mean, lanes), store(squares + i, sum_of_squares, lanes), store(remainders + i, sum(), lanes);
    });
    return rows;
  };
  const int64_t started =
      columns.rows >= 8 ? start(std::integral_constant<int, 8>{}) : start(std::integral_constant<int, 1>{});
  columns.each_tile(
      height,
      [&](const Columns::Tile& tile) {
        const V count(tile.row + tile.rows), share(A(1) / (tile.row + tile.rows));
        // The upper and the lower half of the tile are added in two chains, so that the error stays small.
        Columns::Tile upper = tile, odd = tile;
        upper.rows /= 2, odd.row += 2 * upper.rows, odd.rows %= 2;
        Run<A>(tile.width).each([&](int64_t i, auto vectors, auto lanes) {
          V mean[vectors()];
          Sums<A> s[vectors()], lower[vectors()];
          unrolled<vectors()>([&](int k) { mean[k] = load(means + i + k * kLanes<A>, lanes); });
          auto add = [&](Sums<A>& sums, Place place, int k) {
            prefetch(input, place);
            const V d = input.load(place.at, lanes) - mean[k];
            sums.a = sums.a + d, sums.b = at::vec::fmadd(d, d, sums.b);
          };
          columns.down<A, vectors()>(upper, i, [&](Place place, int k) {
            add(s[k], place, k), add(lower[k], place.after(upper.rows * columns.stride, place.second), k);
          });
          columns.down<A, vectors()>(odd, i, [&](Place place, int k) { add(s[k], place, k); });
          unrolled<vectors()>([&](int k) {
            const int64_t c = i + k * kLanes<A>;
            s[k] += lower[k];
            const V sum = load(remainders + c, lanes) + s[k].a, moved = at::vec::fmadd(sum, share, mean[k]);
            const V back = mean[k] - moved, remainder = at::vec::fmadd(count, back, sum);
            store(means + c, moved, lanes), store(remainders + c, remainder, lanes);
            store(squares + c, load(squares + c, lanes) + at::vec::fmadd(back, sum + remainder, s[k].b), lanes);
          });
        });
      },
      started);
  std::fill_n(out[kCountRow], columns.width, columns.rows);
  std::fill_n(out[kCountRow], columns.rest, columns.rows + 1);
}

// The moments of each channel of a block.
template <class T>
void block_moments(const Vector& input, const Block& b, Table<Compute<T>> out) {
  using A = Compute<T>;
  if (!b.as_columns) return plane_moments<T>({input, 0}, b, out);
  const Columns columns(b);
  const int64_t height = b.in_order ? kTileRows : 2 * kTileRows;
  if (columns.width == b.channels) return column_moments<T>({input, 0}, columns, height, out);
  alignas(64) A memory[2][kMomentRows * kSpreadWidth];
  const Table<A> of_columns(memory[0], kSpreadWidth), partials(memory[1], b.channels);
  column_moments<T>({input, 0}, columns, height, of_columns);
  if (b.inner > 1) return pool_moments(of_columns, b.channels, b.inner, out);
  for (int64_t k = 0; k < columns.joined; ++k) {
    for (int row = 0; row < kMomentRows; ++row)
      std::copy_n(of_columns[row] + k * b.channels, b.channels, partials[kMomentRows * k + row]);
  }
  each_vector<A>(b.channels, [&](int64_t c, auto lanes) {
    merge_moments(partials, columns.joined, c, lanes).store(out, c, lanes);
  });
}

}  // namespace normops::cpu
