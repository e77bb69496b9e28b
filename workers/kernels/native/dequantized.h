// Rows times quantized panels, where pairs of bfloat16s multiply at twice the rate of floats.
//
// There the scaling of each block's sums, as in quantized.h, would cost more than it saves. So each weight is made
// whole, and rounded to bfloat16. A panel's first tile does that as it goes, and leaves a plain panel for the others.
#pragma once

#include "quantized.h"

#ifdef MOESAIC_PAIR_DOT
namespace moesaic {
namespace {

constexpr int kFirstTileRows = 4;  // which leaves registers for the words and the scales

template <class C>
inline Floats weight(Words words, int field, Floats scales, Floats offsets) {
  if constexpr (C::kIsFloat) return (C::kBits == 4 ? fp4(words, field) : small_fp8(words, field % 4)) * scales;
  const Words levels = words >> field * C::kBits & ((1u << C::kBits) - 1);
  return multiply_add(__builtin_convertvector((Integers)levels, Floats), scales, offsets);
}

// With kKeeps it prefetches from the next panel, and moves on by `ahead_step` bytes for each word of levels.
template <class C, int kRows, bool kKeeps>
__attribute__((noinline)) void multiply_first_tile(const Product& product, int panel, ptrdiff_t ahead_step = 0) {
  const Bfloat16* rows[kRows];
  Floats sums[kRows][kPanelVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const Bfloat16*>(product.rows[r]);
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{};
  }
  const QuantizedPanel<C> parts(product, panel);
  const ptrdiff_t group = product.format.group;
  const Word *levels = parts.levels, *groups = parts.groups;
  const char* ahead = parts.in_next_panel(levels);
  Word* plain = product.scratch;
  for (ptrdiff_t input = 0; input < product.format.inputs; groups += kPanelColumns) {
    fetch_word_row(parts.in_next_panel(groups));
    Floats scales[kPanelVectors], offsets[kPanelVectors];
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words words = load<Words>(groups + v * kLanes);
      scales[v] = scales_of<C>(words);
      if constexpr (C::kIsFp8) scales[v] *= kFp8Factor;  // the loader refuses a scale that this could overflow
      offsets[v] = scales[v] * minus_zeros_of<C>(words);  // exact
    }
    for (const ptrdiff_t end = input + group; input < end; input += C::kFields, levels += kPanelColumns) {
      fetch_word_row(kKeeps ? ahead : parts.ahead_of(levels));
      ahead += ahead_step;
      MOESAIC_UNROLL
      for (int field = 0; field < C::kFields; field += 2) {
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words words = load<Words>(levels + v * kLanes);
          const Words pairs = round_pairs(weight<C>(words, field, scales[v], offsets[v]),
                                          weight<C>(words, field + 1, scales[v], offsets[v]));
          if constexpr (kKeeps) __builtin_memcpy(plain, &pairs, sizeof pairs), plain += kLanes;
          MOESAIC_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r][v] = pair_dot(load<Word>(rows[r] + input + field) + Words{}, pairs, sums[r][v]);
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
  for (int r = 0; r < kRows; ++r) finish_panel<Bfloat16>(product, r, panel, totals[r]);
}

template <int kRows>
__attribute__((noinline)) void multiply_later_tile(const Product& product, int row, int panel, const char* ahead,
                                                   ptrdiff_t ahead_step) {
  const Word* columns[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) columns[v] = product.scratch + v * kLanes;
  alignas(kLineBytes) float totals[kRows * kPanelColumns];
  dot_tile<Bfloat16, kRows, kPanelVectors, kPanelColumns>(
      product.rows + row, columns, product.format.inputs / 2, totals, kPanelColumns,
      [&](ptrdiff_t word) { __builtin_prefetch(ahead + word * ahead_step, 0, 2); });
  for (int r = 0; r < kRows; ++r) finish_panel<Bfloat16>(product, row + r, panel, totals + r * kPanelColumns);
}

// The tiles share the prefetching, so that memory stays busy. The first takes longest, and does two shares.
template <class C>
void multiply_dequantized(const Product& product) {
  const int count = product.row_count, later = count > kTileRows ? divide_up(count - kFirstTileRows, kTileRows) : 0;
  const ptrdiff_t panel_bytes = ptrdiff_t(product.words) * kWordRowBytes, shares = 2 + later;
  const ptrdiff_t share_bytes = ptrdiff_t(product.format.inputs) * C::kBits / 32 * kWordRowBytes / shares;
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    if (!later) {
      with_rows(count, [&](auto rows) { multiply_first_tile<C, decltype(rows)::value, false>(product, panel); });
      continue;
    }
    multiply_first_tile<C, kFirstTileRows, true>(product, panel, divide_up(2 * kWordRowBytes, shares));
    const char* ahead = reinterpret_cast<const char*>(product.panels) + (panel + 1) * panel_bytes + 2 * share_bytes;
    for (int row = kFirstTileRows, left = later; left > 0; --left, ahead += share_bytes) {
      const int height = divide_up(count - row, left);
      with_rows(height, [&](auto rows) {
        multiply_later_tile<decltype(rows)::value>(product, row, panel, ahead,
                                                   divide_up(share_bytes, product.format.inputs / 2));
      });
      row += height;
    }
  }
}

template <>
void restage<Bfloat16>(RowFormat, void*) {}

template <>
void multiply_quantized<Bfloat16>(const Product& product) {
  with_code(product.format, [&](auto code) { multiply_dequantized<decltype(code)>(product); });
}

}  // namespace
}  // namespace moesaic
#endif
