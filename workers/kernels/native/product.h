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

// Rounds floats to T, as `narrow` does, and stores them as `Stored`s.
template <class T, class Stored>
inline void store_rounded(Stored* to, Floats values) {
  if constexpr (kPerWord<T> == 1) {
    store(to, values);
  } else {
    using Narrow = Bfloat16 __attribute__((vector_size(2 * kLanes)));
    const Words bits = values != values ? Words{} + 0x7FC00000 : (Words)values + 0x7FFF + ((Words)values >> 16 & 1);
    if constexpr (kPerWord<Stored> == 1) {
      store(to, (Floats)(bits & 0xFFFF0000u));
    } else {
      const Narrow halves = __builtin_convertvector(bits >> 16, Narrow);
      __builtin_memcpy(to, &halves, sizeof halves);
    }
  }
}

// Writes kColumns outputs of each row, rounded to T. `value(sums)` gives a vector of them.
template <class T, class Stored, int kColumns, class Value>
inline void write_rows(void* const* outputs, int count, int panel, const float* sums, ptrdiff_t stride, Value value) {
  for (int row = 0; row < count; ++row, sums += stride) {
    Stored* const out = static_cast<Stored*>(outputs[row]) + panel * kColumns;
    MOESAIC_UNROLL
    for (int i = 0; i < kColumns; i += kLanes) store_rounded<T>(out + i, value(sums + i));
  }
}

inline void add_bias(const Product& product, int panel, float* sums) {
  const int parts = product.epilogue == Epilogue::kGated ? 2 : 1, width = kPanelColumns / parts, all = product.columns / parts;
  const int count = smaller(width, all - panel * width);
  for (int part = 0; part < parts; ++part)
    for (int i = 0; i < count; ++i) sums[part * width + i] += product.bias[part * all + panel * width + i];
}

// A `Finish`, for rows of sums that are kStride apart.
template <class T, int kStride = kPanelColumns>
__attribute__((noinline)) void finish_rows(const Product& product, int first, int count, int panel, float* sums) {
  constexpr int kHalf = kPanelColumns / 2;
  void* const* const outputs = product.outputs + first;
  for (int row = 0; product.bias && row < count; ++row) add_bias(product, panel, sums + row * kStride);
  if (product.epilogue == Epilogue::kGated) {
    const auto gated = [activation = product.activation](const float* gate) {
      return activate(load<Floats>(gate), load<Floats>(gate + kHalf), activation);
    };
    return write_rows<T, Staged<T>, kHalf>(outputs, count, panel, sums, kStride, gated);
  }
  if (product.epilogue == Epilogue::kUngated) {
    const auto squared = [](const float* own) {
      const Floats values = load<Floats>(own);
      return values < 0 ? Floats{} : values * values;
    };
    return write_rows<T, Staged<T>, kPanelColumns>(outputs, count, panel, sums, kStride, squared);
  }
  const bool is_rounded = product.epilogue == Epilogue::kRounded;
  const int first_column = panel * kPanelColumns, columns = product.columns - first_column;
  if (columns >= kPanelColumns) {
    const auto plain = [](const float* own) { return load<Floats>(own); };
    if (is_rounded) return write_rows<T, T, kPanelColumns>(outputs, count, panel, sums, kStride, plain);
    return write_rows<float, float, kPanelColumns>(outputs, count, panel, sums, kStride, plain);
  }
  for (int row = 0; row < count; ++row, sums += kStride) {
    for (int i = 0; is_rounded && i < columns; ++i) static_cast<T*>(outputs[row])[first_column + i] = narrow<T>(sums[i]);
    for (int i = 0; !is_rounded && i < columns; ++i) static_cast<float*>(outputs[row])[first_column + i] = sums[i];
  }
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
  for (int p = 0; p < panels; ++p) finish_rows<T, kColumns>(product, row, kRows, panel + p, sums + p * kPanelColumns);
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
