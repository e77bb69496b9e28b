// Without VNNI, x86 adds the products of two pairs of bytes to an int16. That holds many products of 4-bit levels, but not
// even two of 8-bit levels, so those are multiplied as int16s.
#pragma once

namespace moesaic::integer {
namespace {

template <int kBits>
struct Dot {
  using Element = int16_t;
  static constexpr bool kHasShortSums = false;

  static Floats add(Floats levels, Floats elements, Floats sums) { return short_dot(levels, elements, sums); }
};

template <>
struct Dot<4> {
  using Element = int8_t;
  static constexpr bool kHasShortSums = true;

  static Floats add(Floats levels, Floats elements, Floats sums) {
    Floats products;
    asm("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(levels), "v"(elements));
    return sums;
  }

  // Adds each pair of int16s.
  static Floats widened(Floats sums) {
    using Ones = int32_t __attribute__((vector_size(sizeof(Floats))));
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"(Ones{} + 0x00010001));
    return sums;
  }
};

}  // namespace
}  // namespace moesaic::integer
