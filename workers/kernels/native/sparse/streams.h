// The arithmetic on one token's residual streams.
#pragma once

#include "../simd.h"
#include "tasks.h"

namespace moesaic::sparse {
namespace {

// `length` is a multiple of kLanes.
inline float dot(const float* first, const float* second, int length) {
  constexpr int kSums = 4;
  Floats sums[kSums] = {};
  int i = 0;
  for (; i + kSums * kLanes <= length; i += kSums * kLanes) {
    MOESAIC_UNROLL
    for (int v = 0; v < kSums; ++v)
      sums[v] = multiply_add(load<Floats>(first + i + v * kLanes), load<Floats>(second + i + v * kLanes), sums[v]);
  }
  for (; i < length; i += kLanes) sums[0] = multiply_add(load<Floats>(first + i), load<Floats>(second + i), sums[0]);
  return lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void collapse(const float* streams, const float* shares, int width, float* row) {
  for (int i = 0; i < width; i += kLanes) {
    Floats sum{};
    for (int stream = 0; stream < kStreams; ++stream)
      sum = multiply_add(splat(shares[stream]), load<Floats>(streams + stream * width + i), sum);
    store(row + i, sum);
  }
}

inline void spread(float* streams, const float* mixing, const float* first, const float* second, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats result = load<Floats>(first + i) + (second ? load<Floats>(second + i) : Floats{});
    Floats old[kStreams];
    for (int from = 0; from < kStreams; ++from) old[from] = load<Floats>(streams + from * width + i);
    for (int to = 0; to < kStreams; ++to) {
      Floats sum = result * mixing[to];
      for (int from = 0; from < kStreams; ++from)
        sum = multiply_add(splat(mixing[(1 + from) * kStreams + to]), old[from], sum);
      store(streams + to * width + i, sum);
    }
  }
}

}  // namespace
}  // namespace moesaic::sparse
