#include "core/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <vector>

#include "core/check.h"
#include "core/integer.h"

namespace tenon {
namespace {

constexpr int kMaxThreads = 1024;

/// The number after the word `key` in a file, or its first word if `key` is empty. Nothing for "max".
std::optional<int64_t> read_number(const std::filesystem::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The folders of this process's control group and of its ancestors, in either version of the interface.
/// Inside a container, only the outermost may exist.
std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root, const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, group)) {
    if (!controllers.empty() && text(",{},", controllers).find(text(",{},", controller)) == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const auto& part : std::filesystem::path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

std::optional<int64_t> core_quota(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    quota = read_number(group / "cpu.cfs_quota_us").value_or(0);
    period = read_number(group / "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? std::optional(ceil_div(quota, period)) : std::nullopt;
}

}  // namespace

MemoryInfo host_memory(const std::filesystem::path& root) {
  MemoryInfo memory{};
  memory.total_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  memory.available_bytes =
      read_number(root / "proc/meminfo", "MemAvailable:").value_or(memory.total_bytes / 1024) * 1024;
  for (const std::filesystem::path& group : control_groups(root, "memory")) {
    for (const auto& [limit_file, used_key] :
         {std::pair("memory.max", "anon"), {"memory.limit_in_bytes", "total_rss"}}) {
      const std::optional<int64_t> limit = read_number(group / limit_file);
      if (!limit) continue;
      // The group's page cache is given back on demand, so only anonymous memory counts as used.
      const int64_t used = read_number(group / "memory.stat", used_key).value_or(0);
      memory.total_bytes = std::min(memory.total_bytes, *limit);
      memory.available_bytes = std::min(memory.available_bytes, *limit - used);
    }
  }
  return memory;
}

int host_threads(const std::filesystem::path& root) {
  if (const char* setting = std::getenv("TENON_NUM_THREADS")) {
    const std::string_view digits = setting;
    int count = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), count).ptr;
    require(end == digits.end() && count >= 1 && count <= kMaxThreads,
            "TENON_NUM_THREADS must be a whole number from 1 to {}, got '{}'", kMaxThreads, digits);
    return count;
  }
  cpu_set_t allowed;
  const bool has_mask = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  int64_t cores = has_mask ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  for (const std::filesystem::path& group : control_groups(root, "cpu"))
    cores = std::min(cores, core_quota(group).value_or(cores));
  return static_cast<int>(cores);
}

}  // namespace tenon
