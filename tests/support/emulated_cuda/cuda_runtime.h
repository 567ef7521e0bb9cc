// Enough of CUDA to run csrc/cuda/ on the CPU. The threads of a block are coroutines that switch at shuffles and
// barriers, so a missing barrier shows as a wrong result, and a divergent one as an error.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDeadlock };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 threadIdx, blockIdx, blockDim;

struct cudaFuncAttributes {};

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorDeadlock ? "some threads never reached a barrier or shuffle" : "invalid configuration";
}

namespace emulation {

constexpr int kThreads = 512, kStack = 1 << 16;

struct Barrier {
  int arrived = 0, generation = 0;
};

// A thread starts from a ucontext, and switches by jumps after that, since swapcontext makes a system call.
inline jmp_buf scheduler, places[kThreads];
inline Barrier block, warps[kThreads / 32];
inline double lanes[kThreads];
inline bool done[kThreads], started;
inline int current;
inline int64_t progress;
inline std::function<void()> body;
inline std::mutex mutex;

inline __attribute__((noinline)) void swap(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void wait(Barrier& barrier, int threads) {
  const int generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.generation;
  while (barrier.generation == generation) swap(places[current], scheduler);
}

inline void serve() {
  for (;;) {
    swap(places[current], scheduler);
    body(), done[current] = true, ++progress;
  }
}

inline void start_threads() {
  static const std::unique_ptr<char[]> stacks(new char[size_t(kThreads) * kStack]);
  for (current = 0; current < kThreads; ++current) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks.get() + size_t(current) * kStack, 0, kStack};
    makecontext(&context, serve, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

inline bool run_block(int threads) {
  for (int thread = 0; thread < threads; ++thread) done[thread] = false, warps[thread / 32] = block = {};
  for (int left = threads; left;) {
    const int64_t before = progress;
    // Each warp runs as far ahead as it can, which is what exposes a missing barrier.
    for (int warp = 0; warp < threads / 32; ++warp) {
      for (int64_t seen = -1; seen != progress;) {
        seen = progress;
        for (current = 32 * warp; current < 32 * warp + 32; ++current) {
          if (done[current]) continue;
          threadIdx = dim3(current % blockDim.x, current / blockDim.x);
          swap(scheduler, places[current]);
          left -= done[current];
        }
      }
    }
    if (progress == before) return false;
  }
  return true;
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::block, blockDim.x * blockDim.y); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int offset) {
  using namespace emulation;
  lanes[current] = value;
  wait(warps[current / 32], 32);
  const T other = lanes[current ^ offset];
  wait(warps[current / 32], 32);
  return other;
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments), const Arguments& a) {
  const std::lock_guard lock(emulation::mutex);
  const int threads = config->blockDim.x * config->blockDim.y;
  if (threads % 32 || threads > emulation::kThreads || !config->gridDim.x) return cudaErrorInvalidConfiguration;
  if (!emulation::started) emulation::start_threads(), emulation::started = true;
  emulation::body = [&] { kernel(a); };
  blockDim = config->blockDim;
  for (unsigned block = 0; block < config->gridDim.x; ++block) {
    blockIdx = dim3(block);
    if (!emulation::run_block(threads)) return emulation::started = false, cudaErrorDeadlock;
  }
  return cudaSuccess;
}
