#pragma once

#include "../simd.h"
#include "tasks.h"

namespace moesaic::recurrent {
namespace {

constexpr Leaves kLeaves = {};

}  // namespace
}  // namespace moesaic::recurrent
