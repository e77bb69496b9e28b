// Rounded rows on Intel's matrix unit. It computes each block's integer sums, and vector registers scale and add them.
// Few rows are faster with VNNI alone, which gives the same bits.
#include "../avx512_bf16.h"
#include "with_vnni.h"

#include "../amx_unit.h"
#include "products.h"

namespace moesaic::integer {
namespace {

constexpr int kLeastUnitRows = 10;
constexpr int kUnitChunkRows = 128;

// One instruction takes a "run" of a block's inputs.
template <int kInputs>
constexpr int kRunWords = smaller(kInputs / 4, kSide);

// One block of 16 rows. Arranged rows are [block][tile of rows] of these.
template <int kInputs>
struct RowTile {
  Word runs[kInputs / 4 / kRunWords<kInputs>][kSide][kRunWords<kInputs>];
  RowBlock blocks[kSide];
};

void arrange(const void* const* rows, int count, RowFormat format, Word* arranged) {
  with_block(format, [&](auto size) {
    constexpr int kInputs = decltype(size)::value;
    const int tiles = divide_up(count, kSide);
    for (int row = 0; row < count; ++row) {
      const Word* from = static_cast<const Word*>(rows[row]);
      const RowBlock* blocks = reinterpret_cast<const RowBlock*>(from + format.inputs / 4);
      RowTile<kInputs>* tile = reinterpret_cast<RowTile<kInputs>*>(arranged) + row / kSide;
      for (int block = 0; block < format.inputs / kInputs; ++block, tile += tiles) {
        for (auto& run : tile->runs) __builtin_memcpy(run[row % kSide], from, sizeof run[0]), from += kRunWords<kInputs>;
        tile->blocks[row % kSide] = blocks[block];
      }
    }
  });
}

// A block of a panel as the unit takes it. It reads 8-bit levels where they lie, and their zero points are taken off the
// sums. Levels of 4 bits must be unpacked anyway, and lose their zero points then.
template <int kBits, int kInputs>
struct alignas(kLineBytes) UnitBlock {
  Word unpacked[kBits == 4 ? kInputs / 4 : 1][kPanelColumns];
  Floats scales[kPanelVectors], zeros[kPanelVectors];
  const Word* words;  // [word][column]

  void take(const PanelBlock& block) {
    using Octets = uint8_t __attribute__((vector_size(sizeof(Words))));
    words = kBits == 4 ? unpacked[0] : block.levels;
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = block.scales[v];
      if constexpr (kBits == 8) {
        zeros[v] = __builtin_convertvector((Integers)block.zeros[v], Floats);
      } else {
        const Octets each_zero = (Octets)(block.zeros[v] * 0x01010101);
        MOESAIC_UNROLL
        for (int word = 0; word < kInputs / 8; ++word) {
          const Words levels = load<Words>(block.levels + word * kPanelColumns + v * kLanes);
          MOESAIC_UNROLL
          for (int step = 0; step < 2; ++step) {
            const Octets centred = (Octets)operand<4>(levels, step) - each_zero;
            __builtin_memcpy(unpacked[2 * word + step] + v * kLanes, &centred, sizeof centred);
          }
        }
      }
    }
  }
};

// The integer sums of one tile of rows and one block, and what they are to be scaled by and added to.
template <int kBits, int kInputs>
struct Patch {
  const Word* sums;  // [vector][row][lane]
  const UnitBlock<kBits, kInputs>* block;
  const RowBlock* row_blocks;
  float* totals;
  int rows = 0;

