// The dropout mask of the residual add, which the backward draws again from the forward's seed.
#pragma once

#include "pairs.h"

namespace normops::cpu {

// Philox-4x32-10 (Salmon et al., 2011), keyed by the seed, counts (column / 4, row), as in the Triton kernels.
// Each 32-bit word is the lower half of a 64-bit lane, where a product needs no shuffle. The upper half is ignored.
using Words = at::vec::Vectorized<int64_t>;

inline Words wide_product(Words x, uint32_t factor) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_mul_epu32(x, Words(factor));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_mul_epu32(x, Words(factor));
#else
  int64_t lanes[Words::size()];
  x.store(lanes);
  for (int64_t& lane : lanes) lane = uint64_t(uint32_t(lane)) * factor;
  return Words::loadu(lanes);
#endif
}

inline Words upper_half(Words x) {
#if defined(CPU_CAPABILITY_AVX2)
  return _mm256_srli_epi64(x, 32);  // it has no signed shift
#else
  return x >> Words(32);
#endif
}

// Four random words for each lane, which go to consecutive columns from `column` on.
inline void draw(uint64_t seed, int64_t row, int64_t column, uint32_t* out) {
  Words c0 = Words::arange(0, 1) + Words(column / 4), c1(row), c2(row >> 32), c3(0);
  uint32_t k0 = seed, k1 = seed >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const Words p = wide_product(c0, 0xD2511F53), q = wide_product(c2, 0xCD9E8D57);
    c0 = upper_half(q) ^ c1 ^ Words(k0), c1 = q, c2 = upper_half(p) ^ c3 ^ Words(k1), c3 = p;
  }
  auto joined = [](Words low, Words high) {
    return at::vec::cast<double>((low & Words(0xFFFFFFFF)) | (high << Words(32)));
  };
  const auto [first, second] = at::vec::interleave2(joined(c0, c1), joined(c2, c3));
  first.store(out), second.store(out + 2 * Words::size());
}

// Dropout's factor for each element of a row: 0 or keep_scale. `out` has room for a multiple of 64 of them.
template <class A>
NORMOPS_FLAT void dropout_factors(const RowArguments& a, int64_t row, A* out) {
  const uint64_t seed = *static_cast<const uint64_t*>(a.seed.data);
  const uint32_t below = a.drop_below;
  const A keep = a.keep_scale;
  for (int64_t start = 0, width = a.width; start < width; start += 64) {
    alignas(64) uint32_t words[64];
#pragma GCC unroll 2
    for (int i = 0; i < 64; i += 4 * Words::size()) draw(seed, row, start + i, words + i);
#pragma omp simd
    for (int i = 0; i < 64; ++i) out[start + i] = words[i] >> 8 >= below ? keep : 0;
  }
}

// x * factor, but zero where the factor is, whatever x holds.
template <class A>
Pair<A> dropped(Pair<A> x, Pair<A> factor) {
  return each_half([](auto x, auto factor) { return (x * factor) & (factor != Vec<A>(0)); }, x, factor);
}

}  // namespace normops::cpu
