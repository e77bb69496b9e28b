// The CPU operations: each splits its work into tasks for one instruction set's leaves.
// interface.py says what they compute. One thread at a time may use a `Kernels`.
#pragma once

#include <functional>
#include <vector>

#include "integer/tasks.h"
#include "isa.h"
#include "pool.h"
#include "routing.h"
#include "task_sizes.h"

namespace moesaic {

struct ExpertFormat {
  RowFormat gated, down;
  Activation activation;
  bool biased, ordered;

  bool is_gated() const { return activation.kind != Activation::kRelu2; }
  int first_outputs() const { return (is_gated() ? 2 : 1) * down.inputs; }
};

// One caller's part of a pass over the experts.
struct ExpertRows {
  const void* rows;
  int tokens;
  const int32_t* ids;
  void* out;
  int out_rows;
};

class Kernels {
 public:
  // With `integers`, rows are rounded to int8 before they meet a matrix of integer levels.
  Kernels(const Isa* isa, bool bfloat16, int threads, const integer::Leaves* integers);

  int panel_columns() const { return isa_.panel_columns; }
  int padded_head_dim(int dim) const;
  int64_t matrix_bytes(int outputs, RowFormat format) const;
  int64_t expert_bytes(ExpertFormat format) const;

  void pack(const void* weight, int outputs, RowFormat format, void* packed);
  // Any thread may call this one, at any time. Without a gate, `gate` is not read.
  void pack_expert(ExpertFormat format, const void* gate, const void* up, const void* down, void* blob);

  // Each of `heads` has a matrix, and a part of each row and each result, of its own. Those parts of `out` are
  // `out_stride` elements apart. `order` is null, or says which of a row's elements each column takes.
  void linear(const void* rows, int tokens, const void* packed, int heads, int outputs, RowFormat format,
              const int32_t* order, const float* bias, int rounded, void* out, int out_stride);
  // `logits` are overwritten.
  void route(Routing routing, float* logits, int tokens, int experts, const float* bias, int32_t* ids, float* weights);
  int experts(ExpertFormat format, const void* rows, int tokens, const int32_t* ids, int top_k, const void* blobs,
              const int32_t* slots, int expert_count, void* out, int out_rows);
  // As `experts`, for several callers at once. It goes through the experts in up to `parts` runs. After each but the last,
  // it tells `on_part` the expert below which all outputs are written.
  int experts_in_parts(ExpertFormat format, const std::vector<ExpertRows>& batches, int top_k, const void* blobs,
                       const int32_t* slots, int expert_count, int parts, const std::function<void(int)>& on_part);
  void store_ids(int32_t* table, const int32_t* slots, const int32_t* ids, int tokens, int top_k);
  void combine(const void* outputs, const int32_t* order, const float* weights, int tokens, int top_k, int width,
               float* out);
  // `counts` gets each peer's rows and pairs.
  void split(const void* rows, int tokens, int width, const int32_t* ids, int top_k, const int32_t* peer_of,
             int peers, char* const* targets, int alignment, int32_t* order, int32_t* counts);

  void add_norm(float* residual, const float* delta, float scale, const float* weight, float eps, int tokens,
                int width, void* out);
  // Normalizes `count` runs of `length` elements in each row, from `first` on, in place.
  void norm_runs(float* rows, int tokens, int width, int first, int count, int length, const float* weight, float eps);
  void clip(float* values, int tokens, int width, float limit);
  void rope(const float* qkv, int tokens, int query_heads, int kv_heads, int dim, const float* rotations, int rotary,
            const int32_t* positions, const int32_t* slots, void* cache, int is_int8, void* queries);
  void attend(const void* queries, int query_heads, int kv_heads, int dim, const void* cache, int is_int8, int sequences,
              const int32_t* starts, const int32_t* positions, const int32_t* sequence_ids, const int32_t* tables,
              int table_stride, float scale, int window, const float* sinks, void* out);
  void rope_latent(Latent latent, const float* queries, const float* latents, int tokens, const float* weight, float eps,
                   const float* rotations, const int32_t* positions, const int32_t* slots, void* cache, int is_int8,
                   void* rotated);
  void attend_latent(Latent latent, const void* absorbed, const void* rotated, const void* cache, int is_int8,
                     int sequences, const int32_t* starts, const int32_t* positions, const int32_t* sequence_ids,
                     const int32_t* tables, int table_stride, float scale, void* out);

