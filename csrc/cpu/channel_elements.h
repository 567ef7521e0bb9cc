// The arithmetic on each element, for BatchNorm and GroupNorm. The coefficients are those of the element's channel.
//
//   centred = input - mean                      z = centred * gain + offset + residual
//   output = activation(z)                      g = d_output * activation'(z)
//   d_residual = g                              d_input = g * gain - (centred * slope + intercept)
#pragma once

#include <cstring>
#include <optional>

#include "activations.h"
#include "channel_loops.h"

namespace normops::cpu {

// The rows of a table of coefficients.
enum Coefficient { kMean, kGain, kOffset, kSlope, kIntercept, kCoefficients };
constexpr int kForwardCoefficients = kSlope;

// The rows of a table of the sums of g and of g * centred. A table of several partial results repeats them.
enum SumRow { kSumDy, kSumDyCentred, kSumRows };

// One bit for each element, in memory order: whether ReLU lets its gradient through.
template <class T>
struct ReluMask {
  uint8_t* bytes = nullptr;
  bool aligned = false;  // every plane, or row of channels, starts on a byte of the mask

  explicit ReluMask(const ChannelArguments& a)
      : bytes(static_cast<uint8_t*>(a.mask.data)), aligned((a.inner > 1 ? a.inner : a.channels) % 8 == 0) {}
  explicit ReluMask(const GroupArguments&) {}
  explicit operator bool() const { return bytes; }

  // For vectors that are stored in order, in a run that starts on a byte.
  template <class Lanes>
  void store(uint64_t at, Vec<T> activated, Lanes lanes) const {
    const uint32_t bits = ~activated.zero_mask() & ((1 << kLanes<T>)-1);
    if (kLanes<T> < 8 && at % 8) bytes[at / 8] |= bits << at % 8;
    else if (count(lanes) > 8) std::memcpy(bytes + at / 8, &bits, 2);
    else bytes[at / 8] = bits;
  }

  template <class Lanes>
  Vec<T> through(Vec<T> grad, uint64_t at, Lanes lanes) const {
    using Integer = at::vec::int_same_size_t<Compute<T>>;
    using Integers = at::vec::Vectorized<Integer>;
    static constexpr Integer kBits[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    uint32_t bits = 0;
    if (aligned) {
      std::memcpy(&bits, bytes + at / 8, kLanes<T> == 16 && std::is_same_v<Lanes, Full> ? 2 : 1);
      if (kLanes<T> < 8) bits >>= at % 8;
    } else {  // the vector's bits lie in up to three bytes, and the mask may end with the last of them
      const uint64_t first = at / 8, last = (at + count(lanes) - 1) / 8;
      bits = (bytes[first] | bytes[std::min(first + 1, last)] << 8 | bytes[last] << 16) >> at % 8;
    }
    const Integers own = Integers::loadu(kBits);
    return grad & at::vec::cast<Compute<T>>((Integers(bits) & own) == own);
  }

 private:
  static int64_t count(Full) { return kLanes<T>; }
  static int64_t count(int64_t lanes) { return lanes; }
};

// A block of a result. It is streamed if the call's `tensors` outgrow the cache, and its vectors are aligned.
template <class T>
class Result {
 public:
  Result(const Vector& tensor, const Block& b, int tensors) : span_(tensor, 0) {
    // Planes are walked in aligned vectors, so only the ends of a row can be parts of a line.
    const int64_t offsets = !b.as_columns && b.width() >= 1024 ? 0 : b.first | b.stride | b.width();
    const bool aligned = (reinterpret_cast<uintptr_t>(tensor.data) | offsets * sizeof(T)) % 64 == 0;
    streams_ = kCanStream && aligned && tensors * b.cache_load >= 1;
  }
  ~Result() {
    if (streams_) finish_streaming();
  }

  explicit operator bool() const { return span_.data; }
  template <class Lanes>
  void put(Place place, Vec<T> v, Lanes lanes) const {
    if (std::is_same_v<Lanes, Full> && streams_) stream(span_.data + place.at, v);
    else prefetch(span_, place), span_.store(place.at, v, lanes);
  }

 private:
  Span<T> span_;
  bool streams_;
};

// What only BatchNorm has. GroupNorm's loops are compiled without it.
struct Extras {
  Vector residual{}, d_residual{};
  bool training = true;

