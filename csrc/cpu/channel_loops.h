// The loops over a block: one that visits each vector, and one that adds up two terms for each channel.
#pragma once

#include <array>
#include <numeric>

#include "channels.h"

namespace normops::cpu {

// Rows of numbers, with a column for each channel.
template <class A>
struct Table {
  A* first = nullptr;
  int64_t stride = 0;

  Table() = default;
  Table(A* first, int64_t stride) : first(first), stride(stride) {}
  Table(const Scratch<A>& scratch) : first(scratch[0]), stride(scratch.stride()) {}

  A* operator[](int64_t row) const { return first + row * stride; }
  Table from(int64_t row, int64_t column) const { return {first + row * stride + column, stride}; }
};

// Where a vector lies.
struct Place {
  int64_t at;       // in the tensors
  int64_t in_unit;  // in a dense copy of its unit
  int64_t ahead;    // how far on to prefetch
  bool second;      // of two adjacent vectors. In 16 bits they share a cache line, and one prefetch serves both.

  Place after(int64_t elements, bool is_second) const { return {at + elements, in_unit + elements, ahead, is_second}; }
};

template <class T>
void prefetch(const Span<T>& span, Place place, int64_t farther = 0) {
  if (!place.second || kLanes<T> * sizeof(T) >= 64 || std::is_same_v<T, Mixed>)
    span.prefetch(place.at + place.ahead + farther);
}

// A run of elements as pairs of whole vectors, then perhaps one more vector, and then perhaps part of one. Worked out
// once, it serves every plane of a block.
template <class A>
class Run {
 public:
  explicit Run(uint64_t n) : paired_(n - n % (2 * kLanes<A>)), whole_(n - n % kLanes<A>), last_lanes_(n % kLanes<A>) {}

  int64_t paired() const { return paired_; }

  // Each of these calls body(i, vectors, lanes).
  template <class Body>
  static void each_pair(int64_t begin, int64_t end, Body body) {
#pragma GCC unroll 1
    for (int64_t i = begin; i < end; i += 2 * kLanes<A>) body(i, std::integral_constant<int, 2>{}, Full{});
  }
  template <class Body>
  void each_unpaired(Body body) const {
    if (paired_ < whole_) body(paired_, std::integral_constant<int, 1>{}, Full{});
    if (last_lanes_) body(whole_, std::integral_constant<int, 1>{}, last_lanes_);
  }
  template <class Body>
  void each(Body body) const {
    each_pair(0, paired_, body), each_unpaired(body);
  }

 private:
  int64_t paired_, whole_, last_lanes_;
};

// body(k) for k from 0 to `count`, written out.
template <int count, class Body>
void unrolled(Body body) {
  [&]<int... k>(std::integer_sequence<int, k...>) { (body(k), ...); }(std::make_integer_sequence<int, count>{});
}

// Writes each of `count` values `size` times over. It may write up to a vector past the end.
template <class A>
void repeat_each(const A* values, int64_t count, int64_t size, A* out) {
  for (int64_t k = 0; k < count; ++k, out += size) {
    const Vec<A> value(values[k]);
    for (int64_t i = 0; i < size; i += kLanes<A>) value.store(out + i);
  }
}

// A column's coefficients, or its sums, stay in registers for this many rows.
constexpr int64_t kTileRows = 8;

// A block as rows and columns. Narrow rows that are adjacent join into longer ones, which fill their vectors:
//
//   c0 c1 c2 c0 c1 c2 c0 c1 c2 c0 c1 c2    rows = 2, width = 12, joined = 4
//   c0 c1 c2 c0 c1 c2 c0 c1 c2 c0 c1 c2
//   c0 c1 c2                               rest = 3
struct Columns {
  struct Tile {
    int64_t row, rows, width;
    // A column prefetches `lead` columns on or, where that passes the width, `beyond` elements on.
    int64_t lead, beyond;
  };

  int64_t first, in_unit, ahead, next, joined = 1, rows, width, stride, rest;

  explicit Columns(const Block& b) : first(b.first), in_unit(b.in_unit), ahead(b.ahead), next(b.next) {
    if (b.inner == 1 && b.stride == b.channels) {
      int64_t best = 16 / std::gcd<int64_t>(b.channels, 16);
      while (best * b.channels < 64) best *= 2;
      while (best > 1 && (best * b.channels > kSpreadWidth || b.rows < 16 * best)) best /= 2;
      joined = best;
    }
    rows = b.rows / joined, width = b.width() * joined, stride = b.stride * joined, rest = b.rows % joined * b.width();
  }

  // body(tile) for tiles of at most `height` rows. If they start at a later `row`, none has more rows than lie above
  // it.
  template <class Body>
  void each_tile(int64_t height, Body body, int64_t row = 0) const {
    const bool grows = row > 0;
    const int64_t columns_ahead = ahead / height, lead = std::min(columns_ahead, width);
    const int64_t rows_ahead = ceil_div(columns_ahead, width) * height;
    while (row < rows + (rest > 0)) {
      const int64_t count = std::clamp<int64_t>(rows - row, 1, grows ? std::min(row, height) : height);
      const int64_t down = row + rows_ahead < rows || width == stride ? rows_ahead * stride : next - row * stride;
      body(Tile{row, count, row < rows ? width : rest, lead, down + lead - width});
      row += count;
    }
  }

