// Grouped-query attention on Intel's matrix unit, for bfloat16. The softmax is that of attention.h.
//
// The unit takes a span's tokens 32 at a time, from fixed positions, and no sum mixes rows. So a row has the same bits in
// any company. Its weights are rounded to bfloat16 before they meet the values, as they are on a GPU.
#pragma once

#include <initializer_list>

#include "amx_unit.h"
#include "attention.h"

namespace moesaic {
namespace {

constexpr int kUnitAttentionRows = 128;
constexpr int kSpanPairs = kSpanTokens / 2;

constexpr int down_to_patch(int tokens) { return tokens / kPatch * kPatch; }
constexpr int up_to_patch(int tokens) { return divide_up(tokens, kPatch) * kPatch; }

// Lays a span's values out as [16 elements][pair of tokens][element]. Tokens that no row sees become zeros, since their
// places in the cache may hold anything. Meanwhile it asks for the span's keys and for the values of `next`.
inline void pair_values(const Span<Bfloat16>& span, const Span<Bfloat16>& next, Word* values) {
  const ptrdiff_t row_words = span.row_words;
  for (int token = down_to_patch(span.skipped); token < up_to_patch(span.count); token += 2) {
    const ptrdiff_t key_offset = token % kBlockTokens * row_words, value_offset = key_offset + kBlockTokens * row_words;
    const Word* const block = span.keys[token / kBlockTokens];
    const auto mask = [&](int own) { return Words{} + (own >= span.skipped && own < span.count ? ~0u : 0u); };
    const Words first_mask = mask(token), second_mask = mask(token + 1);
    float* to = reinterpret_cast<float*>(values + token / 2 * kSide);
    for (ptrdiff_t word = 0; word < row_words; word += kLanes, to += 2 * kSpanPairs * kSide) {
      for (const ptrdiff_t ahead : {2 * word, 2 * word + kLanes}) {
        __builtin_prefetch(block + key_offset + ahead, 0, 2);
        __builtin_prefetch(next.keys[token / kBlockTokens] + value_offset + ahead, 0, 2);
      }
      const Words first = load<Words>(block + value_offset + word) & first_mask;
      const Words second = load<Words>(block + value_offset + row_words + word) & second_mask;
      store(to, (Floats)((first & 0xFFFFu) | second << 16));
      store(to + kSpanPairs * kSide, (Floats)(first >> 16 | (second & 0xFFFF0000u)));
    }
  }
}

inline void attend_on_unit(const Attention& task) {
  if (task.dtype != Dtype::kBfloat16) return moesaic_avx512_bf16.attend(task);
  constexpr int kQueryWords = kMaxHeadDim / 2 + kLanes;
  const int padded_dim = task.heads.padded_dim;
  const Unit unit(smaller(task.row_count, kSide));
  alignas(kLineBytes) Word queries[kUnitAttentionRows][kQueryWords], values[kMaxHeadDim * kSpanPairs];
  alignas(kLineBytes) Word weights[kPatch][kSpanPairs + kLanes];
  alignas(kLineBytes) float scores[kPatch][kSpanTokens + kLanes];
  AttentionRows<kUnitAttentionRows> rows(task);
  for (int r = 0; r < task.row_count; ++r) {
    __builtin_memset(queries[r] + padded_dim / 2 - kLanes, 0, kLineBytes);
    __builtin_memcpy(queries[r], rows.query<Bfloat16>(r), task.heads.dim * sizeof(Bfloat16));
  }

  const int last = task.row_count - 1;
  for (int start = rows.first_span(); start < rows.lengths[last]; start += kSpanTokens) {
    const Span<Bfloat16> span(task, start, rows.skipped(0, start), rows.count(last, start));
    const int next = start + kSpanTokens < rows.lengths[last] ? start + kSpanTokens : start;
    pair_values(span, Span<Bfloat16>(task, next, 0, rows.count(last, next)), values);
    for (int row = 0; row < task.row_count; row += kPatch) {
      const int height = smaller(kPatch, task.row_count - row);
      const int skipped = rows.skipped(row, start), count = rows.count(row + height - 1, start);
      if (count <= skipped) continue;
      const int first = down_to_patch(skipped), end = up_to_patch(count);
      for (int token = first; token < end; token += kPatch) {
        const Word* const* blocks = span.keys + token / kBlockTokens;
        multiply_patch<false>({queries[row], kQueryWords}, {blocks[0], blocks[1], kSide}, padded_dim / 2,
                              {scores[0] + token, kSpanTokens + kLanes}, height);
      }
      for (int r = 0; r < height; ++r) {
        rows.weigh(row + r, start, end, scores[r]);
        for (int token = first; token < end; token += kPatch) {
          const Floats low = load<Floats>(scores[r] + token), high = load<Floats>(scores[r] + token + kLanes);
          store(reinterpret_cast<float*>(weights[r] + token / 2), (Floats)_mm512_cvtne2ps_pbh(high, low));
        }
      }
      for (int dim = 0; dim < padded_dim; dim += kPatch) {
        const Word* const own = values + dim * kSpanPairs + first / 2 * kSide;
        multiply_patch<true>({weights[0] + first / 2, kSpanPairs + kLanes}, {own, own + kSide * kSpanPairs, kSide},
                             (end - first) / 2, {rows.running[row].sums + dim, sizeof(Running) / sizeof(float)}, height);
      }
    }
  }
  rows.finish<Bfloat16>();
}

}  // namespace
}  // namespace moesaic
