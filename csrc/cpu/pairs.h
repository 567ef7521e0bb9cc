// Two vectors at a time. That is a whole register of 16-bit values, so a pair loads, narrows and stores in one step.
#pragma once

#include <array>

#include "simd.h"

namespace normops::cpu {

// Consecutive elements: those of `low`, and then those of `high`.
template <class A>
struct Pair {
  Vec<A> low, high;

  Pair(Vec<A> low, Vec<A> high) : low(low), high(high) {}
  Pair(Vec<A> both) : low(both), high(both) {}

  friend Pair operator+(Pair x, Pair y) { return {x.low + y.low, x.high + y.high}; }
  friend Pair operator-(Pair x, Pair y) { return {x.low - y.low, x.high - y.high}; }
  friend Pair operator*(Pair x, Pair y) { return {x.low * y.low, x.high * y.high}; }
  friend Pair operator/(Pair x, Pair y) { return {x.low / y.low, x.high / y.high}; }
  friend Pair fmadd(Pair x, Pair y, Pair z) {
    return {at::vec::fmadd(x.low, y.low, z.low), at::vec::fmadd(x.high, y.high, z.high)};
  }
  // These two halve the terms of a running sum, and with them the chain of additions that wait for each other.
  friend Vec<A> folded(Pair x) { return x.low + x.high; }
  friend Vec<A> folded_product(Pair x, Pair y) { return at::vec::fmadd(x.high, y.high, x.low * y.low); }
};

template <class T>
constexpr int64_t kPairLanes = 2 * kLanes<T>;

template <class Function, class A, class... Others>
Pair<A> each_half(Function function, Pair<A> x, Others... others) {
  return {function(x.low, others.low...), function(x.high, others.high...)};
}

template <class A>
Pair<A> only(Pair<A> x, Full) {
  return x;
}
template <class A>
Pair<A> only(Pair<A> x, int64_t lanes) {
  return {only(x.low, std::min(lanes, kLanes<A>)), only(x.high, std::max<int64_t>(lanes - kLanes<A>, 0))};
}

#if defined(CPU_CAPABILITY_AVX512)
// The mask of a pair that is not full.
inline uint32_t pair_mask(int64_t lanes) { return (1u << lanes) - 1; }

inline __m512i load_words(const void* p, int64_t lanes) { return _mm512_maskz_loadu_epi16(pair_mask(lanes), p); }
inline __m512i load_words(const void* p, Full) {
  __m512i bits = _mm512_loadu_si512(p);
  asm("" : "+v"(bits));  // or the compiler repeats the load for each use
  return bits;
}
inline Pair<float> widen_bfloat16_pair(__m512i bits) { return {widen_bfloat16<0>(bits), widen_bfloat16<16>(bits)}; }

inline __m512i narrow_bfloat16_pair(Pair<float> x) {
#if defined(__AVX512BF16__)
  return (__m512i)_mm512_cvtne2ps_pbh(x.high, x.low);
#else
  return at::vec::cvtfp32_bf16(x.low, x.high);
#endif
}
#endif

template <class T, class Lanes>
Pair<Compute<T>> load_pair(const T* p, Lanes lanes) {
  constexpr bool full = std::is_same_v<Lanes, Full>;
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<T, BFloat16>) {
    return widen_bfloat16_pair(load_words(p, lanes));
  } else if constexpr (!full && std::is_same_v<T, Half>) {
    const __m512i bits = load_words(p, lanes);
    return {_mm512_cvtph_ps(_mm512_castsi512_si256(bits)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(bits, 1))};
  } else if constexpr (!full && std::is_same_v<T, float>) {
    return {_mm512_maskz_loadu_ps(pair_mask(lanes), p), _mm512_maskz_loadu_ps(pair_mask(lanes) >> 16, p + 16)};
  }
#endif
  if constexpr (full) {
    return {load(p, lanes), load(p + kLanes<T>, lanes)};
  } else {
    if (lanes == kLanes<T>) return {load(p, Full{}), Vec<T>(0)};
    if (lanes < kLanes<T>) return {load(p, lanes), Vec<T>(0)};
    return {load(p, Full{}), load(p + kLanes<T>, lanes - kLanes<T>)};
  }
}

template <class T, class Lanes>
void store_pair(T* p, Pair<Compute<T>> x, Lanes lanes) {
  constexpr bool full = std::is_same_v<Lanes, Full>;
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<T, BFloat16>) {
    if constexpr (full) return _mm512_storeu_si512(p, narrow_bfloat16_pair(x));
    else return _mm512_mask_storeu_epi16(p, pair_mask(lanes), narrow_bfloat16_pair(x));
  }
#else
  if constexpr (sizeof(T) == 2) {
    if constexpr (full) return at::vec::convert_from_float<T>(x.low, x.high).store(p);
    else return at::vec::convert_from_float<T>(x.low, x.high).store(p, lanes);
  }
