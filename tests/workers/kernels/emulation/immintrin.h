// Stands in for the compiler's header, so that avx512_bf16.cpp and both amx.cpp build and run on any processor.
// It follows the instructions' definitions; the rest of those kernel sets is the real source.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m512i = __m512bh;

static __attribute__((noinline)) __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 sum) {
  for (int lane = 0; lane < 16; ++lane) sum[lane] = std::fma(a[lane], b[lane], sum[lane]);
  return sum;
}

static float without_denormal(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0.f : value; }

static float from_bfloat16(uint16_t value) {
  const uint32_t bits = uint32_t(value) << 16;
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return without_denormal(result);
}

// The odd element's product is added first, and denormals count as zero.
static __attribute__((noinline)) __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int lane = 0; lane < 16; ++lane)
    for (int i = 2 * lane + 1; i >= 2 * lane; --i)
      sum[lane] = without_denormal(std::fma(from_bfloat16(a[i]), from_bfloat16(b[i]), sum[lane]));
  return sum;
}

// The second argument fills the lower half. It rounds to nearest, ties to even.
static __attribute__((noinline)) __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m512bh result;
  for (int i = 0; i < 32; ++i) {
    const float value = without_denormal(i < 16 ? low[i] : high[i - 16]);
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    result[i] = std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

static __attribute__((noinline)) __m512i _mm512_permutexvar_epi16(__m512i order, __m512i values) {
  __m512i result;
  for (int i = 0; i < 32; ++i) result[i] = values[order[i] % 32];
  return result;
}

static __attribute__((noinline)) __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  using Sums = int32_t __attribute__((vector_size(64)));
  Sums sums = (Sums)sum;
  for (int i = 0; i < 32; ++i) sums[i / 2] += int16_t(a[i]) * int16_t(b[i]);
  return (__m512i)sums;
}

static __attribute__((noinline, unused)) __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  using Sums = int32_t __attribute__((vector_size(64)));
  using Bytes = uint8_t __attribute__((vector_size(64)));
  Sums sums = (Sums)sum;
  for (int i = 0; i < 64; ++i) sums[i / 4] += ((Bytes)a)[i] * int8_t(((Bytes)b)[i]);
  return (__m512i)sums;
}

static inline __m512 _mm512_maskz_permutexvar_ps(uint16_t mask, __m512i order, __m512 values) {
  __m512 result;
  for (int lane = 0; lane < 16; ++lane) result[lane] = mask >> lane & 1 ? values[order[2 * lane] % 16] : 0;
  return result;
}

enum { _CMP_NLT_UQ = 0x15, _CMP_GT_OQ = 0x1E, _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };

static __attribute__((noinline, unused)) uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
  uint16_t mask = 0;
  for (int lane = 0; lane < 16; ++lane) mask |= (predicate == _CMP_GT_OQ ? a[lane] > b[lane] : !(a[lane] < b[lane])) << lane;
  return mask;
}

// Only for rounding down to an integer.
static __attribute__((noinline, unused)) __m512 _mm512_reduce_ps(__m512 values, int) {
  for (int lane = 0; lane < 16; ++lane) values[lane] = std::isinf(values[lane]) ? 0 : values[lane] - std::floor(values[lane]);
  return values;
}

static __attribute__((noinline, unused)) __m512 _mm512_maskz_scalef_ps(uint16_t mask, __m512 values, __m512 powers) {
  for (int lane = 0; lane < 16; ++lane) values[lane] = mask >> lane & 1 ? values[lane] * std::exp2(std::floor(powers[lane])) : 0;
  return values;
}

// The matrix unit.
static thread_local struct {
  uint16_t row_bytes[8];
  uint8_t heights[8];
  uint32_t words[8][16][16];
} tiles;

static inline void _tile_release() { tiles = {}; }

static inline void _tile_loadconfig(const void* config) {
  _tile_release();
  std::memcpy(tiles.row_bytes, static_cast<const char*>(config) + 16, sizeof tiles.row_bytes);
  std::memcpy(tiles.heights, static_cast<const char*>(config) + 48, sizeof tiles.heights);
}

static inline void _tile_zero(int tile) { std::memset(tiles.words[tile], 0, sizeof tiles.words[tile]); }

static inline void _tile_loadd(int tile, const void* from, long stride) {
  for (int row = 0; row < tiles.heights[tile]; ++row)
    std::memcpy(tiles.words[tile][row], static_cast<const char*>(from) + row * stride, tiles.row_bytes[tile]);
}

static inline void _tile_stored(int tile, void* to, long stride) {
  for (int row = 0; row < tiles.heights[tile]; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tiles.words[tile][row], 64);
}

// The even and the odd elements have a sum each, and the two are added to the result last.
static __attribute__((noinline, unused)) void _tile_dpbf16ps(int sums, int rows, int weights) {
  for (int row = 0; row < tiles.heights[sums]; ++row) {
    for (int column = 0; column < 16; ++column) {
      float halves[2] = {}, total;
      for (int i = 0; i < 32; ++i) {
        const auto element = [&](uint32_t word) { return from_bfloat16(word >> i % 2 * 16); };
        const float a = element(tiles.words[rows][row][i / 2]), b = element(tiles.words[weights][i / 2][column]);
        halves[i % 2] = without_denormal(std::fma(a, b, halves[i % 2]));
      }
      std::memcpy(&total, &tiles.words[sums][row][column], sizeof total);
      total = without_denormal(total + (halves[0] + halves[1]));
      std::memcpy(&tiles.words[sums][row][column], &total, sizeof total);
    }
  }
}

// The processor refuses tiles whose shapes do not match.
template <class Weight>
static __attribute__((noinline)) void multiply_bytes(int sums, int rows, int weights) {
  if (tiles.row_bytes[rows] != 4 * tiles.heights[weights] || tiles.heights[rows] != tiles.heights[sums]) __builtin_trap();
  for (int row = 0; row < tiles.heights[sums]; ++row) {
    for (int column = 0; column < 16; ++column) {
      for (int i = 0; i < tiles.row_bytes[rows]; ++i) {
        const int8_t element = tiles.words[rows][row][i / 4] >> i % 4 * 8;
        tiles.words[sums][row][column] += element * Weight(tiles.words[weights][i / 4][column] >> i % 4 * 8);
      }
    }
  }
}

static inline void _tile_dpbssd(int sums, int rows, int weights) { multiply_bytes<int8_t>(sums, rows, weights); }
static inline void _tile_dpbsud(int sums, int rows, int weights) { multiply_bytes<uint8_t>(sums, rows, weights); }
