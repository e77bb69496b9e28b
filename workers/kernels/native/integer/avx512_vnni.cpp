#include "../avx512.h"
#include "with_vnni.h"

#include "products.h"

const moesaic::integer::Leaves moesaic_integer_avx512_vnni = moesaic::integer::kVectorLeaves;
