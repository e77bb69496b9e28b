// Causal attention over a paged cache: one formula for prefill and decode.
//
// The softmax is online, over spans that start at fixed absolute positions. A position that a row may not see
// gets a weight of exactly 0, which changes no sum, so a row has the same bits in any company.
#pragma once

#include "int8_cache.h"
#include "tile.h"

namespace moesaic {
namespace {

constexpr int kSpanTokens = 128;
constexpr float kNoScore = -1e30f;  // finite, so that the difference of two is 0

constexpr int vectors_at_once(int rows) { return rows <= 2 ? 4 : kPanelVectors; }

// The size of one KV head's part of a block. T is the model's dtype.
template <class T>
constexpr int head_words(const Heads& heads) {
  const int row_bytes = heads.is_int8 ? heads.padded_dim / kCacheGroup * kCacheGroupBytes : heads.padded_dim * sizeof(T);
  return 2 * kBlockTokens / sizeof(Word) * row_bytes;
}

// Words from the start of a layer's cache to a head's keys.
template <class T>
constexpr ptrdiff_t head_offset(const Heads& heads, int block, int kv_head) {
  return (ptrdiff_t(block) * heads.kv_heads + kv_head) * head_words<T>(heads);
}

constexpr int kSpanBlocks = kSpanTokens / kBlockTokens;

// The tokens [start, start + count) of one KV head. The first `skipped` are behind the window, and may be freed.
struct Span {
  int skipped, count, padded_dim;
  const Word* keys[kSpanBlocks];

  template <class T>
  static Span of(const Attention& task, int start, int skipped, int count) {
    Span span = {skipped, count, task.heads.padded_dim};
    for (int i = 0; i < kSpanBlocks; ++i) {
      // Past the end the last block stands in, so that tiles need no ragged edge.
      const int block = task.blocks[smaller(start + i * kBlockTokens, start + count - 1) / kBlockTokens];
      span.keys[i] = static_cast<const Word*>(task.cache) + head_offset<T>(task.heads, block, task.kv_head);
    }
    return span;
  }
};

// The softmax of one row so far.
struct Running {
  Floats total;  // of the weights, by position % kLanes
  float most;    // the highest score
  alignas(64) float sums[kMaxHeadDim + 16];  // the extra line keeps rows out of each other's cache sets
};

template <class T, int kRows>
__attribute__((noinline)) void score(const Span& span, const void* const* queries, int words, float* scores) {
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
        __builtin_prefetch(columns[v] + (span.padded_dim / kPerWord<T> + word) * kBlockTokens, 0, 2);
    };
    dot_tile<T, kRows, kVectors, kBlockTokens>(queries, columns, words, scores + first, kSpanTokens, fetch_values);
  }
}

// As `score`, for an int8 cache. A group's scale multiplies the sum of its products. Queries are floats, with padding.
template <int kRows>
__attribute__((noinline)) void score_levels(const Span& span, const void* const* queries, float* scores) {
  constexpr int kVectors = vectors_at_once(kRows);
  for (int first = span.skipped - span.skipped % (kVectors * kLanes); first < span.count; first += kVectors * kLanes) {
    for (int dim = 0; dim < span.padded_dim; dim += kCacheGroup) {
      const int8_t* columns[kVectors];
      const Bfloat16* scales[kVectors];
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int token = first + v * kLanes;
        const Int8Block block(span.keys[token / kBlockTokens], span.padded_dim);
        columns[v] = block.keys + token % kBlockTokens;
        scales[v] = block.key_scales + dim / kCacheGroup * kBlockTokens + token % kBlockTokens;
      }
      Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 1
      for (ptrdiff_t i = dim; i < dim + kCacheGroup; ++i) {
        MOESAIC_UNROLL
        for (int v = 0; v < kVectors; v += kBlockTokens / kLanes)  // the values, which are needed next
          __builtin_prefetch(columns[v] + (span.padded_dim + i) * kBlockTokens, 0, 2);
        Floats levels[kVectors];
        MOESAIC_UNROLL
        for (int v = 0; v < kVectors; ++v) levels[v] = load_levels(columns[v] + i * kBlockTokens);
        MOESAIC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats query = splat(static_cast<const float*>(queries[r])[i]);
          MOESAIC_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(query, levels[v], sums[r][v]);
        }
      }
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats scale = load_bfloat16s(scales[v]);
        MOESAIC_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* const score = scores + r * kSpanTokens + first + v * kLanes;
          store(score, multiply_add(sums[r][v], scale, dim ? load<Floats>(score) : Floats{}));
        }
      }
    }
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

// Reads a block's values from one token and one element on. The cache holds elements of type E.
template <class E>
struct Values {
  const int row_words;
  const Word* row;

  Values(const Word* head, int padded_dim, int token, int dim)
      : row_words(padded_dim / kPerWord<E>), row(head + (kBlockTokens + token) * row_words + dim / kPerWord<E>) {}
  Floats vector(int v) const { return unpack<E>(row + v / kPerWord<E> * kLanes, v % kPerWord<E>); }
  void next_token() { row += row_words; }
};

