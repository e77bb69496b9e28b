// The border between the code that plans work and the code that is compiled once per instruction set.
//
// kernels.cpp splits an operation into tasks and hands each to a leaf function of an `Isa`. Every leaf reduces
// each output element in one fixed order, so no split, batch or thread count changes a bit of the result.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moesaic {

// The model's dtype: that of weights, KV cache and the rows that enter a product.
enum class Dtype { kFloat32, kBfloat16 };

// Packed weights are made of 32-bit words: one float, or the bfloat16s of two neighbouring inputs.
// A matrix is a run of panels, each [words][panel_columns], padded with zeros.
using Word = uint32_t;

constexpr int kBlockTokens = 16;
constexpr int kHeadAlignment = 32;  // the cache pads a head to a multiple of this many elements
constexpr int kMaxHeadDim = 256;
constexpr int kAttentionRows = 24;  // (token, query head) pairs in one attention task

enum class Epilogue {
  kFloat,    // add the bias, if any, and write floats
  kRounded,  // write the model's dtype
  kGated,    // a panel is half gate and half up columns: write silu(gate) * up as a staged row
};

// The rows of a matrix: `inputs` elements in the model's dtype if `bits` is 0, or else quantized as formats.py says.
struct RowFormat {
  int inputs, bits, group;
};

// Some rows times some panels of one matrix.
struct Product {
  Dtype dtype;
  Epilogue epilogue;
  const void* const* rows;  // staged
  void* const* outputs;     // for each row, where its column 0 goes
  int row_count;
  const Word* panels;  // the matrix's panel 0
  RowFormat format;
  int words;  // of one column
  int first_panel, end_panel;
  int columns;
  const float* bias;
  Word* scratch;  // for a quantized matrix: room for one panel in bfloat16
};

// One layer's cache is [block][kv head][keys, values]. Keys are [word][token], which makes a block a small
// panel; values are [token][padded_dim].
struct Heads {
  int query_heads, kv_heads, dim, padded_dim;
};

// Some queries of one sequence against one KV head. Row r is head r % group of token r / group.
struct Attention {
  Dtype dtype;
  Heads heads;
  const void* queries;  // the sequence's first new token
  void* outputs;        // likewise
  int first_position;   // of that token
  int kv_head;
  int first_row, row_count;
  const void* cache;
  const int32_t* blocks;
  float scale;
};

struct Isa {
  int panel_columns;
  bool stages_bfloat16;  // whether products read bfloat16 rows as they are, or widened to floats

  // Copies a row into the form that products read, padded to whole words.
  void (*stage)(Dtype, const void* row, int width, void* staged);
  void (*multiply)(const Product&);
  // Makes a staged row fit for `multiply_quantized`, in place. It needs room for a float for each 32 elements.
  void (*restage)(Dtype, RowFormat, void* staged);
  void (*multiply_quantized)(const Product&);
  void (*attend)(const Attention&);
  // These three work on one token.
  void (*add_norm)(Dtype, float* residual, const float* delta, float scale, const float* weight, float eps,
                   int width, void* normed);
  void (*rope)(Dtype, const Heads&, const float* qkv, const float* rotation, int slot, void* cache,
               void* queries);
  void (*combine)(Dtype, const void* outputs, const int32_t* order, const float* weights, int top_k, int width,
                  float* sum);
};

}  // namespace moesaic

extern "C" const moesaic::Isa moesaic_avx512_bf16, moesaic_avx512, moesaic_avx2, moesaic_portable;
