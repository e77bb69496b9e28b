// Causal attention over latents: every head reads the same rows of the cache, as keys and as values.
//
// So here a lane is a (token, head) pair, and the cache's rows are what is broadcast. The softmax is online, over spans
// that start at fixed absolute positions. A position that a lane may not see changes none of its bits.
#pragma once

#include "attention.h"

namespace moesaic {
namespace {

// Lanes lie side by side: each array is [its length][kVectors * kLanes].
template <int kVectors>
struct LatentState {
  Word* queries;
  float *sums, *weights;
  Floats lengths[kVectors], most[kVectors], total[kVectors], shrink[kVectors];
};

// Turns the scores of the positions from `start` on into weights.
template <int kVectors>
void weigh_lanes(LatentState<kVectors>& state, int start, int count, float scale) {
  for (int v = 0; v < kVectors; ++v) {
    float* const scores = state.weights + v * kLanes;
    Floats most = state.most[v];
    for (int i = 0; i < count; ++i) {
      Floats score = load<Floats>(scores + i * kVectors * kLanes) * scale;
      score = splat(start + i) < state.lengths[v] ? score : splat(-kInfinity);
      store(scores + i * kVectors * kLanes, score);
      most = score > most ? score : most;
    }
    state.shrink[v] = exponential(state.most[v] - most);
    Floats total = state.total[v] * state.shrink[v];
    for (int i = 0; i < count; ++i) {
      const Floats weights = exponential(load<Floats>(scores + i * kVectors * kLanes) - most);
      store(scores + i * kVectors * kLanes, weights);
      total += weights;
    }
    state.most[v] = most, state.total[v] = total;
  }
}

// Adds the span's weighted values to kRows elements of each lane's sums, from `dim` on.
template <int kRows, int kVectors>
__attribute__((noinline)) void add_latents(LatentState<kVectors>& state, const float* values, ptrdiff_t stride,
                                           int count, int dim) {
  float* const place = state.sums + dim * kVectors * kLanes;
  const float* weight_row = state.weights;
  Floats sums[kRows][kVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Floats>(place + (r * kVectors + v) * kLanes) * state.shrink[v];
  }
  for (values += dim; count > 0; --count, values += stride, weight_row += kVectors * kLanes) {
    Floats weights[kVectors];
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load<Floats>(weight_row + v * kLanes);
    MOESAIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats value = splat(values[r]);
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(value, weights[v], sums[r][v]);
    }
  }
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) store(place + (r * kVectors + v) * kLanes, sums[r][v]);
  }
}

