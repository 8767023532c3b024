#pragma once

#include <cstdio>

#include "core/check.h"

namespace tenon {

/// The user's handler of warnings, or if there is none, one that writes to standard error.
inline Warn warning_handler(const Warn& given) {
  if (given) return given;
  return [](const std::string& message) { std::fputs(text("tenon: warning: {}\n", message).c_str(), stderr); };
}

}  // namespace tenon
