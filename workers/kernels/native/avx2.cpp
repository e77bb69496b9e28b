// x86 with AVX2 and FMA: 16 registers of 8 floats. A 6 x 2 tile leaves four for operands.
#include <immintrin.h>

#include "isa.h"

namespace moesaic {
namespace {

constexpr int kLanes = 8, kPanelVectors = 2;
using Floats = float __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

}  // namespace
}  // namespace moesaic

#include "leaves.h"

const moesaic::Isa moesaic_avx2 = moesaic::kLeaves;
