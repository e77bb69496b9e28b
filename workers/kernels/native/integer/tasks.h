// Products of rows that are rounded to int8 with matrices of int4 or int8 levels.
//
// A row goes by in blocks, each of which has one scale and lies within one of the matrix's groups. A block's sum is an
// integer, and so is the same however it is computed. The blocks are then scaled and added in floats, first to last.
// So the leaves may use different instructions for few rows and for many, and VNNI changes no bit.
#pragma once

#include "../isa.h"

namespace moesaic::integer {

constexpr int kMostBlockInputs = 128;

static constexpr int block_inputs(const RowFormat& format) {
  return format.group % 128 == 0 ? 128 : format.group % 64 == 0 ? 64 : 32;
}

struct Leaves {
  // Rounds a staged row in place. `scratch` has a word for each 16 elements.
  void (*round_row)(Dtype staged_dtype, RowFormat, void* staged, Word* scratch);
  void (*multiply)(const Product&, Finish);

  // Only for a matrix unit, which pays only from some number of rows on. The arranged rows are no larger than in bfloat16.
  void (*arrange)(const void* const* rounded_rows, int count, RowFormat, Word* arranged) = nullptr;
  int least_arranged_rows = 0;
};

}  // namespace moesaic::integer

// Each goes with the kernel sets that have its number of lanes. Those without VNNI need rows that are staged as floats.
extern "C" const moesaic::integer::Leaves moesaic_integer_amx, moesaic_integer_avx512_vnni, moesaic_integer_avx512,
    moesaic_integer_avx2_vnni, moesaic_integer_avx2, moesaic_integer_portable;
