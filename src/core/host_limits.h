#pragma once

#include <filesystem>

#include "core/device.h"

namespace tenon {

// `root` is where /proc and /sys are looked for.

/// The machine's memory, or that of the process's control groups if that is less.
MemoryInfo host_memory(const std::filesystem::path& root = "/");

/// TENON_NUM_THREADS if set, else the cores that affinity and the control groups' quotas allow.
int host_threads(const std::filesystem::path& root = "/");

}  // namespace tenon
