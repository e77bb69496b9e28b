// Rounded rows times a panel of levels, in vector registers.
#pragma once

#include "../prefetching.h"
#include "../quantized.h"
#include "rows.h"

namespace moesaic::integer {
namespace {

constexpr int kShortSumWords = 4;  // of levels. Sums in int16s can take their products, but no more.

// One block of one panel.
struct PanelBlock {
  int index, words;
  const Word* levels;
  Floats scales[kPanelVectors];
  Words zeros[kPanelVectors];
};

template <int kBits, class Body>
inline void for_panel_blocks(const Product& product, int panel, Body body) {
  const RowFormat& format = product.format;
  const int size = integer::block_inputs(format);
  const QuantizedPanel parts(product, panel);
  PanelBlock block = {0, size * kBits / 32, parts.levels};
  for (int input = 0, group = 0; input < format.inputs; ++group) {
    parts.fetch_sides(group);
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      block.scales[v] = scales_of(format, parts.sides, group, v);
      block.zeros[v] = zeros_of<Code<kBits, false>>(parts.zeros, group, v);
    }
    for (const int end = input + format.group; input < end; input += size, ++block.index) {
      body(block);
      block.levels += block.words * kPanelColumns;
    }
  }
}

// For the rows of one chunk, whose work makes so many calls. A product's chunks share the fetching of the next panel, and a
// lone one fetches just ahead of itself.
template <int kCacheLevel>
inline Prefetcher<kCacheLevel> chunk_prefetcher(const Product& product, int panel, int first, int rows, int calls) {
  const ptrdiff_t bytes = ptrdiff_t(product.words) * kWordRowBytes;
  const char* start = reinterpret_cast<const char*>(product.panels) + panel * bytes + Prefetcher<kCacheLevel>::kAheadBytes;
  if (rows == product.row_count) return {start, bytes, calls};
  return {start + bytes + bytes * first / product.row_count, bytes * rows / product.row_count, calls};
}

template <int kBits>
inline Floats operand(Words levels, int step) {
  constexpr Word kEachPart = sizeof(Element<kBits>) == 1 ? 0x01010101 : 0x00010001;
  return (Floats)(levels >> step * kBits & ((1u << kBits) - 1) * kEachPart);
}

// `exact` is a block's sum, which fits a float. This is the one step of a product that rounds.
inline Floats add_scaled(Floats exact, Floats column_scales, float row_scale, Floats total) {
  return multiply_add(exact, column_scales * row_scale, total);
}

// Adds a block to kRows rows' totals. `operands(word, step, v)` gives the levels. It prefetches once for each word.
template <int kBits, int kRows, class Operands, class Prefetch>
__attribute__((always_inline)) inline void add_integer_block(const Product& product, int row, const PanelBlock& block,
                                                             float* totals, Operands operands, Prefetch& prefetch) {
  using D = Dot<kBits>;
  const Word* rows[kRows];
  Floats sums[kRows][kPanelVectors];  // their bits are integers
  Integers carried[kRows][kPanelVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const Word*>(product.rows[row + r]) + block.index * block.words * kSteps<kBits>;
    // A chunk's rows outgrow the L1 cache, and the processor cannot follow so many. So this asks for their next block.
    __builtin_prefetch(rows[r] + block.words * kSteps<kBits>);
    if constexpr (kBits == 8) __builtin_prefetch(rows[r] + block.words * kSteps<kBits> + kLineBytes / sizeof(Word));
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{}, carried[r][v] = Integers{};
  }
  const int run_words = D::kHasShortSums ? kShortSumWords : block.words;
  for (ptrdiff_t word = 0; word < block.words;) {
    for (const ptrdiff_t end = word + run_words; word < end; ++word) {
      prefetch();
      MOESAIC_UNROLL
      for (int step = 0; step < kSteps<kBits>; ++step) {
        Floats levels[kPanelVectors];
        MOESAIC_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) levels[v] = operands(word, step, v);
        MOESAIC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats elements = (Floats)(rows[r][word * kSteps<kBits> + step] + Words{});
          MOESAIC_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = D::add(levels[v], elements, sums[r][v]);
        }
      }
    }
    if constexpr (!D::kHasShortSums) break;
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        if constexpr (D::kHasShortSums) carried[r][v] += (Integers)D::widened(sums[r][v]), sums[r][v] = Floats{};
    }
  }
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Word* elements_end = static_cast<const Word*>(product.rows[row + r]) + element_words<kBits>(product.format.inputs);
    const RowBlock own = reinterpret_cast<const RowBlock*>(elements_end)[block.index];
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats sum = __builtin_convertvector(D::kHasShortSums ? carried[r][v] : (Integers)sums[r][v], Floats);
      const Floats exact = multiply_add(__builtin_convertvector((Integers)block.zeros[v], Floats), splat(own.minus_sum), sum);
      float* total = totals + r * kPanelColumns + v * kLanes;
      store(total, add_scaled(exact, block.scales[v], own.scale, load<Floats>(total)));
    }
  }
}

