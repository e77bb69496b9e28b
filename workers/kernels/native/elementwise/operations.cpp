#include "../binding.h"
#include "tasks.h"

namespace moesaic::elementwise {

void bind(nb::module_ module) {}

}  // namespace moesaic::elementwise