  explicit Extras(const ChannelArguments& a) : residual(a.residual), d_residual(a.d_residual), training(a.training) {}
  explicit Extras(const GroupArguments&) {}
};

// What a set of loops is compiled for.
enum class Fusion {
  Alone,   // one activation
  Extras,  // that, with a residual of the input's dtype or ReLU's mask
  Any,     // whatever activation and residual the call has
  Kept,    // the backward's apply, where its reduce has kept g
};

// Where g takes long to work out, the backward's reduce keeps it for the apply, if it will stay in the cache. It goes
// in d_input if that holds it unrounded, and else in a dense copy of the unit.
template <class T>
class KeptGradient {
  using A = Compute<T>;
  static constexpr bool kInPlace = std::is_same_v<T, A>;
  static constexpr int64_t kMostElements = (kInPlace ? 8 << 20 : 1 << 20) / sizeof(A);

 public:
  template <class Arguments>
  KeptGradient(const Cut& cut, Work work, const Arguments& a) {
    const Extras extras(a);
    if (!work.reduces || !a.d_input.data || extras.d_residual.data || !extras.training || work.cost == 1) return;
    if (cut.unit_elements() > kMostElements) return;
    span_ = kInPlace ? static_cast<A*>(a.d_input.data) : copy_.emplace(1, cut.unit_elements())[0];
  }

  Span<A> span() const { return span_; }
  static int64_t index(Place place) { return kInPlace ? place.at : place.in_unit; }

 private:
  std::optional<Scratch<A>> copy_;
  Span<A> span_;
};

template <class T, class Arguments, Fusion fusion, Activation compiled = Activation::None>
class Elements {
  using A = Compute<T>;
  using V = Vec<T>;

 public:
  NORMOPS_FLAT static void forward(const Arguments& a, const Block& b, Table<A> table) {
    const Elements e(a, b.upcoming);
    const Result<T> output(a.output, b, e.residual_ ? 3 : 2);
    const bool stores_mask = kHasExtras && e.mask_ && e.mask_.aligned;
    each_element<kForwardCoefficients>(b, table, [&](Place place, auto lanes, const auto& of) {
      const V z = e.before_activation(e.centred(place, lanes, of), place, lanes, of);
      const V y = activate(z, e.activation(), e.negative_slope_);
      output.put(place, y, lanes);
      if (stores_mask) e.mask_.store(place.at, y, lanes);
    });
  }

  NORMOPS_FLAT static void sums(const Arguments& a, const Block& b, Table<A> table, Span<A> kept, Table<A> out) {
    const Elements e(a, 0);
    constexpr int kinds = kPlain ? kMean + 1 : kForwardCoefficients;
    sum_channels<kinds>(b, table, out, [&](Sums<A>& s, Place place, auto lanes, const auto& of) {
      const V centred = e.centred(place, lanes, of), g = only(e.gradient(centred, place, lanes, of), lanes);
      s.a = s.a + g, s.b = at::vec::fmadd(g, only(centred, lanes), s.b);
      if ((fusion == Fusion::Any || cost_of(compiled) > 1) && kept) {
        if constexpr (std::is_same_v<T, A>) prefetch(kept, place);
        kept.store(KeptGradient<T>::index(place), g, lanes);
      }
    });
  }

  NORMOPS_FLAT static void backward(const Arguments& a, const Block& b, Table<A> table, Span<A> kept) {
    const Elements e(a, b.upcoming);
    const Extras extras(a);
    const Result<T> d_input(a.d_input, b, kept.data == a.d_input.data ? 0 : 3);  // a kept g has put it in the cache
    const ResidualSpan d_residual(extras.d_residual, 0);
    each_element<kCoefficients>(b, table, [&](Place place, auto lanes, const auto& of) {
      const int64_t at = place.at;
      const V centred = e.centred(place, lanes, of);
      const V g = fusion == Fusion::Kept ? kept.load(KeptGradient<T>::index(place), lanes)
                                         : e.gradient(centred, place, lanes, of);
      if (kHasExtras && d_residual) prefetch(d_residual, place), d_residual.store(at, g, lanes);
      if (kHasExtras && !d_input) return;
      // Running statistics do not depend on the input, and an infinity in it must not reach the gradient.
      if (fusion != Fusion::Kept && !extras.training) return d_input.put(place, g * of[kGain], lanes);
      d_input.put(place, at::vec::fmsub(g, of[kGain], at::vec::fmadd(centred, of[kSlope], of[kIntercept])), lanes);
    });
  }

 private:
  static constexpr bool kHasExtras = fusion == Fusion::Extras || fusion == Fusion::Any;
  static constexpr bool kPlain = !kHasExtras && compiled == Activation::None;
  using ResidualSpan = Span<std::conditional_t<fusion == Fusion::Any, AnyLike<T>, T>>;

  Elements(const Arguments& a, int64_t upcoming)
      : input_(a.input, 0),
        d_output_(a.d_output, 0),
        residual_(Extras(a).residual, 0),
        mask_(a),
        activation_(a.activation),
        negative_slope_(a.negative_slope),
        upcoming_(upcoming) {}

  Activation activation() const { return fusion == Fusion::Any ? activation_ : compiled; }

