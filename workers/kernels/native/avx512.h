// x86 with AVX-512 but no bfloat16 instructions: 32 registers of 16 floats, so a tile is 6 x 4.
#pragma once

#include "isa.h"

#define MOESAIC_SHORT_DOT

namespace moesaic {
namespace {

constexpr int kLanes = 16, kPanelVectors = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));

// As in avx2.h, this keeps each sum in its register.
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline Floats short_dot(Floats a, Floats b, Floats sum) {
  Floats products;
  asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace moesaic
