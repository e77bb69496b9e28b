#include "../avx512.h"
#include "without_vnni.h"

#include "products.h"

const moesaic::integer::Leaves moesaic_integer_avx512 = moesaic::integer::kVectorLeaves;
