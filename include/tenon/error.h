#pragma once

#include <stdexcept>

namespace tenon {

/// Base of everything that Tenon throws. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's arguments or files cannot be used. Python sees a ValueError.
class InvalidInput : public Error {
 public:
  using Error::Error;
};

}  // namespace tenon
