// VNNI adds the products of four unsigned and four signed bytes to each int32, in one instruction.
#pragma once

namespace moesaic::integer {
namespace {

template <int kBits>
struct Dot {
  using Element = int8_t;
  static constexpr bool kHasShortSums = false;

  static Floats add(Floats levels, Floats elements, Floats sums) {
#if defined(__AVX512BW__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(elements));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(elements));
#else
    sums = (Floats)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, (__m512i)elements);  // for the tests' emulation
#endif
    return sums;
  }
};

}  // namespace
}  // namespace moesaic::integer
