// How BatchNorm and GroupNorm divide their work. Both reduce, merge and apply.
//
// The input is dense [samples, outer, channels, inner]. BatchNorm has one sample, and channels-last is inner = 1.
// A unit is some adjacent channels of one sample, and needs no statistic of any other. It is cut into blocks, which
// are reduced one by one. Their results merge into a few coefficients for each channel, and those are applied to the
// blocks. A block is walked as planes, with one channel in a vector, or as columns, with several.
#pragma once

#include <numeric>
#include <vector>

#include "tasks.h"

namespace normops::cpu {

struct Shape {
  int64_t samples, outer, channels, inner;
  int64_t element_bytes;
};

struct Unit {
  int64_t sample, first_channel, channels;
};

// `rows` runs of [channels, inner] elements. The first starts at the offset `first`, and they lie `stride` apart.
struct Block {
  int64_t first, rows, stride, channels, inner;
  bool as_columns;   // whether a vector's lanes hold several channels
  bool in_order;     // whether its columns wait for memory, which is fastest when it is walked in order
  float cache_load;  // how much of the last-level cache each of the call's full-size tensors would fill
  int64_t channel;   // its first one, counted from the start of the unit
  int64_t slot;      // the blocks of a unit that share a channel differ in this
  int64_t in_unit;   // where it starts in a dense copy of its unit
  int64_t ahead;     // how far on, in the order of the walk, to prefetch
  int64_t next;      // how far on in memory the block starts that is reduced after it
  int64_t upcoming;  // how much farther on the apply prefetches its inputs, which lie in the cache already

  int64_t width() const { return channels * inner; }
  int64_t count() const { return rows * inner; }  // of each channel's elements

  // How far on in memory a reduce of planes prefetches. It walks down the rows of one channel after another.
  int64_t reduce_ahead() const {
    if (inner >= 2 * ahead || (rows == 1 && next == width())) return ahead;
    return channels == 1 && rows >= 8 ? ceil_div(ahead, inner) * stride : next;
  }
};

// A prefetch that runs fewer bytes ahead does not hide main memory's latency, and one that runs more crowds the cache.
constexpr int64_t kAheadBytes = 4096;
// The last-level cache is taken to hold at least this much, however few threads use it.
constexpr int64_t kLeastCacheBytes = 24 << 20;
// A block of columns that needs a coefficient spread over several of them is at most this wide.
constexpr int64_t kSpreadWidth = 1024;
// A block of planes has about this many elements, so that a second pass finds it in the cache.
constexpr int64_t kBlockElements = 16384;
// And it has at most this many channels, unless they are one group.
constexpr int64_t kBlockChannels = 64;

class Cut {
 public:
  // Each unit has `step` channels, but for the last of a sample. No block depends on the number of samples.
  Cut(const Shape& shape, int64_t step, bool as_columns)
      : shape_(shape), step_(std::min(step, shape.channels)), as_columns_(as_columns) {
    const int64_t width = step_ * shape.inner;
    if (as_columns) {
      // A block's rows are added in chains, so they are limited. Too few would not pay for their partial results.
      const int64_t longest = std::max<int64_t>(1024, 4 * kBlockElements / width);
      outer_parts_ = std::min(chunk_count(shape.outer, width, longest, units_per_sample()), ceil_div(shape.outer, 32));
    } else if (shape.inner >= 2 * kBlockElements) {
      outer_parts_ = shape.outer, channel_parts_ = step_, inner_parts_ = shape.inner / kBlockElements;
    } else if (width >= 2 * kBlockElements) {
      outer_parts_ = shape.outer, channel_parts_ = std::min(step_, width / kBlockElements);
    } else {
      outer_parts_ = std::min(shape.outer, shape.outer * width / kBlockElements);
    }
    outer_parts_ = std::max<int64_t>(outer_parts_, 1);
    // A tensor this large may come from main memory, which is fastest when it is read and written at the same time. So
    // while one unit is applied, the next is fetched.
    const int64_t unit_bytes = unit_elements() * shape.element_bytes;
    from_memory_ = !as_columns && units_per_sample() > 1 && units() * unit_bytes >= 1 << 20 && unit_bytes <= 4 << 20;
    // Whole rows of a wide type, and more of them than the nearest caches hold.
    in_order_ = as_columns && units_per_sample() == 1 && shape.element_bytes > 2 && unit_bytes >= 2 << 20;
    cache_load_ = float(units() * unit_bytes) / std::max(kLeastCacheBytes, at::get_num_threads() * kCoreShareBytes);
  }

