// The register tile under every dot product: matrix products and attention scores alike.
//
// A lane is one output element, and it adds its terms first to last. Nothing is ever summed across lanes, so
// tiles of every shape give the same bits.
#pragma once

#include "simd.h"

namespace moesaic {
namespace {

#ifdef MOESAIC_PAIR_DOT
constexpr bool kHasPairDot = true;
template <class T>
using Staged = T;
#else
constexpr bool kHasPairDot = false;
template <class T>
using Staged = float;
#endif

template <class T>
constexpr bool kMultipliesPairs = kHasPairDot && kPerWord<T> == 2;

constexpr int kTileRows = 6;
constexpr int kPanelColumns = kPanelVectors * kLanes;

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body(Constant<rows>)` for a row count from 1 to kTileRows.
template <int kRows = kTileRows, class Body>
inline void with_rows(int rows, Body body) {
  if (rows == kRows) return body(Constant<kRows>{});
  if constexpr (kRows > 1) with_rows<kRows - 1>(rows, body);
}

template <class T>
void stage(const void* row, int width, void* staged) {
  const T* from = static_cast<const T*>(row);
  Staged<T>* to = static_cast<Staged<T>*>(staged);
  for (int i = 0; i < width; ++i) {
    if constexpr (kHasPairDot) to[i] = from[i];
    else to[i] = widen(from[i]);
  }
  if (width % kPerWord<T>) to[width] = 0;
}

// sums[r][v] += rows[r] . columns[v] over word `word`. A column's words lie kStride apart.
template <class T, int kRows, int kVectors, int kStride>
inline void add_word(const Staged<T>* const* rows, const Word* const* columns, ptrdiff_t word,
                     Floats (&sums)[kRows][kVectors]) {
#ifdef MOESAIC_PAIR_DOT
  if constexpr (kPerWord<T> == 2) {
    Words weights[kVectors];
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load<Words>(columns[v] + word * kStride);
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words pair = load<Word>(rows[r] + 2 * word) + Words{};
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = pair_dot(pair, weights[v], sums[r][v]);
    }
    return;
  }
#endif
  MOESAIC_UNROLL
  for (int part = 0; part < kPerWord<T>; ++part) {
    Floats weights[kVectors];
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = unpack<T>(columns[v] + word * kStride, part);
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats input = splat(widen(rows[r][word * kPerWord<T> + part]));
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(input, weights[v], sums[r][v]);
    }
    // Makes the compiler load the words and the mask again: keeping them in registers would spill a sum.
    if constexpr (kRows * kVectors >= 10) asm volatile("" ::: "memory");
  }
}

// Writes kRows x kVectors vectors of dot products to `results`. `prefetch(word)` runs once for each word.
template <class T, int kRows, int kVectors, int kStride, class Prefetch>
inline void dot_tile(const void* const* staged_rows, const Word* const* columns, int words, float* results,
                     int result_stride, Prefetch prefetch) {
  const Staged<T>* rows[kRows];
  Floats sums[kRows][kVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const Staged<T>*>(staged_rows[r]);
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  for (ptrdiff_t word = 0; word < words; ++word) {
    prefetch(word);
    add_word<T, kRows, kVectors, kStride>(rows, columns, word, sums);
  }
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) store(results + r * result_stride + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace moesaic