  __attribute__((always_inline)) void add(int v) const {
    if (!rows) return;
    const Floats scales = block->scales[v], zeros = kBits == 8 ? block->zeros[v] : Floats{};
    const auto add_row = [&](ptrdiff_t row) {
      Floats exact = __builtin_convertvector(load<Integers>(sums + (v * kSide + row) * kSide), Floats);
      if constexpr (kBits == 8) exact = multiply_add(zeros, splat(row_blocks[row].minus_sum), exact);
      float* total = totals + row * kPanelColumns + v * kLanes;
      store(total, add_scaled(exact, scales, row_blocks[row].scale, load<Floats>(total)));
    };
    if (rows < kSide) {
      _Pragma("GCC unroll 1") for (int row = 0; row < rows; ++row) add_row(row);
      return;
    }
    MOESAIC_UNROLL
    for (int row = 0; row < kSide; ++row) add_row(row);
  }
};

// These are macros because the unit's instructions take their tiles' numbers as text.
#define MOESAIC_MULTIPLY_RUN(v, rows, weights, run)                                        \
  _tile_loadd(weights, block.words + (run * kPanelColumns + v) * kSide, kWordRowBytes);    \
  if constexpr (kBits == 4) _tile_dpbssd(v, rows, weights);                                \
  else _tile_dpbsud(v, rows, weights);

#define MOESAIC_MULTIPLY_STRIP(v)                                  \
  _tile_zero(v);                                                   \
  MOESAIC_MULTIPLY_RUN(v, 4, 6, 0)                                 \
  if constexpr (kHasTwoRuns) { MOESAIC_MULTIPLY_RUN(v, 5, 7, 1) }

// The unit computes one patch's sums while the vector registers add those of the patch before. It prefetches eight times.
template <int kBits, int kInputs>
__attribute__((always_inline)) inline void multiply_patch(const RowTile<kInputs>& tile, const UnitBlock<kBits, kInputs>& block,
                                                          Word* sums, const Patch<kBits, kInputs> before,
                                                          Prefetcher<2>& prefetch) {
  constexpr bool kHasTwoRuns = kInputs > 4 * kSide;
  const auto add_before = [&](int v) __attribute__((always_inline)) { prefetch(), before.add(v), prefetch(); };
  fence();
  _tile_loadd(4, tile.runs[0], sizeof tile.runs[0][0]);
  if constexpr (kHasTwoRuns) _tile_loadd(5, tile.runs[1], kLineBytes);
  MOESAIC_MULTIPLY_STRIP(0)
  add_before(0);
  MOESAIC_MULTIPLY_STRIP(1)
  _tile_stored(0, sums, kLineBytes);
  add_before(1);
  MOESAIC_MULTIPLY_STRIP(2)
  _tile_stored(1, sums + kSide * kSide, kLineBytes);
  add_before(2);
  MOESAIC_MULTIPLY_STRIP(3)
  _tile_stored(2, sums + 2 * kSide * kSide, kLineBytes);
  add_before(3);
  _tile_stored(3, sums + 3 * kSide * kSide, kLineBytes);
  fence();
}

// Each block is taken one block ahead of its turn, since the unit cannot load what is still on its way to the cache.
template <int kBits, int kInputs>
void multiply_chunk(const Product& product, int panel, int first, int rows, float* totals) {
  const int blocks = product.format.inputs / kInputs, all_tiles = divide_up(product.row_count, kSide);
  const auto* const first_tile = reinterpret_cast<const RowTile<kInputs>*>(product.arranged) + first / kSide;
  auto prefetch = chunk_prefetcher<2>(product, panel, first, rows, 8 * blocks * divide_up(rows, kSide));
  UnitBlock<kBits, kInputs> ring[4];
  alignas(kLineBytes) Word sums[2][kSide * kPanelColumns];
  Patch<kBits, kInputs> before = {};
  int turn = 0;
  const auto multiply_block = [&](int index) __attribute__((noinline)) {
    const auto& block = ring[index % 4];
    const auto* tile = first_tile + index * all_tiles;
    Prefetcher<2> own = prefetch;  // so that it stays in registers
    for (int row = 0; row < rows; row += kSide, ++tile, turn ^= 1) {
      const int count = smaller(kSide, rows - row);
      if (index == blocks / 2) fetch_outputs(product, first + row, count, panel);
      multiply_patch(*tile, block, sums[turn], before, own);
      before = {sums[turn], &block, tile->blocks, totals + row * kPanelColumns, count};
    }
    prefetch = own;
  };
  for_panel_blocks<kBits>(product, panel, [&](const PanelBlock& block) {
    ring[block.index % 4].take(block);
    if (block.index) multiply_block(block.index - 1);
  });
  multiply_block(blocks - 1);
  _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; ++v) before.add(v);
}

void multiply_on_unit(const Product& product, Finish finish) {
  if (!product.arranged) return multiply_in_vectors(product, finish);
  with_bits(product.format, [&](auto bits) {
    with_block(product.format, [&](auto size) {
      constexpr int kInputs = decltype(size)::value;
      const Unit unit(smaller(product.row_count, kSide), kRunWords<kInputs>);
      for_chunks<kUnitChunkRows, kSide>(product, finish, [&](int panel, int row, int rows, float* totals) {
        multiply_chunk<decltype(bits)::value, kInputs>(product, panel, row, rows, totals);
      });
    });
  });
}

constexpr Leaves kUnitLeaves = {kVectorLeaves.round_row, multiply_on_unit, arrange, kLeastUnitRows};

}  // namespace
}  // namespace moesaic::integer

const moesaic::integer::Leaves moesaic_integer_amx = moesaic::integer::kUnitLeaves;
