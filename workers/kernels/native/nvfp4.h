// Rows times NVFP4 panels.
//
// Each group of 16 inputs adds scale * row . levels to each output, and the row's factor multiplies the total. No
// weight and no input is rounded, and the order is the same for every tile shape.
//
// Where bfloat16s multiply in pairs, one look-up turns fields k and k + 4 of a word into a pair. `restage_nvfp4` pairs
// the inputs in the same way.
#pragma once

#include "quantized.h"

namespace moesaic {
namespace {

constexpr int kFp4Group = 16, kFp4GroupWords = 2;
constexpr int kSpanGroups = 4;  // whose scales are one word

template <class T>
constexpr int kFp4Steps = kMultipliesPairs<T> ? 4 : 8;  // the multiplications for a word of levels

template <class T>
void restage_nvfp4(RowFormat format, void* staged) {
  using Eight = Bfloat16 __attribute__((vector_size(16)));
  for (int first = 0; kMultipliesPairs<T> && first < format.inputs; first += 8) {
    const Eight in = load<Eight>(static_cast<Bfloat16*>(staged) + first);
    const Eight out = {in[0], in[4], in[1], in[5], in[2], in[6], in[3], in[7]};
    __builtin_memcpy(static_cast<Bfloat16*>(staged) + first, &out, sizeof out);
  }
}

// The operand of one step: floats, or pairs of bfloat16s.
template <class T>
inline Floats fp4_operand(Words words, int step) {
#ifdef MOESAIC_PAIR_DOT
  if constexpr (kMultipliesPairs<T>) {
    static constexpr Bfloat16 kValues[32] = {  // twice, since a bit of the next field comes along
        0, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0, 0, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0,
        0, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0, 0, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0};
    return (Floats)look_up_halves(load<Words>(kValues), words >> 4 * step);
  }
#endif
  return fp4(words, step);
}

template <class T>
inline Floats add_step(const Word* input, Floats operand, Floats sum) {
#ifdef MOESAIC_PAIR_DOT
  if constexpr (kMultipliesPairs<T>) return pair_dot(load<Word>(input) + Words{}, (Words)operand, sum);
#endif
  return multiply_add(splat(load<float>(input)), operand, sum);
}

// Up to kSpanGroups groups of one panel.
struct Fp4Span {
  int first_word, groups;  // the first is counted in a column's levels
  const Word* levels;
  const char* ahead;  // the levels to prefetch meanwhile
  Floats scales[kSpanGroups][kPanelVectors];
};

template <class Body>
inline void for_spans(const Product& product, const QuantizedPanel& parts, Body body) {
  Fp4Span span;
  const Word* scales = parts.sides;
  const int groups = product.format.inputs / kFp4Group;
  for (int first = 0; first < groups; first += kSpanGroups, scales += kPanelColumns) {
    fetch_word_row(parts.in_next_panel(scales));
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words words = load<Words>(scales + v * kLanes);
      MOESAIC_UNROLL
      for (int group = 0; group < kSpanGroups; ++group) span.scales[group][v] = small_fp8(words, group) * kFp8Factor;
    }
    span.first_word = first * kFp4GroupWords;
    span.groups = smaller(kSpanGroups, groups - first);
    span.levels = parts.levels + ptrdiff_t(span.first_word) * kPanelColumns;
    span.ahead = parts.ahead_of(span.levels);
    body(span);
  }
  fetch_word_row(parts.in_next_panel(scales));  // the factors
}

// Adds a span to kRows rows' totals. `weights` and the prefetching are as in `add_block`.
template <class T, int kRows, int kCacheLevel, class Weights>
inline void add_span(const void* const* staged, const Fp4Span& span, float* totals, Weights weights, const char* ahead,
                     ptrdiff_t ahead_step) {
  constexpr int kSteps = kFp4Steps<T>;
  const Word* rows[kRows];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = static_cast<const Word*>(staged[r]) + span.first_word * kSteps;
  for (ptrdiff_t group = 0; group < span.groups; ++group) {
    Floats sums[kRows][kPanelVectors];
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{};
    }
    MOESAIC_UNROLL
    for (int half = 0; half < kFp4GroupWords; ++half, ahead += ahead_step) {
      const ptrdiff_t word = group * kFp4GroupWords + half;
      fetch_word_row<kCacheLevel>(ahead);
      MOESAIC_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        Floats operands[kPanelVectors];
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) operands[v] = weights(word, step, v);
        MOESAIC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          MOESAIC_UNROLL
          for (int v = 0; v < kPanelVectors; ++v)
            sums[r][v] = add_step<T>(rows[r] + word * kSteps + step, operands[v], sums[r][v]);
        }
      }
    }
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      MOESAIC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* total = totals + r * kPanelColumns + v * kLanes;
        store(total, multiply_add(sums[r][v], span.scales[group][v], load<Floats>(total)));
      }
    }
  }
}