  // body(place, k) down the tile's rows, for vector k of `vectors` adjacent ones that start at column `i`.
  template <class A, int vectors, class Body>
  void down(const Tile& tile, int64_t i, Body body) const {
    Place place{first + tile.row * stride + i, in_unit + tile.row * width + i,
                i + tile.lead < width ? tile.lead : tile.beyond};
    // Unrolled, the rows' addresses would take more registers than there are.
#pragma GCC unroll 1
    for (int64_t row = 0; row < tile.rows; ++row, place.at += stride, place.in_unit += width)
      unrolled<vectors>([&](int k) { body(place.after(k * kLanes<A>, k), k); });
  }
};

// The coefficients of a block's channels, for each of its columns.
template <class A, int kinds>
class Spread {
 public:
  Spread(const Block& b, const Columns& columns, Table<A> table) : table_(table) {
    if (columns.width == b.channels) return;
    table_ = {memory_, kSpreadWidth + kLanes<A>};
    for (int kind = 0; kind < kinds; ++kind) {
      if (b.inner > 1) repeat_each(table[kind], b.channels, b.inner, table_[kind]);
      else
        for (int64_t at = 0; at < columns.width; at += b.channels)
          std::copy_n(table[kind], b.channels, table_[kind] + at);
    }
  }
  Table<A> table() const { return table_; }

 private:
  Table<A> table_;
  alignas(64) A memory_[kinds * (kSpreadWidth + kLanes<A>)];
};

template <int kinds, class A, class Lanes>
std::array<Vec<A>, kinds> of_columns(Table<A> table, int64_t column, Lanes lanes) {
  std::array<Vec<A>, kinds> coefficients;
  for (int kind = 0; kind < kinds; ++kind) coefficients[kind] = load(table[kind] + column, lanes);
  return coefficients;
}

template <int kinds, class A>
std::array<Vec<A>, kinds> of_channel(Table<A> table, int64_t channel) {
  std::array<Vec<A>, kinds> coefficients;
  for (int kind = 0; kind < kinds; ++kind) coefficients[kind] = Vec<A>(table[kind][channel]);
  return coefficients;
}

// `each_element`, for the row of adjacent planes that begins at `start`. Its vectors are aligned, and so one may hold
// the end of a plane and the start of the next. Only the first and the last can be partial.
template <int kinds, class A, class Body>
void along_planes(Place start, const Block& b, Table<A> table, Body body) {
  using V = Vec<A>;
  const int64_t width = b.width();
  int64_t i = 0, channel = 0, plane_end = b.inner;
  auto of = of_channel<kinds>(table, 0);
  auto across_planes = [&](int64_t lanes) {
    auto of_lanes = of;
    for (; plane_end < i + lanes; plane_end += b.inner) {
      of = of_channel<kinds>(table, ++channel);
      const V in_next = V::arange(0, 1) >= V(plane_end - i);
      unrolled<kinds>([&](int kind) { of_lanes[kind] = V::blendv(of_lanes[kind], of[kind], in_next); });
    }
    return of_lanes;
  };
  for (int64_t partial = std::min(-start.at & (kLanes<A> - 1), width); i < width; partial = width - i) {
    if (partial) body(start.after(i, false), partial, across_planes(partial)), i += partial;
    while (i + kLanes<A> <= width) {
      if (i == plane_end) of = of_channel<kinds>(table, ++channel), plane_end += b.inner;
#pragma GCC unroll 1
      for (; i + 2 * kLanes<A> <= plane_end; i += 2 * kLanes<A>)
        unrolled<2>([&](int k) { body(start.after(i + k * kLanes<A>, k), Full{}, of); });
      if (i == plane_end || i + kLanes<A> > width) continue;
      body(start.after(i, false), Full{}, across_planes(kLanes<A>)), i += kLanes<A>;
    }
  }
}

// body(place, lanes, coefficients) for each vector of a block. The coefficients are the first `kinds` rows of `table`,
// for the channel of each lane.
template <int kinds, class A, class Body>
void each_element(const Block b, Table<A> table, Body body) {
  if (b.as_columns) {
    const Columns columns(b);
    const Spread<A, kinds> spread(b, columns, table);
    table = spread.table();
    if (b.in_order) {
      for (int64_t row = 0; row <= columns.rows; ++row) {
        const Place start{b.first + row * columns.stride, b.in_unit + row * columns.width, b.ahead};
        each_vector<A>(row < columns.rows ? columns.width : columns.rest, [&](int64_t i, auto lanes) {
          body(start.after(i, false), lanes, of_columns<kinds>(table, i, lanes));
        });
      }
      return;
    }
    columns.each_tile(kTileRows, [&](const Columns::Tile& tile) {
      Run<A>(tile.width).each([&](int64_t i, auto vectors, auto lanes) {
        std::array<Vec<A>, kinds> of[vectors()];
        unrolled<vectors()>([&](int k) { of[k] = of_columns<kinds>(table, i + k * kLanes<A>, lanes); });
        columns.down<A, vectors()>(tile, i, [&](Place place, int k) { body(place, lanes, of[k]); });
      });
    });
    return;
  }
  // After a short row, the elements that come next in memory belong to another block.
  const bool skips = b.rows > 1 && b.width() < b.stride && b.width() <= 4 * b.ahead;
  const int64_t ahead = skips ? b.stride : b.ahead;
  for (int64_t row = 0; row < b.rows; ++row)
    along_planes<kinds>({b.first + row * b.stride, b.in_unit + row * b.width(), ahead}, b, table, body);
}

// The sum of the lanes of each of the two.
template <class A>
void store_totals(const Sums<A>& sums, A* a, A* b) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<A, float>) {  // each takes half of one vector
    __m512 both = _mm512_shuffle_f32x4(sums.a, sums.b, 0x44) + _mm512_shuffle_f32x4(sums.a, sums.b, 0xEE);
    both += _mm512_shuffle_f32x4(both, both, 0xB1);
    both += _mm512_permute_ps(both, 0x4E);
    both += _mm512_permute_ps(both, 0xB1);
    *a = both[0], *b = both[8];
    return;
  }
