// Bfloat16 rows as int16s, for products with whole levels. It pays for NVFP4, and for integers where bfloat16s have no
// product of their own.
//
// A block of a row shares one step, a power of two. So an element is exact down to 1/128 of the block's largest, and
// a smaller one is off by at most 2^-15 of that. Sums within a block are integers, and exact.
#pragma once

#include "levels.h"

namespace moesaic {
namespace {

#ifdef MOESAIC_SHORT_DOT
template <class T>
constexpr bool kUsesFixedPoint = kPerWord<T> == 2;
#else
template <class T>
constexpr bool kUsesFixedPoint = false;

inline Floats short_dot(Floats, Floats, Floats) { __builtin_trap(); }
#endif

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// Fields `step` and `step + kSteps` of each word, less the group's zero point, as a pair of int16s.
template <class C>
inline Integers level_pair(Words words, int step, Words zero_pairs) {
  return (Integers)((Shorts)(words >> step * C::kBits & ((1u << C::kBits) - 1) * 0x10001) - (Shorts)zero_pairs);
}

// Writes a block's int16s, paired as `level_pair` pairs the levels, and returns its step. `to` may overlap it.
template <class C, int kInputs>
float fix_block(const float* block, void* to) {
  Word most = 15 << 23;  // which keeps the step and its inverse normal
  for (int i = 0; i < kInputs; ++i) {
    const Word size = load<Word>(block + i) & 0x7FFFFFFF;
    most = size > most ? size : most;
  }
  const Word exponent = most >> 23, step = (exponent - 14) << 23, inverse = (254 << 23) - step;
  int16_t steps[kInputs], pairs[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    const float shifted = block[i] * load<float>(&inverse) + 0x1.8p23f;  // the nearest integer is in the low bits
    steps[i] = load<Word>(&shifted);
  }
  for (int first = 0; first < kInputs; first += C::kFields) {
    MOESAIC_UNROLL
    for (int i = 0; i < C::kFields; ++i) pairs[first + i] = steps[first + i / 2 + i % 2 * C::kSteps];
  }
  __builtin_memcpy(to, pairs, sizeof pairs);
  return exponent == 255 ? __builtin_nanf("") : load<float>(&step);
}

}  // namespace
}  // namespace moesaic
