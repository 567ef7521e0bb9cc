// The forms in which the row kernels are compiled, and the choice of one for a call.
#pragma once

#include "rows.h"

namespace normops::cpu {

// The loops are compiled for the plain norms, for Llama's, and once more for whatever else a call has.
enum class Form { Layer, Rms, RoundedRms, General };

template <Form form>
using FormConstant = std::integral_constant<Form, form>;

// What a row counts as when work is shared among threads. The plain forms are so quick that a thread pays later.
inline int64_t row_cost(const RowArguments& a, Form form) {
  if (form == Form::General || a.sum.data) return a.width;
  return ceil_div(a.width, element_bytes(a.input.dtype) == 2 ? 3 : 2);
}

// Whether a form never has a mean or a bias.
constexpr bool only_scales(Form form) { return form == Form::Rms || form == Form::RoundedRms; }

// n, rounded to a narrower type and widened again, if `round_to` asks for it. For RoundedRms that type is T.
template <class T, Form form>
Pair<Compute<T>> rounded_in(Pair<Compute<T>> n, DType round_to) {
  if constexpr (form == Form::RoundedRms) return rounded_to<T>(n);
  if (form != Form::General || round_to == DType::None || round_to == DType::Float64) return n;
  if constexpr (std::is_same_v<T, double>) {
    double values[kPairLanes<T>];
    store_pair(values, n, Full{});
    for (double& value : values) {
      const float single = value;
      value = round_to == DType::Float32   ? single
              : round_to == DType::Float16 ? float(Half(single))
                                           : float(BFloat16(single));
    }
    return load_pair(values, Full{});
  } else {
    return round_to == DType::BFloat16 ? rounded_to<BFloat16>(n) : round_to == DType::Float16 ? rounded_to<Half>(n) : n;
  }
}

inline bool mixes_dtypes(const RowArguments& a) {
  if (a.quantized.data) return true;  // y is float32 until it is quantised
  for (const Matrix* m : {&a.residual, &a.output, &a.sum, &a.d_output, &a.d_sum, &a.d_input, &a.d_residual}) {
    if (m->data && m->dtype != a.input.dtype) return true;
  }
  return false;
}

// Whether the call has a gate, or a scale or shift that differs from row to row.
inline bool modulates_each_row(const RowArguments& a) {
  return a.gate.data || (!a.rows_per_sample && (a.scale.data || a.shift.data));
}

// body(T{}, form) for the simplest form that serves the call; only the general one does if `plain` is false.
// T is the storage type that the full-size tensors share, or Mixed.
template <class Body>
void with_form(const RowArguments& a, bool plain, Body body) {
  plain = plain && !modulates_each_row(a) && (a.center || !(a.bias.data || a.shift.data));
  auto unrounded = [&](auto type) {
    a.center ? body(type, FormConstant<Form::Layer>{}) : body(type, FormConstant<Form::Rms>{});
  };
  with_type(a.input.dtype, [&](auto type) {
    const AnyLike<decltype(type)> any{};
    const bool mixed = mixes_dtypes(a);
    if (plain && a.round_to == DType::None) return mixed ? unrounded(any) : unrounded(type);
    if constexpr (sizeof(type) == 2) {
      if (plain && !mixed && !a.center && a.round_to == a.input.dtype)
        return body(type, FormConstant<Form::RoundedRms>{});
    }
    body(any, FormConstant<Form::General>{});
  });
}

}  // namespace normops::cpu
