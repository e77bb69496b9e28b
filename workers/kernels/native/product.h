// Rows times packed panels, with the bias, the rounding or the gated activation applied on the way out.
#pragma once

#include "tile.h"

namespace moesaic {
namespace {

constexpr int kWordRowBytes = kPanelColumns * sizeof(Word);  // one word of each of a panel's columns
constexpr int kStreamAheadBytes = 4096;  // how far a tile that alone reads a panel prefetches

// A product of very few rows walks several panels at once: that keeps enough sums in flight to hide the
// multiplier's latency, and enough streams in flight to fill the memory bus.
constexpr int panels_at_once(int rows) { return kPanelVectors > 2 || rows > 2 ? 1 : 4 / rows; }

template <int kCacheLevel = 2>
inline void fetch_word_row(const char* address) {
  MOESAIC_UNROLL
  for (int line = 0; line < kWordRowBytes; line += kLineBytes) __builtin_prefetch(address + line, 0, 4 - kCacheLevel);
}

inline Floats activate(Floats gate, Floats up, Activation activation) {
  if (const float limit = activation.limit) {
    gate = gate > limit ? splat(limit) : gate;
    up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
  }
  if (activation.kind == Activation::kGptOss) return gate / (1.f + exponential(gate * -activation.alpha)) * (up + 1.f);
  // (1 + tanh(x)) / 2 is sigmoid(2x), and the first factor is 2 * sqrt(2 / pi).
  const Floats steep = activation.kind == Activation::kSilu ? gate : 1.5957691216f * gate * (1.f + 0.044715f * gate * gate);
  return gate / (1.f + exponential(-steep)) * up;
}

template <class T>
void finish_panel(const Product& product, int row, int panel, float* sums) {
  if (product.epilogue == Epilogue::kGated) {
    constexpr int kHalf = kPanelColumns / 2;
    if (const int inner = product.columns / 2; product.bias) {
      const float* bias = product.bias + panel * kHalf;
      for (int i = 0; i < smaller(kHalf, inner - panel * kHalf); ++i) sums[i] += bias[i], sums[kHalf + i] += bias[inner + i];
    }
    for (int i = 0; i < kHalf; i += kLanes)
      store(sums + i, activate(load<Floats>(sums + i), load<Floats>(sums + kHalf + i), product.activation));
    Staged<T>* out = static_cast<Staged<T>*>(product.outputs[row]) + panel * kHalf;
    for (int i = 0; i < kHalf; ++i) out[i] = narrow_staged<T>(sums[i]);
    return;
  }
  const int first = panel * kPanelColumns, count = smaller(kPanelColumns, product.columns - first);
  if (product.bias)
    for (int i = 0; i < count; ++i) sums[i] += product.bias[first + i];
  if (product.epilogue == Epilogue::kUngated) {
    Staged<T>* out = static_cast<Staged<T>*>(product.outputs[row]) + first;
    for (int i = 0; i < kPanelColumns; ++i) out[i] = narrow_staged<T>(sums[i] < 0 ? 0.f : sums[i] * sums[i]);
    return;
  }
  if (product.epilogue == Epilogue::kRounded) {
    T* out = static_cast<T*>(product.outputs[row]) + first;
    for (int i = 0; i < count; ++i) out[i] = narrow<T>(sums[i]);
    return;
  }
  float* out = static_cast<float*>(product.outputs[row]) + first;
  for (int i = 0; i < count; ++i) out[i] = sums[i];
}

// One tile: kRows rows from `row` on, times kPanels panels from `panel` on. While it runs, it prefetches from
// `ahead` on, `ahead_step` bytes for each word.
template <class T, int kRows, int kPanels>
__attribute__((noinline)) void multiply_tile(const Product& product, int row, int panel, const char* ahead,
                                             ptrdiff_t ahead_step) {
  constexpr int kVectors = kPanels * kPanelVectors, kColumns = kPanels * kPanelColumns;
  const ptrdiff_t panel_words = ptrdiff_t(product.words) * kPanelColumns;
  const int panels = smaller(kPanels, product.end_panel - panel);
  const Word* columns[kVectors];
  MOESAIC_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (v % kPanelVectors) columns[v] = columns[v - 1] + kLanes;
    else columns[v] = product.panels + (panel + smaller(v / kPanelVectors, panels - 1)) * panel_words;
  }
  alignas(kLineBytes) float sums[kRows * kColumns];
  dot_tile<T, kRows, kVectors, kPanelColumns>(
      product.rows + row, columns, product.words, sums, kColumns, [&](ptrdiff_t) {
        if constexpr (kPanels == 1) {
          fetch_word_row(ahead);
          ahead += ahead_step;
        }
      });
  for (int r = 0; r < kRows; ++r)
    for (int p = 0; p < panels; ++p)
      finish_panel<T>(product, row + r, panel + p, sums + r * kColumns + p * kPanelColumns);
}

template <class T>
void multiply(const Product& product) {
  const int tiles = divide_up(product.row_count, kTileRows);
  const ptrdiff_t panel_bytes = ptrdiff_t(product.words) * kWordRowBytes;
  const int step = panels_at_once(product.row_count);
  for (int panel = product.first_panel; panel < product.end_panel; panel += step) {
    const char* start = reinterpret_cast<const char*>(product.panels) + panel * panel_bytes;
    // Tiles are of nearly equal height, so none of several is short enough to take more than one panel.
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = divide_up(product.row_count - row, tiles - tile);
      // A lone tile fetches just ahead of itself. Several share the fetching of the next panel, so that
      // memory stays busy while they reuse this one.
      const char* ahead = start + (tiles == 1 ? kStreamAheadBytes : panel_bytes + panel_bytes * tile / tiles);
      with_rows(rows, [&](auto height) {
        constexpr int kRows = decltype(height)::value;
        multiply_tile<T, kRows, panels_at_once(kRows)>(product, row, panel, ahead, divide_up(kWordRowBytes, tiles));
      });
      row += rows;
    }
  }
}

}  // namespace
}  // namespace moesaic
