#include "../avx2.h"
#include "without_vnni.h"

#include "products.h"

const moesaic::integer::Leaves moesaic_integer_avx2 = moesaic::integer::kVectorLeaves;
