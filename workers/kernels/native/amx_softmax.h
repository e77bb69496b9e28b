// The online softmax between the matrix unit's two products. It takes longer than they do, so it is kept short.
//
// Weights end as bfloat16s, so a short series is enough for them. A row's total adds the rounded weights.
#pragma once

#include "attention.h"

namespace moesaic {
namespace {

constexpr Words kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr float kLog2E = 1.44269504f;
// A row's `most` is raised only once a score is this much higher, so few spans have to rescale its sums.
constexpr float kHeadroom = 5;

// Combines all lanes, by halves. Every lane gets the result.
template <class Combine>
inline Floats fold_lanes(Floats values, Combine combine) {
  MOESAIC_UNROLL
  for (Word distance = kLanes / 2; distance; distance /= 2)
    values = combine(values, (Floats)_mm512_maskz_permutexvar_ps(0xFFFF, (__m512i)(kLaneNumbers ^ distance), values));
  return values;
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// 2^x within 1.1e-4. Exactly 0 below -86, which keeps denormals out of later products.
inline Floats rough_power(Floats x) {
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats series = multiply_add(splat(0.07802452f), fraction, splat(0.22606716f));
  series = multiply_add(series, fraction, splat(0.69583356f));
  series = multiply_add(series, fraction, splat(0.99992522f));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-86.f), _CMP_NLT_UQ), series, x);
}

// The scores [first, end) that a row may see. There may be none.
struct Seen {
  int first, end;
};

template <int kVectors, bool kSeesAll>
inline void weigh_vectors(const float* stored, Seen seen, float scale, int padded_dim, Running& running, Word* weights) {
  Floats scores[kVectors], highest = splat(-kInfinity);
  const Words places = kLaneNumbers - Word(seen.first);
  const Word count = seen.end - smaller(seen.first, seen.end);
  MOESAIC_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    scores[v] = load<Floats>(stored + v * kLanes);
    if (!kSeesAll) scores[v] = places + Word(v * kLanes) < count ? scores[v] : splat(-kInfinity);
    highest = larger(scores[v], highest);
  }
  highest *= scale;
  Floats most = splat(running.most), total = running.total;
  if (_mm512_cmp_ps_mask(highest, most + kHeadroom, _CMP_GT_OQ)) {
    const Floats before = most;
    most = fold_lanes(highest, larger);
    if (running.most != kNoScore) {
      const Floats shrink = exponential(before - most);
      total *= shrink;
      for (int i = 0; i < padded_dim; i += kLanes) store(running.sums + i, load<Floats>(running.sums + i) * shrink);
    }
    running.most = most[0];
  }
  const Floats factor = splat(scale * kLog2E), offset = most * -kLog2E;
  MOESAIC_UNROLL
  for (int v = 0; v < kVectors; v += 2) {
    const Floats low = rough_power(multiply_add(scores[v], factor, offset));
    const Floats high = rough_power(multiply_add(scores[v + 1], factor, offset));
    const Words rounded = (Words)_mm512_cvtne2ps_pbh(high, low);
    store(reinterpret_cast<float*>(weights + v / 2 * kLanes), (Floats)rounded);
    total = pair_dot(rounded, Words{} + 0x3F803F80u, total);  // times ones
  }
  running.total = total;
}

// Turns a row's scores, so many times 32 of them, into weights, and rescales what it has so far. `scale` is positive.
inline void weigh_for_unit(const float* scores, int patches, Seen seen, float scale, int padded_dim, Running& running,
                           Word* weights) {
  if (seen.first == 0 && seen.end == kSpanTokens) return weigh_vectors<8, true>(scores, seen, scale, padded_dim, running, weights);
  with_rows<kSpanTokens / kLanes / 2>(patches, [&](auto count) {
    weigh_vectors<2 * decltype(count)::value, false>(scores, seen, scale, padded_dim, running, weights);
  });
}

inline void finish_for_unit(const Running& running, int dim, Bfloat16* out) {
  const Floats factor = splat(1 / fold_lanes(running.total, [](Floats a, Floats b) { return a + b; })[0]);
  for (int i = 0; i < dim; i += 2 * kLanes) {
    const Floats low = load<Floats>(running.sums + i) * factor, high = load<Floats>(running.sums + i + kLanes) * factor;
    const auto rounded = _mm512_cvtne2ps_pbh(high, low);
    if (i + 2 * kLanes <= dim) __builtin_memcpy(out + i, &rounded, sizeof rounded);
    else __builtin_memcpy(out + i, &rounded, (dim - i) * sizeof(Bfloat16));
  }
}

}  // namespace
}  // namespace moesaic
