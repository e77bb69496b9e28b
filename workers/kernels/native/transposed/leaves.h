// From a head's quantized rows to the panels of its transpose. A row's elements are neighbouring columns there, so
// nothing needs to be shuffled.
#pragma once

#include "../levels.h"
#include "../tile.h"
#include "tasks.h"

namespace moesaic::transposed {
namespace {

// A vector of fields from field `first` on, which is a multiple of kLanes.
template <int kBits>
inline Words fields(const Word* words, unsigned first) {
  using Octets = uint8_t __attribute__((vector_size(kLanes)));
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const char* const start = reinterpret_cast<const char*>(words) + first * kBits / 8;
  if constexpr (kBits == 32) return load<Words>(start);
  if constexpr (kBits == 16) return __builtin_convertvector(load<Halves>(start), Words);
  if constexpr (kBits == 8) return __builtin_convertvector(__builtin_convertvector(load<Octets>(start), Halves), Words);
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const Words low = Words{} + load<Word>(start), high = Words{} + load<Word>(start + 4);
  return (lanes < 8 ? low : high) >> lanes % 8 * 4 & 15;
}

inline Floats as_floats(Words integers) { return __builtin_convertvector((Integers)integers, Floats); }

// No denormal arises on the way.
inline Floats e4m3s(Words codes) {
  const Words size = codes & 0x7F;
  return (Floats)((size < 8 ? (Words)(as_floats(size) * 0x1p-9f) : (size << 20) + (120 << 23)) | (codes & 0x80) << 24);
}

inline Floats row_scales(const RowFormat& format, const Word* side, int group) {
  if (format.scales == RowFormat::kBfloat16) return (Floats)(fields<16>(side, group) << 16);
  if (format.scales == RowFormat::kFloat16) return float16s(fields<16>(side, group));
  if (format.scales == RowFormat::kE8m0) return (Floats)(fields<8>(side, group) << 23);
  if (format.scales == RowFormat::kE4m3) return e4m3s(fields<8>(side, group)) * load<float>(side + side_words(format) - 1);
  return (Floats)fields<32>(side, group);
}

template <class C>
void dequantize_row(const Head& head, ptrdiff_t row, float* values) {
  const RowFormat format = head.format;
  const Word *const levels = head.levels + row * level_words(format), *const side = head.sides + row * side_words(format);
  const int groups = format.inputs / format.group;
  float scales[groups + kLanes], zeros[groups + kLanes], sorted[head.order ? format.inputs : 1];
  for (int group = 0; group < groups; group += kLanes) {
    store(scales + group, row_scales(format, side, group));
    store(zeros + group, format.zeros ? as_floats(fields<C::kBits>(side + scale_words(format), group)) : splat(1 << (C::kBits - 1)));
  }
  float* const to = head.order ? sorted : values;
  for (int group = 0, column = 0; group < groups; ++group) {
    for (const int end = column + format.group; column < end; column += kLanes) {
      const Words codes = fields<C::kBits>(levels, column);
      const Floats own = C::kIsFp8 ? e4m3s(codes) : C::kIsFloat ? fp4(codes, 0) : as_floats(codes) - zeros[group];
      store(to + column, own * scales[group]);
    }
  }
  for (int column = 0; head.order && column < format.inputs; ++column) values[head.order[column]] = sorted[column];
}

// A finite float's bfloat16 is in the high half of the result.
inline Words rounded(Words bits) { return bits + 0x7FFF + (bits >> 16 & 1); }

template <class T>
void widen_head(const Head& head, Word* panels) {
  const int columns = divide_up(head.format.inputs, kPanelColumns) * kPanelColumns, words = divide_up(head.rows, kPerWord<T>);
  float values[kPerWord<T>][columns];
  __builtin_memset(values, 0, sizeof values);
  for (int word = 0; word < words; ++word) {
    for (int part = 0; part < kPerWord<T>; ++part) {
      const int row = word * kPerWord<T> + part;
      float* const own = values[part];
      if (row == head.rows) __builtin_memset(own, 0, columns * sizeof(float));
      else with_code(head.format, [&](auto code) { dequantize_row<decltype(code)>(head, row, own); });
    }
    for (int first = 0; first < columns; first += kPanelColumns) {
      MOESAIC_UNROLL
      for (int column = 0; column < kPanelColumns; column += kLanes) {
        Words bits = load<Words>(values[0] + first + column);
        if constexpr (kPerWord<T> == 2) bits = rounded(bits) >> 16 | (rounded(load<Words>(values[1] + first + column)) & 0xFFFF0000u);
        store(reinterpret_cast<float*>(panels + ptrdiff_t(first) * words + word * kPanelColumns + column), (Floats)bits);
      }
    }
  }
}

constexpr Leaves kLeaves = {by_dtype<widen_head<float>, widen_head<Bfloat16>>};

}  // namespace
}  // namespace moesaic::transposed