template <int kBits, int kRows>
__attribute__((noinline)) void multiply_one_tile(const Product& product, int row, int panel, float* totals) {
  auto prefetch = chunk_prefetcher<1>(product, panel, row, kRows, level_words(product.format));
  for_panel_blocks<kBits>(product, panel, [&](const PanelBlock& block) {
    const auto unpack = [&](ptrdiff_t word, int step, int v) {
      return operand<kBits>(load<Words>(block.levels + word * kPanelColumns + v * kLanes), step);
    };
    add_integer_block<kBits, kRows>(product, row, block, totals, unpack, prefetch);
  });
}

template <int kBits, int kRows>
__attribute__((noinline)) void add_tile(const Product& product, int row, const PanelBlock& block, const float* operands,
                                        float* totals, Prefetcher<2>& shared) {
  const auto read = [&](ptrdiff_t word, int step, int v) {
    return load<Floats>(operands + (word * kSteps<kBits> + step) * kPanelColumns + v * kLanes);
  };
  Prefetcher<2> prefetch = shared;  // so that it stays in registers
  add_integer_block<kBits, kRows>(product, row, block, totals, read, prefetch);
  shared = prefetch;
}

// The tiles share one unpacking of each block, and the prefetching.
template <int kBits>
void multiply_tiles(const Product& product, int row, int rows, int panel, float* totals) {
  alignas(kLineBytes) float unpacked[element_words<kBits>(kMostBlockInputs) * kPanelColumns];
  const int tiles = divide_up(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  auto prefetch = chunk_prefetcher<2>(product, panel, row, rows, tiles * level_words(product.format));
  fetch_outputs(product, row, rows, panel);
  for_panel_blocks<kBits>(product, panel, [&](const PanelBlock& block) {
    for (ptrdiff_t word = 0; kSteps<kBits> > 1 && word < block.words; ++word) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words levels = load<Words>(block.levels + word * kPanelColumns + v * kLanes);
        MOESAIC_UNROLL
        for (int step = 0; step < kSteps<kBits>; ++step)
          store(unpacked + (word * kSteps<kBits> + step) * kPanelColumns + v * kLanes, operand<kBits>(levels, step));
      }
    }
    const float* operands = kSteps<kBits> > 1 ? unpacked : reinterpret_cast<const float*>(block.levels);
    for (int tile = 0, first = 0; tile < tiles; first += height + (tile++ < taller))
      with_rows(height + (tile < taller), [&](auto count) {
        add_tile<kBits, decltype(count)::value>(product, row + first, block, operands, totals + first * kPanelColumns, prefetch);
      });
  });
}

void multiply_in_vectors(const Product& product, Finish finish) {
  with_bits(product.format, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    for_chunks(product, finish, [&](int panel, int row, int rows, float* totals) {
      if (rows > kDirectRows) return multiply_tiles<kBits>(product, row, rows, panel, totals);
      with_rows<kDirectRows>(rows, [&](auto count) {
        multiply_one_tile<kBits, decltype(count)::value>(product, row, panel, totals);
      });
    });
  });
}

constexpr Leaves kVectorLeaves = {by_dtype<round_row<float>, round_row<Bfloat16>>, multiply_in_vectors};

}  // namespace
}  // namespace moesaic::integer
