// Rows times NVFP4 panels.
//
// Each group of 16 inputs adds scale * row . levels to each output, and the row's factor multiplies the total. No
// weight is rounded, and the order is the same for every tile shape.
//
// The levels are whole numbers of halves. So where fixed_point.h applies, a look-up turns fields k and k + 4 of a word
// into a pair of int16s, and a group's sum is exact.
#pragma once

#include "quantized.h"

namespace moesaic {
namespace {

constexpr int kFp4Group = 16, kFp4GroupWords = 2;
constexpr int kSpanGroups = 4;    // whose scales are one word
constexpr int kFp4Block = 32;     // the inputs that share a step in fixed point
constexpr float kPairUnit = 512;  // a level of 1 as an int16, which leaves its low byte empty. No group's sum overflows.

template <class T>
using Fp4Code = Code<4, true, kUsesFixedPoint<T>>;

// In fixed point, a staged row is followed by each block's step.
template <class T>
void restage_nvfp4(RowFormat format, void* staged) {
  if constexpr (kUsesFixedPoint<T>) {
    Staged<T>* row = static_cast<Staged<T>*>(staged);
    float* steps = reinterpret_cast<float*>(row + format.inputs);
    for (int first = 0; first < format.inputs; first += kFp4Block) {
      float block[kFp4Block];
      for (int i = 0; i < kFp4Block; ++i) block[i] = widen(row[first + i]);
      *steps++ = fix_block<Fp4Code<T>, kFp4Block>(block, static_cast<int16_t*>(staged) + first);
    }
  }
}

inline Floats fp4_pair(Words words, int step) {
#define MOESAIC_FP4_HALVES(unit) \
  0, unit, 2 * unit, 3 * unit, 4 * unit, 6 * unit, 8 * unit, 12 * unit, \
  0, -unit, -2 * unit, -3 * unit, -4 * unit, -6 * unit, -8 * unit, -12 * unit
#if defined(__AVX2__) && !defined(__AVX512BW__)
  // Fields 0, 2, 4 and 6 are looked up together, as bytes, and so are the odd ones. The compiler shares that work.
  static constexpr int8_t kTable[32] = {MOESAIC_FP4_HALVES(1), MOESAIC_FP4_HALVES(1)};
  Words octets;
  asm("vpshufb %2, %1, %0" : "=x"(octets) : "x"(load<Words>(kTable)), "x"(words >> step % 2 * 4 & 0x0F0F0F0F));
  return step < 2 ? (Floats)((Shorts)octets << 8) : (Floats)(octets & 0xFF00FF00u);
#else
  // The table is there twice, since a bit of the next field comes along.
  static constexpr int16_t kTable[32] = {MOESAIC_FP4_HALVES(256), MOESAIC_FP4_HALVES(256)};
  Shorts pairs = (Shorts)(words >> 4 * step);
#ifdef __AVX512BW__
  asm("vpermw %2, %1, %0" : "=v"(pairs) : "v"(pairs), "v"(load<Shorts>(kTable)));
#else
  for (int i = 0; i < 2 * kLanes; ++i) pairs[i] = kTable[pairs[i] & 31];
#endif
  return (Floats)pairs;
#endif
#undef MOESAIC_FP4_HALVES
}

// The operand of one step.
template <class T>
inline Floats fp4_operand(Words words, int step) {
  if constexpr (kUsesFixedPoint<T>) return fp4_pair(words, step);
  else return fp4(words, step);
}

template <class T>
inline Floats add_step(const Word* input, Floats operand, Floats sum) {
  if constexpr (kUsesFixedPoint<T>) return short_dot((Floats)(load<Word>(input) + Words{}), operand, sum);
  else return multiply_add(splat(load<float>(input)), operand, sum);
}

// The processor's own prefetcher follows each page by itself. So a lone tile takes lines from four pages in turn, which
// keeps more of them in flight. Over a run of four pages, the word rows' addresses map to every line once.
constexpr uintptr_t kPageBytes = 4096, kPageRunBytes = 4 * kPageBytes;

inline void fetch_across_pages(const char* word_row) {
  const uintptr_t in_run = uintptr_t(word_row) % kPageRunBytes;
  MOESAIC_UNROLL
  for (int page = 0; page < 4; ++page) __builtin_prefetch(word_row - in_run + in_run / 4 + page * kPageBytes, 0, 2);
}

// Up to kSpanGroups groups of one panel.
struct Fp4Span {
  int first_word, groups;  // the first is counted in a column's levels
  int to_steps;            // the words from a staged row's first element in the span to its first step
  const Word* levels;
  const char* ahead;  // the levels to prefetch meanwhile
  Floats scales[kSpanGroups][kPanelVectors];
};

// Turns a word row of scales into floats. With a `factor` of kFp8Factor, those are the scales themselves.
inline void read_span_scales(const QuantizedPanel& parts, const Word* word_row, float factor,
                             Floats (&scales)[kSpanGroups][kPanelVectors]) {
  fetch_word_row(parts.in_next_panel(word_row));
  MOESAIC_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const Words words = load<Words>(word_row + v * kLanes);
    MOESAIC_UNROLL
    for (int group = 0; group < kSpanGroups; ++group) scales[group][v] = small_fp8(words, group) * factor;
  }
}

inline void apply_factors(const Word* factors, int rows, float* totals) {
  for (int i = 0; i < rows * kPanelColumns; i += kLanes)
    store(totals + i, load<Floats>(totals + i) * load<Floats>(factors + i % kPanelColumns));
}

template <class T, class Body>
inline void for_spans(const Product& product, const QuantizedPanel& parts, Body body) {
  constexpr float kScaleFactor = kUsesFixedPoint<T> ? kFp8Factor / kPairUnit : kFp8Factor;
  const int row_words = product.format.inputs / kPerWord<Staged<T>>;
  Fp4Span span;
  const Word* scales = parts.sides;
  const int groups = product.format.inputs / kFp4Group;
  for (int first = 0; first < groups; first += kSpanGroups, scales += kPanelColumns) {
    read_span_scales(parts, scales, kScaleFactor, span.scales);
    span.first_word = first * kFp4GroupWords;
    span.to_steps = row_words + first * kFp4Group / kFp4Block - span.first_word * Fp4Code<T>::kSteps;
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
  constexpr int kSteps = Fp4Code<T>::kSteps;
  const Word* rows[kRows];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = static_cast<const Word*>(staged[r]) + span.first_word * kSteps;
  for (ptrdiff_t group = 0; group < span.groups; ++group) {
    Floats sums[kRows][kPanelVectors];  // in fixed point, their bits are int32s
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{};
    }
    MOESAIC_UNROLL
    for (int half = 0; half < kFp4GroupWords; ++half, ahead += ahead_step) {
      const ptrdiff_t word = group * kFp4GroupWords + half;
      if constexpr (kCacheLevel == 1 && kWordRowBytes == 4 * kLineBytes) fetch_across_pages(ahead + kPageRunBytes);
      else fetch_word_row<kCacheLevel>(ahead);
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
        if constexpr (kUsesFixedPoint<T>) {
          const float step = load<float>(rows[r] + span.to_steps + group / (kFp4Block / kFp4Group));
          sums[r][v] = __builtin_convertvector((Integers)sums[r][v], Floats) * step;
        }
        float* total = totals + r * kPanelColumns + v * kLanes;
        store(total, multiply_add(sums[r][v], span.scales[group][v], load<Floats>(total)));
      }
    }
  }
}

