#include "plan/recorder.h"

#include "ops/lora_shrink.h"

namespace tenon {
namespace {

// Any two parts of one buffer count as the same memory.
bool conflict(const Call& first, const Call& second) {
  bool found = false;
  first.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    second.for_each_tensor([&](const FieldInfo& other_field, const Tensor& other) {
      const bool shares = tensor.placeholder == other.placeholder && tensor.base == other.base;
      found |= shares && (field.is_written() || other_field.is_written());
    });
  });
  return found;
}

// A branch in a graph has a cost of its own. It pays for lora_shrink, which the product of the same input then hides.
bool may_run_beside(const Recorder::Step& previous, const Call& call) {
  return call.name() == ops::LoraShrink::kName && !previous.may_run_beside_previous && !conflict(previous.call, call);
}

}  // namespace

void Recorder::call(Call call) {
  call.check();
  if (Choice choice = selector_->choose(call); choice.provider != nullptr) {
    const bool is_beside = !steps_.empty() && may_run_beside(steps_.back(), call);
    steps_.push_back({std::move(call), choice.provider, layer_, std::move(choice.reason), is_beside});
  } else {
    call.decompose(*this);
  }
}

Tensor Recorder::temporary(DType dtype, const Dims& shape) {
  Tensor tensor = Tensor::contiguous(*device_, nullptr, dtype, shape);
  tensor.placeholder = static_cast<int>(placeholders_.size());
  placeholders_.push_back({tensor.bytes(), {}});
  return tensor;
}

Tensor Recorder::constant(DType dtype, const Dims& shape, const void* host_data) {
  Tensor tensor = temporary(dtype, shape);
  tensor.immutable = true;
  const auto* bytes = static_cast<const std::byte*>(host_data);
  placeholders_.back().constant.emplace(bytes, bytes + tensor.bytes());
  return tensor;
}

std::vector<const Packing*> Recorder::agreed_packings() const {
  std::vector<const Packing*> packings(placeholders_.size());
  std::vector<bool> seen(placeholders_.size());
  for (const Step& step : steps_) {
    if (step.provider->slot == kReferenceSlot) continue;  // It unpacks any form.
    step.call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
      const int id = tensor.placeholder;
      if (id == Tensor::kPlaced) return;
      const bool whole = tensor.bytes() == placeholders_[id].bytes;
      const Packing* wish = field.role == Role::kWeight && whole ? step.provider->packing : nullptr;
      packings[id] = !seen[id] || packings[id] == wish ? wish : nullptr;
      seen[id] = true;
    });
  }
  return packings;
}

std::vector<Lifetime> Recorder::lifetimes() const {
  std::vector<Lifetime> lifetimes(placeholders_.size());
  for (int step = 0; step < std::ssize(steps_); ++step) {
    const int start = steps_[step].may_run_beside_previous ? step - 1 : step;
    steps_[step].call.for_each_tensor([&](const FieldInfo&, const Tensor& tensor) {
      const int id = tensor.placeholder;
      if (id == Tensor::kPlaced || placeholders_[id].constant) return;
      if (lifetimes[id].last < 0) lifetimes[id] = {placeholders_[id].bytes, start};
      lifetimes[id].last = step;
    });
  }
  return lifetimes;
}

}  // namespace tenon
