// Stands in for the compiler's header, so that avx512_bf16.cpp builds and runs on any processor.
// It follows the two instructions' definitions; the rest of that kernel set is the real source.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));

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
