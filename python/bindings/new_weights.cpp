#include "new_weights.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/foreign_memory.h"

namespace tenon {
namespace {

using HostCopy = std::tuple<nb::bytes, uint8_t, std::vector<int64_t>>;

Tensor borrow_written(ForeignTensors& owner, const std::string& name, nb::handle object) {
  const std::string label = text("update_weights: {}", name);
  const Tensor tensor = owner.borrow(object, {.name = label});
  owner.device().borrow_stream(owner.current_stream())->synchronize();
  return tensor;
}

std::vector<int64_t> listed(const Dims& dims) { return {dims.begin(), dims.end()}; }

}  // namespace

NewWeights::NewWeights(const nb::list& pairs, std::string_view engine_device) {
  for (const nb::handle pair : pairs) {
    NewWeight& weight = weights_.emplace_back(NewWeight{nb::cast<std::string>(pair[0])});
    if (nb::isinstance<nb::tuple>(pair[1])) {
      const auto [bytes, dtype, shape] = nb::cast<HostCopy>(pair[1]);
      weight.values = {bytes.data(), static_cast<DType>(dtype), shape};
      continue;
    }
    const Tensor tensor = borrow_written(borrowed_.emplace_back(), weight.name, pair[1]);
    if (tensor.device == &host_device() || tensor.device->name() == engine_device) {
      weight.values = {tensor.data(), tensor.dtype, listed(tensor.shape), listed(tensor.strides)};
      weight.is_on_host = tensor.device == &host_device();
    } else {
      weight.values = {copies_.emplace_back(row_major_on_host(tensor)).data(), tensor.dtype, listed(tensor.shape)};
    }
  }
}

uintptr_t await_tensor(const std::string& name, nb::handle tensor) {
  ForeignTensors owner;
  return reinterpret_cast<uintptr_t>(borrow_written(owner, name, tensor).data());
}

nb::tuple host_copy(const std::string& name, nb::handle tensor) {
  ForeignTensors owner;
  const Tensor values = borrow_written(owner, name, tensor);
  const nb::bytes bytes(row_major_on_host(values).data(), values.numel() * size_of(values.dtype));
  return nb::make_tuple(bytes, static_cast<uint8_t>(values.dtype), listed(values.shape));
}

}  // namespace tenon
