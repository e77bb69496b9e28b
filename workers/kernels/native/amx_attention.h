// Grouped-query attention on Intel's matrix unit, for bfloat16. Its spans and rows are those of attention.h.
//
// The unit takes a span's tokens 32 at a time, from fixed positions, and no sum mixes rows. So a row has the same bits in
// any company. Its weights are rounded to bfloat16 before they meet the values, as they are on a GPU. So are the elements
// of an int8 cache.
#pragma once

#include "amx_softmax.h"
#include "amx_unit.h"
#include "attention.h"

namespace moesaic {
namespace {

constexpr int kUnitAttentionRows = 128;
constexpr int kSpanPairs = kSpanTokens / 2;

constexpr int down_to_patch(int tokens) { return tokens / kPatch * kPatch; }
constexpr int up_to_patch(int tokens) { return divide_up(tokens, kPatch) * kPatch; }

// Asks for the span after the one from `start` on, which may be the next task's first. Many requests at once would
// stall the work on this span, so they are spread over it.
class Lookahead {
 public:
  Lookahead(const Attention& task, int start) : block_lines_(head_words<Bfloat16>(task.heads) / kLanes) {
    start += kSpanTokens;
    const Attention* const owner = start < tokens_seen(task, task.row_count - 1) ? &task : task.next;
    if (!owner) return;
    if (owner != &task) start = earliest_seen(*owner, tokens_seen(*owner, 0)) / kBlockTokens * kBlockTokens;
    const int count = smaller(kSpanTokens, tokens_seen(*owner, owner->row_count - 1) - start);
    span_ = Span::of<Bfloat16>(*owner, start, 0, count);
    blocks_ = divide_up(count, kBlockTokens);
  }

  void divide(int shares) { lines_ = divide_up(block_lines_, shares); }

  // Asks for the next shares, if any are left.
  void fetch(int shares = 1) {
    for (const int end = smaller(line_ + shares * lines_, block_lines_); line_ < end; ++line_)
      for (int block = 0; block < blocks_; ++block) __builtin_prefetch(span_.keys[block] + line_ * kLanes, 0, 2);
  }

 private:
  const int block_lines_;
  Span span_;
  int blocks_ = 0, line_ = 0, lines_ = 0;
};

inline void store_words(Word* address, Words words) { store(reinterpret_cast<float*>(address), (Floats)words); }

// As `round_pairs`, but ties go away from zero, which takes half the time.
inline Words pair_up(Floats first, Floats second) {
  return ((Words)first + 0x8000u) >> 16 | (((Words)second + 0x8000u) & 0xFFFF0000u);
}

// All ones if a row may see the token. The others' places in the cache may hold anything.
inline Word seen_mask(const Span& span, int token) { return token >= span.skipped && token < span.count ? ~0u : 0; }

// Lays the values of a span's 32 tokens from `first` on out as [16 elements][pair of the span's tokens][element].
inline void pair_values(const Span& span, int first, Word* values, Lookahead& ahead) {
  const ptrdiff_t row_words = span.padded_dim / 2;
  for (int token = first; token < first + kPatch; token += 2) {
    if (token % 4 == 0) ahead.fetch();
    const Word* const row = span.keys[token / kBlockTokens] + (kBlockTokens + token % kBlockTokens) * row_words;
    const Word even_mask = seen_mask(span, token), odd_mask = seen_mask(span, token + 1);
    Word* to = values + token / 2 * kSide;
    for (ptrdiff_t word = 0; word < row_words; word += kLanes, to += 2 * kSpanPairs * kSide) {
      const Words even = load<Words>(row + word) & even_mask, odd = load<Words>(row + row_words + word) & odd_mask;
      store_words(to, (even & 0xFFFFu) | odd << 16);
      store_words(to + kSpanPairs * kSide, even >> 16 | (odd & 0xFFFF0000u));
    }
  }
}

// As `pair_values`, for one block of an int8 cache. Its keys go to `keys`, as a bfloat16 cache would have them.
inline void expand_block(const Span& span, int first, Word* keys, Word* values, Lookahead& ahead) {
  const ptrdiff_t width = span.padded_dim;
  const Int8Block block(span.keys[first / kBlockTokens], width);
  const Words tokens = kLaneNumbers + Word(first - span.skipped);
  for (ptrdiff_t dim = 0; dim < width; dim += kCacheGroup) {
    ahead.fetch();
    const Floats key_scales = load_bfloat16s(block.key_scales + dim / kCacheGroup * kBlockTokens);
    MOESAIC_UNROLL
    for (int i = 0; i < kCacheGroup; i += 2) {
      const int8_t* const levels = block.keys + (dim + i) * kBlockTokens;
      store_words(keys + (dim + i) / 2 * kSide,
                  pair_up(load_levels(levels) * key_scales, load_levels(levels + kBlockTokens) * key_scales));
    }
    ahead.fetch();
    alignas(kLineBytes) float scales[kBlockTokens];
    const Floats stored = load_bfloat16s(block.value_scales + dim / kCacheGroup * kBlockTokens);
    store(scales, tokens < Word(span.count - span.skipped) ? stored : Floats{});
    fence();  // so that they are broadcast from memory, which costs no arithmetic
    MOESAIC_UNROLL
    for (int token = 0; token < kBlockTokens; token += 2) {
      MOESAIC_UNROLL
      for (int i = 0; i < kCacheGroup; i += kLanes) {
        const int8_t* const levels = block.values + token * width + dim + i;
        store_words(values + (dim + i) * kSpanPairs + (first + token) / 2 * kSide,
                    pair_up(load_levels(levels) * scales[token], load_levels(levels + width) * scales[token + 1]));
      }
    }
  }
}

// A span's keys and values, in the form that the unit loads.
struct UnitSpan {
  const Word* keys[kSpanBlocks];
  alignas(kLineBytes) Word values[kMaxHeadDim * kSpanPairs], expanded_keys[kMaxHeadDim * kSpanPairs];