  int64_t step() const { return step_; }
  bool as_columns() const { return as_columns_; }
  int64_t units() const { return shape_.samples * units_per_sample(); }
  int64_t unit_elements() const { return shape_.outer * step_ * shape_.inner; }
  int64_t element_bytes() const { return shape_.element_bytes; }
  int64_t blocks() const { return outer_parts_ * channel_parts_ * inner_parts_; }  // in a unit
  int64_t slots() const { return outer_parts_ * inner_parts_; }

  Unit unit(int64_t index) const {
    const int64_t first = index % units_per_sample() * step_;
    return {index / units_per_sample(), first, std::min(step_, shape_.channels - first)};
  }

  // The blocks of a unit are numbered in memory order.
  Block block(const Unit& unit, int64_t index) const {
    const int64_t stride = shape_.channels * shape_.inner, width = unit.channels * shape_.inner;
    const int64_t origin = unit.sample * shape_.outer * stride + unit.first_channel * shape_.inner;
    const int64_t to_next_unit = width == stride ? shape_.outer * stride : width;
    Block b{origin, shape_.outer, stride, unit.channels, shape_.inner, as_columns_, in_order_, cache_load_};
    b.ahead = (in_order_ ? 2 : 1) * kAheadBytes / shape_.element_bytes, b.next = to_next_unit;
    if (from_memory_) b.upcoming = to_next_unit - b.ahead;
    if (blocks() == 1) return b;
    const int64_t inner_part = index % inner_parts_, channel_part = index / inner_parts_ % channel_parts_;
    const int64_t outer_part = index / inner_parts_ / channel_parts_;
    const auto [row, rows] = part(outer_part, outer_parts_, shape_.outer, 1);
    const auto [channel, channels] = part(channel_part, channel_parts_, unit.channels, 1);
    const auto [start, inner] = part(inner_part, inner_parts_, shape_.inner, 64);  // on a byte of ReLU's mask
    const int64_t column = channel * shape_.inner + start, offset = row * stride + column;
    b.first += offset, b.rows = rows, b.channels = channels, b.inner = inner, b.channel = channel;
    b.slot = outer_part * inner_parts_ + inner_part, b.in_unit = row * width + column;
    if (column + b.width() < width) b.next = b.width();
    else b.next = (row + rows < shape_.outer ? (row + rows) * stride : to_next_unit) - offset;
    return b;
  }

 private:
  int64_t units_per_sample() const { return ceil_div(shape_.channels, step_); }

  // The start and the size of one of `parts` nearly equal parts of `count`. Each starts on a multiple of `multiple`.
  static std::pair<int64_t, int64_t> part(int64_t index, int64_t parts, int64_t count, int64_t multiple) {
    if (parts == 1) return {0, count};
    const int64_t start = chunk_start(index, parts, count / multiple) * multiple;
    return {start, (index + 1 == parts ? count : chunk_start(index + 1, parts, count / multiple) * multiple) - start};
  }

