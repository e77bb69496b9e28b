// Any processor: vectors of 4 floats, which the compiler maps to SSE2, NEON or scalar code.
#pragma once

#include "isa.h"

namespace moesaic {
namespace {

constexpr int kLanes = 4, kPanelVectors = 2;
using Floats = float __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

}  // namespace
}  // namespace moesaic
