// What the row kernels share: groups of rows, their sums and statistics, and how their tensors are read and written.
#pragma once

#include <optional>

#include "pairs.h"
#include "tasks.h"

namespace normops::cpu {

// Rows that are evenly spaced in every tensor, and belong to one sample.
struct Group {
  int64_t first = 0, count = 0, run = 0, place = 0;  // the first row is number `place` of its run

  Group() = default;
  Group(const RowArguments& a, int64_t first, int64_t end, int64_t most) : first(first), place(first) {
    count = std::min(most, end - first);
    if (a.split) {
      run = first / a.split, place = first % a.split;
      count = std::min(count, a.split - place);
    }
    if (a.rows_per_sample) count = std::min(count, a.rows_per_sample - first % a.rows_per_sample);
  }
};

// Rows go in groups: their statistics share a vector, and their latencies hide behind each other.
constexpr int64_t kMostGroupRows = 32;
// The bytes that a kernel may keep in use, and expect to find in the first-level cache.
constexpr int64_t kCacheBytes = 44 * 1024;
// Where the weight has outgrown that cache, this many rows share each load of it.
constexpr int kBlockRows = kLanes<float> >= 16 ? 4 : 2;

// How far ahead a prefetch must run to hide main memory's latency. Much further, it only crowds the cache.
constexpr int64_t kPrefetchBytes = 3072;

template <class T>
constexpr int64_t kElementBytes = std::is_same_v<T, Mixed> ? sizeof(float) : sizeof(T);

inline int64_t element_bytes(DType dtype) { return dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2; }

// How many rows make a group of about this many bytes.
template <class T>
int64_t group_rows(const RowArguments& a, int64_t bytes) {
  const int64_t rows = std::clamp<int64_t>(bytes / (a.width * kElementBytes<T>), 1, kMostGroupRows);
  return rows > kLanes<T> ? rows / kLanes<T> * kLanes<T> : rows;
}

// A vector for each row of a group, whose lanes are yet to be combined.
template <class A>
class RowLanes {
 public:
  void keep(int64_t k, Vec<A> v) { v.store(lanes_[k]); }

  // Lane k of the result combines the lanes of row `first + k`. Combining neighbouring lanes of pairs of vectors, level
  // by level, gives each row the same order of operations wherever it lies in the group.
  template <class Combine = std::plus<>>
  Vec<A> combined(int64_t first, int64_t end, Combine combine = {}) const {
    auto level = [&](auto& self, int64_t k, auto size) -> Vec<A> {
      if constexpr (size == 1) {
        return Vec<A>::loadu(lanes_[k]);
      } else {
        const std::integral_constant<int, size / 2> half;
        const Vec<A> left = self(self, k, half);
        const auto [even, odd] = at::vec::deinterleave2(left, k + half < end ? self(self, k + half, half) : left);
        return combine(even, odd);
      }
    };
    return level(level, first, std::integral_constant<int, kLanes<A>>{});
  }

 private:
  alignas(64) A lanes_[kMostGroupRows][kLanes<A>];  // an array of vectors would be zeroed first
};

// n = (h - mean) * rstd + correction, from a rough mean and the means of (h - rough) and of its square.
// Adding that remainder makes the mean of constant data exact, and the correction keeps what the addition rounds away.
template <class A>
struct Normalizer {
  Vec<A> mean, rstd, correction;

  Normalizer(Vec<A> rough, Vec<A> remainder, Vec<A> mean_square, A eps)
      : mean(rough + remainder),
        rstd((at::vec::maximum(mean_square - remainder * remainder, Vec<A>(0)) + Vec<A>(eps)).rsqrt()),
        correction((mean - rough - remainder) * rstd) {}
};

// A group's rows of one tensor. Row k starts at index k * step.
template <class T>
struct Rows : Span<T> {
  int64_t step = 0;

