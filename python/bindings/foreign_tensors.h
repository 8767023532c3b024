#pragma once

#include <dlpack/dlpack.h>

#include "bindings.h"
#include "core/device.h"
#include "ops/operator.h"

namespace tenon {

/// A tensor as an object that supports DLPack, without a copy. `owner`, unless it is None, lives as long as that does.
nb::object as_array(const Tensor& tensor, nb::handle owner);

/// The Python tensors of one call, seen through DLPack without a copy.
class ForeignTensors {
 public:
  /// Valid while this object lives.
  Tensor borrow(nb::handle object, const FieldInfo& field);

  /// A new tensor on the device of the first that was borrowed, made by its library if that has an allocator.
  std::pair<nb::object, Tensor> create(DType dtype, const Dims& shape) const;

  Device& device() const;
  /// The current stream of the first tensor's library, or the default stream if it cannot say.
  void* current_stream() const;

 private:
  Tensor adopt(const DLTensor& tensor);

  Device* device_ = nullptr;
  DLDevice location_{kDLCPU, 0};
  const DLPackExchangeAPI* api_ = nullptr;
  std::vector<nb::object> capsules_;
};

}  // namespace tenon