  void read(const Span& span, bool is_int8, Lookahead& ahead) {
    for (int token = down_to_patch(span.skipped); token < up_to_patch(span.count); token += kBlockTokens) {
      Word* const room = expanded_keys + token * span.padded_dim / 2;
      keys[token / kBlockTokens] = is_int8 ? room : span.keys[token / kBlockTokens];
      if (is_int8) expand_block(span, token, room, values, ahead);
      else if (token % kPatch == 0) pair_values(span, token, values, ahead);
    }
  }
};

inline void attend_on_unit(const Attention& task) {
  if (task.dtype != Dtype::kBfloat16) return moesaic_avx512_bf16.attend(task);
  constexpr int kQueryWords = kMaxHeadDim / 2 + kLanes;
  const int dim = task.heads.dim, padded_dim = task.heads.padded_dim;
  const Unit unit(smaller(task.row_count, kSide));
  alignas(kLineBytes) Word queries[kUnitAttentionRows][kQueryWords];
  alignas(kLineBytes) float scores[kPatch][kSpanTokens + kLanes];
  const auto weights = [&](int row) { return reinterpret_cast<Word*>(scores[row]); };  // they replace the scores
  UnitSpan cached;
  AttentionRows<kUnitAttentionRows> rows(task);
  for (int r = 0; r < task.row_count; ++r) {
    store_words(queries[r] + padded_dim / 2 - kLanes, Words{});
    __builtin_memcpy(queries[r], rows.query<Bfloat16>(r), dim * sizeof(Bfloat16));
    // The rows' results are far apart, so each is a miss. Asked for now, they arrive while the unit works.
    for (int i = 0; i < dim; i += kPatch) __builtin_prefetch(rows.output<Bfloat16>(r) + i, 0, 2);
  }

  const int last = task.row_count - 1;
  for (int start = rows.first_span(); start < rows.lengths[last]; start += kSpanTokens) {
    const Span span = Span::of<Bfloat16>(task, start, rows.skipped(0, start), rows.count(last, start));
    Lookahead ahead(task, start);
    // With heads of 64, each 32 tokens fetch 8 shares while they are read, and 4 in each of the first rows' two products.
    ahead.divide((up_to_patch(span.count) - down_to_patch(span.skipped)) / kPatch * 16);
    cached.read(span, task.heads.is_int8, ahead);
    for (int row = 0; row < task.row_count; row += kPatch) {
      const int height = smaller(kPatch, task.row_count - row);
      const int skipped = rows.skipped(row, start), count = rows.count(row + height - 1, start);
      if (count <= skipped) continue;
      const int first = down_to_patch(skipped), tokens = up_to_patch(count) - first;
      for (int token = 0; token < tokens; token += kPatch) {
        ahead.fetch(4);
        const Word* const* blocks = cached.keys + (first + token) / kBlockTokens;
        multiply_patch<false>({queries[row], kQueryWords}, {blocks[0], blocks[1], kSide}, padded_dim / 2,
                              {scores[0] + token, kSpanTokens + kLanes}, height);
      }
      for (int r = 0; r < height; ++r) {
        const Seen seen = {rows.skipped(row + r, start) - first, rows.count(row + r, start) - first};
        weigh_for_unit(scores[r], tokens / kPatch, seen, task.scale, padded_dim, rows.running[row + r], weights(r));
      }
      for (int element = 0; element < padded_dim; element += kPatch) {
        ahead.fetch(2 * tokens / kPatch);
        const Word* const own = cached.values + element * kSpanPairs + first / 2 * kSide;
        multiply_patch<true>({weights(0), kSpanTokens + kLanes}, {own, own + kSide * kSpanPairs, kSide}, tokens / 2,
                             {rows.running[row].sums + element, sizeof(Running) / sizeof(float)}, height);
      }
    }
  }
  for (int r = 0; r < task.row_count; ++r) finish_for_unit(rows.running[r], dim, rows.output<Bfloat16>(r));
}

}  // namespace
}  // namespace moesaic
