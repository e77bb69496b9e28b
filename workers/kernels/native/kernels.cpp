#include "kernels.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace moesaic {
namespace {

constexpr int kTaskColumns = 64;        // a multiple of every panel width
constexpr int kGroupBytes = 256 << 10;  // a group's staged rows stay in the L2 cache while its panels go by
constexpr int kMinGroupRows = 48;       // however wide the rows, a panel's trip from memory must pay
constexpr int kMatrixUnitGroups = 3;    // times as large, since a matrix unit would otherwise wait for memory
constexpr int32_t kLater = -2;          // interface.LATER
constexpr int kLineWords = kLineBytes / sizeof(Word);

struct alignas(kLineBytes) Line {
  Word words[kLineWords];
};

std::atomic<uint64_t> products_begun{0};  // by all kernel sets, which may share a thread

// Turns four words of each of four rows, from `word` on, into four columns.
void transpose_4x4(const char* const* rows, int word, Word* to, ptrdiff_t stride) {
  using Four = Word __attribute__((vector_size(4 * sizeof(Word))));
  Four in[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&in[row], rows[row] + word * sizeof(Word), sizeof(Four));
  for (int i = 0; i < 4; ++i) {
    const Four out = {in[0][i], in[1][i], in[2][i], in[3][i]};
    std::memcpy(to + i * stride, &out, sizeof out);
  }
}

}  // namespace

Kernels::Kernels(const Isa* isa, bool bfloat16, int threads)
    : isa_(*isa),
      dtype_(bfloat16 ? Dtype::kBfloat16 : Dtype::kFloat32),
      element_bytes_(bfloat16 ? 2 : 4),
      threads_(std::max(threads, 1)),
      pool_(threads_) {}

Word* Kernels::scratch(size_t words) {
  thread_local std::vector<Line> lines;
  lines.resize(std::max(lines.size(), words / 16 + 1));
  return lines.data()->words;
}

// Layouts

int Kernels::words(int inputs) const { return divide_up(inputs * element_bytes_, sizeof(Word)); }

int Kernels::panels(int outputs) const { return divide_up(outputs, isa_.panel_columns); }

int Kernels::padded_head_dim(int dim) const { return divide_up(dim, kHeadAlignment) * kHeadAlignment; }

int64_t Kernels::row_bytes(RowFormat format) const {
  if (!format.bits) return format.inputs * element_bytes_;
  return divide_up(level_words(format) + side_words(format), 4) * 4 * sizeof(Word);
}

int Kernels::column_words(RowFormat format) const {
  if (!format.bits) return words(format.inputs);
  return level_words(format) + divide_up(side_words(format), format.shared ? isa_.lanes : 1);
}

int64_t Kernels::matrix_bytes(int outputs, RowFormat format) const {
  return int64_t(panels(outputs)) * isa_.panel_columns * column_words(format) * sizeof(Word);
}

int64_t Kernels::matrices_bytes(ExpertFormat format) const {
  return matrix_bytes(format.first_outputs(), format.gated) + matrix_bytes(format.gated.inputs, format.down);
}

// An expert is its gate and up matrices, sharing each panel half and half, its down matrix, any order, and any biases.
int64_t Kernels::expert_bytes(ExpertFormat format) const {
  const int width = format.gated.inputs;
  return matrices_bytes(format) + (format.ordered ? width * sizeof(int32_t) : 0) +
         (format.biased ? divide_up(format.first_outputs() + width, 16) * 16 * sizeof(float) : 0);
}

