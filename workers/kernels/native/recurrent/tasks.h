#pragma once

#include "../isa.h"

namespace moesaic::recurrent {

struct Leaves {};

}  // namespace moesaic::recurrent
