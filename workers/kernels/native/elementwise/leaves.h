#pragma once

#include "../simd.h"
#include "tasks.h"

namespace moesaic::elementwise {
namespace {

constexpr Leaves kLeaves = {};

}  // namespace
}  // namespace moesaic::elementwise
