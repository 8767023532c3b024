#pragma once

#include "bindings.h"
#include "ops/call.h"

namespace tenon {

/// A call's arguments by name, as Python objects. Its tensors are tenon.Tensors, which lose their memory when it goes.
class LentArguments {
 public:
  LentArguments(const Call& call, bool has_memory);
  LentArguments(const LentArguments&) = delete;
  LentArguments& operator=(const LentArguments&) = delete;
  ~LentArguments();

  nb::dict by_name;

 private:
  nb::object to_python(const Argument& argument, bool has_memory);

  std::vector<nb::object> tensors_;
};

}  // namespace tenon
