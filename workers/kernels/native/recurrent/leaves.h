// The inner loops of recurrent layers. A lane is one channel or one element of a value, so no sum crosses lanes.
#pragma once

#include "../elementwise/leaves.h"
#include "tasks.h"

namespace moesaic::recurrent {
namespace {

using elementwise::load_some;
using elementwise::store_some;

inline Floats silu(Floats x) { return x / (1.f + exponential(-x)); }

// Rows are far apart, so each is walked from end to end, and the earlier inputs are read again where they lie.
void convolve(const Convolution& task) {
  const Tokens& tokens = task.tokens;
  const ptrdiff_t stride = task.stride, slot_floats = (kTaps - 1) * stride;
  float earlier[kTaps - 1][kConvolvedChannels] = {};  // a copy, since the task may write to the slot that it reads
  for (int row = 0; row < kTaps - 1 && tokens.before[tokens.start] >= 0; ++row)
    __builtin_memcpy(earlier[row], task.states + tokens.before[tokens.start] * slot_floats + row * stride,
                     task.count * sizeof(float));
  const float* recent[kTaps] = {nullptr, earlier[0], earlier[1], earlier[2]};
  for (ptrdiff_t token = tokens.start; token < tokens.end; ++token) {
    for (int tap = 1; tap < kTaps; ++tap) recent[tap - 1] = recent[tap];
    recent[kTaps - 1] = task.inputs + token * stride;
    for (int i = 0; i < task.count; i += kLanes) {
      const int left = task.count - i;
      __builtin_prefetch(recent[kTaps - 1] + stride + i);
      Floats sum = load_some(task.weights + kTaps * stride + i, left);
      MOESAIC_UNROLL
      for (int tap = 0; tap < kTaps; ++tap)
        sum = multiply_add(load_some(recent[tap] + i, left), load_some(task.weights + tap * stride + i, left), sum);
      store_some(task.outputs + token * stride + i, silu(sum), left);
    }
    if (token + 1 < tokens.end && tokens.after[token] == tokens.after[token + 1]) continue;
    for (int row = 0; row < kTaps - 1; ++row)
      __builtin_memcpy(task.states + tokens.after[token] * slot_floats + row * stride, recent[row + 1],
                       task.count * sizeof(float));
  }
}

// Each token reads the state from one slot and writes it to another, or to the same.
void scan(const Scan& task) {
  const Tokens& tokens = task.tokens;
  const int key_dim = task.key_dim;
  for (ptrdiff_t token = tokens.start; token < tokens.end; ++token) {
    float* const to = task.states + tokens.after[token] * task.slot_stride;
    const float* from = to;
    if (tokens.before[token] >= 0) from = task.states + tokens.before[token] * task.slot_stride;
    else __builtin_memset(to, 0, key_dim * kPanelColumns * sizeof(float));
    const float *query = task.queries + token * task.input_stride, *key = task.keys + token * task.input_stride;
    const float* value = task.values + token * task.input_stride;
    const float decay = task.factors[token * task.factor_stride], strength = task.factors[token * task.factor_stride + 1];
    for (int i = 0; i < key_dim; i += kLineBytes / sizeof(float))
      __builtin_prefetch(query + task.input_stride + i), __builtin_prefetch(key + task.input_stride + i);
    for (int i = 0; i < kPanelColumns; i += kLineBytes / sizeof(float)) __builtin_prefetch(value + task.input_stride + i);

    Floats known[kPanelVectors] = {}, values[kPanelVectors], written[kPanelVectors], results[kPanelVectors];
    for (int row = 0; task.is_delta_rule && row < key_dim; ++row) {
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        known[v] = multiply_add(splat(key[row]), load<Floats>(from + row * kPanelColumns + v * kLanes), known[v]);
    }
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      values[v] = load_some(value + v * kLanes, task.columns - v * kLanes);
      written[v] = (values[v] - known[v] * decay) * strength;
      results[v] = values[v] * task.skip;
    }
    for (int row = 0; row < key_dim; ++row) {
      const Floats row_key = splat(key[row]), row_query = splat(query[row]);
      MOESAIC_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const int at = row * kPanelColumns + v * kLanes;
        const Floats state = multiply_add(row_key, written[v], load<Floats>(from + at) * decay);
        store(to + at, state);
        results[v] = multiply_add(row_query, state, results[v]);
      }
    }
    MOESAIC_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      store_some(task.outputs + token * task.output_stride + v * kLanes, results[v], task.columns - v * kLanes);
  }
}

template <class T>
void norm_gated(const float* values, const float* gates, const float* weight, int length, float eps, bool gates_first,
                float* scratch, void* out) {
  if (!gates_first) norm(values, weight, eps, length, scratch);
  for (int i = 0; i < length; i += kLanes) {
    const Floats gated = load_some((gates_first ? values : scratch) + i, length - i) * silu(load_some(gates + i, length - i));
    store_some(scratch + i, gated, length - i);
  }
  if (gates_first) norm(scratch, weight, eps, length, static_cast<T*>(out));
  else elementwise::to_row<T>(scratch, length, out);
}

constexpr Leaves kLeaves = {convolve, scan, by_dtype<norm_gated<float>, norm_gated<Bfloat16>>};

}  // namespace
}  // namespace moesaic::recurrent
