#include "core/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "core/check.h"
#include "core/integer.h"

namespace tenon {
namespace {

constexpr int kMaxThreads = 1024;

/// The number after the word `key` in a file, or its first word if `key` is empty. Nothing for "max".
std::optional<int64_t> read_number(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

MemoryInfo host_memory() {
  MemoryInfo memory{};
  memory.total_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  memory.available_bytes = read_number("/proc/meminfo", "MemAvailable:").value_or(memory.total_bytes / 1024) * 1024;
  if (const auto limit = read_number("/sys/fs/cgroup/memory.max")) {
    // The container's page cache is given back on demand, so only anonymous memory counts as used.
    const int64_t used = read_number("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
    memory.total_bytes = std::min(memory.total_bytes, *limit);
    memory.available_bytes = std::min(memory.available_bytes, *limit - used);
  }
  return memory;
}

int host_threads() {
  if (const char* setting = std::getenv("TENON_NUM_THREADS")) {
    const std::string_view digits = setting;
    int count = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), count).ptr;
    require(end == digits.end() && count >= 1 && count <= kMaxThreads,
            "TENON_NUM_THREADS must be a whole number from 1 to {}, got '{}'", kMaxThreads, digits);
    return count;
  }
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMaxThreads;
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) cores = std::min(cores, ceil_div(quota, period));
  return static_cast<int>(cores);
}

}  // namespace tenon
