#include "../binding.h"
#include "tasks.h"

namespace moesaic::recurrent {

void bind(nb::module_ module) {}

}  // namespace moesaic::recurrent