#endif
  if constexpr (full) store(p, x.low, lanes), store(p + kLanes<T>, x.high, lanes);
  else if (lanes <= kLanes<T>) store(p, x.low, lanes);
  else store(p, x.low, Full{}), store(p + kLanes<T>, x.high, lanes - kLanes<T>);
}

// Stores a pair past the cache. p is aligned to a vector.
template <class T, class Lanes>
void stream_pair(T* p, Pair<Compute<T>> x, Lanes lanes) {
  if constexpr (!std::is_same_v<Lanes, Full>) {
    if (sizeof(T) > 2 && lanes == kLanes<T>) stream(p, x.low);
    else store_pair(p, x, lanes);
#if defined(CPU_CAPABILITY_AVX512)
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    stream_bits(p, narrow_bfloat16_pair(x));
#endif
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  } else if constexpr (sizeof(T) == 2) {
    stream_bits(p, at::vec::convert_from_float<T>(x.low, x.high));
#endif
  } else {
    stream(p, x.low), stream(p + kLanes<T>, x.high);
  }
}

// folded(load_pair(p, lanes)), but subnormal values may count as zero.
template <class T, class Lanes>
Vec<T> load_folded(const T* p, Lanes lanes) {
#if defined(CPU_CAPABILITY_AVX512) && defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __m512i ones = _mm512_set1_epi16(0x3F80);
    return _mm512_dpbf16_ps(_mm512_setzero_ps(), (__m512bh)load_words(p, lanes), (__m512bh)ones);
  }
#endif
  return folded(load_pair(p, lanes));
}

// x, rounded to the storage type T and widened again.
template <class T>
Pair<Compute<T>> rounded_to(Pair<Compute<T>> x) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (std::is_same_v<T, BFloat16>) return widen_bfloat16_pair(narrow_bfloat16_pair(x));
#endif
  T narrow[kPairLanes<T>];
  store_pair(narrow, x, Full{});
  return load_pair(narrow, Full{});
}

// body(pointer), where the pointer to a span's elements has their type.
template <class T, class Body>
auto with_pointer(const Span<T>& span, Body body) {
  if constexpr (!std::is_same_v<T, Mixed>) return body(span.data);
  else if (span.dtype == DType::BFloat16) return body(static_cast<BFloat16*>(span.data));
  else if (span.dtype == DType::Float32) return body(static_cast<float*>(span.data));
  else return body(static_cast<Half*>(span.data));
}

template <class T, class Lanes>
Pair<Compute<T>> load_pair(const Span<T>& span, int64_t i, Lanes lanes) {
  return with_pointer(span, [&](auto* p) { return load_pair(p + i, lanes); });
}

// body(i, lanes) for each pair of n elements.
template <class T, class Body>
void each_pair(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kPairLanes<T> <= n; i += kPairLanes<T>) body(i, Full{});
  if (i < n) body(i, n - i);
}

// add(sums, i, lanes) for each pair of n elements. The sums restart every 16 pairs, so the error grows slowly with n.
// If `pairs` is not 0, it is the number of whole pairs. Then the same additions run, with no loop around them.
template <class T, int count, int pairs = 0, class Add>
std::array<Vec<T>, count> sum_pairs(int64_t n, Add add) {
  static_assert(pairs <= 16);
  const int64_t whole = pairs ? pairs * kPairLanes<T> : n & -kPairLanes<T>;
  std::array<Vec<T>, count> zeros;
  zeros.fill(Vec<T>(-0.f));  // adding to this zero changes nothing, so the compiler may leave the addition out
  auto sums = zeros;
  if constexpr (pairs > 0) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < pairs * kPairLanes<T>; i += kPairLanes<T>) add(sums, i, Full{});
  } else {
    for (int64_t i = 0; i < whole;) {
      auto part = zeros;
      const int64_t end = std::min(whole, i + 16 * kPairLanes<T>);
      do add(part, i, Full{});
      while ((i += kPairLanes<T>) < end);
      for (int which = 0; which < count; ++which) sums[which] = sums[which] + part[which];
    }
  }
  if (whole < n) add(sums, whole, n - whole);
  return sums;
}

// Rows of up to this many pairs get code of their own, since a loop would cost a third as much as its body. That is
// not worth the longer build for float64, for mixed dtypes, or where the conversions take most of the time.
#if defined(CPU_CAPABILITY_AVX512)
template <class T>
constexpr int kFewPairs = std::is_same_v<T, AnyLike<T>> ? 0 : 8;
#elif defined(CPU_CAPABILITY_AVX2)
template <class T>
constexpr int kFewPairs = std::is_same_v<T, float> ? 8 : 0;
#else
template <class T>
constexpr int kFewPairs = 0;
#endif

// body(pairs), with the constant that sum_pairs takes for n elements.
template <class T, int pairs = kFewPairs<T>, class Body>
void with_few_pairs(int64_t n, Body body) {
  if (pairs == 0 || n / kPairLanes<T> == pairs) body(std::integral_constant<int, pairs>{});
  else if constexpr (pairs > 0) with_few_pairs<T, pairs - 1>(n, body);
}

}  // namespace normops::cpu
