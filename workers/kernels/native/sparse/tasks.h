#pragma once

#include "../isa.h"

namespace moesaic::sparse {

struct Leaves {};

}  // namespace moesaic::sparse
