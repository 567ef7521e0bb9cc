// Vectors of the compute type, loaded from and stored to any storage type, and loops over them.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <type_traits>

#include "../abi.h"

// The kernels are nests of small lambdas. Flattened, their captures live in registers.
#define NORMOPS_FLAT __attribute__((flatten, noinline))

namespace normops::cpu {

using c10::BFloat16;
using c10::Half;

// As a storage type: any of the three that compute in float, told apart at run time.
struct Mixed {};

template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T>
using Vec = at::vec::Vectorized<Compute<T>>;
template <class T>
constexpr int64_t kLanes = Vec<T>::size();
// The storage type of a tensor that may have any dtype that goes with T.
template <class T>
using AnyLike = std::conditional_t<std::is_same_v<T, double>, double, Mixed>;

// How many lanes of a vector hold data: all of them, or an int64_t count. The others load as zero.
struct Full {};

template <class V>
V only(V v, Full) {
  return v;
}
template <class V>
V only(V v, int64_t lanes) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_mov_ps((1u << lanes) - 1, v);
#endif
  return v & (V::arange(0, 1) < V(lanes));
}

#if defined(CPU_CAPABILITY_AVX512)
// The 16 bfloat16 values from number `first` on, as floats. One shuffle puts each in the upper half of its lane.
template <int first>
Vec<float> widen_bfloat16(__m512i bits) {
  const __v16si sources = (__v16si{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first) << 16;
  return _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)sources, bits));
}
#endif

template <class T, class Lanes>
Vec<T> load(const T* p, Lanes lanes) {
  constexpr bool full = std::is_same_v<Lanes, Full>;
  if constexpr (sizeof(T) > 2) {
    if constexpr (full) return Vec<T>::loadu(p);
    else return Vec<T>::loadu(p, lanes);
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    __m256i bits;
    if constexpr (full) bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
    else bits = _mm256_maskz_loadu_epi16((1u << lanes) - 1, p);
    if constexpr (std::is_same_v<T, Half>) return _mm512_cvtph_ps(bits);
    else return widen_bfloat16<0>(_mm512_castsi256_si512(bits));
#else
    Vec<T> v;
    if constexpr (full) at::vec::load_to_float(p, v);
    else v = std::get<0>(at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(p, lanes)));
    return v;
#endif
  }
}

#if defined(CPU_CAPABILITY_AVX512)
// at::vec narrows two vectors at a time, and rounds to bfloat16 in software.
template <class T>
__m256i narrowed(Vec<float> v) {
  if constexpr (std::is_same_v<T, Half>) return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#if defined(__AVX512BF16__)
  else return (__m256i)_mm512_cvtneps_pbh(v);
#else
  else return at::vec::cvtfp32_bf16(v);
#endif
}
#endif

template <class T, class Lanes>
void store(T* p, Vec<T> v, Lanes lanes) {
  int64_t count = kLanes<T>;
  if constexpr (!std::is_same_v<Lanes, Full>) count = lanes;
  if constexpr (sizeof(T) > 2) {
    v.store(p, count);
  } else {
#if defined(CPU_CAPABILITY_AVX512)
    _mm256_mask_storeu_epi16(p, (1u << count) - 1, narrowed<T>(v));
#else
    T narrow[2 * kLanes<T>];
    at::vec::convert_from_float<T>(v, v).store(narrow);
    std::copy_n(narrow, count, p);
#endif
  }
}

// A streamed store goes past the cache, which saves reading its line first. Its address is aligned to its size.
// Other threads see it only after finish_streaming.
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
constexpr bool kCanStream = true;
#if defined(CPU_CAPABILITY_AVX512)
inline void stream_bits(void* p, __m512i bits) { _mm512_stream_si512(static_cast<__m512i*>(p), bits); }
#else
inline void stream_bits(void* p, __m256i bits) { _mm256_stream_si256(static_cast<__m256i*>(p), bits); }
#endif

template <class T>
void stream(T* p, Vec<T> v) {
  if constexpr (sizeof(T) > 2) stream_bits(p, at::vec::cast<at::vec::int_same_size_t<T>>(v));
#if defined(CPU_CAPABILITY_AVX512)
  else _mm256_stream_si256(reinterpret_cast<__m256i*>(p), narrowed<T>(v));
#else
  else _mm_stream_si128(reinterpret_cast<__m128i*>(p), _mm256_castsi256_si128(at::vec::convert_from_float<T>(v, v)));
#endif
}

inline void finish_streaming() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;

template <class T>
void stream(T* p, Vec<T> v) {
  store(p, v, Full{});
}

inline void finish_streaming() {}
#endif

// A run of elements.
template <class T>
struct Span {
  T* data = nullptr;

  Span() = default;
  Span(T* data) : data(data) {}
  template <class Tensor>
  Span(const Tensor& tensor, int64_t offset) : data(tensor.data ? static_cast<T*>(tensor.data) + offset : nullptr) {}

  explicit operator bool() const { return data; }
  template <class Lanes>
  Vec<T> load(int64_t i, Lanes lanes) const {
    return cpu::load(data + i, lanes);
  }
  template <class Lanes>
  void store(int64_t i, Vec<T> v, Lanes lanes) const {
    cpu::store(data + i, v, lanes);
  }
  // The address may lie past the end, where a prefetch is harmless and pointer arithmetic is undefined.
  void prefetch(int64_t i) const {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + i * sizeof(T)));
  }
};

template <>
struct Span<Mixed> {
  void* data = nullptr;
  DType dtype = DType::None;

  Span() = default;
  template <class Tensor>
  Span(const Tensor& tensor, int64_t offset) : dtype(tensor.dtype) {
    if (tensor.data) data = static_cast<char*>(tensor.data) + offset * (dtype == DType::Float32 ? 4 : 2);
  }

  explicit operator bool() const { return data; }
  template <class Lanes>
  Vec<float> load(int64_t i, Lanes lanes) const {
    if (dtype == DType::Float32) return cpu::load(static_cast<float*>(data) + i, lanes);
    if (dtype == DType::BFloat16) return cpu::load(static_cast<BFloat16*>(data) + i, lanes);
    return cpu::load(static_cast<Half*>(data) + i, lanes);
  }
  template <class Lanes>
  void store(int64_t i, Vec<float> v, Lanes lanes) const {
    if (dtype == DType::Float32) cpu::store(static_cast<float*>(data) + i, v, lanes);
    else if (dtype == DType::BFloat16) cpu::store(static_cast<BFloat16*>(data) + i, v, lanes);
    else cpu::store(static_cast<Half*>(data) + i, v, lanes);
  }
  void prefetch(int64_t i) const {
    Span<char>(static_cast<char*>(data)).prefetch(i * (dtype == DType::Float32 ? 4 : 2));
  }
};

template <class A>
A total(at::vec::Vectorized<A> v) {
  return at::vec::vec_reduce_all<A>([](auto a, auto b) { return a + b; }, v);
}

// body(i, lanes) for each vector of n elements.
template <class T, class Body>
void each_vector(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= n; i += kLanes<T>) body(i, Full{});
  if (i < n) body(i, n - i);
}

// Two running sums.
template <class T>
struct Sums {
  Vec<T> a{0}, b{0};

  void operator+=(const Sums& other) { a = a + other.a, b = b + other.b; }
};

}  // namespace normops::cpu
