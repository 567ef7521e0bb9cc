// The last step of a quantised row norm: from a group's float32 results, still in the cache, to int8 or float8.
#pragma once

#include <limits>

#include "rows.h"

namespace normops::cpu {

// The bits of a vector of floats.
using Bits = at::vec::Vectorized<int32_t>;

inline Bits bits_of(Vec<float> v) { return at::vec::cast<int32_t>(v); }
inline Vec<float> from_bits(Bits bits) { return at::vec::cast<float>(bits); }

// The larger of two magnitudes, or NaN if either is: as integers, NaNs come after infinity.
inline Vec<float> larger_magnitude(Vec<float> x, Vec<float> y) {
  return from_bits(at::vec::maximum(bits_of(x), bits_of(y)));
}

// A format's `encode` rounds to nearest even and saturates. It leaves each code in the lowest byte of its lane.
struct Int8Format {
  static constexpr float kLargest = 127;

  static Bits encode(Vec<float> v) {
    using V = Vec<float>;
    return bits_of(at::vec::clamp(v & (v == v), V(-128), V(kLargest)) + V(0x1.8p23f));
  }
};

template <int mantissa_bits, int exponent_bias, int largest>
struct Float8Format {
  static constexpr float kLargest = largest;

  // Adding a power of two whose last place is the format's spacing at v rounds v, and leaves its significand in the
  // lowest bits. A significand that rounds up to the next power of two carries into the exponent, as it should.
  static Bits encode(Vec<float> v) {
    constexpr int dropped_bits = 23 - mantissa_bits, least_exponent = (128 - exponent_bias) << 23;
    const Bits magnitude = at::vec::minimum(bits_of(v.abs()), bits_of(Vec<float>(kLargest)));
    const Bits exponent = at::vec::maximum(magnitude & Bits(0x7F800000), Bits(least_exponent));
    const Bits significand = bits_of(from_bits(magnitude) + from_bits(exponent + Bits(dropped_bits << 23)));
    const Bits code = significand + ((exponent - Bits(least_exponent)) >> Bits(dropped_bits));
    const Bits sign = (bits_of(v) >> Bits(24)) & Bits(0x80);
    return code | sign | (bits_of(v != v) & Bits(0x7F));
  }
};

template <class Lanes>
void store_lowest_bytes(uint8_t* p, Bits codes, Lanes lanes) {
  int64_t count = kLanes<float>;
  if constexpr (!std::is_same_v<Lanes, Full>) count = lanes;
#if defined(CPU_CAPABILITY_AVX512)
  _mm_mask_storeu_epi8(p, (1u << count) - 1, _mm512_cvtepi32_epi8(codes));
#else
  int32_t wide[kLanes<float>];
  codes.store(wide);
  std::copy_n(wide, count, p);
#endif
}

// The rows of `y` are cut into blocks, and a vector's worth of blocks find their scales together.
template <class Format>
NORMOPS_FLAT void quantize_to(const RowArguments& a, const Group& g, const Scratch<float>& y) {
  using V = Vec<float>;
  struct Block {
    const float* y;
    uint8_t* data;
    float* scale;
    int64_t size;
  } blocks[kLanes<float>];
  auto write = [](const Block& block, V scale) {
    each_vector<float>(block.size, [y = block.y, data = block.data, scale](int64_t i, auto lanes) {
      store_lowest_bytes(data + i, Format::encode(load(y + i, lanes) / scale), lanes);
    });
  };
  const Rows<uint8_t> data(a.quantized, g);
  const int64_t width = a.width, size = a.block ? a.block : width;
  if (const auto* scale = static_cast<const float*>(a.static_scale.data)) {
    for (int64_t k = 0; k < g.count; ++k) write({y[k], data.data + k * data.step, nullptr, width}, V(*scale));
    return;
  }
  RowLanes<float> magnitudes;
  for (int64_t k = 0, index = 0; k < g.count;) {
    int64_t count = 0;
    for (; count < kLanes<float> && k < g.count; ++count) {
      const int64_t start = index * size;
      const Block block = blocks[count] = {y[k] + start, data.data + k * data.step + start,
                                           static_cast<float*>(a.quantized_scale.data) + index * a.rows + g.first + k,
                                           std::min(size, width - start)};
      V largest(0);
      each_pair<float>(block.size, [&](int64_t i, auto lanes) {
        const Pair<float> x = load_pair(block.y + i, lanes);
        largest = larger_magnitude(largest, larger_magnitude(x.low.abs(), x.high.abs()));
      });
      magnitudes.keep(count, largest);
      if (++index * size >= width) index = 0, ++k;
    }
    float scales[kLanes<float>];
    const V largest = magnitudes.combined(0, count, [](V x, V y) { return larger_magnitude(x, y); });
    at::vec::maximum(largest / V(Format::kLargest), V(std::numeric_limits<float>::min())).store(scales);
    for (int64_t j = 0; j < count; ++j) write(blocks[j], V(*blocks[j].scale = scales[j]));
  }
}

inline void quantize(const RowArguments& a, const Group& g, const Scratch<float>& y) {
  if (a.quantized.dtype == DType::Int8) quantize_to<Int8Format>(a, g, y);
  else if (a.quantized.dtype == DType::Float8E4M3FN) quantize_to<Float8Format<3, 7, 448>>(a, g, y);
  else quantize_to<Float8Format<2, 15, 57344>>(a, g, y);
}

}  // namespace normops::cpu
