// What the CUDA kernels share: 16-byte loads of any dtype, fixed-order reductions, and a checked launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "../abi.h"

#define NORMOPS_DEVICE __device__ __forceinline__
#define NORMOPS_UNROLL _Pragma("unroll")

namespace normops::cuda {

// As a storage type: any of the three that compute in float, told apart at run time.
struct Mixed {};

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T>
using AnyLike = std::conditional_t<std::is_same_v<T, double>, double, Mixed>;

// N neighbouring elements. A pack is loaded and stored whole, so its address is a multiple of its size, or of 16.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T v[N];

  NORMOPS_DEVICE T& operator[](int i) { return v[i]; }
  NORMOPS_DEVICE const T& operator[](int i) const { return v[i]; }
};

// The same bytes as built-in types, which the compiler moves in one instruction for every 16.
template <int bytes>
using Raw =
    std::conditional_t<bytes >= 16, Pack<uint4, (bytes + 15) / 16>,
                       std::conditional_t<bytes == 8, uint64_t, std::conditional_t<bytes == 4, uint32_t, uint16_t>>>;

template <class T, int N, class Tensor>
NORMOPS_DEVICE Pack<Compute<T>, N> load(const Tensor& tensor, int64_t at) {
  if constexpr (std::is_same_v<T, Mixed>) {
    if (tensor.dtype == DType::Float32) return load<float, N>(tensor, at);
    return tensor.dtype == DType::BFloat16 ? load<__nv_bfloat16, N>(tensor, at) : load<__half, N>(tensor, at);
  } else {
    const auto raw = *reinterpret_cast<const Raw<sizeof(T) * N>*>(static_cast<const T*>(tensor.data) + at);
    Pack<T, N> stored;
    memcpy(&stored, &raw, sizeof raw);
    Pack<Compute<T>, N> values;
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) values[i] = Compute<T>(stored[i]);
    return values;
  }
}

template <class T, int N, class Tensor>
NORMOPS_DEVICE void store(const Tensor& tensor, int64_t at, const Pack<Compute<T>, N>& values) {
  if constexpr (std::is_same_v<T, Mixed>) {
    if (tensor.dtype == DType::Float32) store<float, N>(tensor, at, values);
    else if (tensor.dtype == DType::BFloat16) store<__nv_bfloat16, N>(tensor, at, values);
    else store<__half, N>(tensor, at, values);
  } else {
    Pack<T, N> stored;
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) stored[i] = T(values[i]);
    Raw<sizeof(T) * N> raw;
    memcpy(&raw, &stored, sizeof raw);
    *reinterpret_cast<decltype(raw)*>(static_cast<T*>(tensor.data) + at) = raw;
  }
}

// One element of a tensor that may be absent, of any dtype that goes with A.
template <class A>
NORMOPS_DEVICE A get(const Vector& vector, int64_t at, A absent = 0) {
  return vector.data ? load<AnyLike<A>, 1>(vector, at)[0] : absent;
}

template <class A>
NORMOPS_DEVICE void put(const Vector& vector, int64_t at, A value) {
  if (vector.data) store<AnyLike<A>, 1>(vector, at, {{value}});
}

template <class A>
NORMOPS_DEVICE A rounded(A value, DType dtype) {
  if (dtype == DType::BFloat16) return float(__nv_bfloat16(float(value)));
  if (dtype == DType::Float16) return float(__half(float(value)));
  return dtype == DType::Float32 ? A(float(value)) : value;
}

// Blocks are threads_x by threads_y, both powers of two. Every thread of a block must call these two.
constexpr int kWarp = 32, kMostThreads = 512;

// Replaces each of N values by its sum along x.
template <class A, int N>
NORMOPS_DEVICE void sum_along_x(Pack<A, N>& values) {
  __shared__ A partial[N][kMostThreads / kWarp];
  for (int offset = (blockDim.x < kWarp ? blockDim.x : kWarp) / 2; offset; offset /= 2) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(~0u, values[i], offset);
  }
  if (blockDim.x <= kWarp) return;
  const int warps = blockDim.x / kWarp, first = threadIdx.y * warps;
  if (threadIdx.x % kWarp == 0) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) partial[i][first + threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();
  NORMOPS_UNROLL for (int i = 0; i < N; ++i) values[i] = partial[i][first + threadIdx.x % warps];
  for (int offset = warps / 2; offset; offset /= 2) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(~0u, values[i], offset);
  }
  __syncthreads();
}

// Replaces each of N values by its sum along y.
template <class A, int N>
NORMOPS_DEVICE void sum_along_y(Pack<A, N>& values) {
  __shared__ A partial[N][kMostThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  for (int offset = kWarp / 2; offset >= int(blockDim.x); offset /= 2) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(~0u, values[i], offset);
  }
  const int step = blockDim.x < kWarp ? kWarp : blockDim.x;
  if (step == threads) return;
  NORMOPS_UNROLL for (int i = 0; i < N; ++i) partial[i][thread] = values[i], values[i] = 0;
  __syncthreads();
  for (int other = threadIdx.x; other < threads; other += step) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) values[i] += partial[i][other];
  }
  __syncthreads();
}

template <class A>
NORMOPS_DEVICE A sum_along_y(A value) {
  Pack<A, 1> values{{value}};
  sum_along_y(values);
  return values[0];
}

template <int N>
using Size = std::integral_constant<int, N>;

// body(T{}, Size<N>{}): the storage type, and how many of them a thread moves at once (16 bytes, if `packed`).
template <class Body>
cudaError_t with_type(DType dtype, bool packed, Body body) {
  auto sized = [&](auto type) { return packed ? body(type, Size<16 / sizeof type>{}) : body(type, Size<1>{}); };
  if (dtype == DType::Float32) return sized(float{});
  if (dtype == DType::BFloat16) return sized(__nv_bfloat16{});
  return dtype == DType::Float16 ? sized(__half{}) : sized(double{});
}

template <class Arguments>
cudaError_t launch(void (*kernel)(Arguments), int64_t blocks, const Arguments& a, void* stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks), config.blockDim = dim3(a.threads_x, a.threads_y);
  config.stream = static_cast<cudaStream_t>(stream);
  return cudaLaunchKernelEx(&config, kernel, a);
}

inline const char* message(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

// Defines the exported kernel `name`, whose body follows: it launches on `stream`, and returns the status.
// The caller holds torch's device guard, which restores the current device; this library's runtime is told as well.
#define NORMOPS_CUDA_KERNEL(name, Arguments)                                                    \
  static cudaError_t name##_body(const Arguments& a, void* stream);                             \
  NORMOPS_EXPORT const char* normops_cuda_##name(const void* words, void* stream, int device) { \
    const auto& a = *static_cast<const Arguments*>(words);                                      \
    if (const char* refusal = refuse_input(a.input.dtype)) return refusal;                      \
    cudaError_t status = cudaSetDevice(device);                                                 \
    if (status == cudaSuccess) status = name##_body(a, stream);                                 \
    return message(status);                                                                     \
  }                                                                                             \
  static cudaError_t name##_body(const Arguments& a, void* stream)

}  // namespace normops::cuda
