// The operations on one token's row. Loops without a reduction are left to the compiler's vectorizer.
#pragma once

#include "attention.h"

namespace moesaic {
namespace {

template <class T>
void norm(const float* row, const float* weight, float eps, int width, T* normed) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    const Floats values = load<Floats>(row + i);
    squares = multiply_add(values, values, squares);
  }
  float total = lane_sum(squares);
  for (; i < width; ++i) total += row[i] * row[i];

  const float factor = 1.f / __builtin_sqrtf(total / width + eps);
  for (i = 0; i < width; ++i) normed[i] = narrow<T>(row[i] * factor * weight[i]);
}

template <class T>
void add_norm(float* residual, const float* delta, float scale, const float* weight, float eps, int width,
              void* normed) {
  for (int i = 0; i < width; ++i) residual[i] += delta[i] * scale;
  norm(residual, weight, eps, width, static_cast<T*>(normed));
}

// `rotation` is rotary / 2 cosines, then as many sines. Element i pairs with element i + rotary / 2.
template <class T>
void rotate(const float* __restrict head, const float* __restrict rotation, int rotary, int dim, T* __restrict out) {
  const int half = rotary / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = rotation[i], sin = rotation[half + i];
    out[i] = narrow<T>(head[i] * cos - head[half + i] * sin);
    out[half + i] = narrow<T>(head[half + i] * cos + head[i] * sin);
  }
  for (int i = rotary; i < dim; ++i) out[i] = narrow<T>(head[i]);
}

inline void store_int8_latent(const Latent& shape, const float* latent, const float* weight, float eps,
                              const float* rotation, Int8Latent entry) {
  float part[shape.rank + shape.rotary];
  norm(latent, weight, eps, shape.rank, part);
  round_part(part, shape.rank, entry.levels, 1, entry.scales, 1);
  rotate(latent + shape.rank, rotation, shape.rotary, shape.rotary, part);
  round_part(part, shape.rotary, entry.levels + entry.rank_groups * kCacheGroup, 1, entry.scales + entry.rank_groups, 1);
}

template <class T>
void rope_latent(const Latent& shape, const float* queries, const float* latent, const float* weight, float eps,
                 const float* rotation, int slot, void* cache, bool is_int8, void* rotated) {
  const int rank = shape.rank, rotary = shape.rotary;
  for (int head = 0; head < shape.heads; ++head)
    rotate(queries + head * rotary, rotation, rotary, rotary, static_cast<T*>(rotated) + head * rotary);
  if (is_int8) return store_int8_latent(shape, latent, weight, eps, rotation, Int8Latent(shape, cache, slot));
  T* const cached = static_cast<T*>(cache) + ptrdiff_t(slot) * (rank + rotary);
  norm(latent, weight, eps, rank, cached);
  rotate(latent + rank, rotation, rotary, rotary, cached + rank);
}

template <class T>
void store_head(const Heads& heads, const float* key, const float* value, const float* rotation, int rotary, int token,
                Word* block) {
  const int row_words = heads.padded_dim / kPerWord<T>;
  T row[kMaxHeadDim];
  for (int i = heads.dim; i < heads.padded_dim; ++i) row[i] = 0;  // a matrix unit reads the padding too
  rotate(key, rotation, rotary, heads.dim, row);
  for (int word = 0; word < row_words; ++word) block[word * kBlockTokens + token] = load<Word>(row + word * kPerWord<T>);

  for (int i = 0; i < heads.dim; ++i) row[i] = narrow<T>(value[i]);
  Word* const values = block + (kBlockTokens + token) * row_words;
  if constexpr (kPerWord<T> == 1) __builtin_memcpy(values, row, row_words * sizeof(Word));
  else  // so that a vector of words unpacks to two vectors of consecutive elements
    for (int first = 0; first < row_words; first += kLanes)
      store(reinterpret_cast<float*>(values + first),
            (Floats)((Words)load_bfloat16s(row + 2 * first) >> 16 | (Words)load_bfloat16s(row + 2 * first + kLanes)));
}

inline void store_int8_head(const Heads& heads, const float* key, const float* value, const float* rotation, int rotary,
                            int token, Word* head) {
  const Int8Block block(head, heads.padded_dim);
  float rotated[kMaxHeadDim];
  rotate(key, rotation, rotary, heads.dim, rotated);
  round_part(rotated, heads.dim, block.keys + token, kBlockTokens, block.key_scales + token, kBlockTokens);
  round_part(value, heads.dim, block.values + token * heads.padded_dim, 1, block.value_scales + token, kBlockTokens);
}

template <class T>
void rope(const Heads& heads, const float* qkv, const float* rotation, int rotary, int slot, void* cache,
          void* queries) {
  const int dim = heads.dim, token = slot % kBlockTokens;
  for (int head = 0; head < heads.query_heads; ++head)
    rotate(qkv + head * dim, rotation, rotary, dim, static_cast<T*>(queries) + head * dim);

  for (int head = 0; head < heads.kv_heads; ++head) {
    const float* const key = qkv + (heads.query_heads + head) * dim;
    Word* const block = static_cast<Word*>(cache) + head_offset<T>(heads, slot / kBlockTokens, head);
    (heads.is_int8 ? store_int8_head : store_head<T>)(heads, key, key + heads.kv_heads * dim, rotation, rotary, token, block);
  }
}

template <class T>
void combine(const void* outputs, const int32_t* order, const float* weights, int top_k, int width, float* sum) {
  for (int i = 0; i < width; ++i) sum[i] = 0;
  for (int k = 0; k < top_k; ++k) {
    const T* output = static_cast<const T*>(outputs) + ptrdiff_t(order[k]) * width;
    const float weight = weights[k];
    for (int i = 0; i < width; ++i) sum[i] += widen(output[i]) * weight;
  }
}

}  // namespace
}  // namespace moesaic