inline void fetch_lines(const void* first, int bytes) {
  for (int at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(static_cast<const char*>(first) + at, 0, 2);
}

// It writes whole groups, first to last, so it may overwrite one group past the end.
template <class T>
__attribute__((noinline)) const T* expand_latent(const Latent& shape, Int8Latent entry, T* out) {
  for (int group = 0; group < Int8Latent::groups(shape); ++group) {
    const int rotary_group = group - entry.rank_groups;
    T* __restrict const to = out + (rotary_group < 0 ? group * kCacheGroup : shape.rank + rotary_group * kCacheGroup);
    const float scale = widen(entry.scales[group]);
    for (int i = 0; i < kCacheGroup; ++i) to[i] = narrow<T>(entry.levels[group * kCacheGroup + i] * scale);
  }
  return out;
}

// All of a sequence's entries so far.
template <class T>
struct PagedKeys {
  const LatentAttention& task;

  int length(ptrdiff_t row) const { return task.first_position + row / task.latent.heads + 1; }
  ptrdiff_t slot(int index) const { return ptrdiff_t(task.blocks[index / kBlockTokens]) * kBlockTokens + index % kBlockTokens; }
  // An int8 entry is expanded into `room`.
  const T* entry(int index, float* room) const {
    if (task.is_int8) return expand_latent(task.latent, Int8Latent(task.latent, task.cache, slot(index)), reinterpret_cast<T*>(room));
    return static_cast<const T*>(task.cache) + slot(index) * (task.latent.rank + task.latent.rotary);
  }
  void fetch(int index) const {
    const int bytes = task.is_int8 ? Int8Latent::bytes(task.latent) : (task.latent.rank + task.latent.rotary) * sizeof(T);
    fetch_lines(static_cast<const char*>(task.cache) + slot(index) * bytes, bytes);
  }
  const float* sinks() const { return nullptr; }  // for each head
};

template <class T, int kVectors, class Keys>
void attend_lanes(const LatentAttention& task, const Keys& source) {
  constexpr int kColumns = kVectors * kLanes;
  const int rank = task.latent.rank, width = rank + task.latent.rotary, words = width / kPerWord<T>;
  const ptrdiff_t stride = latent_stride(task.latent);
  LatentState<kVectors> state = {task.scratch};
  state.sums = reinterpret_cast<float*>(state.queries + width * kColumns);
  state.weights = state.sums + rank * kColumns;
  float* const widened = state.weights + kLatentSpanTokens * kColumns;

  const Word* columns[kVectors];
  for (int v = 0; v < kVectors; ++v)
    columns[v] = state.queries + v * kLanes, state.most[v] = splat(kNoScore), state.total[v] = Floats{};
  int longest = 0;
  for (int lane = 0; lane < kColumns; ++lane) {  // spare lanes repeat the last row
    const ptrdiff_t row = task.first_row + smaller(lane, task.row_count - 1);
    state.lengths[lane / kLanes][lane % kLanes] = longest = source.length(row);
    if (const float* sinks = source.sinks())
      state.most[lane / kLanes][lane % kLanes] = sinks[row % task.latent.heads], state.total[lane / kLanes][lane % kLanes] = 1;
    const T* absorbed = static_cast<const T*>(task.absorbed) + row * rank;
    const T* rotated = static_cast<const T*>(task.rotated) + row * task.latent.rotary;
    for (int i = 0; i < width; i += kPerWord<T>)
      state.queries[i / kPerWord<T> * kColumns + lane] = load<Word>(i < rank ? absorbed + i : rotated + (i - rank));
  }
  for (int i = 0; i < rank * kColumns; ++i) state.sums[i] = 0;

  for (int start = 0; start < longest; start += kLatentSpanTokens) {
    const int count = smaller(kLatentSpanTokens, longest - start);
    const void* keys[kLatentSpanTokens];
    for (int i = 0; i < count; ++i) {
      const T* latent = source.entry(start + i, widened + (kLatentSpanTokens + i) * stride);
      for (int dim = 0; dim < width; ++dim) widened[i * stride + dim] = widen(latent[dim]);
      keys[i] = kHasPairDot ? static_cast<const void*>(latent) : widened + i * stride;
    }
    for (int i = 0; i < count; i += kTileRows)
      with_rows(smaller(kTileRows, count - i), [&](auto rows) {
        dot_tile<T, decltype(rows)::value, kVectors, kColumns>(keys + i, columns, words, state.weights + i * kColumns,
                                                               kColumns, [](ptrdiff_t) {});
      });
    weigh_lanes(state, start, count, task.scale);
    int dim = 0;
    for (int ahead = start + count; dim + kTileRows <= rank; dim += kTileRows, ++ahead) {
      // The next span's entries may lie anywhere, so one is fetched beside each tile.
      if (ahead < smaller(longest, start + 2 * kLatentSpanTokens)) source.fetch(ahead);
      add_latents<kTileRows>(state, widened, stride, count, dim);
    }
    for (; dim < rank; dim += 2) add_latents<2>(state, widened, stride, count, dim);
  }

  for (int lane = 0; lane < task.row_count; ++lane) {
    const float total = state.total[lane / kLanes][lane % kLanes];
    T* out = static_cast<T*>(task.outputs) + ptrdiff_t(task.first_row + lane) * rank;
    for (int dim = 0; dim < rank; ++dim) out[dim] = narrow<T>(state.sums[dim * kColumns + lane] / total);
  }
}

template <class T>
void attend_latent(const LatentAttention& task) {
  if (task.row_count <= kLanes) attend_lanes<T, 1>(task, PagedKeys<T>{task});
  else attend_lanes<T, kPanelVectors>(task, PagedKeys<T>{task});
}

}  // namespace
}  // namespace moesaic
