// Multiplying by the transpose of a quantized matrix. workers/kernels/transposed/reference.py says what it computes.
#pragma once

#include "../isa.h"

namespace moesaic::transposed {

// One head's rows of a matrix in the layout of `quantized.compact`. A vector may be read past the end of the sides.
struct Head {
  RowFormat format;
  int rows;
  const Word *levels, *sides;
  const int32_t* order;  // where each column belongs, or null
};

struct Leaves {
  // Writes the head's transpose as a plain packed matrix.
  void (*widen)(Dtype, const Head&, Word* panels);
};

}  // namespace moesaic::transposed
