// Latent attention in two stages, for a step whose few heads would leave most threads without a task.
//
// First the scores are shared out by position, and then the weighted sums by element. Each task of the second stage goes
// through the whole softmax again. Every sum thus keeps the order that it has in latent.h, and so its bits.
#pragma once

#include "latent.h"

namespace moesaic {
namespace {

// The room for one span's entries as floats. That for expanding int8 entries follows it.
inline float* span_room(const LatentAttention& task) {
  return reinterpret_cast<float*>(task.scratch) + (2 * task.latent.rank + task.latent.rotary + kLatentSpanTokens) * kLanes;
}

// Spare lanes repeat the last row.
inline ptrdiff_t row_in_lane(const LatentAttention& task, int lane) { return task.first_row + smaller(lane, task.row_count - 1); }

template <class T>
void score_positions(const LatentAttention& task, const LatentStage& part) {
  const PagedKeys<T> source = {task};
  const int rank = task.latent.rank, width = rank + task.latent.rotary;
  const ptrdiff_t stride = latent_stride(task.latent);
  for (int lane = 0; lane < kLanes; ++lane) {
    const T* absorbed = static_cast<const T*>(task.absorbed) + row_in_lane(task, lane) * rank;
    const T* rotated = static_cast<const T*>(task.rotated) + row_in_lane(task, lane) * task.latent.rotary;
    for (int i = 0; i < width; i += kPerWord<T>)
      task.scratch[i / kPerWord<T> * kLanes + lane] = load<Word>(i < rank ? absorbed + i : rotated + (i - rank));
  }
  const Word* const queries = task.scratch;
  float* const widened = span_room(task);
  for (int start = part.first; start < part.end; start += kTileRows) {
    const int count = smaller(kTileRows, part.end - start);
    const void* keys[kTileRows];
    for (int i = 0; i < count; ++i) {
      if (start + kTileRows + i < part.end) source.fetch(start + kTileRows + i);
      const T* latent = source.entry(start + i, widened + (kLatentSpanTokens + i) * stride);
      for (int dim = 0; !kHasPairDot && dim < width; ++dim) widened[i * stride + dim] = widen(latent[dim]);
      keys[i] = kHasPairDot ? static_cast<const void*>(latent) : widened + i * stride;
    }
    with_rows(count, [&](auto rows) {
      dot_tile<T, decltype(rows)::value, 1, kLanes>(keys, &queries, width / kPerWord<T>, part.scores + start * kLanes,
                                                    kLanes, [](ptrdiff_t) {});
    });
  }
}

template <class T>
void sum_elements(const LatentAttention& task, const LatentStage& part) {
  const PagedKeys<T> source = {task};
  const int elements = part.end - part.first, longest = source.length(row_in_lane(task, kLanes - 1));
  const ptrdiff_t stride = latent_stride(task.latent);
  float* const widened = span_room(task);
  LatentState<1> state = {nullptr, reinterpret_cast<float*>(task.scratch), widened - kLatentSpanTokens * kLanes};
  state.most[0] = splat(kNoScore);
  for (int lane = 0; lane < kLanes; ++lane) state.lengths[0][lane] = source.length(row_in_lane(task, lane));
  for (int i = 0; i < elements * kLanes; ++i) state.sums[i] = 0;

  for (int start = 0; start < longest; start += kLatentSpanTokens) {
    const int count = smaller(kLatentSpanTokens, longest - start);
    for (int i = 0; i < count; ++i) {
      const T* latent = source.entry(start + i, widened + kLatentSpanTokens * stride) + part.first;
      for (int dim = 0; dim < elements; ++dim) widened[i * stride + dim] = widen(latent[dim]);
    }
    __builtin_memcpy(state.weights, part.scores + start * kLanes, count * sizeof(Floats));
    weigh_lanes(state, start, count, task.scale);
    int dim = 0;
    for (; dim + kTileRows <= elements; dim += kTileRows) add_latents<kTileRows>(state, widened, stride, count, dim);
    for (; dim < elements; dim += 2) add_latents<2>(state, widened, stride, count, dim);
  }

  for (int lane = 0; lane < task.row_count; ++lane) {
    T* out = static_cast<T*>(task.outputs) + row_in_lane(task, lane) * task.latent.rank + part.first;
    for (int dim = 0; dim < elements; ++dim) out[dim] = narrow<T>(state.sums[dim * kLanes + lane] / state.total[0][lane]);
  }
}

inline void attend_latent_stage(const LatentAttention& task, const LatentStage& part) {
  const bool is_float = task.dtype == Dtype::kFloat32;
  if (part.is_scoring) (is_float ? score_positions<float> : score_positions<Bfloat16>)(task, part);
  else (is_float ? sum_elements<float> : sum_elements<Bfloat16>)(task, part);
}

}  // namespace
}  // namespace moesaic