template <class T, int kRows>
__attribute__((noinline)) void add_fp4_directly(const Product& product, const QuantizedPanel& parts, int row,
                                                float* totals) {
  for_spans(product, parts, [&](const Fp4Span& span) {
    const auto unpack = [&](ptrdiff_t word, int step, int v) {
      return fp4_operand<T>(load<Words>(span.levels + word * kPanelColumns + v * kLanes), step);
    };
    add_span<T, kRows, 1>(product.rows + row, span, totals, unpack, span.ahead, kWordRowBytes);
  });
}

template <class T, int kRows>
__attribute__((noinline)) void add_unpacked_span(const void* const* rows, const Fp4Span& span, const float* unpacked,
                                                 float* totals, const char* ahead, ptrdiff_t ahead_step) {
  const auto read = [&](ptrdiff_t word, int step, int v) {
    return load<Floats>(unpacked + (word * kFp4Steps<T> + step) * kPanelColumns + v * kLanes);
  };
  add_span<T, kRows, 2>(rows, span, totals, read, ahead, ahead_step);
}

// The tiles share one unpacking of each span, and the prefetching.
template <class T>
void add_fp4_unpacked(const Product& product, const QuantizedPanel& parts, int row, int rows, float* totals) {
  alignas(kLineBytes) float unpacked[kSpanGroups * kFp4Group * kPanelColumns];
  const int tiles = divide_up(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  const ptrdiff_t ahead_step = divide_up(kWordRowBytes, tiles);
  for_spans(product, parts, [&](const Fp4Span& span) {
    const int words = span.groups * kFp4GroupWords;
    for (int word = 0; word < words; ++word) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words levels = load<Words>(span.levels + word * kPanelColumns + v * kLanes);
        MOESAIC_UNROLL
        for (int step = 0; step < kFp4Steps<T>; ++step)
          store(unpacked + (word * kFp4Steps<T> + step) * kPanelColumns + v * kLanes, fp4_operand<T>(levels, step));
      }
    }
    for (int tile = 0, first = 0; tile < tiles; first += height + (tile++ < taller))
      with_rows(height + (tile < taller), [&](auto count) {
        add_unpacked_span<T, decltype(count)::value>(product.rows + row + first, span, unpacked,
                                                     totals + first * kPanelColumns,
                                                     span.ahead + tile * words * ahead_step, ahead_step);
      });
  });
}

template <class T>
void multiply_nvfp4(const Product& product) {
  for_chunks<T>(product, [&](int panel, int row, int rows, float* totals) {
    const QuantizedPanel parts(product, panel);
    if (rows > kDirectRows)
      add_fp4_unpacked<T>(product, parts, row, rows, totals);
    else
      with_rows<kDirectRows>(rows, [&](auto count) { add_fp4_directly<T, decltype(count)::value>(product, parts, row, totals); });
    const Word* factors = parts.end - kPanelColumns;
    for (int i = 0; i < rows * kPanelColumns; i += kLanes)
      store(totals + i, load<Floats>(totals + i) * load<Floats>(factors + i % kPanelColumns));
  });
}

}  // namespace
}  // namespace moesaic