#endif
  *a = total(sums.a), *b = total(sums.b);
}

// `sum_channels`, for the elements from `begin` to `end` of each of a block's planes. The chains of adds restart after
// 16 vectors, so that the error grows slowly.
template <int kinds, class A, class Add>
void sum_planes(const Block b, int64_t begin, int64_t end, int64_t ahead, Table<A> table, Table<A> out, Add add) {
  constexpr int64_t kSegment = 32 * kLanes<A>;
  const Run<A> run(end - begin);
  Place top{b.first + begin, b.in_unit + begin, ahead};
  for (int64_t c = 0; c < b.channels; ++c, top = top.after(b.inner, false)) {
    const auto of = of_channel<kinds>(table, c);
    Sums<A> sums;
    Place plane = top;
    for (int64_t row = 0; row < b.rows; ++row, plane.at += b.stride, plane.in_unit += b.width()) {
      Sums<A> s[2];
      auto take = [&](int64_t i, auto vectors, auto lanes) {
        unrolled<vectors()>([&](int k) { add(s[k], plane.after(i + k * kLanes<A>, k), lanes, of); });
      };
      for (int64_t start = 0;; start += kSegment) {
        run.each_pair(start, std::min(start + kSegment, run.paired()), take);
        if (start + kSegment >= run.paired()) break;
        s[0] += s[1], sums += s[0], s[0] = s[1] = {};
      }
      run.each_unpaired(take);
      s[0] += s[1], sums += s[0];
    }
    store_totals(sums, out[0] + c, out[1] + c);
  }
}

template <int kinds, class A, class Add>
void sum_planes(const Block& b, Table<A> table, Table<A> out, Add add) {
  sum_planes<kinds>(b, 0, b.inner, b.reduce_ahead(), table, out, add);
}

// Rows 0 and 1 of `out` get, for each channel, the two sums that add(sums, place, lanes, coefficients) builds up.
template <int kinds, class A, class Add>
void sum_channels(const Block b, Table<A> table, Table<A> out, Add add) {
  if (!b.as_columns) return sum_planes<kinds>(b, table, out, add);
  const Columns columns(b);
  const Spread<A, kinds> spread(b, columns, table);
  table = spread.table();
  alignas(64) A memory[2 * kSpreadWidth];
  const Table<A> sums = columns.width == b.channels ? out : Table<A>(memory, kSpreadWidth);
  std::fill_n(sums[0], columns.width, 0), std::fill_n(sums[1], columns.width, 0);
  columns.each_tile(kTileRows, [&](const Columns::Tile& tile) {
    Run<A>(tile.width).each([&](int64_t i, auto vectors, auto lanes) {
      std::array<Vec<A>, kinds> of[vectors()];
      Sums<A> s[vectors()];
      unrolled<vectors()>([&](int k) { of[k] = of_columns<kinds>(table, i + k * kLanes<A>, lanes); });
      columns.down<A, vectors()>(tile, i, [&](Place place, int k) { add(s[k], place, lanes, of[k]); });
      unrolled<vectors()>([&](int k) {
        A *const first = sums[0] + i + k * kLanes<A>, *const second = sums[1] + i + k * kLanes<A>;
        store(first, load(first, lanes) + s[k].a, lanes), store(second, load(second, lanes) + s[k].b, lanes);
      });
    });
  });
  if (b.inner > 1) {
    const Block planes{0, 1, 0, b.channels, b.inner};
    sum_planes<0>(planes, table, out, [&](Sums<A>& s, Place place, auto lanes, const auto&) {
      s.a = s.a + load(sums[0] + place.at, lanes), s.b = s.b + load(sums[1] + place.at, lanes);
    });
  } else if (columns.joined > 1) {
    each_vector<A>(b.channels, [&](int64_t c, auto lanes) {
      for (int k : {0, 1}) store(out[k] + c, sum_partials(sums[k] + c, columns.joined, b.channels, lanes), lanes);
    });
  }
}

}  // namespace normops::cpu
