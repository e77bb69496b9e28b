#include "avx2.h"

#include "leaves.h"

const moesaic::Isa moesaic_avx2 = moesaic::kLeaves;
