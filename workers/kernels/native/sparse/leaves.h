#pragma once

#include "../latent.h"
#include "scoring.h"
#include "streams.h"
#include "tasks.h"

namespace moesaic::sparse {
namespace {

inline void normalize(const HeadRule& rule, float* head) {
  if (rule.bias) {
    Floats sums{};
    for (int i = 0; i < rule.dim; i += kLanes) sums += load<Floats>(head + i);
    const float mean = lane_sum(sums) / rule.dim;
    for (int i = 0; i < rule.dim; ++i) head[i] -= mean;
  }
  const float factor = 1.f / __builtin_sqrtf(dot(head, head, rule.dim) / rule.dim + rule.eps);
  for (int i = 0; i < rule.dim; ++i) head[i] *= factor;
  if (const float* weight = rule.weight)
    for (int i = 0; i < rule.dim; ++i) head[i] *= weight[i];
  if (const float* bias = rule.bias)
    for (int i = 0; i < rule.dim; ++i) head[i] += bias[i];
}

template <int kStep>
inline void rotate_pairs(float* lows, float* highs, const float* rotation, int pairs, float direction) {
  for (int pair = 0; pair < pairs; ++pair) {
    const float cos = rotation[pair], sin = rotation[pairs + pair] * direction;
    const float low = lows[pair * kStep], high = highs[pair * kStep];
    lows[pair * kStep] = low * cos - high * sin;
    highs[pair * kStep] = high * cos + low * sin;
  }
}

template <class T>
void rotate_head(const HeadRule& rule, const void* source, bool is_float, const float* rotation, void* out) {
  alignas(64) float head[kMaxHeadDim];
  const int dim = rule.dim, pairs = rule.rotary / 2;
  if (is_float) __builtin_memcpy(head, source, dim * sizeof(float));
  else
    for (int i = 0; i < dim; ++i) head[i] = widen(static_cast<const T*>(source)[i]);
  if (rule.eps) normalize(rule, head);
  float* const first = head + rule.first_rotated;
  const float direction = rule.backwards ? -1 : 1;
  if (rule.interleaved) rotate_pairs<2>(first, first + 1, rotation, pairs, direction);
  else rotate_pairs<1>(first, first + pairs, rotation, pairs, direction);
  for (int i = 0; i < dim; ++i) static_cast<T*>(out)[i] = narrow<T>(head[i]);
}

inline void pool(const Pooled* tokens, int count, int dim, float* out) {
  for (int i = 0; i < dim; i += kLanes) {
    const auto gate = [&](int token) { return load<Floats>(tokens[token].gates + i) + load<Floats>(tokens[token].biases + i); };
    Floats most = gate(0), total{}, sum{};
    for (int token = 1; token < count; ++token) most = gate(token) > most ? gate(token) : most;
    for (int token = 0; token < count; ++token) {
      const Floats weight = exponential(gate(token) - most);
      total += weight;
      sum = multiply_add(weight, load<Floats>(tokens[token].values + i), sum);
    }
    store(out + i, sum / total);
  }
}

// What `attend_lanes` asks of its keys.
template <class T>
struct ListedKeys {
  const ListedAttention& task;

  int length(ptrdiff_t) const { return task.count; }
  const T* entry(int index, float*) const { return static_cast<const T*>(task.entries[index]); }
  void fetch(int index) const { fetch_lines(task.entries[index], (task.lanes.latent.rank + task.lanes.latent.rotary) * sizeof(T)); }
  const float* sinks() const { return task.sinks; }
};

template <class T>
void attend(const ListedAttention& task) {
  const ListedKeys<T> keys = {task};
  if (task.lanes.row_count <= kLanes) attend_lanes<T, 1>(task.lanes, keys);
  else if (task.lanes.row_count <= 2 * kLanes) attend_lanes<T, 2>(task.lanes, keys);
  else attend_lanes<T, kPanelVectors>(task.lanes, keys);
}

constexpr Leaves kLeaves = {
    by_dtype<rotate_head<float>, rotate_head<Bfloat16>, const HeadRule&>,
    pool,
    by_task<score<float>, score<Bfloat16>>,
    [](const ListedAttention& task) { (task.lanes.dtype == Dtype::kFloat32 ? attend<float> : attend<Bfloat16>)(task); },
    dot,
    collapse,
    spread,
};

}  // namespace
}  // namespace moesaic::sparse
