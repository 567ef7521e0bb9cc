// How Python reaches a native kernel. Arguments are a struct of 8-byte words, which Python fills by the names that
// the library lists. Nothing here needs torch, so the CUDA kernels build and load without it.
#pragma once

#include <cstdint>

#include "channel_fields.h"
#include "group_fields.h"
#include "kernel.h"
#include "row_fields.h"

namespace normops {

// Python finds a member's code by its name in the library's own list, so the two sides share no order.
// clang-format off
#define NORMOPS_DTYPES(F) F(None) F(Float32) F(Float64) F(Float16) F(BFloat16) F(Int64) F(UInt8) \
  F(Int8) F(Float8E4M3FN) F(Float8E5M2)
#define NORMOPS_ACTIVATIONS(F) F(None) F(Relu) F(Relu6) F(LeakyRelu) F(Silu) F(Gelu) F(Hardswish)
// clang-format on
#define NORMOPS_ENUMERATOR(name) name,
enum class DType : int64_t { NORMOPS_DTYPES(NORMOPS_ENUMERATOR) };
enum class Activation : int64_t { NORMOPS_ACTIVATIONS(NORMOPS_ENUMERATOR) };

// A dense tensor of a floating type. `data` is null where the call has none.
struct Vector {
  void* data;
  DType dtype;
};
using Int64Vector = Vector;
using UInt8Vector = Vector;

// Element (r, c) lies at r / split * outer + r % split * row + c * col. A split of 0 is one run of rows.
struct Matrix {
  void* data;
  DType dtype;
  int64_t outer, row, col;
};
using QuantizedMatrix = Matrix;  // of int8 or float8

// backends/arguments.py raises if it has no value for a field, or a value for which there is no field.
#define NORMOPS_MEMBER(type, name) type name;
struct RowArguments {
  NORMOPS_ROW_FIELDS(NORMOPS_MEMBER)
};
struct ChannelArguments {
  NORMOPS_CHANNEL_FIELDS(NORMOPS_MEMBER)
};
struct GroupArguments {
  NORMOPS_GROUP_FIELDS(NORMOPS_MEMBER)
};

// Each library says `NORMOPS_DESCRIBE_ABI` once. It exports the members of each struct and enum, as text.
#define NORMOPS_MEMBER_TEXT(type, name) #type " " #name ";"
#define NORMOPS_ENUMERATOR_TEXT(name) #name ";"
#define NORMOPS_EXPORT_TEXT(name, text)      \
  NORMOPS_EXPORT const char* normops_##name; \
  const char* normops_##name = text;
#define NORMOPS_DESCRIBE_ABI                                                       \
  NORMOPS_EXPORT_TEXT(row_fields, NORMOPS_ROW_FIELDS(NORMOPS_MEMBER_TEXT))         \
  NORMOPS_EXPORT_TEXT(channel_fields, NORMOPS_CHANNEL_FIELDS(NORMOPS_MEMBER_TEXT)) \
  NORMOPS_EXPORT_TEXT(group_fields, NORMOPS_GROUP_FIELDS(NORMOPS_MEMBER_TEXT))     \
  NORMOPS_EXPORT_TEXT(dtypes, NORMOPS_DTYPES(NORMOPS_ENUMERATOR_TEXT))             \
  NORMOPS_EXPORT_TEXT(activations, NORMOPS_ACTIVATIONS(NORMOPS_ENUMERATOR_TEXT))

// Why no kernel can run on an input of this type, or null. Each kernel asks before it picks its arithmetic.
inline const char* refuse_input(DType dtype) {
  const bool known =
      dtype == DType::Float32 || dtype == DType::Float64 || dtype == DType::Float16 || dtype == DType::BFloat16;
  return known ? nullptr : "the kernels take float16, bfloat16, float32 or float64 input";
}

}  // namespace normops
