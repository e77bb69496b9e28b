// The leaves of sparse attention and of hyper-connections. sparse/reference.py and hyper/reference.py define them.
#pragma once

#include "../isa.h"

namespace moesaic::sparse {

constexpr int kStreams = 4;
constexpr int kUnitSpanEntries = 256;  // of attention's softmax on a matrix unit

// As arguments.HeadRule.
struct HeadRule {
  int dim, rotary, first_rotated;
  bool interleaved, backwards;
  float eps;
  const float *weight, *bias;
};

// Some heads of one token, against the entries that it sees.
struct ListedAttention {
  LatentAttention lanes;  // of which `first_position`, `cache` and `blocks` are not read
  const void* const* entries;
  int count;
  const float* sinks;  // for each head, or null
};

// One token's scores for some of the indexer's keys.
struct Scoring {
  Dtype dtype;
  int heads, dim;
  const void* query;
  const float* weights;
  const void* const* keys;
  int count;
  float* scores;
  Word* scratch;  // (dim + 1) words for each head, rounded up to whole panels, and then up to 16 * dim for keys
};

// One token of those that make an entry. Each points at the first element that takes part.
struct Pooled {
  const float *values, *gates, *biases;
};

struct Leaves {
  void (*rotate_head)(Dtype, const HeadRule&, const void* head, bool is_float, const float* rotation, void* out);
  void (*pool)(const Pooled* tokens, int count, int dim, float* out);
  void (*score)(const Scoring&);
  void (*attend)(const ListedAttention&);

  float (*dot)(const float* first, const float* second, int length);
  void (*collapse)(const float* streams, const float* shares, int width, float* row);
  // `second` may be null.
  void (*spread)(float* streams, const float* mixing, const float* first, const float* second, int width);
};

}  // namespace moesaic::sparse
