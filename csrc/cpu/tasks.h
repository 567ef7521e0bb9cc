// What every CPU kernel needs around its loops: threads, scratch memory, the choice of type, and an error boundary.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "simd.h"

// The kernels are compiled without OpenMP, so at::parallel_for would run on one thread. Use `parallel`, below.
#pragma GCC poison parallel_for parallel_reduce

namespace normops::cpu {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Waking a thread costs about as much as normalising this many elements.
constexpr int64_t kGrain = 16384;

// A prefetch that runs fewer elements ahead than this does not hide main memory's latency.
constexpr int64_t kAhead = 2048;

// A core's usual share of the last-level cache.
constexpr int64_t kCoreShareBytes = 3 << 20;

// body(begin, end) on torch's threads, each with at least `grain` of the `count` items. The loop is the one compiled
// into torch, so it uses torch's OpenMP runtime, whichever compiler builds this. An exception reaches the caller.
template <class Body>
void on_threads(int64_t count, int64_t grain, const Body& body) {
  struct Task {
    const Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } task{body};
  const ParallelFunc run = [](int64_t begin, int64_t end, void* context) {
    Task& task = *static_cast<Task*>(context);
    try {
      task.body(begin, end);
    } catch (...) {
      if (!task.failed.exchange(true)) task.error = std::current_exception();
    }
  };
  if (torch_parallel_for(0, count, grain, run, &task)) throw std::runtime_error("torch could not start its threads");
  if (task.error) std::rethrow_exception(task.error);
}

// body(begin, end) over `count` items of `elements` each.
template <class Body>
void parallel(int64_t count, int64_t elements, const Body& body) {
  if (count * elements < 2 * kGrain) return body(0, count);
  on_threads(count, ceil_div(kGrain, elements), body);
}

// Into how many chunks to cut `count` items, when each chunk leaves partial sums: enough for the threads that the
// work deserves, and for no chunk to add more than `longest` items in a chain. `others` such cuts run side by side.
inline int64_t chunk_count(int64_t count, int64_t elements, int64_t longest, int64_t others = 1) {
  const int64_t useful = std::clamp<int64_t>(count * elements * others / kGrain, 1, at::get_num_threads());
  const int64_t threads = ceil_div(useful, others);
  return std::clamp<int64_t>(ceil_div(ceil_div(count, longest), threads) * threads, 1, std::max<int64_t>(count, 1));
}

// Where chunk `index` starts. Sizes differ by one at most.
inline int64_t chunk_start(int64_t index, int64_t chunks, int64_t count) {
  return index * (count / chunks) + std::min(index, count % chunks);
}

// Uninitialised rows that start on cache lines.
template <class A>
class Scratch {
 public:
  Scratch(int64_t rows, int64_t width)
      : stride_(ceil_div(width, kLine) * kLine), memory_(new A[rows * stride_ + kLine]) {
    const auto address = reinterpret_cast<uintptr_t>(memory_.get());
    first_ = memory_.get() + (-address % 64) / sizeof(A);
  }
  A* operator[](int64_t row) const { return first_ + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  static constexpr int64_t kLine = 64 / sizeof(A);
  int64_t stride_;
  std::unique_ptr<A[]> memory_;
  A* first_;
};

// The sum of `count` vectors that lie `stride` apart, in two levels so that the error stays small.
template <class A, class Lanes>
Vec<A> sum_partials(const A* first, int64_t count, int64_t stride, Lanes lanes) {
  Vec<A> sum(0);
  for (int64_t start = 0; start < count; start += 32) {
    Vec<A> part(0);
    for (int64_t k = start; k < std::min(count, start + 32); ++k) part = part + load(first + k * stride, lanes);
    sum = sum + part;
  }
  return sum;
}

// A library holds the kernels for one dtype of input, which the build names. See backends/build.py.
constexpr DType kInputType = DType::NORMOPS_INPUT_TYPE;

// body(T{}) for the storage type of the input, whose dtype this is. Only that type's loops are compiled.
template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype != kInputType) throw std::invalid_argument("this library's kernels take input of another dtype");
  if constexpr (kInputType == DType::Float32) body(float{});
  else if constexpr (kInputType == DType::BFloat16) body(BFloat16{});
  else if constexpr (kInputType == DType::Float16) body(Half{});
  else body(double{});
}

template <class Body>
const char* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

// Defines the exported kernel `name`, whose body follows and reads `a`.
#define NORMOPS_CPU_KERNEL(name, Arguments)                                       \
  static void name##_body(const Arguments& a);                                    \
  NORMOPS_EXPORT const char* normops_host_##name(const void* words, void*, int) { \
    const auto& a = *static_cast<const Arguments*>(words);                        \
    if (const char* refusal = refuse_input(a.input.dtype)) return refusal;        \
    return guarded([&] { name##_body(a); });                                      \
  }                                                                               \
  static void name##_body(const Arguments& a)

}  // namespace normops::cpu
