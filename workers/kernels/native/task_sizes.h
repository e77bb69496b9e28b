// How finely work is cut into tasks. Large tasks are the most efficient, so they shrink only while threads would be idle.
// No size changes a bit of any result.
#pragma once

#include <algorithm>
#include <cstdint>

namespace moesaic::task_sizes {

constexpr int kMostColumns = 64;  // a multiple of every panel width
constexpr int kMostTokens = 8;
constexpr int kLeastGroupRows = 24;  // fewer do not pay for reading a panel once more
constexpr int kLeastLatentPositions = 32;
constexpr int kLeastLatentElements = 32;     // each part repeats the softmax, which costs about as much
constexpr int kMostLatentScores = 16 << 20;  // in memory at once, as for 128 heads and 131,072 positions

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

// Halves `size` until `tasks(size)` is enough for the threads, or it is down to `least`.
template <class Tasks>
int halved(int size, int least, int threads, const Tasks& tasks) {
  while (size > least && tasks(size) < threads) size = std::max(divide_up(size, 2), least);
  return size;
}

// The panels in one task of a product, in which each of `groups` groups of rows meets `panels` panels.
inline int product_panels(int groups, int panels, int panel_columns, int threads) {
  return halved(kMostColumns / panel_columns, 1, threads, [&](int size) { return groups * divide_up(panels, size); });
}

// The fewest groups for the rows of a product that has only so many panels in all.
inline int least_row_groups(int rows, int panels, int threads) {
  return std::clamp(rows / kLeastGroupRows, 1, divide_up(threads, std::max(panels, 1)));
}

// The tokens in one task of an operation that goes token by token. A handful are not worth a parallel loop.
inline int tokens(int count, int threads) {
  if (count <= kMostTokens) return kMostTokens;
  return halved(kMostTokens, 2, threads, [&](int size) { return divide_up(count, size); });
}

// The (token, query head) pairs in one task of grouped-query attention. `starts` has each sequence's first token, and the end.
inline int attention_rows(int most_rows, int query_heads, int kv_heads, int sequences, const int32_t* starts, int threads) {
  return halved(most_rows, 1, threads, [&](int size) {
    int tasks = 0;
    for (int i = 0; i < sequences; ++i) tasks += kv_heads * divide_up((starts[i + 1] - starts[i]) * (query_heads / kv_heads), size);
    return tasks;
  });
}

// Into how many parts each of `tasks` tasks of latent attention is cut, in each of two stages. 1 leaves them whole.
inline int latent_parts(int tasks, int longest, int rank, int lanes, int threads) {
  if (!tasks || int64_t(tasks) * longest * lanes > kMostLatentScores) return 1;
  return std::max(std::min({threads / tasks, longest / kLeastLatentPositions, rank / kLeastLatentElements}), 1);
}

}  // namespace moesaic::task_sizes
