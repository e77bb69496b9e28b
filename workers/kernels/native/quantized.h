// Rows times quantized panels, block by block.
//
// The inputs go by in blocks that lie within one group. A block adds scale * row . (levels - zero) to each
// output, and that order is the same for every tile shape.
//
// Where fixed_point.h does not apply, the arithmetic is in floats. An integer level is then masked out of its word but
// not shifted down, which saves an instruction in three. It is too large by a power of two, so `restage` makes the
// element that it meets smaller by the same. An FP8 level is too small, which the row and the scale make up for.
#pragma once

#include "fixed_point.h"
#include "product.h"

namespace moesaic {
namespace {

constexpr int kMostBlockInputs = 64;
constexpr int kDirectRows = 4;  // more rows than this share one unpacking of each block
constexpr int kChunkRows = 48;  // their totals stay in the L1 cache, beside the unpacked block
constexpr float kFp8RowFactor = 0x1p80f;  // elements from 2^-80 to 2^47 stay finite, and their products normal

inline int block_inputs(const RowFormat& format) {
  return format.group % kMostBlockInputs ? kMostBlockInputs / 2 : kMostBlockInputs;
}

// The highest level of a word is shifted down after all, since its top bit would count as a sign.
template <class C>
inline Floats level(Words words, int field, Words zero_pairs) {
  constexpr int kBits = C::kBits;
  if constexpr (C::kIsFixedPoint) return (Floats)level_pair<C>(words, field, zero_pairs);
  if constexpr (C::kIsFloat) return kBits == 4 ? fp4(words, field) : small_fp8(words, field % 4);
  const Words masked = field == C::kFields - 1 ? words >> (32 - kBits) : words & (((1u << kBits) - 1) << field * kBits);
  return __builtin_convertvector((Integers)masked, Floats);
}

template <class C>
void restage_floats(RowFormat format, float* row) {
  const int block = block_inputs(format);
  float factors[kMostBlockInputs];
  for (int i = 0; i < kMostBlockInputs; ++i) {
    const int field = i % C::kFields, shift = C::kIsFloat || field == C::kFields - 1 ? 0 : field * C::kBits;
    factors[i] = C::kIsFp8 ? kFp8RowFactor : 1.f / (1u << shift);
  }
  float* sums = row + format.inputs;
  for (int first = 0; first < format.inputs; first += block, row += block) {
    float wide[kMostBlockInputs];
    for (int i = 0; i < block; ++i) wide[i] = row[i];
    for (int i = 0; i < block; ++i) row[i] *= factors[i];
    Floats sum{};
    for (int i = 0; i < block; i += kLanes) sum += load<Floats>(wide + i);
    *sums++ = lane_sum(sum);
  }
}

template <class C>
void restage_fixed(RowFormat format, float* row) {
  const int block = block_inputs(format);
  float* steps = row + format.inputs;
  for (int first = 0; first < format.inputs; first += block) {
    void* to = reinterpret_cast<int16_t*>(row) + first;
    *steps++ = block == kMostBlockInputs ? fix_block<C, kMostBlockInputs>(row + first, to)
                                         : fix_block<C, kMostBlockInputs / 2>(row + first, to);
  }
}

// After a staged row comes a float for each block: its step in fixed point, and otherwise its sum.
template <class T>
void restage_blocks(RowFormat format, void* staged) {
  with_code<kUsesFixedPoint<T>>(format, [&](auto code) {
    using C = decltype(code);
    if constexpr (C::kIsFixedPoint) restage_fixed<C>(format, static_cast<float*>(staged));
    else restage_floats<C>(format, static_cast<float*>(staged));
  });
}

// Where a panel's parts lie.
struct QuantizedPanel {
  const Word *levels, *sides, *zeros, *end;
  int side_bytes_per_group;

