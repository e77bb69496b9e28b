// Rounding to the int8 KV cache, and reading it. int8_cache.py defines the numbers, and isa.h says where they lie.
#pragma once

#include "simd.h"

namespace moesaic {
namespace {

// Rounds `width` values, padded with zeros to whole groups. Levels go `level_stride` apart, and scales `scale_stride`.
__attribute__((noinline, unused)) void round_part(const float* values, int width, int8_t* levels, int level_stride,
                                                  Bfloat16* scales, int scale_stride) {
  constexpr Word kLeastScale = 0x0D80;  // 2 ^ -100
  for (int first = 0; first < width; first += kCacheGroup, scales += scale_stride) {
    float group[kCacheGroup] = {};
    if (first + kCacheGroup <= width) __builtin_memcpy(group, values + first, sizeof group);
    else __builtin_memcpy(group, values + first, (width - first) * sizeof(float));
    Word most = 0;  // as bits, among which a NaN is the largest
    for (const float& value : group) {
      const Word magnitude = load<Word>(&value) & 0x7FFFFFFF;
      most = magnitude > most ? magnitude : most;
    }
    const Bfloat16 nearest = narrow<Bfloat16>(load<float>(&most) / 127);
    const float scale = widen(*scales = nearest < kLeastScale ? kLeastScale : nearest);
    for (float& value : group) value = value / scale + 0x1.8p23f;  // which leaves the nearest integer in the low bits
    for (const float& value : group) *levels = load<Word>(&value), levels += level_stride;
  }
}

// kLanes levels, as floats.
inline Floats load_levels(const int8_t* levels) {
  Integers wide;
#ifdef __AVX2__  // GCC would widen them in two steps, half a vector at a time
  asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const int8_t(*)[kLanes]>(levels)));
#else
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = levels[lane];
#endif
  return __builtin_convertvector(wide, Floats);
}

inline Floats load_bfloat16s(const Bfloat16* address) {
  using Halves = Bfloat16 __attribute__((vector_size(2 * kLanes)));
  return (Floats)(__builtin_convertvector(load<Halves>(address), Words) << 16);
}

// Where the parts of one KV head's block lie.
struct Int8Block {
  int8_t *keys, *values;
  Bfloat16 *key_scales, *value_scales;

  Int8Block(const void* head, int padded_dim)
      : keys(static_cast<int8_t*>(const_cast<void*>(head))),
        values(keys + kBlockTokens * padded_dim),
        key_scales(reinterpret_cast<Bfloat16*>(values + kBlockTokens * padded_dim)),
        value_scales(key_scales + kBlockTokens * padded_dim / kCacheGroup) {}
};

// Where one token's latent lies. Its rotated key follows in groups of its own.
struct Int8Latent {
  int rank_groups;
  int8_t* levels;
  Bfloat16* scales;

  Int8Latent(const Latent& shape, const void* cache, ptrdiff_t slot)
      : rank_groups(divide_up(shape.rank, kCacheGroup)),
        levels(static_cast<int8_t*>(const_cast<void*>(cache)) + slot * bytes(shape)),
        scales(reinterpret_cast<Bfloat16*>(levels + groups(shape) * kCacheGroup)) {}

  static int groups(const Latent& shape) { return divide_up(shape.rank, kCacheGroup) + divide_up(shape.rotary, kCacheGroup); }
  static int bytes(const Latent& shape) { return groups(shape) * kCacheGroupBytes; }
};

}  // namespace
}  // namespace moesaic