template <class T, int kRows>
__attribute__((noinline)) void add_fp4_directly(const Product& product, const QuantizedPanel& parts, int row,
                                                float* totals) {
  for_spans<T>(product, parts, [&](const Fp4Span& span) {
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
    return load<Floats>(unpacked + (word * Fp4Code<T>::kSteps + step) * kPanelColumns + v * kLanes);
  };
  add_span<T, kRows, 2>(rows, span, totals, read, ahead, ahead_step);
}

// The tiles share one unpacking of each span, and the prefetching.
template <class T>
void add_fp4_unpacked(const Product& product, const QuantizedPanel& parts, int row, int rows, float* totals) {
  alignas(kLineBytes) float unpacked[kSpanGroups * kFp4Group * kPanelColumns];
  const int tiles = divide_up(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  const ptrdiff_t ahead_step = divide_up(kWordRowBytes, tiles);
  for_spans<T>(product, parts, [&](const Fp4Span& span) {
    const int words = span.groups * kFp4GroupWords;
    for (int word = 0; word < words; ++word) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words levels = load<Words>(span.levels + word * kPanelColumns + v * kLanes);
        MOESAIC_UNROLL
        for (int step = 0; step < Fp4Code<T>::kSteps; ++step)
          store(unpacked + (word * Fp4Code<T>::kSteps + step) * kPanelColumns + v * kLanes, fp4_operand<T>(levels, step));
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
  for_chunks(product, finish_rows<T>, [&](int panel, int row, int rows, float* totals) {
    const QuantizedPanel parts(product, panel);
    if (rows > kDirectRows)
      add_fp4_unpacked<T>(product, parts, row, rows, totals);
    else
      with_rows<kDirectRows>(rows, [&](auto count) { add_fp4_directly<T, decltype(count)::value>(product, parts, row, totals); });
    apply_factors(parts.end - kPanelColumns, rows, totals);
  });
}

}  // namespace
}  // namespace moesaic
