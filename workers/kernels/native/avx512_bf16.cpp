#include "avx512_bf16.h"

#include "leaves.h"

const moesaic::Isa moesaic_avx512_bf16 = moesaic::kLeaves;