  Rows() = default;
  Rows(const Matrix& m, const Group& g) : Span<T>(m, g.run * m.outer + g.place * m.row), step(m.row) {}
  explicit Rows(const Scratch<Compute<T>>& scratch)
      : Span<T>(Vector{scratch[0], sizeof(Compute<T>) == 4 ? DType::Float32 : DType::Float64}, 0),
        step(scratch.stride()) {}

  // Of a tensor that has one row for each sample, if the call has samples.
  static Rows by_sample(const RowArguments& a, const Matrix& m, const Group& g) {
    if (!a.rows_per_sample) return {m, g};
    Rows rows;
    static_cast<Span<T>&>(rows) = {m, g.first / a.rows_per_sample * m.outer};
    return rows;
  }

  // The rows from number k on.
  Rows from(int64_t k) const {
    Rows rows = *this;
    with_pointer(*this, [&](auto* p) { rows.data = p + k * step; });
    return rows;
  }

  template <class Lanes>
  Pair<Compute<T>> get(int64_t k, int64_t i, Lanes lanes) const {
    return with_pointer(*this, [&](auto* p) { return load_pair(p + k * step + i, lanes); });
  }
  template <class Lanes>
  Vec<T> get_folded(int64_t k, int64_t i, Lanes lanes) const {
    return with_pointer(*this, [&](auto* p) { return load_folded(p + k * step + i, lanes); });
  }
  template <class Lanes>
  void put(int64_t k, int64_t i, Pair<Compute<T>> x, Lanes lanes) const {
    with_pointer(*this, [&](auto* p) { store_pair(p + k * step + i, x, lanes); });
  }
  // The same, or past the cache if the tensor `streams`.
  template <class Lanes>
  void put(int64_t k, int64_t i, Pair<Compute<T>> x, Lanes lanes, bool streams) const {
    if (streams) with_pointer(*this, [&](auto* p) { stream_pair(p + k * step + i, x, lanes); });
    else put(k, i, x, lanes);
  }
  // Prefetches a pair. The address may lie past the end, where pointer arithmetic is undefined.
  void expect(int64_t k, int64_t i, int64_t bytes_beyond = 0) const {
    with_pointer(*this, [&](auto* p) {
      const uintptr_t row = reinterpret_cast<uintptr_t>(p) + k * step * sizeof(*p);
      for (size_t line = 0; line < kPairLanes<T> * sizeof(*p); line += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(row + i * sizeof(*p) + bytes_beyond + line));
      }
    });
  }
  // The same for a pair that a loop over these rows will reach once main memory has answered.
  void expect_beyond(int64_t k, int64_t i) const { expect(k, i, kPrefetchBytes); }
};

// Whether a thread that takes this many rows should write its results past the cache. It should once its tensors
// outgrow a core's usual share of the last level, since the results would not stay there. Only whole lines gain by it,
// and the sum does not, since the norm reads it again.
inline bool streams(const RowArguments& a, int64_t rows) {
  int64_t bytes = 0;
  uintptr_t offsets = 0;
  for (const Matrix* m : {&a.input, &a.residual, &a.sum, &a.gate, &a.d_output, &a.d_sum, &a.unscaled}) {
    if (m->data) bytes += element_bytes(m->dtype);
  }
  for (const Matrix* m : {&a.output, &a.d_input, &a.d_residual, &a.d_gate}) {
    if (!m->data) continue;
    bytes += element_bytes(m->dtype);
    offsets |= reinterpret_cast<uintptr_t>(m->data) | (m->outer | m->row | a.width) * element_bytes(m->dtype);
  }
  return kCanStream && !a.quantized.data && offsets % 64 == 0 && rows * a.width * bytes >= kCoreShareBytes;
}

// How a loop over rows of so many `pairs` (see sum_pairs) holds its tensors. Where each row is a loop of its own, it
// reads their addresses afresh for each row: kept in registers, they would crowd out that loop's vectors.
template <class T, int pairs>
using HeldRows = std::conditional_t<pairs == 0, const Rows<T>&, const Rows<T>>;

// Whether a set of passes, with one bit for each, holds more than one.
constexpr bool overlap(int passes) { return passes & (passes - 1); }

}  // namespace normops::cpu
