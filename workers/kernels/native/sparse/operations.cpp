#include "../binding.h"
#include "tasks.h"

namespace moesaic::sparse {

void bind(nb::module_ module) {}

}  // namespace moesaic::sparse