// `source(column)` gives that column's weights, or null for padding. The next panel's are `ahead_rows` further on.
template <class Source>
void Kernels::pack_panel(int panel, RowFormat format, int ahead_rows, void* packed, const Source& source) const {
  const ptrdiff_t columns = isa_.panel_columns, word_count = column_words(format), size = row_bytes(format);
  const int whole_words = format.shared ? level_words(format) : format.bits ? word_count : size / sizeof(Word);
  std::vector<Word> zeros;
  const char* from[kTaskColumns];
  for (int column = 0; column < columns; ++column) {
    if (!(from[column] = source(column))) zeros.resize(divide_up(size, sizeof(Word))), from[column] = bytes(zeros.data());
  }
  Word* to = static_cast<Word*>(packed) + panel * word_count * columns;
  // Both sides are cold, and processors do not foresee this order. So for each line that is moved, one line of the next
  // panel's rows is asked for, in the order of their addresses, and one of the target.
  int word = 0, ahead_column = 0, ahead_word = 0;
  for (; word + kLineWords <= whole_words; word += kLineWords, to += kLineWords * columns) {
    for (int column = 0; column < columns; column += 4) {
      for (int line = 0; line < 4; ++line) {
        __builtin_prefetch(from[ahead_column] + ahead_rows * size + ahead_word * sizeof(Word), 0, 2);
        __builtin_prefetch(to + (2 * columns + column + line) * kLineWords, 1);
        if ((ahead_word += kLineWords) + kLineWords > whole_words) ahead_word = 0, ++ahead_column;
        transpose_4x4(from + column, word + 4 * line, to + 4 * line * columns + column, columns);
      }
    }
  }
  for (; word < whole_words; ++word)
    for (int column = 0; column < columns; ++column) std::memcpy(to++, from[column] + word * sizeof(Word), sizeof(Word));
  if (format.shared) {
    std::fill_n(to, (word_count - whole_words) * columns, 0);
    for (; word < whole_words + side_words(format); ++word)
      for (int column = 0; column < columns; column += isa_.lanes)
        std::memcpy(to++, from[column] + word * sizeof(Word), sizeof(Word));
    return;
  }
  for (int column = 0; whole_words < word_count && column < columns; ++column) {
    to[column] = 0;
    std::memcpy(to + column, from[column] + whole_words * sizeof(Word), element_bytes_);
  }
}

void Kernels::pack_plain_panel(int panel, const void* weight, int outputs, RowFormat format, void* packed) const {
  const int64_t size = row_bytes(format);
  pack_panel(panel, format, isa_.panel_columns, packed, [&](int column) {
    const int output = panel * isa_.panel_columns + column;
    return output < outputs ? bytes(weight) + output * size : nullptr;
  });
}

void Kernels::pack(const void* weight, int outputs, RowFormat format, void* packed) {
  pool_.run(panels(outputs), [&](int panel) { pack_plain_panel(panel, weight, outputs, format, packed); });
}

void Kernels::pack_expert(ExpertFormat format, const void* gate, const void* up, const void* down, void* blob) {
  const int half = isa_.panel_columns / 2, width = format.gated.inputs, inner = format.down.inputs;
  const int64_t size = row_bytes(format.gated);
  for (int panel = 0; !format.is_gated() && panel < panels(inner); ++panel)
    pack_plain_panel(panel, up, inner, format.gated, blob);
  for (int panel = 0; format.is_gated() && panel < panels(format.first_outputs()); ++panel)
    pack_panel(panel, format.gated, half, blob, [&](int column) {
      const int output = panel * half + column % half;
      return output < inner ? bytes(column < half ? gate : up) + output * size : nullptr;
    });
  for (int panel = 0; panel < panels(width); ++panel)
    pack_plain_panel(panel, down, width, format.down, bytes(blob) + matrix_bytes(format.first_outputs(), format.gated));
}

// Products

void Kernels::reserve(Staging& staging, int rows, int width) const {
  // Room for the padding that a gated product writes and the sums that `restage` adds, and an odd number of cache
  // lines, so that rows do not compete for the same cache sets.
  const int padded = divide_up(width, kTaskColumns) * kTaskColumns;
  staging.stride = (isa_.stages_bfloat16 ? words(padded) : padded) + divide_up(padded, 32 * 32) * 32 + 16;
  staging.memory.resize(std::max<size_t>(staging.memory.size(), rows * staging.stride));
}

void Kernels::stage(const void* rows, int first, int tokens, int width) {
  for_tokens(tokens, [&](ptrdiff_t token) {
    isa_.stage(dtype_, bytes(rows) + token * width * element_bytes_, width, staged_.row(first + token));
  });
}