  Shape shape_;
  int64_t step_;
  bool as_columns_, from_memory_, in_order_;
  float cache_load_;
  int64_t outer_parts_ = 1, channel_parts_ = 1, inner_parts_ = 1;
};

// What an element costs with this activation, relative to one with none.
constexpr int64_t cost_of(Activation activation) {
  return activation == Activation::Gelu ? 3 : activation == Activation::Silu ? 2 : 1;
}

// Which steps a call needs, and what its elements cost.
struct Work {
  bool reduces, applies;
  int64_t cost;
};

// Threads that share a unit are woken twice, and pass their partial results between their caches. One thread does a
// plain norm of this many bytes in that time.
constexpr int64_t kSharingBytes = 400 * 1024;

// Runs each unit through a `Steps`, which is made from `arguments`, holds the scratch of one unit at a time, and has
//
//   start(unit)   reduce(block, index) for each block   merge()   apply(block) for each block
//
// The results do not depend on which thread runs what.
template <class Steps, class... Arguments>
void run_steps(const Cut& cut, Work work, const Arguments&... arguments) {
  const int64_t units = cut.units(), blocks = cut.blocks(), elements = cut.unit_elements() * work.cost;
  const int64_t threads = std::clamp<int64_t>(units * elements / kGrain, 1, at::get_num_threads());
  int64_t shared = blocks > 1 && units < 8 * threads ? units % threads : 0;
  if (work.reduces && shared * elements * cut.element_bytes() < kSharingBytes) shared = 0;
  const int64_t whole = units - shared;

  // A thread that has a whole unit applies it while it is in the cache. A unit of columns may not fit, so its last
  // blocks go first.
  if (whole) {
    parallel(whole, elements, [&](int64_t begin, int64_t end) {
      Steps steps(cut, work, arguments...);
      for (int64_t index = begin; index < end; ++index) {
        const Unit unit = cut.unit(index);
        steps.start(unit);
        for (int64_t k = 0; work.reduces && k < blocks; ++k) steps.reduce(cut.block(unit, k), k);
        steps.merge();
        for (int64_t k = 0; work.applies && k < blocks; ++k)
          steps.apply(cut.block(unit, work.reduces && cut.as_columns() ? blocks - 1 - k : k));
      }
    });
  }
  if (!shared) return;

  // The units that would leave some threads idle are shared among them all.
  std::vector<Steps> steps;
  steps.reserve(shared);
  for (int64_t index = whole; index < units; ++index)
    steps.emplace_back(cut, work, arguments...).start(cut.unit(index));
  auto block = [&](int64_t task) { return cut.block(cut.unit(whole + task / blocks), task % blocks); };
  if (work.reduces) {
    parallel(shared * blocks, ceil_div(elements, blocks), [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) steps[task / blocks].reduce(block(task), task % blocks);
    });
  }
  parallel(shared, cut.slots() * cut.step(), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) steps[index].merge();
  });
  if (work.applies) {
    parallel(shared * blocks, ceil_div(elements, blocks), [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k) {
        const int64_t task = work.reduces ? begin + end - 1 - k : k;
        steps[task / blocks].apply(block(task));
      }
    });
  }
}

// BatchNorm's units.
template <class T>
Cut channel_cut(const ChannelArguments& a, bool reduces) {
  if (a.inner == 0) return {{1, 0, a.channels, 1, sizeof(T)}, a.channels, true};
  const Shape shape{1, a.outer, a.channels, a.inner, sizeof(T)};
  if (a.inner == 1) {
    // Threads split few, wide rows by columns. Any narrower, and each would prefetch the cache lines of another.
    constexpr int64_t kWide = 512;
    const int64_t parts = a.outer <= kWide ? std::clamp<int64_t>(a.channels / kWide, 1, at::get_num_threads()) : 1;
    return {shape, ceil_div(a.channels, 64 * parts) * 64, true};
  }
  // Planes of a few vectors are all loop overhead and masked lanes. Folded, as columns of [outer, channels * inner],
  // they are neither, if the batch is large enough to pay for spreading the coefficients over the columns.
  if (a.inner <= std::min(kSpreadWidth / 2, 16 * a.outer)) {
    const int64_t most = std::min(kSpreadWidth / a.inner, kBlockChannels);
    const int64_t whole_vectors = 16 / std::gcd<int64_t>(a.inner, 16);
    return {shape, most >= whole_vectors ? most / whole_vectors * whole_vectors : most, true};
  }
  if (!reduces) return {shape, a.channels, false};
  // Small planes go side by side, so that a visit to memory reads a page or so.
  const int64_t width = std::max<int64_t>(1024, kBlockElements / 2 / std::max<int64_t>(a.outer, 1));
  return {shape, std::clamp<int64_t>(width / a.inner, 1, kBlockChannels), false};
}

}  // namespace normops::cpu
