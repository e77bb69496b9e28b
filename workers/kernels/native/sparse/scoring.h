// The indexer's scores. A lane is one of a token's heads, and the keys are what is broadcast.
#pragma once

#include "../tile.h"
#include "tasks.h"

namespace moesaic::sparse {
namespace {

constexpr int kKeysAhead = 3 * kTileRows;  // how far ahead keys are fetched

// The sum of the lanes, by halves, which takes fewer steps than `lane_sum`.
template <int kCount = kLanes>
inline float halving_sum(const void* lanes) {
  if constexpr (kCount == 2) {
    return load<float>(lanes) + load<float>(static_cast<const float*>(lanes) + 1);
  } else {
    typedef float Half __attribute__((vector_size(2 * kCount)));
    Half halves[2];
    __builtin_memcpy(halves, lanes, sizeof halves);
    halves[0] += halves[1];
    return halving_sum<kCount / 2>(halves);
  }
}

// Begins the scratch with panels of heads, each their queries and then their weights. Returns the end of those.
template <class T, int kColumns>
Word* lay_out_queries(const Scoring& task) {
  const int words = task.dim / kPerWord<T>, panels = divide_up(task.heads, kColumns), panel_words = (words + 1) * kColumns;
  for (int head = 0; head < panels * kColumns; ++head) {  // spare lanes have no weight
    Word* const column = task.scratch + head / kColumns * panel_words + head % kColumns;
    const Word* const query = static_cast<const Word*>(task.query) + smaller(head, task.heads - 1) * words;
    for (int word = 0; word < words; ++word) column[word * kColumns] = query[word];
    column[words * kColumns] = head < task.heads ? load<Word>(task.weights + head) : 0;
  }
  return task.scratch + panels * panel_words;
}

// Adds a panel's weighted products with one key, as far as they are positive.
template <int kVectors>
inline Floats add_heads(const float* products, const Word* weights, Floats sums) {
  for (int v = 0; v < kVectors; ++v) {
    const Floats product = load<Floats>(products + v * kLanes);
    sums = multiply_add(product > 0.f ? product : Floats{}, load<Floats>(weights + v * kLanes), sums);
  }
  return sums;
}

template <class T, int kVectors>
void score_panels(const Scoring& task) {
  constexpr int kColumns = kVectors * kLanes;
  constexpr bool kIsStaged = sizeof(Staged<T>) == sizeof(T);  // whether tiles can read a key where it lies
  const int words = task.dim / kPerWord<T>, key_bytes = task.dim * sizeof(T);
  Word* const end = lay_out_queries<T, kColumns>(task);
  float* const widened = reinterpret_cast<float*>(end);

  for (int first = 0; first < task.count; first += kTileRows) {
    const int count = smaller(kTileRows, task.count - first);
    const void* keys[kTileRows];
    for (int r = 0; r < kTileRows; ++r) {  // spare rows repeat the last key
      keys[r] = task.keys[first + smaller(r, count - 1)];
      if constexpr (!kIsStaged) stage<T>(keys[r], task.dim, widened + r * task.dim), keys[r] = widened + r * task.dim;
      const char* const ahead = static_cast<const char*>(task.keys[smaller(first + r + kKeysAhead, task.count - 1)]);
      for (int at = 0; at < key_bytes; at += kLineBytes) __builtin_prefetch(ahead + at);
    }
    Floats sums[kTileRows] = {};
    for (const Word* panel = task.scratch; panel < end; panel += (words + 1) * kColumns) {
      const Word* columns[kVectors];
      for (int v = 0; v < kVectors; ++v) columns[v] = panel + v * kLanes;
      alignas(64) float products[kTileRows * kColumns];
      dot_tile<T, kTileRows, kVectors, kColumns>(keys, columns, words, products, kColumns, [](ptrdiff_t) {});
      for (int r = 0; r < kTileRows; ++r) sums[r] = add_heads<kVectors>(products + r * kColumns, panel + words * kColumns, sums[r]);
    }
    for (int r = 0; r < count; ++r) task.scores[first + r] = halving_sum(&sums[r]);
  }
}

template <class T>
void score(const Scoring& task) {
  (task.heads <= 2 * kLanes ? score_panels<T, 2> : score_panels<T, kPanelVectors>)(task);
}

}  // namespace
}  // namespace moesaic::sparse
