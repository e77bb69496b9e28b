// x86 with AVX-512 and its bfloat16 dot product: 32 registers of 16 floats, so a tile is 6 x 4.
#pragma once

#include <immintrin.h>

#include "isa.h"

#define MOESAIC_PAIR_DOT
#define MOESAIC_SHORT_DOT

namespace moesaic {
namespace {

constexpr int kLanes = 16, kPanelVectors = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Pairs = Word __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

// In each lane, adds the products of two pairs of bfloat16s to the sum.
inline Floats pair_dot(Pairs a, Pairs b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// As in avx2.h. Every processor with bfloat16 instructions has this one too.
inline Floats short_dot(Floats a, Floats b, Floats sum) {
#ifdef __AVX512BW__
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return (Floats)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);  // for the tests' emulation
#endif
}

// Each lane gets its two floats as a pair of bfloat16s, rounded to nearest.
inline Pairs round_pairs(Floats first, Floats second) {
  using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
  const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return (Pairs)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

}  // namespace
}  // namespace moesaic
