// The operations from a layer's queries and keys to its attention.
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace moesaic {
namespace {

int length_of(const LatentAttention& task) {
  return task.first_position + (task.first_row + task.row_count - 1) / task.latent.heads + 1;
}

// Runs the tasks whole, or in two stages if that gives more threads something to do.
void run_latents(Kernels& kernels, const std::vector<LatentAttention>& tasks, int rank, size_t scratch_words) {
  const Isa& isa = kernels.isa();
  const auto with_scratch = [&](LatentAttention task) { return task.scratch = Kernels::scratch(scratch_words), task; };
  int longest = 0;
  for (const LatentAttention& task : tasks) longest = std::max(longest, length_of(task));
  const int parts = task_sizes::latent_parts(tasks.size(), longest, rank, isa.lanes, kernels.threads());
  if (parts == 1) return kernels.pool().run(tasks.size(), [&](int task) { isa.attend_latent(with_scratch(tasks[task])); });

  thread_local std::vector<float> room;
  room.resize(std::max(room.size(), tasks.size() * longest * isa.lanes));
  float* const scores = room.data();
  for (const bool is_scoring : {true, false}) {
    kernels.pool().run(tasks.size() * parts, [&](int number) {
      const int task = number / parts, part = number % parts;
      const auto edge = [&](int own) { return is_scoring ? length_of(tasks[task]) * own / parts : rank / 2 * own / parts * 2; };
      isa.attend_latent_stage(with_scratch(tasks[task]), {is_scoring, edge(part), edge(part + 1), scores + task * longest * isa.lanes});
    });
  }
}

}  // namespace

Heads Kernels::heads(int query_heads, int kv_heads, int dim, bool is_int8) const {
  if (dim > kMaxHeadDim || dim % 2 || query_heads % kv_heads)
    throw std::invalid_argument("heads must be of even width up to " + std::to_string(kMaxHeadDim) +
                                ", and in groups of equal size");
  return {query_heads, kv_heads, dim, padded_head_dim(dim), is_int8};
}

void Kernels::norm_runs(float* rows, int tokens, int width, int first, int count, int length, const float* weight,
                        float eps) {
  for_tokens(tokens, [&](ptrdiff_t token) {
    for (float *run = rows + token * width + first, *end = run + count * length; run < end; run += length)
      isa_.norm(run, weight, eps, length, run);
  });
}

void Kernels::clip(float* values, int tokens, int width, float limit) {
  for_tokens(tokens, [&](ptrdiff_t token) {
    for (ptrdiff_t i = token * width; i < (token + 1) * width; ++i) values[i] = std::clamp(values[i], -limit, limit);
  });
}

void Kernels::store_ids(int32_t* table, const int32_t* slots, const int32_t* ids, int tokens, int top_k) {
  for (ptrdiff_t token = 0; token < tokens; ++token) std::copy_n(ids + token * top_k, top_k, table + ptrdiff_t(slots[token]) * top_k);
}

void Kernels::rope(const float* qkv, int tokens, int query_heads, int kv_heads, int dim, const float* rotations,
                   int rotary, const int32_t* positions, const int32_t* slots, void* cache, int is_int8, void* queries) {
  const Heads shape = heads(query_heads, kv_heads, dim, is_int8);
  for_tokens(tokens, [&](ptrdiff_t token) {
    isa_.rope(dtype_, shape, qkv + token * (query_heads + 2 * kv_heads) * dim,
              rotations + ptrdiff_t(positions[token]) * rotary, rotary, slots[token], cache,
              bytes(queries) + token * query_heads * dim * element_bytes_);
  });
}

void Kernels::attend(const void* queries, int query_heads, int kv_heads, int dim, const void* cache, int is_int8,
                     int sequences, const int32_t* starts, const int32_t* positions, const int32_t* sequence_ids,
                     const int32_t* tables, int table_stride, float scale, int window, const float* sinks, void* out) {
  const Heads shape = heads(query_heads, kv_heads, dim, is_int8);
  const int most_rows = dtype_ == Dtype::kBfloat16 ? isa_.bfloat16_attention_rows : kAttentionRows;
  const int task_rows = task_sizes::attention_rows(most_rows, query_heads, kv_heads, sequences, starts, threads_);
  attentions_.clear();
  // Heads go outermost, which gives each thread's run of tasks the same mix of long and short sequences.
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (ptrdiff_t sequence = 0; sequence < sequences; ++sequence) {
      const int start = starts[sequence], rows = (starts[sequence + 1] - start) * (query_heads / kv_heads);
      const ptrdiff_t offset = start * element_bytes_ * query_heads * dim;
      for (int row = 0; row < rows; row += task_rows)
        attentions_.push_back({dtype_, shape, bytes(queries) + offset, bytes(out) + offset, positions[start],
                               kv_head, row, std::min(task_rows, rows - row), cache,
                               tables + ptrdiff_t(sequence_ids[sequence]) * table_stride, scale, window, sinks});
    }
  }
  for (size_t task = 1; task < attentions_.size(); ++task) attentions_[task - 1].next = &attentions_[task];
  pool_.run(attentions_.size(), [&](int task) { isa_.attend(attentions_[task]); });
}

void Kernels::rope_latent(Latent latent, const float* queries, const float* latents, int tokens, const float* weight,
                          float eps, const float* rotations, const int32_t* positions, const int32_t* slots,
                          void* cache, int is_int8, void* rotated) {
  if (latent.rank % 2 || latent.rotary % 2) throw std::invalid_argument("a latent's parts must be of even width");
  const ptrdiff_t width = latent.rank + latent.rotary, query_width = latent.heads * latent.rotary;
  for_tokens(tokens, [&](ptrdiff_t token) {
    isa_.rope_latent(dtype_, latent, queries + token * query_width, latents + token * width, weight, eps,
                     rotations + ptrdiff_t(positions[token]) * latent.rotary, slots[token], cache, is_int8,
                     bytes(rotated) + token * query_width * element_bytes_);
  });
}

void Kernels::attend_latent(Latent latent, const void* absorbed, const void* rotated, const void* cache, int is_int8,
                            int sequences, const int32_t* starts, const int32_t* positions, const int32_t* sequence_ids,
                            const int32_t* tables, int table_stride, float scale, void* out) {
  const bool is_plenty = starts[sequences] * latent.heads >= threads_ * isa_.panel_columns;
  latents_.clear();
  for (ptrdiff_t sequence = 0; sequence < sequences; ++sequence) {
    const int start = starts[sequence], rows = (starts[sequence + 1] - start) * latent.heads;
    const ptrdiff_t offset = start * element_bytes_ * latent.heads;
    for (int row = 0, count; row < rows; row += count) {
      count = is_plenty && rows - row >= isa_.panel_columns ? isa_.panel_columns : std::min(isa_.lanes, rows - row);
      latents_.push_back({dtype_, latent, bytes(absorbed) + offset * latent.rank,
                          bytes(rotated) + offset * latent.rotary, bytes(out) + offset * latent.rank, positions[start],
                          row, count, cache, tables + ptrdiff_t(sequence_ids[sequence]) * table_stride, scale,
                          nullptr, bool(is_int8)});
    }
  }
  const int lane_words = 2 * latent.rank + latent.rotary + kLatentSpanTokens;
  const int span_words = kLatentSpanTokens * latent_stride(latent) * (is_int8 ? 2 : 1) + kCacheGroup;
  run_latents(*this, latents_, latent.rank, lane_words * isa_.panel_columns + span_words);
}

}  // namespace moesaic