void Kernels::stage_in_order(const void* row, const int32_t* order, int width, void* staged) const {
  Word* const ordered = scratch(width);
  const auto gather = [&](const auto* from, auto* to) {
    for (int i = 0; i < width; ++i) to[i] = from[order[i]];
  };
  if (dtype_ == Dtype::kFloat32) gather(static_cast<const Word*>(row), ordered);
  else gather(static_cast<const uint16_t*>(row), reinterpret_cast<uint16_t*>(ordered));
  isa_.stage(dtype_, ordered, width, staged);
}

void Kernels::restage(Staging& staging, int first, int rows, RowFormat format) {
  if (!format.bits || format.rounded) return;
  for_tokens(rows, [&](ptrdiff_t row) { isa_.restage(dtype_, format, staging.row(first + row)); });
}

void Kernels::add_groups(const void* matrix, const void* bias, int first, int count, int inputs, int expert) {
  const int staged_bytes = inputs * (isa_.stages_bfloat16 ? element_bytes_ : sizeof(float));
  const int most_rows = std::max(kMinGroupRows, kGroupBytes / staged_bytes) * (has_matrix_unit() ? kMatrixUnitGroups : 1);
  const int tile_rows = has_matrix_unit() ? 2 * kMatrixTileSide : 6;
  for (int left = divide_up(count, most_rows); left > 0; --left) {
    const int rows = std::min(count, divide_up(count, tile_rows * left) * tile_rows);
    if (rows > 0) groups_.push_back({bytes(matrix), static_cast<const float*>(bias), first, rows, expert});
    first += rows;
    count -= rows;
  }
}

// A thread goes through one group's panels in turn, so it keeps that group's rows until it comes to another.
const Word* Kernels::arranged(const Group& group, uint64_t call, int words) {
  thread_local std::vector<Line> lines;
  thread_local std::pair<uint64_t, const Group*> kept;
  if (kept != std::pair(call, &group)) {
    kept = {call, &group};
    const size_t tiles = size_t(divide_up(group.count, kMatrixTileSide)) * divide_up(words, kMatrixTileSide);
    lines.resize(std::max(lines.size(), tiles * kMatrixTileSide));
    isa_.arrange(&rows_[group.first], group.count, words, lines.data()->words);
  }
  return lines.data()->words;
}

// Multiplies each group, reading `rows_` and writing `outputs_`.
void Kernels::multiply(const Group* groups, int count, Epilogue epilogue, int outputs, RowFormat format,
                       Activation activation) {
  const auto leaf = format.bits ? isa_.multiply_quantized : isa_.multiply;
  const int panel_count = panels(outputs), task_panels = kTaskColumns / isa_.panel_columns;
  const int group_tasks = divide_up(panel_count, task_panels), word_count = column_words(format);
  const bool makes_panels = format.rounded || (format.bits && isa_.stages_bfloat16);
  const bool uses_unit = has_matrix_unit() && format.scales != RowFormat::kE4m3;
  const uint64_t call = ++products_begun;
  pool_.run(count * group_tasks, [&](int task) {
    const Group& group = groups[task / group_tasks];
    const int first_panel = task % group_tasks * task_panels;
    leaf({dtype_, epilogue, &rows_[group.first], &outputs_[group.first], group.count,
          reinterpret_cast<const Word*>(group.matrix), format, word_count, first_panel,
          std::min(first_panel + task_panels, panel_count), outputs, group.bias, activation,
          makes_panels ? scratch(size_t(words(format.inputs)) * isa_.panel_columns) : nullptr,
          uses_unit ? arranged(group, call, words(format.inputs)) : nullptr});
  });
}

