// What all users of Intel's matrix unit share: holding it, and one product of 32 x 32 sums.
#pragma once

#include "simd.h"

namespace moesaic {
namespace {

constexpr int kSide = kMatrixTileSide;
constexpr int kPatch = 2 * kSide;  // the side of the sums that the unit holds at once

// The compiler does not know which memory the unit's instructions read and write.
inline void fence() { asm volatile("" ::: "memory"); }

// The unit, while one task uses it. Tiles 0 to 3 are sums, 4 and 5 are rows, and 6 and 7 are weights.
struct Unit {
  // An instruction takes `run_words` of each row.
  explicit Unit(int rows, int run_words = kSide) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) config.row_bytes[tile] = kLineBytes, config.rows[tile] = tile < 6 ? rows : run_words;
    config.row_bytes[4] = config.row_bytes[5] = run_words * sizeof(Word);
    asm volatile("" : : "r"(&config) : "memory");
    _tile_loadconfig(&config);
  }
  ~Unit() { _tile_release(); }
};

// Rows that are `stride` words apart.
template <class T>
struct Strided {
  T* first;
  ptrdiff_t stride;
};

// Two runs of 16 columns. The words of each column are `stride` apart.
struct PatchColumns {
  const Word *low, *high;
  ptrdiff_t stride;
};

// sums[rows][32] = or += left[rows][words] x right[words][32]. It computes whole tiles, so `rows` is rounded up.
template <bool kAdds>
inline void multiply_patch(Strided<const Word> left, PatchColumns right, int words, Strided<float> sums, int rows = kPatch) {
  const ptrdiff_t left_bytes = left.stride * sizeof(Word), right_bytes = right.stride * sizeof(Word);
  const ptrdiff_t sum_bytes = sums.stride * sizeof(float);
  const bool is_tall = rows > kSide;
  float* const lower_sums = sums.first + kSide * sums.stride;
  fence();
  if constexpr (kAdds) {
    _tile_loadd(0, sums.first, sum_bytes);
    _tile_loadd(1, sums.first + kSide, sum_bytes);
    if (is_tall) {
      _tile_loadd(2, lower_sums, sum_bytes);
      _tile_loadd(3, lower_sums + kSide, sum_bytes);
    }
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (ptrdiff_t word = 0; word < words; word += kSide) {
    _tile_loadd(4, left.first + word, left_bytes);
    _tile_loadd(6, right.low + word * right.stride, right_bytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right.high + word * right.stride, right_bytes);
    _tile_dpbf16ps(1, 4, 7);
    if (!is_tall) continue;
    _tile_loadd(5, left.first + kSide * left.stride + word, left_bytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums.first, sum_bytes);
  _tile_stored(1, sums.first + kSide, sum_bytes);
  if (is_tall) {
    _tile_stored(2, lower_sums, sum_bytes);
    _tile_stored(3, lower_sums + kSide, sum_bytes);
  }
  fence();
}

}  // namespace
}  // namespace moesaic
