// Vector arithmetic and bfloat16 conversion, written on the compiler's vector extensions.
#pragma once

#include "isa.h"

#define MOESAIC_UNROLL _Pragma("GCC unroll 16")

namespace moesaic {
namespace {

using Words = Word __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Bfloat16 = uint16_t;

constexpr float kInfinity = __builtin_inff();

template <class T>
constexpr int kPerWord = sizeof(Word) / sizeof(T);

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

template <class Value>
inline Value load(const void* address) {
  Value value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

inline void store(float* address, Floats value) { __builtin_memcpy(address, &value, sizeof value); }

inline Floats splat(float value) { return value - Floats{}; }

inline float widen(float value) { return value; }

inline float widen(Bfloat16 value) {
  const Word bits = Word(value) << 16;
  return load<float>(&bits);
}

// Rounds to nearest, ties to even.
template <class T>
inline T narrow(float value) {
  if constexpr (kPerWord<T> == 1) {
    return value;
  } else {
    const Word bits = load<Word>(&value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

// Not const, so that a tile can have it read from memory rather than give it a register.
__attribute__((used)) Word high_half_mask = 0xFFFF0000u;

// Element `part` of each of kLanes words, as floats.
template <class T>
inline Floats unpack(const Word* address, int part) {
  const Words words = load<Words>(address);
  if constexpr (kPerWord<T> == 1) return (Floats)words;
  return (Floats)(part == 0 ? words << 16 : words & high_half_mask);
}

inline float lane_sum(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

inline float lane_max(Floats values) {
  float most = values[0];
  for (int lane = 1; lane < kLanes; ++lane) most = values[lane] > most ? values[lane] : most;
  return most;
}

// e^x within two ulps. Exactly 1 at 0, and exactly 0 below -60, which keeps denormals out of later products.
inline Floats exponential(Floats x) {
  const Floats rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Floats bounded = x > 88.f ? splat(88.f) : x;
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), rounder);
  const Floats twos = shifted - rounder;
  // ln 2 in two parts, the first short enough that its product is exact.
  Floats rest = multiply_add(twos, splat(-0x1.62ep-1f), bounded);
  rest = multiply_add(twos, splat(-3.19461833e-5f), rest);

  constexpr float kSeries[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  Floats series = splat(1.f / 5040);
  MOESAIC_UNROLL
  for (int term = 0; term < 7; ++term) series = multiply_add(series, rest, splat(kSeries[term]));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -60.f ? Floats{} : series * power;
}

// A leaf whose first parameter is the dtype, from a template over the element type.
template <auto kForFloat, auto kForBfloat16, class... Arguments>
void by_dtype(Dtype dtype, Arguments... arguments) {
  (dtype == Dtype::kFloat32 ? kForFloat : kForBfloat16)(arguments...);
}

// A leaf that takes a task.
template <auto kForFloat, auto kForBfloat16, class Task>
void by_task(const Task& task) {
  (task.dtype == Dtype::kFloat32 ? kForFloat : kForBfloat16)(task);
}

}  // namespace
}  // namespace moesaic
