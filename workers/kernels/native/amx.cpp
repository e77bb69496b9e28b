// Intel's matrix unit, for the products and the attention of bfloat16 rows. All else is as in avx512_bf16.cpp.
//
// One instruction adds 32 terms to each of 16 x 16 sums, and every sum takes those runs of terms first to last. A single
// row goes through the unit too, so it has the bits that it would have among many.
#include "avx512_bf16.h"

#include "amx_attention.h"
#include "prefetching.h"
#include "sparse/amx.h"
#include "unpackers.h"

namespace moesaic {
namespace {

constexpr int kTileWords = kSide * kSide;
constexpr int kStepWords = kSide * kPanelColumns;  // of a panel, for one run of terms

// Rows go to [tile of rows][step][row][word], so that a tile is one piece of memory.
void arrange(const void* const* rows, int count, int words, Word* arranged) {
  const ptrdiff_t steps = divide_up(words, kSide);
  for (int row = 0; row < count; ++row) {
    const Word* from = static_cast<const Word*>(rows[row]);
    Word* to = arranged + row / kSide * steps * kTileWords + row % kSide * kSide;
    int word = 0;
    for (; word + kSide <= words; word += kSide, to += kTileWords) __builtin_memcpy(to, from + word, kLineBytes);
    for (int i = 0; word < words && i < kSide; ++i) to[i] = word + i < words ? from[word + i] : 0;
  }
}

// A plain panel, step by step. The last step may be short, and is then read from a padded copy.
class Steps {
 public:
  Steps(const Word* panel, int words) : count(divide_up(words, kSide)), panel_(panel), whole_(words / kSide) {
    if (whole_ == count) return;
    __builtin_memset(last_, 0, sizeof last_);
    __builtin_memcpy(last_, panel + ptrdiff_t(whole_) * kStepWords, words % kSide * kWordRowBytes);
  }
  const Word* operator[](ptrdiff_t step) const { return step < whole_ ? panel_ + step * kStepWords : last_; }

  const int count;

 private:
  const Word* const panel_;
  const int whole_;
  alignas(kLineBytes) Word last_[kStepWords];
};

// A quantized panel, for one pass through it. A step is unpacked while the unit works on those before it.
template <class C>
class UnpackedSteps {
 public:
  UnpackedSteps(Unpacker<C>& unpacker, int steps) : count(steps), unpacker_(unpacker) {
    for (int step = 0; step < smaller(kLead, count); ++step) unpacker.next(ring_[step]);
  }
  const Word* operator[](ptrdiff_t step) {
    fence();
    if (step + kLead < count) unpacker_.next(ring_[(step + kLead) % kRingSteps]);
    fence();
    return ring_[step % kRingSteps];
  }

  const int count;

