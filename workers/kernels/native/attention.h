// Causal attention over a paged cache: one formula for prefill and decode.
//
// The softmax is online, over spans that start at fixed absolute positions. A position that a row may not see
// gets a weight of exactly 0, which changes no sum, so a row has the same bits in any company.
#pragma once

#include "tile.h"

namespace moesaic {
namespace {

constexpr int kSpanTokens = 128;
constexpr float kNoScore = -1e30f;  // finite, so that the difference of two is 0

constexpr int vectors_at_once(int rows) { return rows <= 2 ? 4 : kPanelVectors; }

// Where element `dim` of a value lies in its row. For bfloat16, a vector of words unpacks to two vectors of
// consecutive elements.
template <class T>
constexpr int value_offset(int dim) {
  if (kPerWord<T> == 1) return dim;
  return dim / (2 * kLanes) * (2 * kLanes) + dim % kLanes * 2 + dim / kLanes % 2;
}

// Elements from the start of a layer's cache to a head's keys. Its values follow them.
inline ptrdiff_t keys_offset(const Heads& heads, int block, int kv_head) {
  return (ptrdiff_t(block) * heads.kv_heads + kv_head) * 2 * kBlockTokens * heads.padded_dim;
}

// The tokens [start, start + count) of one KV head. The first `skipped` are behind the window, and may be freed.
template <class T>
struct Span {
  int skipped, count;
  int row_words;  // of one token's padded key or value
  const Word* keys[kSpanTokens / kBlockTokens];

  Span(const Attention& task, int start, int skipped, int count)
      : skipped(skipped), count(count), row_words(task.heads.padded_dim / kPerWord<T>) {
    for (int i = 0; i < kSpanTokens / kBlockTokens; ++i) {
      // Past the end the last block stands in, so that tiles need no ragged edge.
      const int block = task.blocks[smaller(start + i * kBlockTokens, start + count - 1) / kBlockTokens];
      const T* head = static_cast<const T*>(task.cache) + keys_offset(task.heads, block, task.kv_head);
      keys[i] = reinterpret_cast<const Word*>(head);
    }
  }
};

// The softmax of one row so far.
struct Running {
  Floats total;  // of the weights, by position % kLanes
  float most;    // the highest score
  alignas(64) float sums[kMaxHeadDim + 16];  // the extra line keeps rows out of each other's cache sets
};

template <class T, int kRows>
__attribute__((noinline)) void score(const Span<T>& span, const void* const* queries, int words, float* scores) {
  constexpr int kVectors = vectors_at_once(kRows);
  for (int first = span.skipped - span.skipped % (kVectors * kLanes); first < span.count; first += kVectors * kLanes) {
    const Word* columns[kVectors];
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int token = first + v * kLanes;
      columns[v] = span.keys[token / kBlockTokens] + token % kBlockTokens;
    }
    // A block's values are as long as its keys, and are needed next.
    const auto fetch_values = [&](ptrdiff_t word) {
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; v += kBlockTokens / kLanes)
        __builtin_prefetch(columns[v] + (span.row_words + word) * kBlockTokens, 0, 2);
    };
    dot_tile<T, kRows, kVectors, kBlockTokens>(queries, columns, words, scores + first, kSpanTokens, fetch_values);
  }
}

// Turns a row's `count` scores, of which it may see [hidden, visible), into weights, and rescales what it has so far.
inline void weigh(float* scores, int hidden, int visible, int count, float scale, int padded_dim, Running& running) {
  const int padded = divide_up(count, kLanes) * kLanes;
  for (int i = 0; i < padded; i += kLanes) store(scores + i, load<Floats>(scores + i) * scale);
  for (int i = 0; i < smaller(hidden, padded); ++i) scores[i] = -kInfinity;
  for (int i = visible < 0 ? 0 : visible; i < padded; ++i) scores[i] = -kInfinity;

  Floats highest = splat(running.most);
  for (int i = 0; i < padded; i += kLanes) {
    const Floats next = load<Floats>(scores + i);
    highest = next > highest ? next : highest;
  }
  const float most = lane_max(highest);
  if (most > running.most) {
    const Floats shrink = exponential(splat(running.most - most));
    running.most = most;
    running.total *= shrink;
    for (int i = 0; i < padded_dim; i += kLanes) store(running.sums + i, load<Floats>(running.sums + i) * shrink);
  }
  Floats total = running.total;
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + i) - most);
    store(scores + i, weights);
    total += weights;
  }
  running.total = total;
}