  template <class Lanes, class Of>
  V centred(Place place, Lanes lanes, const Of& of) const {
    prefetch(input_, place, upcoming_);
    return input_.load(place.at, lanes) - of[kMean];
  }

  template <class Lanes, class Of>
  V before_activation(V centred, Place place, Lanes lanes, const Of& of) const {
    const V z = at::vec::fmadd(centred, of[kGain], of[kOffset]);
    if (!kHasExtras || !residual_) return z;
    prefetch(residual_, place);
    return z + residual_.load(place.at, lanes);
  }

  template <class Lanes, class Of>
  V gradient(V centred, Place place, Lanes lanes, const Of& of) const {
    prefetch(d_output_, place, upcoming_);
    const V grad = d_output_.load(place.at, lanes);
    if constexpr (kPlain) return grad;
    else if (kHasExtras && mask_) return mask_.through(grad, place.at, lanes);
    else return through_activation(grad, before_activation(centred, place, lanes, of), activation(), negative_slope_);
  }

  Span<T> input_, d_output_;
  ResidualSpan residual_;
  ReluMask<T> mask_;
  Activation activation_;
  V negative_slope_;
  int64_t upcoming_;
};

template <class T, Fusion fusion, Activation compiled, class Arguments, class Body>
void run_loops(const Arguments&, Body body) {
  body(static_cast<Elements<T, Arguments, fusion, compiled>*>(nullptr));
}

// body(loops), where `loops` is a null pointer to the `Elements` that serves the call. Each set of loops takes about a
// second to compile, so float64 has only two.
template <class T, class Arguments, class Body>
void with_loops(const Arguments& a, Body body) {
  using Act = Activation;
  const Extras extras(a);
  const DType residual = extras.residual.data ? extras.residual.dtype : extras.d_residual.dtype;
  const bool alone = residual == DType::None && !ReluMask<T>(a);
  if (alone && a.activation == Act::None) return run_loops<T, Fusion::Alone, Act::None>(a, body);
  if constexpr (!std::is_same_v<T, double>) {
    if (alone && a.activation == Act::Relu) return run_loops<T, Fusion::Alone, Act::Relu>(a, body);
    if (alone && a.activation == Act::LeakyRelu) return run_loops<T, Fusion::Alone, Act::LeakyRelu>(a, body);
    if (alone && a.activation == Act::Silu) return run_loops<T, Fusion::Alone, Act::Silu>(a, body);
    if constexpr (std::is_same_v<Arguments, ChannelArguments>) {  // as in MobileNets and ResNets
      if (alone && a.activation == Act::Relu6) return run_loops<T, Fusion::Alone, Act::Relu6>(a, body);
      if (alone && a.activation == Act::Hardswish) return run_loops<T, Fusion::Alone, Act::Hardswish>(a, body);
      if (a.activation == Act::Relu && (residual == DType::None || residual == a.input.dtype))
        return run_loops<T, Fusion::Extras, Act::Relu>(a, body);
    }
  }
  run_loops<T, Fusion::Any, Act::None>(a, body);
}

// The steps on one block. `table` holds the coefficients of the block's unit.

template <class T, class Arguments>
void apply_forward(const Arguments& a, const Block& b, Table<Compute<T>> table) {
  with_loops<T>(a, [&]<class Loops>(Loops*) { Loops::forward(a, b, table.from(0, b.channel)); });
}

// Fills the block's slot of `partials`.
template <class T, class Arguments>
void reduce_gradients(const Arguments& a, const Block& b, Table<Compute<T>> table, const KeptGradient<T>& kept,
                      Table<Compute<T>> partials) {
  const auto out = partials.from(kSumRows * b.slot, b.channel);
  with_loops<T>(a, [&]<class Loops>(Loops*) { Loops::sums(a, b, table.from(0, b.channel), kept.span(), out); });
}

// The sums of g and of g * centred over `count` slots, for the channels from `i` on.
template <class A, class Lanes>
Sums<A> merge_gradients(Table<A> partials, int64_t count, int64_t i, Lanes lanes) {
  auto sum = [&](SumRow row) { return sum_partials(partials[row] + i, count, kSumRows * partials.stride, lanes); };
  return {sum(kSumDy), sum(kSumDyCentred)};
}

template <class T, class Arguments>
void apply_backward(const Arguments& a, const Block& b, Table<Compute<T>> table, const KeptGradient<T>& kept) {
  table = table.from(0, b.channel);
  if (kept.span()) return Elements<T, Arguments, Fusion::Kept>::backward(a, b, table, kept.span());
  with_loops<T>(a, [&]<class Loops>(Loops*) { Loops::backward(a, b, table, {}); });
}

}  // namespace normops::cpu