template <>
struct Values<int8_t> {
  const int padded_dim;
  const int8_t* row;
  const Bfloat16* scales;

  Values(const Word* head, int padded_dim, int token, int dim) : padded_dim(padded_dim) {
    const Int8Block block(head, padded_dim);
    row = block.values + token * padded_dim + dim;
    scales = block.value_scales + dim / kCacheGroup * kBlockTokens + token;
  }
  Floats vector(int v) const { return load_levels(row + v * kLanes) * widen(scales[v * kLanes / kCacheGroup * kBlockTokens]); }
  void next_token() { row += padded_dim, ++scales; }
};

// Adds the span's weighted values to kVectors vectors of each row's sums, from element `dim` on.
template <class E, int kRows, int kVectors>
void add_values(const Span& span, const float* weights, int dim, Running* running) {
  Floats sums[kRows][kVectors];
  MOESAIC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    MOESAIC_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Floats>(running[r].sums + dim + v * kLanes);
  }
  for (int first = span.skipped, end; first < span.count; first = end) {
    Values<E> block(span.keys[first / kBlockTokens], span.padded_dim, first % kBlockTokens, dim);
    end = smaller(first - first % kBlockTokens + kBlockTokens, span.count);
    for (ptrdiff_t token = first; token < end; ++token, block.next_token()) {
      Floats values[kVectors];
      MOESAIC_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = block.vector(v);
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

// How many tokens lie before a task's row, with its own.
inline int tokens_seen(const Attention& task, int row) {
  return task.first_position + (task.first_row + row) / (task.heads.query_heads / task.heads.kv_heads) + 1;
}

// The first of so many tokens that is in the window of the last.
inline int earliest_seen(const Attention& task, int length) { return task.window ? length - smaller(length, task.window) : 0; }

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
      for (int i = 0; i < heads.padded_dim; i += kLanes) store(running[r].sums + i, Floats{});
    }
  }

  template <class T>
  const T* query(int row) const { return static_cast<const T*>(task_.queries) + offsets_[row]; }
  template <class T>
  T* output(int row) const { return static_cast<T*>(task_.outputs) + offsets_[row]; }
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
      T* out = output<T>(r);
      for (int i = 0, dim = task_.heads.dim; i < dim; ++i) out[i] = narrow<T>(running[r].sums[i] / total);
    }
  }

  int lengths[kMostRows] = {};  // how many tokens a row may see
  Running running[kMostRows];

 private:
  int earliest(int row) const { return earliest_seen(task_, lengths[row]); }

  const Attention& task_;
  ptrdiff_t offsets_[kMostRows];
};

// Adds a span to the rows of one tile, from `row` on.
template <class E>
void attend_tile(const Span& span, int start, AttentionRows<kAttentionRows>& rows, int row, int tile_rows,
                 const void* const* queries, int dim, float* scores) {
  with_rows(tile_rows, [&](auto height) {
    constexpr int kRows = decltype(height)::value, kVectors = vectors_at_once(kRows);
    if constexpr (sizeof(E) == 1) score_levels<kRows>(span, queries + row, scores);
    else score<E, kRows>(span, queries + row, divide_up(dim, kPerWord<E>), scores);
    for (int r = 0; r < kRows; ++r) rows.weigh(row + r, start, span.count, scores + r * kSpanTokens);
    int first = 0;
    for (; first + kVectors * kLanes <= span.padded_dim; first += kVectors * kLanes)
      add_values<E, kRows, kVectors>(span, scores, first, rows.running + row);
    if constexpr (kVectors * kLanes > kHeadAlignment)
      if (first < span.padded_dim) add_values<E, kRows, 2>(span, scores, first, rows.running + row);
  });
}

template <class T>
void attend(const Attention& task) {
  const Heads& heads = task.heads;
  alignas(64) float staged[kAttentionRows][kMaxHeadDim + 16];
  alignas(64) float scores[kTileRows * kSpanTokens] = {};
  const void* queries[kAttentionRows];
  AttentionRows<kAttentionRows> rows(task);
  for (int r = 0; r < task.row_count; ++r) {
    const T* const query = rows.template query<T>(r);
    if (heads.is_int8)
      for (int i = 0; i < heads.padded_dim; ++i) staged[r][i] = i < heads.dim ? widen(query[i]) : 0;
    else stage<T>(query, heads.dim, staged[r]);
    queries[r] = staged[r];
  }

  for (int start = rows.first_span(); start < rows.lengths[task.row_count - 1]; start += kSpanTokens) {
    for (int row = 0; row < task.row_count; row += kTileRows) {
      const int tile_rows = smaller(kTileRows, task.row_count - row);
      const int skipped = rows.skipped(row, start), count = rows.count(row + tile_rows - 1, start);
      if (count <= skipped) continue;
      const Span span = Span::of<T>(task, start, skipped, count);
      (heads.is_int8 ? attend_tile<int8_t> : attend_tile<T>)(span, start, rows, row, tile_rows, queries, heads.dim, scores);
    }
  }
  rows.template finish<T>();
}

}  // namespace
}  // namespace moesaic
