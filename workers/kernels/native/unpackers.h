// From a quantized panel to a plain one in bfloat16, a run of inputs at a time. A matrix unit multiplies the result.
//
// NVFP4 does not come this way: nvfp4.h decodes faster than its weights can be made whole.
#pragma once

#include "dequantized.h"

namespace moesaic {
namespace {

constexpr int kRunInputs = 32;  // it divides every group

// The high halves of two floats, which must be bfloat16s already, as a pair.
inline Words exact_pairs(Floats first, Floats second) {
#ifdef __AVX512BW__
  const __m512i high_halves = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return (Words)_mm512_mask_shuffle_epi8((__m512i)second, 0x3333333333333333, (__m512i)first, high_halves);
#else
  return (Words)first >> 16 | (Words)second;
#endif
}

// Each weight is rounded, as in dequantized.h. Those of MXFP4 are exact as they are.
template <class C>
class Unpacker {
 public:
  Unpacker(const Product& product, int panel) : format_(product.format), parts_(product, panel), levels_(parts_.levels) {}

  // Writes the word rows of the panel's next kRunInputs inputs.
  void next(Word* __restrict to) {
    if (!left_in_group_) {
      parts_.fetch_sides(group_);
      read_group<C>(format_, parts_, group_++, scales_, offsets_);
      left_in_group_ = format_.group;
    }
    left_in_group_ -= kRunInputs;
    for (int word = 0; word < kRunInputs / C::kFields; ++word, levels_ += kPanelColumns, to += C::kFields / 2 * kPanelColumns) {
      fetch_word_row<1>(parts_.ahead_of(levels_));
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words words = load<Words>(levels_ + v * kLanes);
        MOESAIC_UNROLL
        for (int field = 0; field < C::kFields; field += 2) {
          const Floats first = weight<C>(words, field, scales_[v], offsets_[v]);
          const Floats second = weight<C>(words, field + 1, scales_[v], offsets_[v]);
          const Words pairs = C::kIsFloat && C::kBits == 4 ? exact_pairs(first, second) : round_pairs(first, second);
          __builtin_memcpy(to + field / 2 * kPanelColumns + v * kLanes, &pairs, sizeof pairs);
        }
      }
    }
  }

 private:
  const RowFormat format_;
  const QuantizedPanel parts_;
  const Word* levels_;
  int group_ = 0, left_in_group_ = 0;
  Floats scales_[kPanelVectors], offsets_[kPanelVectors];
};

}  // namespace
}  // namespace moesaic