void Kernels::linear(const void* rows, int tokens, const void* packed, int heads, int outputs, RowFormat format,
                     const int32_t* order, const float* bias, int rounded, void* out, int out_stride) {
  reserve(staged_, tokens * heads, format.inputs);
  if (order) {
    for_tokens(tokens * heads, [&](ptrdiff_t row) {
      stage_in_order(bytes(rows) + row * format.inputs * element_bytes_, order, format.inputs, staged_.row(row));
    });
  } else {
    stage(rows, 0, tokens * heads, format.inputs);
  }
  restage(staged_, 0, tokens * heads, format);
  rows_.resize(tokens * heads);
  outputs_.resize(tokens * heads);
  groups_.clear();
  for (int head = 0; head < heads; ++head) {
    for (ptrdiff_t token = 0; token < tokens; ++token) {
      const ptrdiff_t row = token * heads + head;
      rows_[head * tokens + token] = staged_.row(row);
      outputs_[head * tokens + token] = bytes(out) + row * out_stride * (rounded ? element_bytes_ : sizeof(float));
    }
    add_groups(bytes(packed) + head * matrix_bytes(outputs, format), bias, head * tokens, tokens, format.inputs);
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

int Kernels::experts(ExpertFormat format, const void* rows, int tokens, const int32_t* ids, int top_k,
                     const void* blobs, const int32_t* slots, int expert_count, void* out, int out_rows) {
  return experts_in_parts(format, {{rows, tokens, ids, out, out_rows}}, top_k, blobs, slots, expert_count, 1, {});
}

// Leaves each expert's number of pairs in `cursors_[expert + 1]`, and returns the number of tokens.
int Kernels::count_pairs(const std::vector<ExpertRows>& batches, int top_k, const int32_t* slots, int expert_count) {
  cursors_.assign(expert_count + 1, 0);
  int tokens = 0;
  for (const ExpertRows& batch : batches) {
    int pairs = 0;
    for (const int32_t* id = batch.ids; id < batch.ids + batch.tokens * top_k; ++id) {
      if (*id < 0) continue;
      // The ids may come from the network, so they are checked before they index anything.
      if (*id >= expert_count || (slots[*id] < 0 && slots[*id] != kLater))
        throw std::invalid_argument("expert " + std::to_string(*id) + " is not held here");
      if (slots[*id] != kLater) ++cursors_[*id + 1];
      ++pairs;
    }
    if (pairs != batch.out_rows)
      throw std::invalid_argument(std::to_string(pairs) + " pairs came for " + std::to_string(batch.out_rows) + " outputs");
    tokens += batch.tokens;
  }
  return tokens;
}

int Kernels::experts_in_parts(ExpertFormat format, const std::vector<ExpertRows>& batches, int top_k, const void* blobs,
                              const int32_t* slots, int expert_count, int parts, const std::function<void(int)>& on_part) {
  const int width = format.gated.inputs, inner = format.down.inputs;
  const int tokens = count_pairs(batches, top_k, slots, expert_count);
  const int used = cursors_.size() - std::count(cursors_.begin(), cursors_.end(), 0);
  groups_.clear();
  for (int expert = 0; expert < expert_count; ++expert) {
    if (const int count = cursors_[expert + 1]) {
      const char* blob = bytes(blobs) + slots[expert] * expert_bytes(format);
      const char* biases = blob + matrices_bytes(format) + (format.ordered ? width * sizeof(int32_t) : 0);
      add_groups(blob, format.biased ? biases : nullptr, cursors_[expert], count, width, expert);
    }
    cursors_[expert + 1] += cursors_[expert];
  }
  const int pair_count = cursors_[expert_count];

  // Sort the (row, expert) pairs by expert, remembering each one's place in the output. A token's pairs share one
  // staged row, unless each expert has an order of its own.
  const int staged_rows = format.ordered ? pair_count : tokens;
  reserve(staged_, staged_rows, width);
  orders_.resize(format.ordered ? pair_count : 0);
  reserve(hidden_, pair_count, inner);
  rows_.resize(pair_count);
  outputs_.resize(pair_count);
  targets_.resize(pair_count);
  int first_token = 0;
  for (const ExpertRows& batch : batches) {
    if (!format.ordered) stage(batch.rows, first_token, batch.tokens, width);
    for (ptrdiff_t i = 0, pair = -1; i < batch.tokens * top_k; ++i) {
      if (batch.ids[i] < 0) continue;
      ++pair;
      if (slots[batch.ids[i]] == kLater) continue;
      const int sorted = cursors_[batch.ids[i]]++;
      if (format.ordered) {
        const char* blob = bytes(blobs) + slots[batch.ids[i]] * expert_bytes(format);
        orders_[sorted] = reinterpret_cast<const int32_t*>(blob + matrices_bytes(format));
        rows_[sorted] = bytes(batch.rows) + i / top_k * width * element_bytes_;
      } else {
        rows_[sorted] = staged_.row(first_token + i / top_k);
      }
      outputs_[sorted] = hidden_.row(sorted);
      targets_[sorted] = bytes(batch.out) + pair * element_bytes_ * width;
    }
    first_token += batch.tokens;
  }
  for_tokens(orders_.size(), [&](ptrdiff_t sorted) {
    stage_in_order(rows_[sorted], orders_[sorted], width, staged_.row(sorted));
    rows_[sorted] = staged_.row(sorted);
  });
  restage(staged_, 0, staged_rows, format.gated);

  // A part has its share of the pairs, and enough tasks for all threads.
  const int part_pairs = divide_up(pair_count, parts);
  const int least_groups = divide_up(4 * threads_, divide_up(std::min(format.first_outputs(), width), kTaskColumns));
  Group* const end = groups_.data() + groups_.size();
  for (Group *first = groups_.data(), *last = first; first < end; first = last) {
    const auto is_full = [&] { return last - first >= least_groups && last->first - first->first >= part_pairs; };
    for (++last; last < end && (last->expert == last[-1].expert || !is_full());) ++last;
    run_experts(format, first, last - first);
    if (last < end) on_part(last->expert);
  }
  return used;
}

// Both matrix multiplications of some neighbouring groups.
void Kernels::run_experts(ExpertFormat format, Group* groups, int count) {
  const int width = format.gated.inputs;
  const int first = groups[0].first, end = groups[count - 1].first + groups[count - 1].count;
  multiply(groups, count, format.is_gated() ? Epilogue::kGated : Epilogue::kUngated, format.first_outputs(), format.gated,
           format.activation);
  restage(hidden_, first, end - first, format.down);
  for (int sorted = first; sorted < end; ++sorted) {
    rows_[sorted] = hidden_.row(sorted);
    outputs_[sorted] = targets_[sorted];
  }
  for (Group* group = groups; group < groups + count; ++group) {
    group->matrix += matrix_bytes(format.first_outputs(), format.gated);
    if (format.biased) group->bias += format.first_outputs();
  }
  multiply(groups, count, Epilogue::kRounded, width, format.down);
}

void Kernels::split(const void* rows, int tokens, int width, const int32_t* ids, int top_k, const int32_t* peer_of,
                    int peers, char* const* targets, int alignment, int32_t* order, int32_t* counts) {
  const ptrdiff_t size = width * element_bytes_;
  for (int peer = 0, next_output = 0; peer < peers; ++peer) {
    const auto serves = [&](int32_t id) { return peer_of[id] == peer; };
    const int first_output = next_output;
    int32_t* const own_ids = reinterpret_cast<int32_t*>(targets[peer]);
    tokens_.clear();
    for (int token = 0; token < tokens; ++token) {
      const int32_t* chosen = ids + token * top_k;
      if (std::none_of(chosen, chosen + top_k, serves)) continue;
      for (int k = 0; k < top_k; ++k) {
        own_ids[tokens_.size() * top_k + k] = serves(chosen[k]) ? chosen[k] : -1;
        if (serves(chosen[k])) order[token * top_k + k] = next_output++;
      }
      tokens_.push_back(token);
    }
    char* own_rows = targets[peer] + divide_up(tokens_.size() * top_k * sizeof(int32_t), alignment) * alignment;
    for (const int token : tokens_) own_rows = std::copy_n(bytes(rows) + token * size, size, own_rows);
    counts[2 * peer] = tokens_.size();
    counts[2 * peer + 1] = next_output - first_output;
  }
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
