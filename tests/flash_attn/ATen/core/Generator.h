#pragma once

namespace at {

struct Generator {
  ~Generator() {}  // Like the real one, it is passed in memory.
};

}  // namespace at
