#pragma once

#include "foreign_tensors.h"
#include "tenon/engine.h"

namespace tenon {

/// Python's pairs of a name and a tensor, as Engine::update_weights takes them. The pairs must outlive it.
class NewWeights {
 public:
  /// A tensor supports DLPack, or is what `host_copy` gave. Waits until its library has written it.
  NewWeights(const nb::list& pairs, std::string_view engine_device);

  std::span<const NewWeight> list() const { return weights_; }

 private:
  std::vector<NewWeight> weights_;
  std::vector<ForeignTensors> borrowed_;
  std::vector<Buffer> copies_;
};

/// Waits for the current stream of the tensor's library, and returns the tensor's address.
uintptr_t await_tensor(const std::string& name, nb::handle tensor);
/// A tensor in a form that can be pickled: its bytes, its dtype and its shape.
nb::tuple host_copy(const std::string& name, nb::handle tensor);

}  // namespace tenon