  QuantizedPanel(const Product& product, int panel)
      : levels(product.panels + ptrdiff_t(panel) * product.words * kPanelColumns),
        sides(levels + ptrdiff_t(level_words(product.format)) * kPanelColumns),
        zeros(product.format.zeros ? sides + scale_words(product.format) * kPanelColumns : nullptr),
        end(levels + ptrdiff_t(product.words) * kPanelColumns),
        side_bytes_per_group(divide_up((end - sides) * sizeof(Word), product.format.inputs / product.format.group)) {}

  // Prefetches this group's share of the next panel's sides.
  void fetch_sides(ptrdiff_t group) const {
    const char* share = in_next_panel(sides) + group * side_bytes_per_group;
    for (int line = 0; line < side_bytes_per_group; line += kLineBytes) __builtin_prefetch(share + line, 0, 2);
  }

  const char* in_next_panel(const Word* own) const { return reinterpret_cast<const char*>(own + (end - levels)); }

  // The levels to prefetch while `own` are read. A whole panel ahead is too far: two wide ones overflow the L2 cache.
  const char* ahead_of(const Word* own) const {
    const Word* ahead = own + kStreamAheadBytes / sizeof(Word);
    return reinterpret_cast<const char*>(ahead < sides ? ahead : ahead + (end - sides));
  }
};

// One block of one panel.
struct Block {
  int row_word, after_word, words;  // where a staged row has this block's elements, and its float
  const Word* levels;
  const char* ahead;  // the levels to prefetch meanwhile
  Floats scales[kPanelVectors], minus_zeros[kPanelVectors];
  Words zero_pairs[kPanelVectors];
};

// Adds a block to kRows rows' totals. `weights(word, step, v)` gives the operands. For each word it prefetches from
// `ahead` on, and moves on by `ahead_step` bytes.
template <class C, int kRows, int kCacheLevel, class Weights>
inline void add_block(const void* const* staged, const Block& block, float* totals, Weights weights,
                      const char* ahead, ptrdiff_t ahead_step) {
  constexpr int kSteps = C::kSteps;
  const float* rows[kRows];
  Floats sums[kRows][kPanelVectors];  // in fixed point, their bits are int32s
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float* row = static_cast<const float*>(staged[r]);
    const Floats row_sum = splat(row[block.after_word]);
    rows[r] = row + block.row_word;
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = C::kIsFixedPoint ? Floats{} : block.minus_zeros[v] * row_sum;
  }
  for (ptrdiff_t word = 0; word < block.words; ++word, ahead += ahead_step) {
    fetch_word_row<kCacheLevel>(ahead);
    MOESAIC_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      Floats operands[kPanelVectors];
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) operands[v] = weights(word, step, v);
      MOESAIC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float* element = rows[r] + word * kSteps + step;
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          if constexpr (C::kIsFixedPoint)
            sums[r][v] = short_dot((Floats)(load<Word>(element) + Words{}), operands[v], sums[r][v]);
          else
            sums[r][v] = multiply_add(splat(*element), operands[v], sums[r][v]);
        }
      }
    }
  }
  MOESAIC_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const Floats scales = block.scales[v];
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (C::kIsFixedPoint)
        sums[r][v] = __builtin_convertvector((Integers)sums[r][v], Floats) * rows[r][block.after_word - block.row_word];
      float* total = totals + r * kPanelColumns + v * kLanes;
      store(total, multiply_add(sums[r][v], scales, load<Floats>(total)));
    }
  }
}

template <class C, class Body>
inline void for_blocks(const Product& product, int panel, Body body) {
  const RowFormat& format = product.format;
  const int size = block_inputs(format);
  const QuantizedPanel parts(product, panel);
  Block block = {0, format.inputs, size * C::kBits / 32, parts.levels};
  for (int input = 0, group = 0; input < format.inputs; ++group) {
    parts.fetch_sides(group);
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words zeros = zeros_of<C>(parts.zeros, group, v);
      block.scales[v] = scales_of(format, parts.sides, group, v);
      if constexpr (C::kIsFp8) block.scales[v] *= kFp8Factor / kFp8RowFactor;
      if constexpr (C::kIsFixedPoint) block.zero_pairs[v] = zeros | zeros << 16;
      else block.minus_zeros[v] = negated(zeros);
    }
    for (const int end = input + format.group; input < end; input += size) {
      block.ahead = parts.ahead_of(block.levels);
      body(block);
      block.row_word += block.words * C::kSteps;
      ++block.after_word;
      block.levels += block.words * kPanelColumns;
    }
  }
}

