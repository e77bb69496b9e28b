// Rows times quantized panels, in float arithmetic.
//
// The inputs go by in blocks that lie within one group. A block adds scale * (row . levels - zero * sum of row) to each
// output, and that order is the same for every tile shape.
//
// An integer level is masked out of its word but not shifted down, which saves an instruction in three. It is then too large by
// a power of two, so `restage` makes the element that it meets smaller by the same.
#pragma once

#include "levels.h"
#include "product.h"

namespace moesaic {
namespace {

constexpr int kMostBlockInputs = 64;
constexpr int kDirectRows = 4;  // more rows than this share one unpacking of each block
constexpr int kChunkRows = 48;  // their totals stay in the L1 cache, beside the unpacked block

inline int block_inputs(const RowFormat& format) {
  return format.group % kMostBlockInputs ? kMostBlockInputs / 2 : kMostBlockInputs;
}

// The highest level of a word is shifted down after all, since its top bit would count as a sign.
template <class C>
inline Floats level(Words words, int field) {
  constexpr int kBits = C::kBits;
  if constexpr (C::kIsFloat) return kBits == 4 ? fp4(words, field) : small_fp8(words, field % 4) * kFp8Factor;
  const Words masked = field == C::kFields - 1 ? words >> (32 - kBits) : words & (((1u << kBits) - 1) << field * kBits);
  return __builtin_convertvector((Integers)masked, Floats);
}

template <class T>
void restage(RowFormat format, void* staged) {
  const int fields = 32 / format.bits, block = block_inputs(format);
  float factors[kMostBlockInputs];
  for (int i = 0; i < kMostBlockInputs; ++i) {
    const Word field = i & (fields - 1), exponent = 127 - (!format.floats && field + 1 < Word(fields)) * field * format.bits;
    const Word bits = exponent << 23;
    factors[i] = load<float>(&bits);
  }
  float* row = static_cast<float*>(staged);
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

// One block of one panel.
struct Block {
  int index, first_input, words;
  const Word* levels;
  const char* ahead;  // the same levels of the next panel
  Floats scales[kPanelVectors], minus_zeros[kPanelVectors];
};

// Adds a block to kRows rows' totals. `weights(word, step, v)` gives the operands. For each word it prefetches from
// `ahead` on, and moves on by `ahead_step` bytes.
template <class C, int kRows, class Weights>
inline void add_block(const void* const* staged, int inputs, const Block& block, float* totals, Weights weights,
                      const char* ahead, ptrdiff_t ahead_step) {
  constexpr int kFields = C::kFields;
  const float* rows[kRows];
  Floats sums[kRows][kPanelVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float* row = static_cast<const float*>(staged[r]);
    const Floats row_sum = splat(row[inputs + block.index]);
    rows[r] = row + block.first_input;
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = block.minus_zeros[v] * row_sum;
  }
  for (ptrdiff_t word = 0; word < block.words; ++word, ahead += ahead_step) {
    fetch_word_row(ahead);
    MOESAIC_UNROLL
    for (int step = 0; step < kFields; ++step) {
      Floats operands[kPanelVectors];
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) operands[v] = weights(word, step, v);
      MOESAIC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[r][v] = multiply_add(splat(rows[r][word * kFields + step]), operands[v], sums[r][v]);
      }
    }
  }
  MOESAIC_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const Floats scales = block.scales[v];
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* total = totals + r * kPanelColumns + v * kLanes;
      store(total, multiply_add(sums[r][v], scales, load<Floats>(total)));
    }
  }
}

template <class C, class Body>
inline void for_blocks(const Product& product, int panel, Body body) {
  const RowFormat& format = product.format;
  const int size = block_inputs(format);
  const ptrdiff_t panel_words = ptrdiff_t(product.words) * kPanelColumns;
  Block block = {0, 0, size * C::kBits / 32, product.panels + panel * panel_words};
  const Word* groups = block.levels + ptrdiff_t(format.inputs) * C::kBits / 32 * kPanelColumns;
  for (; block.first_input < format.inputs; groups += kPanelColumns) {
    fetch_word_row(reinterpret_cast<const char*>(groups + panel_words));
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words words = load<Words>(groups + v * kLanes);
      block.scales[v] = scales_of<C>(words);
      block.minus_zeros[v] = minus_zeros_of<C>(words);
    }
    for (const int end = block.first_input + format.group; block.first_input < end; block.first_input += size) {
      block.ahead = reinterpret_cast<const char*>(block.levels + panel_words);
      body(block);
      ++block.index;
      block.levels += block.words * kPanelColumns;
    }
  }
}

template <class C, int kRows>
__attribute__((noinline)) void multiply_directly(const Product& product, int row, int panel, float* totals) {
  for_blocks<C>(product, panel, [&](const Block& block) {
    const auto unpack = [&](ptrdiff_t word, int step, int v) {
      return level<C>(load<Words>(block.levels + word * kPanelColumns + v * kLanes), step);
    };
    add_block<C, kRows>(product.rows + row, product.format.inputs, block, totals, unpack, block.ahead,
                            kWordRowBytes);
  });
}

template <class C, int kRows>
__attribute__((noinline)) void add_unpacked(const void* const* rows, int inputs, const Block& block,
                                            const float* unpacked, float* totals, const char* ahead,
                                            ptrdiff_t ahead_step) {
  const auto read = [&](ptrdiff_t word, int step, int v) {
    return load<Floats>(unpacked + (word * (C::kFields) + step) * kPanelColumns + v * kLanes);
  };
  add_block<C, kRows>(rows, inputs, block, totals, read, ahead, ahead_step);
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
      for (int step = 0; step < C::kFields; ++step) {
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v, to += kLanes) store(to, level<C>(words[v], step));
      }
    }
    for (int tile = 0, first = 0; tile < tiles; first += height + (tile++ < taller))
      with_rows(height + (tile < taller), [&](auto count) {
        add_unpacked<C, decltype(count)::value>(product.rows + row + first, product.format.inputs, block,
                                                    unpacked, totals + first * kPanelColumns,
                                                    block.ahead + tile * block.words * ahead_step, ahead_step);
      });
  });
}

template <class T, class C>
void multiply_levels(const Product& product) {
  alignas(kLineBytes) float totals[kChunkRows * kPanelColumns];
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    for (int row = 0, left = divide_up(product.row_count, kChunkRows); left > 0; --left) {
      const int rows = divide_up(product.row_count - row, left);
      for (int i = 0; i < rows * kPanelColumns; ++i) totals[i] = 0;
      if (rows > kDirectRows)
        multiply_unpacked<C>(product, row, rows, panel, totals);
      else
        with_rows<kDirectRows>(rows, [&](auto count) {
          multiply_directly<C, decltype(count)::value>(product, row, panel, totals);
        });
      for (int r = 0; r < rows; ++r) finish_panel<T>(product, row + r, panel, totals + r * kPanelColumns);
      row += rows;
    }
  }
}

template <class T>
void multiply_quantized(const Product& product) {
  with_code(product.format, [&](auto code) { multiply_levels<T, decltype(code)>(product); });
}

}  // namespace
}  // namespace moesaic
