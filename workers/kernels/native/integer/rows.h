// Rounding a row to int8, as `quantized.int8_values` defines it.
//
// The including file defines `Dot<bits>`. An operand is a word of levels, shifted and masked, with a level in each of its
// parts, which are of the type `Element`. A rounded row has a word for each operand, with the elements that those
// levels meet.
#pragma once

#include "../tile.h"
#include "tasks.h"

namespace moesaic::integer {
namespace {

constexpr float kLeastSize = 0x1p-100f;  // in place of the largest element of a block of zeros

template <int kBits>
using Element = typename Dot<kBits>::Element;

template <int kBits>
constexpr int kSteps = 8 * sizeof(Element<kBits>) / kBits;  // the operands in a word of levels

// A rounded row ends with one of these for each block.
struct RowBlock {
  float scale, minus_sum;  // the sum is that of the rounded elements
};

template <int kBits>
constexpr int element_words(int inputs) {
  return inputs / kPerWord<Element<kBits>>;
}

template <class Body>
inline void with_bits(const RowFormat& format, Body body) {
  format.bits == 4 ? body(Constant<4>{}) : body(Constant<8>{});
}

template <class Body>
inline void with_block(const RowFormat& format, Body body) {
  const int size = block_inputs(format);
  size == 32 ? body(Constant<32>{}) : size == 64 ? body(Constant<64>{}) : body(Constant<128>{});
}

// `to` may overlap the block. An element that is not finite leaves a scale that is not, and so spoils all outputs.
template <class T, int kBits, int kInputs>
RowBlock round_block(const T* block, void* to) {
  float values[kInputs];
  Word most = load<Word>(&kLeastSize);
  for (int i = 0; i < kInputs; ++i) {
    values[i] = widen(block[i]);
    const Word size = load<Word>(values + i) & 0x7FFFFFFF;
    most = size > most ? size : most;
  }
  const float largest = load<float>(&most), inverse = 127.f / largest;
  constexpr int kFields = 32 / kBits, kParts = kPerWord<Element<kBits>>;
  Element<kBits> rounded[kInputs], ordered[kInputs];
  int sum = 0;
  for (int i = 0; i < kInputs; ++i) {
    const float shifted = values[i] * inverse + 0x1.8p23f;  // the nearest integer is in the low bits
    const int32_t level = int32_t(load<Word>(&shifted) << 24) >> 24;
    rounded[i] = level;
    sum += level;
  }
  for (int first = 0; first < kInputs; first += kFields) {
    MOESAIC_UNROLL
    for (int i = 0; i < kFields; ++i) ordered[first + i] = rounded[first + i / kParts + i % kParts * kSteps<kBits>];
  }
  __builtin_memcpy(to, ordered, sizeof ordered);
  return {largest * (1.f / 127), float(-sum)};
}

template <class T>
void round_row(RowFormat format, void* staged, Word* scratch) {
  with_bits(format, [&](auto bits) {
    with_block(format, [&](auto size) {
      constexpr int kBits = decltype(bits)::value, kInputs = decltype(size)::value;
      RowBlock* const blocks = reinterpret_cast<RowBlock*>(scratch);
      Word* to = static_cast<Word*>(staged);
      const int count = format.inputs / kInputs;
      for (int block = 0; block < count; ++block, to += element_words<kBits>(kInputs))
        blocks[block] = round_block<T, kBits, kInputs>(static_cast<const T*>(staged) + block * kInputs, to);
      __builtin_memcpy(to, blocks, count * sizeof(RowBlock));
    });
  });
}

}  // namespace
}  // namespace moesaic::integer
