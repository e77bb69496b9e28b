// Asking for memory before a product needs it.
#pragma once

#include "product.h"

namespace moesaic {
namespace {

// Asks for the weights to come, a few lines at a time: many requests at once would stall the product's own loads.
//
// The processor's own prefetcher follows each page by itself. So this takes lines from four pages in turn, which keeps
// more of them in flight.
template <int kCacheLevel>
class Prefetcher {
 public:
  static constexpr ptrdiff_t kPages = 4, kPageBytes = 4096, kRunBytes = kPages * kPageBytes, kTurnBytes = kPages * kLineBytes;
  static constexpr ptrdiff_t kAheadBytes = kRunBytes + kPageBytes;  // the least that keeps it ahead of a reader

  // Over `calls` calls, it asks for so many bytes from `start` on.
  Prefetcher(const void* start, ptrdiff_t bytes, ptrdiff_t calls)
      : at_(uintptr_t(start) / kRunBytes * kRunBytes + uintptr_t(start) % kRunBytes / kTurnBytes * kLineBytes),
        step_((bytes * kFractions + calls - 1) / calls) {}

  void operator()() {
    for (owed_ += step_; owed_ > 0; owed_ -= kTurnBytes * kFractions) {
      MOESAIC_UNROLL
      for (int page = 0; page < kPages; ++page)
        __builtin_prefetch(reinterpret_cast<const char*>(at_ + page * kPageBytes), 0, 4 - kCacheLevel);
      at_ += kLineBytes;
      if (at_ % kPageBytes == 0) at_ += kRunBytes - kPageBytes;
    }
  }

 private:
  static constexpr ptrdiff_t kFractions = 256;  // of a byte
  uintptr_t at_;
  ptrdiff_t step_;
  ptrdiff_t owed_ = 0;
};

// The rows of a large result are far apart, so each is a miss. Asked for now, they arrive while their sums are computed.
inline void fetch_outputs(const Product& product, int first, int count, int panel) {
  const bool is_staged = product.epilogue == Epilogue::kGated || product.epilogue == Epilogue::kUngated;
  const bool is_wide = product.epilogue == Epilogue::kFloat || product.dtype == Dtype::kFloat32 || (is_staged && !kHasPairDot);
  const int element_bytes = is_wide ? 4 : 2;
  const int bytes = kPanelColumns * element_bytes / (product.epilogue == Epilogue::kGated ? 2 : 1);
  for (int row = first; row < first + count; ++row)
    for (int line = 0; line < bytes; line += kLineBytes)
      __builtin_prefetch(static_cast<char*>(product.outputs[row]) + panel * bytes + line, 0, 2);
}

}  // namespace
}  // namespace moesaic
