// From the fields of quantized words to floats.
#pragma once

#include "simd.h"

namespace moesaic {
namespace {

using Integers = int32_t __attribute__((vector_size(4 * kLanes)));

// How a matrix is quantized, as a type. A word of levels takes kSteps multiplications.
template <int kBitCount, bool kFloats, bool kFixedPoint = false>
struct Code {
  static constexpr int kBits = kBitCount, kFields = 32 / kBitCount, kSteps = kFields >> kFixedPoint;
  static constexpr bool kIsFloat = kFloats, kIsFixedPoint = kFixedPoint;
};

template <bool kFixedPoint = false, class Body>
inline void with_code(const RowFormat& format, Body body) {
  if (format.floats) return format.bits == 4 ? body(Code<4, true>{}) : body(Code<8, true>{});
  format.bits == 4 ? body(Code<4, false, kFixedPoint>{}) : body(Code<8, false, kFixedPoint>{});
}

// An e4m3 in a float's bits is too small by this factor.
constexpr float kFp8Factor = 0x1p120f;

inline Floats small_fp8(Words words, int field) {
  return (Floats)((Words)((Integers)(words << (24 - 8 * field)) >> 4) & 0x87F00000u);
}

// From a table, since the same trick would make every 0.5 a denormal, which some processors multiply slowly.
template <class Vector = Floats>
inline Vector fp4(Words words, int field) {
  static constexpr float kValues[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Words codes = words >> 4 * field;
#ifndef __clang__
  if constexpr (sizeof(Vector) == 64) return __builtin_shuffle(load<Vector>(kValues), codes);
  if constexpr (sizeof(Vector) == 32) return __builtin_shuffle(load<Vector>(kValues), load<Vector>(kValues + 8), codes);
#endif
  Vector values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = kValues[codes[lane] & 15];
  return values;
}

template <class C>
inline Floats scales_of(Words groups) {
  return (Floats)(C::kIsFloat ? groups : groups & ~0xFFu);
}

template <class C>
inline Floats minus_zeros_of(Words groups) {
  return C::kIsFloat ? Floats{} : __builtin_convertvector(-(Integers)(groups & 0xFF), Floats);
}

}  // namespace
}  // namespace moesaic
