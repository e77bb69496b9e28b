// From the fields of quantized words to floats: levels, scales and zeros.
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
  if constexpr (sizeof(Vector) == 32) {
    // Eight lanes hold only the sizes. Each entry undoes the three bits that come along with the sign.
    static constexpr Word kSizeBits[8] = {0, 1 << 28, 2 << 28, 3 << 28, 4 << 28, 5 << 28, 6 << 28, 7 << 28};
    const Words sizes = load<Words>(kValues) ^ load<Words>(kSizeBits);
    return (Vector)(__builtin_shuffle(sizes, codes) ^ codes << 28);
  }
#endif
  Vector values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = kValues[codes[lane] & 15];
  return values;
}

// The low half of each word is a float16. No denormal arises on the way.
inline Floats float16s(Words words) {
  const Words size = words & 0x7FFF;
  const Floats subnormal = __builtin_convertvector((Integers)size, Floats) * 0x1p-24f;
  return (Floats)((size < 0x400 ? (Words)subnormal : (size << 13) + (112 << 23)) | (words & 0x8000) << 16);
}

// The scales of one vector of a panel's columns. `sides` are the panel's. NVFP4 reads its own.
inline Floats scales_of(const RowFormat& format, const Word* sides, unsigned group, int v) {
  const auto words = [&](unsigned word) { return load<Words>(sides + (word * kPanelVectors + v) * kLanes); };
  if (format.shared) return splat(load<float>(sides + group * kPanelVectors + v));
  if (format.scales == RowFormat::kBfloat16) return (Floats)(words(group / 2) >> group % 2 * 16 << 16);
  if (format.scales == RowFormat::kFloat16) return float16s(words(group / 2) >> group % 2 * 16);
  if (format.scales == RowFormat::kE8m0) return (Floats)((words(group / 4) >> group % 4 * 8 & 0xFF) << 23);
  return (Floats)words(group);
}

// Likewise. `zeros` are the panel's, or null.
template <class C>
inline Words zeros_of(const Word* zeros, unsigned group, int v) {
  if (C::kIsFloat) return Words{};
  if (!zeros) return Words{} + (1u << (C::kBits - 1));
  const Words words = load<Words>(zeros + (group / C::kFields * kPanelVectors + v) * kLanes);
  return words >> group % C::kFields * C::kBits & ((1u << C::kBits) - 1);
}

inline Floats negated(Words zeros) { return __builtin_convertvector(-(Integers)zeros, Floats); }

}  // namespace
}  // namespace moesaic
