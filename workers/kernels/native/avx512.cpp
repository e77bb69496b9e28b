#include "avx512.h"

#include "leaves.h"

const moesaic::Isa moesaic_avx512 = moesaic::kLeaves;
