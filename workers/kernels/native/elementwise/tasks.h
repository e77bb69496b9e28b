// The small operations on one token. workers/kernels/elementwise/reference.py says what they compute.
#pragma once

#include "../isa.h"

namespace moesaic::elementwise {

struct Leaves {
  void (*to_row)(Dtype, const float* values, int width, void* row);
  void (*gate_row)(Dtype, const void* row, const float* gates, int width, void* out);
  void (*soft_cap)(float* values, int count, float cap);
};

}  // namespace moesaic::elementwise
