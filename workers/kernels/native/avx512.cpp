// x86 with AVX-512 but no bfloat16 instructions: 32 registers of 16 floats, so a tile is 6 x 4.
#include "isa.h"

namespace moesaic {
namespace {

constexpr int kLanes = 16, kPanelVectors = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));

// As in avx2.cpp, this keeps each sum in its register.
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace moesaic

#include "leaves.h"

const moesaic::Isa moesaic_avx512 = moesaic::kLeaves;