template <class C, int kRows>
__attribute__((noinline)) void multiply_directly(const Product& product, int row, int panel, float* totals) {
  for_blocks<C>(product, panel, [&](const Block& block) {
    const auto unpack = [&](ptrdiff_t word, int step, int v) {
      return level<C>(load<Words>(block.levels + word * kPanelColumns + v * kLanes), step, block.zero_pairs[v]);
    };
    add_block<C, kRows, 1>(product.rows + row, block, totals, unpack, block.ahead, kWordRowBytes);
  });
}

template <class C, int kRows>
__attribute__((noinline)) void add_unpacked(const void* const* rows, const Block& block, const float* unpacked,
                                            float* totals, const char* ahead, ptrdiff_t ahead_step) {
  const auto read = [&](ptrdiff_t word, int step, int v) {
    return load<Floats>(unpacked + (word * C::kSteps + step) * kPanelColumns + v * kLanes);
  };
  add_block<C, kRows, 2>(rows, block, totals, read, ahead, ahead_step);
}

// The tiles share the prefetching, so that memory stays busy while they compute.
template <class C>
void multiply_unpacked(const Product& product, int row, int rows, int panel, float* totals) {
  alignas(kLineBytes) float unpacked[kMostBlockInputs * kPanelColumns];
  const int tiles = divide_up(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  const ptrdiff_t ahead_step = divide_up(kWordRowBytes, tiles);
  for_blocks<C>(product, panel, [&](const Block& block) {
    float* to = unpacked;
    for (const Word* from = block.levels; from < block.levels + block.words * kPanelColumns; from += kPanelColumns) {
      Words words[kPanelVectors];
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) words[v] = load<Words>(from + v * kLanes);
      MOESAIC_UNROLL
      for (int step = 0; step < C::kSteps; ++step) {
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v, to += kLanes) store(to, level<C>(words[v], step, block.zero_pairs[v]));
      }
    }
    for (int tile = 0, first = 0; tile < tiles; first += height + (tile++ < taller))
      with_rows(height + (tile < taller), [&](auto count) {
        add_unpacked<C, decltype(count)::value>(product.rows + row + first, block, unpacked,
                                                totals + first * kPanelColumns,
                                                block.ahead + tile * block.words * ahead_step, ahead_step);
      });
  });
}

// `add(panel, row, rows, totals)` adds the products of some rows and one panel to their totals, which start at zero.
// A chunk begins at a multiple of kMultiple.
template <int kMostRows = kChunkRows, int kMultiple = 1, class Add>
inline void for_chunks(const Product& product, Finish finish, Add add) {
  alignas(kLineBytes) float totals[kMostRows * kPanelColumns];
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    for (int row = 0, left = divide_up(product.row_count, kMostRows); left > 0; --left) {
      const int rows = smaller(product.row_count - row, divide_up(product.row_count - row, left * kMultiple) * kMultiple);
      for (int i = 0; i < rows * kPanelColumns; ++i) totals[i] = 0;
      add(panel, row, rows, totals);
      finish(product, row, rows, panel, totals);
      row += rows;
    }
  }
}

template <class T, class C>
void multiply_blocks(const Product& product) {
  for_chunks(product, finish_rows<T>, [&](int panel, int row, int rows, float* totals) {
    if (rows > kDirectRows) return multiply_unpacked<C>(product, row, rows, panel, totals);
    with_rows<kDirectRows>(rows, [&](auto count) {
      multiply_directly<C, decltype(count)::value>(product, row, panel, totals);
    });
  });
}

}  // namespace
}  // namespace moesaic
