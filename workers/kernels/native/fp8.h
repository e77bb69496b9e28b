// From e4m3 bytes to floats. Their bits are only moved, which leaves each float too small by kFp8Factor.
//
// Moved as they are, an e4m3's subnormals would be denormals, and Intel's processors take a hundred times as long to
// multiply those. So every exponent is raised by three, which is room to normalize them.
#pragma once

#include "simd.h"

namespace moesaic {
namespace {

constexpr float kFp8Factor = 0x1p117f;

#ifdef __AVX512BW__

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

// Five bits of exponent and three of mantissa, without the sign. Zero stays zero.
inline Bytes normalized(Bytes codes) {
  // What to add to each of the codes 0 to 7, last first, and to any other.
  constexpr uint64_t kSubnormalRaises = 0x17'16'15'14'11'0E'07'00, kRaise = 3 << 3;
  using Table = uint64_t __attribute__((vector_size(4 * kLanes)));
  const Table raises = {kSubnormalRaises, kRaise, kSubnormalRaises, kRaise,
                        kSubnormalRaises, kRaise, kSubnormalRaises, kRaise};
  const Bytes sizes = codes & 0x7F, least_normal = Bytes{} + 8;
  Bytes raise;
  asm("vpshufb %2, %1, %0" : "=v"(raise) : "v"(raises), "v"(sizes < least_normal ? sizes : least_normal));
  return sizes + raise;
}

// Fields 0 and 2 are made together, as a pair of bfloat16s, and so are 1 and 3. The compiler shares that work.
inline Floats small_fp8(Words words, int field) {
  const int shift = field % 2 * 8;
  Halves sizes;  // one byte of each two, times 16
  asm("vpmaddubsw %2, %1, %0" : "=v"(sizes) : "v"(normalized((Bytes)words)), "v"((Halves{} + 16) << shift));
  const Words pair = (Words)(sizes | ((Halves)words << (8 - shift) & 0x8000));
  return (Floats)(field < 2 ? pair << 16 : pair & 0xFFFF0000u);
}

#else

// With 16 registers the way above spills, and is slower unless many weights are subnormal. So this one meets denormals.
inline Floats small_fp8(Words words, int field) {
  return (Floats)((Words)((Integers)(words << (24 - 8 * field)) >> 4) & 0x87F00000u) * 8.f;
}

#endif

}  // namespace
}  // namespace moesaic
