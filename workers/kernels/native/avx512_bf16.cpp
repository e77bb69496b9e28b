// x86 with AVX-512 and its bfloat16 dot product: 32 registers of 16 floats, so a tile is 6 x 4.
#include <immintrin.h>

#include "isa.h"

#define MOESAIC_PAIR_DOT

namespace moesaic {
namespace {

constexpr int kLanes = 16, kPanelVectors = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Pairs = Word __attribute__((vector_size(4 * kLanes)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

// In each lane, adds the products of two pairs of bfloat16s to the sum.
inline Floats pair_dot(Pairs a, Pairs b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

}  // namespace
}  // namespace moesaic

#include "leaves.h"

const moesaic::Isa moesaic_avx512_bf16 = moesaic::kLeaves;
