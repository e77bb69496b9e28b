#pragma once

#include "../isa.h"

namespace moesaic::elementwise {

struct Leaves {};

}  // namespace moesaic::elementwise
