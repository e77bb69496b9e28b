#include "portable.h"

#include "leaves.h"

const moesaic::Isa moesaic_portable = moesaic::kLeaves;
