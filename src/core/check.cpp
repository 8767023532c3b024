#include "core/check.h"

#include <fmt/format.h>

namespace tenon {

std::string format_text(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

std::string readable_bytes(double bytes) {
  for (const char* unit : {"bytes", "KiB", "MiB", "GiB"}) {
    if (bytes < 1024) return text("{:.4g} {}", bytes, unit);
    bytes /= 1024;
  }
  return text("{:.4g} TiB", bytes);
}

}  // namespace tenon