 private:
  static constexpr int kLead = 2;  // the unit cannot load what is still on its way to the cache
  static constexpr size_t kRingSteps = 4;
  Unpacker<C>& unpacker_;
  alignas(kLineBytes) Word ring_[kRingSteps][kStepWords];
};

inline void clear_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

// One tile of rows times all four tiles of a panel's columns. It prefetches four times in each step.
template <class AnySteps, class Prefetch>
void multiply_short(const Word* rows, AnySteps& steps, Prefetch&& prefetch, float* sums) {
  fence();
  clear_sums();
  for (ptrdiff_t step = 0; step < steps.count; ++step) {
    const Word* weights = steps[step];
    _tile_loadd(4, rows + step * kTileWords, kLineBytes);
    prefetch();
    _tile_loadd(6, weights, kWordRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    prefetch();
    _tile_loadd(7, weights + kSide, kWordRowBytes);
    _tile_dpbf16ps(1, 4, 7);
    prefetch();
    _tile_loadd(6, weights + 2 * kSide, kWordRowBytes);
    _tile_dpbf16ps(2, 4, 6);
    prefetch();
    _tile_loadd(7, weights + 3 * kSide, kWordRowBytes);
    _tile_dpbf16ps(3, 4, 7);
  }
  _tile_stored(0, sums, kWordRowBytes);
  _tile_stored(1, sums + kSide, kWordRowBytes);
  _tile_stored(2, sums + 2 * kSide, kWordRowBytes);
  _tile_stored(3, sums + 3 * kSide, kWordRowBytes);
  fence();
}

// Two tiles of rows times each half of a panel, which loads a fifth less for each instruction. It prefetches as often.
void multiply_tall(const Word* rows, const Steps& steps, Prefetcher<2>& prefetch, float* sums) {
  const Word* lower_rows = rows + ptrdiff_t(steps.count) * kTileWords;
  fence();
  for (int column = 0; column < kPanelColumns; column += 2 * kSide) {
    clear_sums();
    for (ptrdiff_t step = 0; step < steps.count; ++step) {
      const Word* weights = steps[step] + column;
      _tile_loadd(4, rows + step * kTileWords, kLineBytes);
      _tile_loadd(6, weights, kWordRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      prefetch();
      _tile_loadd(7, weights + kSide, kWordRowBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, lower_rows + step * kTileWords, kLineBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
      prefetch();
    }
    _tile_stored(0, sums + column, kWordRowBytes);
    _tile_stored(1, sums + column + kSide, kWordRowBytes);
    _tile_stored(2, sums + kStepWords + column, kWordRowBytes);
    _tile_stored(3, sums + kStepWords + column + kSide, kWordRowBytes);
  }
  fence();
}

// All rows times one panel. Meanwhile it prefetches as many bytes as the stored panel has, from `ahead` on.
void multiply_panel(const Product& product, int panel, const Steps& steps, const void* ahead) {
  const ptrdiff_t bytes = ptrdiff_t(product.words) * kWordRowBytes, pass_calls = 4 * steps.count;
  alignas(kLineBytes) float sums[2 * kStepWords];
  if (product.row_count <= kSide) {
    fetch_outputs(product, 0, product.row_count, panel);
    multiply_short(product.arranged, steps, Prefetcher<1>(ahead, bytes, pass_calls), sums);
    return finish_rows<Bfloat16>(product, 0, product.row_count, panel, sums);
  }
  Prefetcher<2> prefetch(ahead, bytes, pass_calls * divide_up(product.row_count, 2 * kSide));
  for (int first = 0; first < product.row_count; first += 2 * kSide) {
    const int count = smaller(2 * kSide, product.row_count - first);
    const Word* rows = product.arranged + ptrdiff_t(first) * steps.count * kSide;
    fetch_outputs(product, first, count, panel);
    count > kSide ? multiply_tall(rows, steps, prefetch, sums) : multiply_short(rows, steps, prefetch, sums);
    finish_rows<Bfloat16>(product, first, count, panel, sums);
  }
}

void multiply_on_unit(const Product& product) {
  if (!product.arranged) return moesaic_avx512_bf16.multiply(product);
  const Unit unit(smaller(product.row_count, kSide));
  const ptrdiff_t panel_words = ptrdiff_t(product.words) * kPanelColumns;
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    const Word* weights = product.panels + panel * panel_words;
    // A lone pass fetches just ahead of itself. Several share the fetching of the next panel.
    constexpr ptrdiff_t kAheadWords = Prefetcher<2>::kAheadBytes / sizeof(Word);
    const Word* ahead = weights + (product.row_count <= kSide ? kAheadWords : panel_words + kAheadWords);
    multiply_panel(product, panel, Steps(weights, product.words), ahead);
  }
}

template <class C>
void multiply_unpacking(const Product& product) {
  static_assert(kRunInputs == 2 * kSide);
  const Unit unit(smaller(product.row_count, kSide));
  const int step_count = product.format.inputs / kRunInputs;
  for (int panel = product.first_panel; panel < product.end_panel; ++panel) {
    Unpacker<C> unpacker(product, panel);
    if (product.row_count > kSide) {
      for (ptrdiff_t step = 0; step < step_count; ++step) unpacker.next(product.scratch + step * kStepWords);
      const Word* ahead = product.panels + ptrdiff_t(panel + 1) * product.words * kPanelColumns;
      multiply_panel(product, panel, Steps(product.scratch, step_count * kSide), ahead);
      continue;
    }
    UnpackedSteps steps(unpacker, step_count);
    alignas(kLineBytes) float sums[kStepWords];
    multiply_short(product.arranged, steps, [] {}, sums);  // the unpacker prefetches
    finish_rows<Bfloat16>(product, 0, product.row_count, panel, sums);
  }
}

void multiply_quantized_on_unit(const Product& product) {
  if (!product.arranged) return moesaic_avx512_bf16.multiply_quantized(product);
  with_code(product.format, [&](auto code) { multiply_unpacking<decltype(code)>(product); });
}

Isa with_unit(Isa isa) {
  isa.sparse = sparse::leaves_on_unit();
  isa.attend = attend_on_unit;
  isa.bfloat16_attention_rows = kUnitAttentionRows;
  isa.arrange = arrange;
  isa.multiply = multiply_on_unit;
  isa.multiply_quantized = multiply_quantized_on_unit;
  return isa;
}

}  // namespace
}  // namespace moesaic

const moesaic::Isa* moesaic_amx() {
  static const moesaic::Isa isa = moesaic::with_unit(moesaic_avx512_bf16);
  return &isa;
}
