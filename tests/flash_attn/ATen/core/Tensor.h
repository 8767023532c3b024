#pragma once

#include <string>

namespace at {

/// Has the real class's name, which is all that a symbol holds, and remembers which argument it is.
struct Tensor {
  std::string name;
};

}  // namespace at
