#pragma once

#include <fmt/core.h>

#include <functional>
#include <string>

#include "tenon/error.h"

namespace tenon {

/// Out of line, so that fmt's formatter is compiled once.
std::string format_text(fmt::string_view pattern, fmt::format_args args);

template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return format_text(pattern, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... args) {
  throw InvalidInput(format_text(pattern, fmt::make_format_args(args...)));
}

/// Throws InvalidInput unless `condition` holds, in every build type.
template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> pattern, const Args&... args) {
  if (!condition) throw InvalidInput(format_text(pattern, fmt::make_format_args(args...)));
}

/// "a, b, c"
template <class Range>
std::string joined(const Range& items, std::string_view separator = ", ") {
  std::string result;
  bool first = true;
  for (const auto& item : items) {
    result += text("{}{}", first ? "" : separator, item);
    first = false;
  }
  return result;
}

/// "1.5 GiB"
std::string readable_bytes(double bytes);

using Warn = std::function<void(const std::string& message)>;

}  // namespace tenon
