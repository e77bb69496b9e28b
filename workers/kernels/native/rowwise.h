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

template <class T>
void rope_latent(const Latent& shape, const float* queries, const float* latent, const float* weight, float eps,
                 const float* rotation, void* cached, void* rotated) {
  const int rotary = shape.rotary;
  for (int head = 0; head < shape.heads; ++head)
    rotate(queries + head * rotary, rotation, rotary, rotary, static_cast<T*>(rotated) + head * rotary);
  norm(latent, weight, eps, shape.rank, static_cast<T*>(cached));
  rotate(latent + shape.rank, rotation, rotary, rotary, static_cast<T*>(cached) + shape.rank);
}

template <class T>
void rope(const Heads& heads, const float* qkv, const float* rotation, int rotary, int slot, void* cache,
          void* queries) {
  const int dim = heads.dim, token = slot % kBlockTokens;
  for (int head = 0; head < heads.query_heads; ++head)
    rotate(qkv + head * dim, rotation, rotary, dim, static_cast<T*>(queries) + head * dim);

  for (int head = 0; head < heads.kv_heads; ++head) {
    T* keys = static_cast<T*>(cache) + keys_offset(heads, slot / kBlockTokens, head);
    T row[kMaxHeadDim];
    for (int i = dim; i < heads.padded_dim; ++i) row[i] = 0;  // a matrix unit reads the padding too
    rotate(qkv + (heads.query_heads + head) * dim, rotation, rotary, dim, row);
    for (int word = 0; word < heads.padded_dim / kPerWord<T>; ++word)
      reinterpret_cast<Word*>(keys)[word * kBlockTokens + token] = load<Word>(row + word * kPerWord<T>);

    const float* value = qkv + (heads.query_heads + heads.kv_heads + head) * dim;
    for (int i = 0; i < dim; ++i) row[i] = narrow<T>(value[i]);
    T* values = keys + (kBlockTokens + token) * heads.padded_dim;
    for (int i = 0; i < dim; ++i) values[value_offset<T>(i)] = row[i];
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
