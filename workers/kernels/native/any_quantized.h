// Picks the product for a quantized matrix. The choice depends on its format, and never on the rows.
//
// Where pairs of bfloat16s multiply at twice the rate of floats, scaling each block's sums would cost more than it
// saves. So there the weights are made whole, even if the format does not ask for that.
#pragma once

#include "dequantized.h"
#include "nvfp4.h"

namespace moesaic {
namespace {

template <class T>
void restage(RowFormat format, void* staged) {
  if (format.scales == RowFormat::kE4m3) return restage_nvfp4<T>(format, staged);
  if constexpr (!kMultipliesPairs<T>) restage_blocks<T>(format, staged);
}

template <class T>
void multiply_quantized(const Product& product) {
  const RowFormat& format = product.format;
  if (format.scales == RowFormat::kE4m3) return multiply_nvfp4<T>(product);
  if (kMultipliesPairs<T> || format.rounded)
    return with_code(format, [&](auto code) { multiply_dequantized<T, decltype(code)>(product); });
  if constexpr (!kMultipliesPairs<T>)
    with_code<kUsesFixedPoint<T>>(format, [&](auto code) { multiply_blocks<T, decltype(code)>(product); });
}

}  // namespace
}  // namespace moesaic
