// A pass over the experts: sorting the rows by expert, and splitting them among expert workers.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace moesaic {
namespace {

constexpr int32_t kLater = -2;  // interface.LATER

}  // namespace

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
  const int width = format.gated.inputs;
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
  reserve(staged_, format.ordered ? pair_count : tokens, width);
  orders_.resize(format.ordered ? pair_count : 0);
  rows_.resize(pair_count);
  outputs_.resize(pair_count);
  targets_.resize(pair_count);
  int first_token = 0;
  for (const ExpertRows& batch : batches) {
    const auto row_of = [&](ptrdiff_t token) { return bytes(batch.rows) + token * width * element_bytes_; };
    for_tokens(format.ordered ? 0 : batch.tokens,
               [&](ptrdiff_t token) { stage(row_of(token), nullptr, format.gated, staged_.row(first_token + token)); });
    for (ptrdiff_t i = 0, pair = -1; i < batch.tokens * top_k; ++i) {
      if (batch.ids[i] < 0) continue;
      ++pair;
      if (slots[batch.ids[i]] == kLater) continue;
      const int sorted = cursors_[batch.ids[i]]++;
      if (format.ordered) {
        const char* blob = bytes(blobs) + slots[batch.ids[i]] * expert_bytes(format);
        orders_[sorted] = reinterpret_cast<const int32_t*>(blob + matrices_bytes(format));
        rows_[sorted] = row_of(i / top_k);
      } else {
        rows_[sorted] = staged_.row(first_token + i / top_k);
      }
      targets_[sorted] = bytes(batch.out) + pair * element_bytes_ * width;
    }
    first_token += batch.tokens;
  }
  for_tokens(orders_.size(), [&](ptrdiff_t sorted) {
    stage(rows_[sorted], orders_[sorted], format.gated, staged_.row(sorted));
    rows_[sorted] = staged_.row(sorted);
  });

  // A part has its share of the pairs, and enough tasks for all threads.
  const int part_pairs = divide_up(pair_count, parts);
  const int group_tasks = divide_up(std::min(format.first_outputs(), width), task_sizes::kMostColumns);
  const int least_groups = divide_up(4 * threads_, group_tasks);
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
  reserve(hidden_, end - first, format.down.inputs);
  for (int sorted = first; sorted < end; ++sorted) outputs_[sorted] = hidden_.row(sorted - first);
  multiply(groups, count, format.is_gated() ? Epilogue::kGated : Epilogue::kUngated, format.first_outputs(), format.gated,
           format.activation);
  if (needs_restaging(format.down)) for_tokens(end - first, [&](ptrdiff_t row) { restage(format.down, hidden_.row(row)); });
  for (int sorted = first; sorted < end; ++sorted) {
    rows_[sorted] = outputs_[sorted];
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

}  // namespace moesaic
