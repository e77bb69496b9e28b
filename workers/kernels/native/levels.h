// From the fields of quantized words to floats.
#pragma once

#include "fp8.h"

namespace moesaic {
namespace {

// How a matrix is quantized, as a type. A word of levels takes kSteps multiplications.
template <int kBitCount, bool kFloats, bool kFixedPoint = false>
struct Code {
  static constexpr int kBits = kBitCount, kFields = 32 / kBitCount, kSteps = kFields >> kFixedPoint;
  static constexpr bool kIsFloat = kFloats, kIsFp8 = kFloats && kBitCount == 8, kIsFixedPoint = kFixedPoint;
};

template <bool kFixedPoint = false, class Body>
inline void with_code(const RowFormat& format, Body body) {
  if (format.floats) return format.bits == 4 ? body(Code<4, true>{}) : body(Code<8, true>{});
  format.bits == 4 ? body(Code<4, false, kFixedPoint>{}) : body(Code<8, false, kFixedPoint>{});
}

// From a table, since moving the bits would make every 0.5 a denormal.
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
