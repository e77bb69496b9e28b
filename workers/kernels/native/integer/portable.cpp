#include "../portable.h"

namespace moesaic::integer {
namespace {

template <int kBits>
struct Dot {
  using Element = int16_t;
  static constexpr bool kHasShortSums = false;

  // A level times an element fits an int16.
  static Floats add(Floats levels, Floats elements, Floats sums) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(Floats))));
    using Pairs = int32_t __attribute__((vector_size(sizeof(Floats))));
    const Pairs products = (Pairs)((Shorts)levels * (Shorts)elements);
    return (Floats)((Pairs)sums + (products << 16 >> 16) + (products >> 16));
  }
};

}  // namespace
}  // namespace moesaic::integer

#include "products.h"

const moesaic::integer::Leaves moesaic_integer_portable = moesaic::integer::kVectorLeaves;
