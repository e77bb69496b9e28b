#include "kernels.h"

#include <algorithm>
#include <stdexcept>

namespace moesaic {
namespace {

constexpr int kTaskColumns = task_sizes::kMostColumns;
constexpr int kGroupBytes = 256 << 10;  // a group's staged rows stay in the L2 cache while its panels go by
constexpr int kMinGroupRows = 48;       // however wide the rows, a panel's trip from memory must pay
constexpr int kMatrixUnitGroups = 3;    // times as large, since a matrix unit would otherwise wait for memory

std::atomic<uint64_t> products_begun{0};  // by all kernel sets, which may share a thread

}  // namespace

Kernels::Kernels(const Isa* isa, bool bfloat16, int threads, const integer::Leaves* integers)
    : isa_(*isa),
      integers_(integers),
      dtype_(bfloat16 ? Dtype::kBfloat16 : Dtype::kFloat32),
      element_bytes_(bfloat16 ? 2 : 4),
      threads_(std::max(threads, 1)),
      pool_(threads_) {}

Word* Kernels::scratch(size_t words) {
  thread_local std::vector<Line> lines;
  lines.resize(std::max(lines.size(), words / 16 + 1));
  return lines.data()->words;
}

// Products

void Kernels::reserve(Staging& staging, int rows, int width) const {
  // Room for the padding that a gated product writes and the sums that `restage` adds, and an odd number of cache
  // lines, so that rows do not compete for the same cache sets.
  const int padded = divide_up(width, kTaskColumns) * kTaskColumns;
  staging.stride = (isa_.stages_bfloat16 ? words(padded) : padded) + divide_up(padded, 32 * 32) * 32 + 16;
  staging.memory.resize(std::max<size_t>(staging.memory.size(), rows * staging.stride / kLineWords + 1));
}

// Brings a row into the form that a matrix's products read. `order` is null, or says which element each column takes.
void Kernels::stage(const void* row, const int32_t* order, RowFormat format, void* staged) const {
  if (order) {
    Word* const ordered = scratch(format.inputs);
    const auto gather = [&](const auto* from, auto* to) {
      for (int i = 0; i < format.inputs; ++i) to[i] = from[order[i]];
    };
    if (dtype_ == Dtype::kFloat32) gather(static_cast<const Word*>(row), ordered);
    else gather(static_cast<const uint16_t*>(row), reinterpret_cast<uint16_t*>(ordered));
    row = ordered;
  }
  isa_.stage(dtype_, row, format.inputs, staged);
  if (needs_restaging(format)) restage(format, staged);
}

void Kernels::restage(RowFormat format, void* staged) const {
  if (!takes_integers(format)) return isa_.restage(dtype_, format, staged);
  integers_->round_row(isa_.stages_bfloat16 ? dtype_ : Dtype::kFloat32, format, staged, scratch(format.inputs / 16));
}

void Kernels::add_groups(const void* matrix, const void* bias, int first, int count, int inputs, int expert, int least) {
  const int staged_bytes = inputs * (isa_.stages_bfloat16 ? element_bytes_ : sizeof(float));
  const int most_rows = std::max(kMinGroupRows, kGroupBytes / staged_bytes) * (has_matrix_unit() ? kMatrixUnitGroups : 1);
  const int tile_rows = has_matrix_unit() ? 2 * kMatrixTileSide : 6;
  for (int left = std::max(divide_up(count, most_rows), least); left > 0; --left) {
    const int rows = std::min(count, divide_up(count, tile_rows * left) * tile_rows);
    if (rows > 0) groups_.push_back({bytes(matrix), static_cast<const float*>(bias), first, rows, expert});
    first += rows;
    count -= rows;
  }
}

// The group's rows as a matrix unit takes them, or null if none will. A thread goes through one group's panels in turn,
// so it keeps that group's rows until it comes to another.
const Word* Kernels::arranged(const Group& group, uint64_t call, RowFormat format) {
  const bool uses_unit = takes_integers(format)
                             ? integers_->arrange && group.count >= integers_->least_arranged_rows
                             : has_matrix_unit() && format.scales != RowFormat::kE4m3;
  if (!uses_unit) return nullptr;
  thread_local std::vector<Line> lines;
  thread_local std::pair<uint64_t, const Group*> kept;
  if (kept != std::pair(call, &group)) {
    kept = {call, &group};
    const size_t tiles = size_t(divide_up(group.count, kMatrixTileSide)) * divide_up(words(format.inputs), kMatrixTileSide);
    lines.resize(std::max(lines.size(), tiles * kMatrixTileSide));
    if (takes_integers(format)) integers_->arrange(&rows_[group.first], group.count, format, lines.data()->words);
    else isa_.arrange(&rows_[group.first], group.count, words(format.inputs), lines.data()->words);
  }
  return lines.data()->words;
}

// Multiplies each group, reading `rows_` and writing `outputs_`.
void Kernels::multiply(const Group* groups, int count, Epilogue epilogue, int outputs, RowFormat format,
                       Activation activation) {
  const auto leaf = format.bits ? isa_.multiply_quantized : isa_.multiply;
  const int panel_count = panels(outputs);
  const int task_panels = task_sizes::product_panels(count, panel_count, isa_.panel_columns, threads_);
  const int group_tasks = divide_up(panel_count, task_panels), word_count = column_words(format);
  const bool makes_panels = !takes_integers(format) && (format.rounded || (format.bits && isa_.stages_bfloat16));
  const Finish finish = dtype_ == Dtype::kFloat32 ? isa_.finish_float32 : isa_.finish_bfloat16;
  const uint64_t call = ++products_begun;
  pool_.run(count * group_tasks, [&](int task) {
    const Group& group = groups[task / group_tasks];
    const int first_panel = task % group_tasks * task_panels;
    const Product product = {dtype_, epilogue, &rows_[group.first], &outputs_[group.first], group.count,
                             reinterpret_cast<const Word*>(group.matrix), format, word_count, first_panel,
                             std::min(first_panel + task_panels, panel_count), outputs, group.bias, activation,
                             makes_panels ? scratch(size_t(words(format.inputs)) * isa_.panel_columns) : nullptr,
                             arranged(group, call, format)};
    takes_integers(format) ? integers_->multiply(product, finish) : leaf(product);
  });
}

void Kernels::linear(const void* rows, int tokens, const void* packed, int heads, int outputs, RowFormat format,
                     const int32_t* order, const float* bias, int rounded, void* out, int out_stride) {
  reserve(staged_, tokens * heads, format.inputs);
  for_tokens(tokens * heads, [&](ptrdiff_t row) {
    stage(bytes(rows) + row * format.inputs * element_bytes_, order, format, staged_.row(row));
  });
  rows_.resize(tokens * heads);
  outputs_.resize(tokens * heads);
  groups_.clear();
  for (int head = 0; head < heads; ++head) {
    for (ptrdiff_t token = 0; token < tokens; ++token) {
      const ptrdiff_t row = token * heads + head;
      rows_[head * tokens + token] = staged_.row(row);
      outputs_[head * tokens + token] = bytes(out) + row * out_stride * (rounded ? element_bytes_ : sizeof(float));
    }
    add_groups(bytes(packed) + head * matrix_bytes(outputs, format), bias, head * tokens, tokens, format.inputs, 0,
               task_sizes::least_row_groups(tokens, heads * panels(outputs), threads_));
  }
  multiply(groups_.data(), groups_.size(), rounded ? Epilogue::kRounded : Epilogue::kFloat, outputs, format);
}

void Kernels::route(Routing routing, float* logits, int tokens, int experts, const float* bias, int32_t* ids,
                    float* weights) {
  const int top_k = routing.top_k;
  if (top_k < 1 || top_k > experts) throw std::invalid_argument("top_k must be from 1 to the number of experts");
  for_tokens(tokens, [&](ptrdiff_t token) {
    moesaic::route(routing, logits + token * experts, experts, bias, ids + token * top_k, weights + token * top_k);
  });
}

// Token by token

void Kernels::combine(const void* outputs, const int32_t* order, const float* weights, int tokens, int top_k,
                      int width, float* out) {
  for_tokens(tokens, [&](ptrdiff_t token) {
    isa_.combine(dtype_, outputs, order + token * top_k, weights + token * top_k, top_k, width,
                 out + token * width);
  });
}

void Kernels::add_norm(float* residual, const float* delta, float scale, const float* weight, float eps,
                       int tokens, int width, void* out) {
  for_tokens(tokens, [&](ptrdiff_t token) {
    isa_.add_norm(dtype_, residual + token * width, delta + token * width, scale, weight, eps, width,
                  bytes(out) + token * width * element_bytes_);
  });
}

}  // namespace moesaic
