// Rows times quantized panels, with the bits of a plain product.
//
// Each weight is made whole, and rounded to the dtype. A panel's first tile does that as it goes, and leaves a plain
// panel for the others.
#pragma once

#include "quantized.h"

namespace moesaic {
namespace {

constexpr int kFirstTileRows = 4;  // which leaves registers for the words and the scales

// What `weight` takes for one group of a panel.
template <class C>
inline void read_group(const RowFormat& format, const QuantizedPanel& parts, int group, Floats* scales, Floats* offsets) {
  MOESAIC_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    scales[v] = scales_of(format, parts.sides, group, v);
    if constexpr (C::kIsFp8) scales[v] *= kFp8Factor;  // the loader refuses a scale that this could overflow
    offsets[v] = scales[v] * negated(zeros_of<C>(parts.zeros, group, v));  // exact
  }
}

template <class C>
inline Floats weight(Words words, int field, Floats scales, Floats offsets) {
  if constexpr (C::kIsFloat) return (C::kBits == 4 ? fp4(words, field) : small_fp8(words, field % 4)) * scales;
  const Words levels = words >> field * C::kBits & ((1u << C::kBits) - 1);
  return multiply_add(__builtin_convertvector((Integers)levels, Floats), scales, offsets);
}

#ifndef MOESAIC_PAIR_DOT
// Each lane gets its two floats as a pair of bfloat16s, rounded to nearest.
inline Words round_pairs(Floats first, Floats second) {
  const auto rounded = [](Floats values) { return (Words)values + 0x7FFF + ((Words)values >> 16 & 1); };
  return rounded(first) >> 16 | (rounded(second) & 0xFFFF0000u);
}
#endif

// Adds the products of two neighbouring inputs to a vector of each row's sums. With kKeeps, the weights go to `plain`.
template <class T, int kRows, bool kKeeps>
inline void add_two(const Staged<T>* const* rows, ptrdiff_t input, Floats first, Floats second, Word* plain, int v,
                    Floats (&sums)[kRows][kPanelVectors]) {
  plain += input / kPerWord<T> * kPanelColumns + v * kLanes;
  if constexpr (kPerWord<T> == 2) {
    const Words pairs = round_pairs(first, second);
    if constexpr (kKeeps) __builtin_memcpy(plain, &pairs, sizeof pairs);
#ifdef MOESAIC_PAIR_DOT
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][v] = pair_dot(load<Word>(rows[r] + input) + Words{}, pairs, sums[r][v]);
    return;
#endif
    first = (Floats)(pairs << 16);
    second = (Floats)(pairs & 0xFFFF0000u);
  } else if constexpr (kKeeps) {
    __builtin_memcpy(plain, &first, sizeof first);
    __builtin_memcpy(plain + kPanelColumns, &second, sizeof second);
  }
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    sums[r][v] = multiply_add(splat(widen(rows[r][input])), first, sums[r][v]);
    sums[r][v] = multiply_add(splat(widen(rows[r][input + 1])), second, sums[r][v]);
  }
}

// With kKeeps it prefetches from the next panel, and moves on by `ahead_step` bytes for each word of levels.
template <class T, class C, int kRows, bool kKeeps>
__attribute__((noinline)) void multiply_first_tile(const Product& product, int panel, ptrdiff_t ahead_step = 0) {
  const Staged<T>* rows[kRows];
  Floats sums[kRows][kPanelVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const Staged<T>*>(product.rows[r]);
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{};
  }
  const QuantizedPanel parts(product, panel);
  const ptrdiff_t group = product.format.group;
  const Word* levels = parts.levels;
  const char* ahead = parts.in_next_panel(levels);
  Word* const plain = product.scratch;
  for (ptrdiff_t input = 0, index = 0; input < product.format.inputs; ++index) {
    parts.fetch_sides(index);
    Floats scales[kPanelVectors], offsets[kPanelVectors];
    read_group<C>(product.format, parts, index, scales, offsets);
    for (const ptrdiff_t end = input + group; input < end; input += C::kFields, levels += kPanelColumns) {
      fetch_word_row(kKeeps ? ahead : parts.ahead_of(levels));
      ahead += ahead_step;
      MOESAIC_UNROLL
      for (int field = 0; field < C::kFields; field += 2) {
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words words = load<Words>(levels + v * kLanes);
          add_two<T, kRows, kKeeps>(rows, input + field, weight<C>(words, field, scales[v], offsets[v]),
                                    weight<C>(words, field + 1, scales[v], offsets[v]), plain, v, sums);
        }
      }
    }
  }
  alignas(kLineBytes) float totals[kRows][kPanelColumns];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) store(totals[r] + v * kLanes, sums[r][v]);
  }
  finish_rows<T>(product, 0, kRows, panel, totals[0]);
}

template <class T, int kRows>
__attribute__((noinline)) void multiply_later_tile(const Product& product, int row, int panel, const char* ahead,
                                                   ptrdiff_t ahead_step) {
  const Word* columns[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) columns[v] = product.scratch + v * kLanes;
  alignas(kLineBytes) float totals[kRows * kPanelColumns];
  dot_tile<T, kRows, kPanelVectors, kPanelColumns>(
      product.rows + row, columns, product.format.inputs / kPerWord<T>, totals, kPanelColumns,
      [&](ptrdiff_t word) { __builtin_prefetch(ahead + word * ahead_step, 0, 2); });
  finish_rows<T>(product, row, kRows, panel, totals);
}

// The tiles share the prefetching, so that memory stays busy. The first takes longest, and does two shares.
template <class T, class C>
void multiply_dequantized(const Product& product) {
  const int count = product.row_count, later = count > kTileRows ? divide_up(count - kFirstTileRows, kTileRows) : 0;
  const ptrdiff_t panel_bytes = ptrdiff_t(product.words) * kWordRowBytes, shares = 2 + later;
  const ptrdiff_t share_bytes = ptrdiff_t(product.format.inputs) * C::kBits / 32 * kWordRowBytes / shares;
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    if (!later) {
      with_rows(count, [&](auto rows) { multiply_first_tile<T, C, decltype(rows)::value, false>(product, panel); });
      continue;
    }
    multiply_first_tile<T, C, kFirstTileRows, true>(product, panel, divide_up(2 * kWordRowBytes, shares));
    const char* ahead = reinterpret_cast<const char*>(product.panels) + (panel + 1) * panel_bytes + 2 * share_bytes;
    for (int row = kFirstTileRows, left = later; left > 0; --left, ahead += share_bytes) {
      const int height = divide_up(count - row, left);
      with_rows(height, [&](auto rows) {
        multiply_later_tile<T, decltype(rows)::value>(product, row, panel, ahead,
                                                      divide_up(share_bytes, product.format.inputs / kPerWord<T>));
      });
      row += height;
    }
  }
}

}  // namespace
}  // namespace moesaic
