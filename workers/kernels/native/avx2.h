// x86 with AVX2 and FMA: 16 registers of 8 floats. A 6 x 2 tile leaves four for operands.
#pragma once

#include "isa.h"

#define MOESAIC_SHORT_DOT

namespace moesaic {
namespace {

constexpr int kLanes = 8, kPanelVectors = 2;
using Floats = float __attribute__((vector_size(4 * kLanes)));

// Given the intrinsic, GCC moves sums between registers and then spills them. This keeps each where it is.
inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

// In each lane, adds the products of two pairs of int16s to an int32. It runs at twice the rate of floats.
inline Floats short_dot(Floats a, Floats b, Floats sum) {
  Floats products;
  asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

}  // namespace
}  // namespace moesaic
