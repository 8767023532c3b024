#pragma once

#include "core/device.h"

namespace tenon {

/// The machine's memory, or the container's if that is less.
MemoryInfo host_memory();

/// TENON_NUM_THREADS if set, else the cores that affinity and the container's quota allow.
int host_threads();

}  // namespace tenon