  void rest() { pool_.rest(); }

  // What an extension's operations work with.
  const Isa& isa() const { return isa_; }
  Dtype dtype() const { return dtype_; }
  ptrdiff_t element_bytes() const { return element_bytes_; }
  int threads() const { return threads_; }
  Pool& pool() { return pool_; }
  template <class Body>
  void for_tokens(int tokens, const Body& body) {
    const int task_tokens = task_sizes::tokens(tokens, threads_);
    pool_.run(divide_up(tokens, task_tokens), [&](int task) {
      const int end = std::min(tokens, (task + 1) * task_tokens);
      for (ptrdiff_t token = task * task_tokens; token < end; ++token) body(token);
    });
  }
  static int divide_up(int a, int b) { return (a + b - 1) / b; }
  static const char* bytes(const void* address) { return static_cast<const char*>(address); }
  static char* bytes(void* address) { return static_cast<char*>(address); }
  static Word* scratch(size_t words);  // the calling thread's own, on a cache line

 private:
  // Rows that go through one matrix: `count` entries of the row and output lists, from `first` on.
  struct Group {
    const char* matrix;
    const float* bias;
    int first, count;
    int expert;
  };

  static constexpr int kLineWords = kLineBytes / sizeof(Word);
  struct alignas(kLineBytes) Line {
    Word words[kLineWords];
  };

  // Scratch rows in the form that products read.
  struct Staging {
    std::vector<Line> memory;
    ptrdiff_t stride = 0;  // in words
    void* row(int index) { return memory.data()->words + index * stride; }
  };

  int words(int inputs) const;
  int panels(int outputs) const;
  int64_t row_bytes(RowFormat format) const;  // before it is packed
  int column_words(RowFormat format) const;   // of a panel
  int64_t matrices_bytes(ExpertFormat format) const;
  Heads heads(int query_heads, int kv_heads, int dim, bool is_int8) const;

  template <class Source>
  void pack_panel(int panel, RowFormat format, int ahead_rows, void* packed, const Source& source) const;
  void pack_plain_panel(int panel, const void* weight, int outputs, RowFormat format, void* packed) const;
  void reserve(Staging& staging, int rows, int width) const;
  void stage(const void* row, const int32_t* order, RowFormat format, void* staged) const;
  bool needs_restaging(RowFormat format) const { return takes_integers(format) || (format.bits && !format.rounded); }
  void restage(RowFormat format, void* staged) const;
  bool has_matrix_unit() const { return isa_.arrange && dtype_ == Dtype::kBfloat16; }
  bool takes_integers(RowFormat format) const { return integers_ && format.bits && !format.floats; }
  const Word* arranged(const Group& group, uint64_t call, RowFormat format);
  void add_groups(const void* matrix, const void* bias, int first, int count, int inputs, int expert, int least = 1);
  void multiply(const Group* groups, int count, Epilogue epilogue, int outputs, RowFormat format,
                Activation activation = {});
  int count_pairs(const std::vector<ExpertRows>& batches, int top_k, const int32_t* slots, int expert_count);
  void run_experts(ExpertFormat format, Group* groups, int count);

  const Isa& isa_;
  const integer::Leaves* const integers_;
  const Dtype dtype_;
  const ptrdiff_t element_bytes_;
  const int threads_;
  Pool pool_;

  // Kept between calls, so that a step allocates nothing.
  Staging staged_, hidden_;
  std::vector<Group> groups_;
  std::vector<const void*> rows_;
  std::vector<void*> outputs_, targets_;
  std::vector<const int32_t*> orders_;
  std::vector<int> tokens_, cursors_;
  std::vector<Attention> attentions_;
  std::vector<LatentAttention> latents_;
};

}  // namespace moesaic
