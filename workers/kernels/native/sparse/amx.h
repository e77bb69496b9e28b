// The indexer's scores and listed attention on Intel's matrix unit, for bfloat16 widths that are multiples of 32.
//
// Both go through their keys and their heads 32 at a time. A sum never mixes heads, so a head has the same bits in any
// company. Attention's weights are rounded to bfloat16 before they meet the values, as they are on a GPU.
#pragma once

#include "../amx_unit.h"
#include "../latent.h"
#include "scoring.h"

namespace moesaic::sparse {
namespace {

constexpr int kSpanPairs = kUnitSpanEntries / 2;

// Here the columns and the sums of a patch are always side by side.
template <bool kAdds>
inline void multiply_patch(const Word* left, ptrdiff_t left_stride, const Word* right, int words, float* sums) {
  moesaic::multiply_patch<kAdds>({left, left_stride}, {right, right + kSide, kPatch}, words, {sums, kPatch});
}

// Copies the 32 entries from `first` on, or the last in place of any past it, and fetches the next 32.
inline void gather(const void* const* entries, int first, int count, int words, int stride, Word* rows) {
  for (int row = 0; row < kPatch; ++row) {
    const Word* const entry = static_cast<const Word*>(entries[smaller(first + row, count - 1)]);
    const Word* const ahead = static_cast<const Word*>(entries[smaller(first + row + kPatch, count - 1)]);
    for (int word = 0; word < words; word += kLanes) {
      __builtin_prefetch(ahead + word, 0, 2);
      __builtin_memcpy(rows + row * stride + word, entry + word, kLineBytes);
    }
  }
}

inline void score_on_unit(const Scoring& task) {
  if (task.dtype != Dtype::kBfloat16 || task.dim % kPatch) return moesaic_avx512_bf16.sparse->score(task);
  const Unit unit(kSide);
  const int words = task.dim / 2, panel_words = (words + 1) * kPatch;
  Word* const keys = lay_out_queries<Bfloat16, kPatch>(task);
  for (int first = 0; first < task.count; first += kPatch) {
    gather(task.keys, first, task.count, words, words, keys);
    Floats sums[kPatch] = {};
    for (const Word* panel = task.scratch; panel < keys; panel += panel_words) {
      alignas(kLineBytes) float products[kPatch * kPatch];
      multiply_patch<false>(keys, words, panel, words, products);
      for (int key = 0; key < kPatch; ++key) sums[key] = add_heads<2>(products + key * kPatch, panel + words * kPatch, sums[key]);
    }
    for (int key = 0; key < smaller(kPatch, task.count - first); ++key) task.scores[first + key] = halving_sum(&sums[key]);
  }
}

// Lays 32 entries' values out as [32 elements][pair of entries][even elements, odd elements], from `values` on.
inline void pair_values(const Word* rows, int stride, int rank, Word* values) {
  for (int pair = 0; pair < kSide; ++pair) {
    for (int dim = 0; dim < rank; dim += kPatch) {
      const Word* const own = rows + 2 * pair * stride + dim / 2;
      const Words first = load<Words>(own), second = load<Words>(own + stride);
      float* const to = reinterpret_cast<float*>(values + dim * kSpanPairs + pair * kPatch);
      store(to, (Floats)((first & 0xFFFFu) | second << 16));
      store(to + kSide, (Floats)(first >> 16 | (second & 0xFFFF0000u)));
    }
  }
}

// Adds a span to 32 heads. Their sums are [32 elements][head][even elements, odd elements].
inline void add_span(LatentState<2>& state, const Word* values, int rank, int start, int count, float scale) {
  weigh_lanes(state, start, count, scale);
  alignas(kLineBytes) Word weights[kPatch][kSpanPairs + kSide];
  for (int pair = 0; pair < count / 2; ++pair) {
    const float* const own = state.weights + 2 * pair * kPatch;
    alignas(kLineBytes) Word rounded[kPatch];
    for (int head = 0; head < kPatch; head += kLanes)
      store(reinterpret_cast<float*>(rounded + head), (Floats)round_pairs(load<Floats>(own + head), load<Floats>(own + kPatch + head)));
    for (int head = 0; head < kPatch; ++head) weights[head][pair] = rounded[head];
  }
  for (int dim = 0; dim < rank; dim += kPatch) {
    float* const sums = state.sums + dim * kPatch;
    for (int head = 0; start && head < kPatch; ++head) {
      const float shrink = state.shrink[head / kLanes][head % kLanes];
      for (int i = head * kPatch; i < (head + 1) * kPatch; i += kLanes) store(sums + i, load<Floats>(sums + i) * shrink);
    }
    (start ? multiply_patch<true> : multiply_patch<false>)(weights[0], kSpanPairs + kSide, values + dim * kSpanPairs, count / 2, sums);
  }
}

inline void attend_on_unit(const ListedAttention& listed) {
  const LatentAttention& task = listed.lanes;
  const int rank = task.latent.rank, rotary = task.latent.rotary, words = (rank + rotary) / 2, stride = words | kLanes;
  if (task.dtype != Dtype::kBfloat16 || rank % kPatch || rotary % kPatch) return moesaic_avx512_bf16.sparse->attend(listed);
  const Unit unit(kSide);
  Word* const values = task.scratch;
  Word* const rows = values + rank * kSpanPairs;
  const int patches = divide_up(task.row_count, kPatch);
  LatentState<2> states[kPanelColumns / kPatch];
  for (int patch = 0; patch < patches; ++patch) {
    LatentState<2>& state = states[patch];
    state.queries = rows + (stride + patch * (words + rank + kUnitSpanEntries)) * kPatch;
    state.sums = reinterpret_cast<float*>(state.queries + words * kPatch);
    state.weights = state.sums + rank * kPatch;
    for (int lane = 0; lane < kPatch; ++lane) {  // spare lanes repeat the last head
      const int head = task.first_row + smaller(patch * kPatch + lane, task.row_count - 1);
      const Word* const absorbed = static_cast<const Word*>(task.absorbed) + head * rank / 2;
      const Word* const rotated = static_cast<const Word*>(task.rotated) + head * rotary / 2;
      for (int word = 0; word < words; ++word)
        state.queries[word * kPatch + lane] = word < rank / 2 ? absorbed[word] : rotated[word - rank / 2];
      state.lengths[lane / kLanes][lane % kLanes] = listed.count;
      state.most[lane / kLanes][lane % kLanes] = listed.sinks ? listed.sinks[head] : kNoScore;
      state.total[lane / kLanes][lane % kLanes] = listed.sinks ? 1 : 0;
    }
  }

  for (int start = 0; start < listed.count; start += kUnitSpanEntries) {
    const int count = smaller(kUnitSpanEntries, divide_up(listed.count - start, kPatch) * kPatch);
    for (int first = 0; first < count; first += kPatch) {
      gather(listed.entries, start + first, listed.count, words, stride, rows);
      pair_values(rows, stride, rank, values + first / 2 * kPatch);
      for (int patch = 0; patch < patches; ++patch)
        multiply_patch<false>(rows, stride, states[patch].queries, words, states[patch].weights + first * kPatch);
    }
    for (int patch = 0; patch < patches; ++patch) add_span(states[patch], values, rank, start, count, task.scale);
  }

  for (int row = 0; row < task.row_count; ++row) {
    const LatentState<2>& state = states[row / kPatch];
    const float total = state.total[row % kPatch / kLanes][row % kLanes];
    float* const out = static_cast<float*>(task.outputs) + (task.first_row + row) * rank / 2;
    for (int dim = 0; dim < rank; dim += kPatch) {
      const float* const sums = state.sums + (dim + row % kPatch) * kPatch;
      store(out + dim / 2, (Floats)round_pairs(load<Floats>(sums) / total, load<Floats>(sums + kSide) / total));
    }
  }
}

inline const Leaves* leaves_on_unit() {
  static const Leaves leaves = [] {
    Leaves own = *moesaic_avx512_bf16.sparse;
    own.score = score_on_unit;
    own.attend = attend_on_unit;
    return own;
  }();
  return &leaves;
}

}  // namespace
}  // namespace moesaic::sparse
