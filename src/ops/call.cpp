#include "ops/call.h"

#include "core/device.h"

namespace tenon {
namespace {

class CollectingSink final : public CallSink {
 public:
  explicit CollectingSink(Device& device) : device_(&device) {}
  void call(Call call) override { call.is_fused() ? call.decompose(*this) : calls.push_back(std::move(call)); }
  Tensor temporary(DType dtype, const Dims& shape) override {
    return Tensor::contiguous(*device_, nullptr, dtype, shape);
  }
  Tensor constant(DType dtype, const Dims& shape, const void* /*host_data*/) override {
    return temporary(dtype, shape);
  }

  std::vector<Call> calls;

 private:
  Device* device_;
};

}  // namespace

void Call::for_each_tensor(const std::function<void(const FieldInfo&, Tensor&)>& visitor) {
  methods_->visit(args_, [&](const FieldInfo& field, const Argument& argument) {
    if (argument.kind == Argument::Kind::kTensor) visitor(field, const_cast<Tensor&>(*argument.tensor));
  });
}

void Call::for_each_tensor(const std::function<void(const FieldInfo&, const Tensor&)>& visitor) const {
  methods_->visit(args_, [&](const FieldInfo& field, const Argument& argument) {
    if (argument.kind == Argument::Kind::kTensor) visitor(field, *argument.tensor);
  });
}

Device& Call::device() const {
  Device* first = nullptr;
  for_each_tensor([&](const FieldInfo&, const Tensor& tensor) {
    if (first == nullptr) first = tensor.device;
  });
  if (first == nullptr) refuse("no tensor was given");
  return *first;
}

std::vector<Call> Call::parts() const {
  CollectingSink sink(device());
  decompose(sink);
  return std::move(sink.calls);
}

void Call::check() const {
  try {
    const Device& shared = device();
    methods_->visit(args_, [&](const FieldInfo& field, const Argument& argument) {
      if (argument.tensor == nullptr) return;
      const Tensor& tensor = *argument.tensor;
      require(tensor || field.optional, "{} is required", field.name);
      if (!tensor) return;
      require(tensor.device == &shared, "{} is on {}, but the first tensor is on {}", field.name, tensor.device->name(),
              shared.name());
      require(tensor.packing == nullptr || field.role == Role::kWeight, "{} cannot be packed", field.name);
      for (int axis = 0; axis < tensor.rank(); ++axis) {
        require(!field.is_written() || tensor.shape[axis] <= 1 || tensor.strides[axis] != 0 || tensor.numel() == 0,
                "{} is written, so it cannot be broadcast; got strides {}", field.name, tensor.strides);
      }
    });
    methods_->check(args_);
    for (const Call& part : parts()) part.check();
  } catch (const InvalidInput& error) {
    refuse("{}: {}", name(), error.what());
  }
}

}  // namespace tenon
