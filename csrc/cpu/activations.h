// The activations and their derivatives, on vectors.
#pragma once

#include "simd.h"

namespace normops::cpu {

// 2^t, as two factors, so that a multiply-add can join them.
struct PowerOfTwo {
  Vec<float> coarse, fine;
};

// 2^(x * scale), for a product above -100000. at::vec's exp is a call, which spills the loop's registers. Here the
// coarse factor is cheap to make, and the fine one is a minimax polynomial, within 0.8 epsilons. Infinity may give a
// NaN.
inline PowerOfTwo power_of_two(Vec<float> x, float scale) {
  using V = Vec<float>;
  using at::vec::fmadd;
#if defined(CPU_CAPABILITY_AVX512)
  // `coarse` is a multiple of 1/32. The low bits of `rounded` pick its fraction's power, and scalef adds its floor.
  alignas(64) static constexpr float kPowers[32] = {
      1.0f,       1.0218972f, 1.0442737f, 1.0671405f, 1.0905077f, 1.1143868f, 1.1387886f, 1.1637249f,
      1.1892071f, 1.2152474f, 1.2418578f, 1.269051f,  1.2968396f, 1.3252367f, 1.3542556f, 1.38391f,
      1.4142135f, 1.4451808f, 1.4768262f, 1.5091645f, 1.5422108f, 1.5759809f, 1.6104903f, 1.6457555f,
      1.6817929f, 1.7186193f, 1.7562522f, 1.7947091f, 1.8340081f, 1.8741677f, 1.9152066f, 1.9571441f};
  const V rounder(0x1.8p18f), rounded = fmadd(x, V(scale), rounder), coarse = rounded - rounder;
  const V rest = at::vec::fmsub(x, V(scale), coarse);
  const V power = _mm512_permutex2var_ps(V::loadu(kPowers), _mm512_castps_si512(rounded), V::loadu(kPowers + 16));
  return {_mm512_scalef_ps(power, coarse), fmadd(fmadd(V(0.24022676f), rest, V(0.6931573f)), rest, V(1))};
#else
  using Integers = at::vec::Vectorized<int32_t>;
  const V t = at::vec::clamp(x * V(scale), V(-127), V(128));  // these exponents make a zero and an infinity
  const V coarse = t.floor(), rest = t - coarse;
  const Integers exponent = at::vec::cast<int32_t>(coarse + V(0x1p23f + 127));  // it lands in the lowest bits
  V polynomial(0.0018671445f);
  for (const float coefficient : {0.009017f, 0.055799935f, 0.24016444f, 0.6931513f, 1.f})
    polynomial = fmadd(polynomial, rest, V(coefficient));
  return {at::vec::cast<float>(exponent << Integers(23)), polynomial};
#endif
}

// 1 + exp(-z), for z up to a thousand, where it has long been one.
inline Vec<double> one_plus_exp_of_minus(Vec<double> z) { return Vec<double>(1) + z.neg().exp(); }
inline Vec<float> one_plus_exp_of_minus(Vec<float> z) {
  const auto [coarse, fine] = power_of_two(z, -M_LOG2E);
  return at::vec::fmadd(coarse, fine, Vec<float>(1));
}

// The reciprocal of the sigmoid.
template <class V>
V sigmoid_divisor(V z) {
  return one_plus_exp_of_minus(at::vec::clamp(z, V(-1000), V(1000)));
}

template <class V>
V logistic(V z) {
  return V(1) / sigmoid_divisor(z);
}

// At minus infinity SiLU and its derivative are NaNs, as torch's are, so they save the lower clamp.
template <class V>
V silu(V z) {
  return z / one_plus_exp_of_minus(at::vec::clamp_max(z, V(1000)));
}

template <class V>
V silu_derivative(V z) {
  const V s = V(1) / one_plus_exp_of_minus(at::vec::clamp_max(z, V(1000)));
  return at::vec::fmadd(z * s, V(1) - s, s);
}

// The normal distribution function, and its density.
constexpr double kPeakDensity = 0.5 * M_2_SQRTPI * M_SQRT1_2;

inline Vec<double> normal_below(Vec<double> z) {
  return at::vec::fmadd((z * Vec<double>(M_SQRT1_2)).erf(), Vec<double>(0.5), Vec<double>(0.5));
}

inline Vec<double> normal_density(Vec<double> z) {
  return (z * z * Vec<double>(-0.5)).exp() * Vec<double>(kPeakDensity);
}

// |z|, up to where both have underflowed in float32.
inline Vec<float> normal_distance(Vec<float> z) { return at::vec::clamp_max(z.abs(), Vec<float>(16)); }

// The polynomial is the logarithm of the tail beyond |z|. As fitted, the tail errs by under 0.3 epsilons.
inline Vec<float> normal_below(Vec<float> z) {
  using V = Vec<float>;
  const V distance = normal_distance(z);
  V logarithm(-1.6935737e-6f);
  for (const float coefficient :
       {2.607435e-5f, -0.00012535507f, -0.00027621113f, 0.0072323466f, -0.052601494f, -0.4591784f, -1.1511079f, -1.f})
    logarithm = at::vec::fmadd(logarithm, distance, V(coefficient));
  const auto [coarse, fine] = power_of_two(logarithm, 1);
  const V tail = coarse * fine;
  return V::blendv(V(1) - tail, tail, z < V(0));
}

inline Vec<float> normal_density(Vec<float> z) {
  const Vec<float> distance = normal_distance(z);
  const auto [coarse, fine] = power_of_two(distance * distance, -0.5 * M_LOG2E);
  return coarse * fine * Vec<float>(kPeakDensity);
}

// Each of these passes a NaN on.
template <class V>
V activate(V z, Activation activation, V negative_slope) {
  switch (activation) {
    case Activation::Relu: return at::vec::clamp_min(z, V(0));
    case Activation::Relu6: return at::vec::clamp(z, V(0), V(6));
    case Activation::LeakyRelu: return V::blendv(z * negative_slope, z, z > V(0));
    case Activation::Hardswish: return z * at::vec::clamp((z + V(3)) * V(1. / 6), V(0), V(1));
    case Activation::Silu: return silu(z);
    case Activation::Gelu: return z * normal_below(z);
    default: return z;
  }
}

// The gradient of z, from that of activate(z).
template <class V>
V through_activation(V grad, V z, Activation activation, V negative_slope) {
  switch (activation) {
    case Activation::Relu: return V::blendv(grad, V(0), z <= V(0));
    case Activation::Relu6: return V::blendv(grad, V(0), (z <= V(0)) | (z >= V(6)));
    case Activation::LeakyRelu: return V::blendv(grad * negative_slope, grad, z > V(0));
    case Activation::Hardswish:
      return V::blendv(V::blendv(grad * at::vec::fmadd(z, V(1. / 3), V(0.5)), grad, z >= V(3)), V(0), z <= V(-3));
    case Activation::Silu: return grad * silu_derivative(z);
    case Activation::Gelu: return grad * at::vec::fmadd(z, normal_density(z), normal_below(z));
    default: return grad;
  }
}

}  // namespace normops::cpu
