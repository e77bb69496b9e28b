#include "../avx2.h"
#include "with_vnni.h"

#include "products.h"

const moesaic::integer::Leaves moesaic_integer_avx2_vnni = moesaic::integer::kVectorLeaves;
