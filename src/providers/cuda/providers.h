#pragma once

#include "ops/registry.h"
#include "providers/cuda/vendor.h"

namespace tenon::cuda {

/// Calls add_<stem>(Registry&) of each file of the portable tier that src/operators.cmake lists.
void add_listed_kernels(Registry& registry);

}  // namespace tenon::cuda