// Adds the span's weighted values to kVectors vectors of each row's sums, from element `dim` on.
template <class T, int kRows, int kVectors>
void add_values(const Span<T>& span, const float* weights, int dim, Running* running) {
  Floats sums[kRows][kVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Floats>(running[r].sums + dim + v * kLanes);
  }
  for (int first = span.skipped, end; first < span.count; first = end) {
    const Word* row =
        span.keys[first / kBlockTokens] + (kBlockTokens + first % kBlockTokens) * span.row_words + dim / kPerWord<T>;
    end = smaller(first - first % kBlockTokens + kBlockTokens, span.count);
    for (ptrdiff_t token = first; token < end; ++token, row += span.row_words) {
      Floats values[kVectors];
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = unpack<T>(row + v / kPerWord<T> * kLanes, v % kPerWord<T>);
      MOESAIC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(weights[r * kSpanTokens + token]);
        MOESAIC_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(weight, values[v], sums[r][v]);
      }
    }
  }
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) store(running[r].sums + dim + v * kLanes, sums[r][v]);
  }
}

// The rows of one task: where each lies, which tokens it sees, and its softmax so far.
template <int kMostRows>
class AttentionRows {
 public:
  explicit AttentionRows(const Attention& task) : task_(task) {
    const Heads& heads = task.heads;
    const int group = heads.query_heads / heads.kv_heads;
    for (int r = 0; r < task.row_count; ++r) {
      const int token = (task.first_row + r) / group, head = task.kv_head * group + (task.first_row + r) % group;
      offsets_[r] = (ptrdiff_t(token) * heads.query_heads + head) * heads.dim;
      lengths[r] = task.first_position + token + 1;
      running[r].total = Floats{};
      running[r].total[0] = task.sinks != nullptr;
      running[r].most = task.sinks ? task.sinks[head] : kNoScore;
      for (int i = 0; i < heads.padded_dim; ++i) running[r].sums[i] = 0;
    }
  }

  template <class T>
  const T* query(int row) const { return static_cast<const T*>(task_.queries) + offsets_[row]; }
  int first_span() const { return earliest(0) / kSpanTokens * kSpanTokens; }
  // Of the span from `start` on, a row sees the tokens [skipped, count).
  int skipped(int row, int start) const { return earliest(row) - smaller(earliest(row), start); }
  int count(int row, int start) const { return smaller(kSpanTokens, lengths[row] - start); }

  void weigh(int row, int start, int count, float* scores) {
    moesaic::weigh(scores, earliest(row) - start, lengths[row] - start, count, task_.scale, task_.heads.padded_dim, running[row]);
  }

  template <class T>
  void finish() const {
    for (int r = 0; r < task_.row_count; ++r) {
      const float total = lane_sum(running[r].total);
      T* out = static_cast<T*>(task_.outputs) + offsets_[r];
      for (int i = 0, dim = task_.heads.dim; i < dim; ++i) out[i] = narrow<T>(running[r].sums[i] / total);
    }
  }

  int lengths[kMostRows] = {};  // how many tokens a row may see
  Running running[kMostRows];

 private:
  int earliest(int row) const { return task_.window ? lengths[row] - smaller(lengths[row], task_.window) : 0; }

  const Attention& task_;
  ptrdiff_t offsets_[kMostRows];
};

template <class T>
void attend(const Attention& task) {
  const Heads& heads = task.heads;
  alignas(64) Staged<T> staged[kAttentionRows][kMaxHeadDim + 16];
  alignas(64) float scores[kTileRows * kSpanTokens] = {};
  const void* queries[kAttentionRows];
  AttentionRows<kAttentionRows> rows(task);
  for (int r = 0; r < task.row_count; ++r) {
    stage<T>(rows.template query<T>(r), heads.dim, staged[r]);
    queries[r] = staged[r];
  }

  for (int start = rows.first_span(); start < rows.lengths[task.row_count - 1]; start += kSpanTokens) {
    for (int row = 0; row < task.row_count; row += kTileRows) {
      const int tile_rows = smaller(kTileRows, task.row_count - row);
      const int skipped = rows.skipped(row, start), count = rows.count(row + tile_rows - 1, start);
      if (count <= skipped) continue;
      const Span<T> span(task, start, skipped, count);
      with_rows(tile_rows, [&](auto height) {
        constexpr int kRows = decltype(height)::value, kVectors = vectors_at_once(kRows);
        score<T, kRows>(span, queries + row, divide_up(heads.dim, kPerWord<T>), scores);
        for (int r = 0; r < kRows; ++r) rows.weigh(row + r, start, count, scores + r * kSpanTokens);
        int dim = 0;
        for (; dim + kVectors * kLanes <= heads.padded_dim; dim += kVectors * kLanes)
          add_values<T, kRows, kVectors>(span, scores, dim, rows.running + row);
        if (dim < heads.padded_dim) add_values<T, kRows, 2>(span, scores, dim, rows.running + row);
      });
    }
  }
  rows.template finish<T>();
}

}  // namespace
}  // namespace moesaic
