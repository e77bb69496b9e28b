#pragma once

#include "../simd.h"
#include "tasks.h"

namespace moesaic::sparse {
namespace {

constexpr Leaves kLeaves = {};

}  // namespace
}  // namespace moesaic::sparse
