#include "ops/work.h"

#include "core/packing.h"
#include "ops/call.h"

namespace tenon {
namespace {

double bytes_per_element(const Tensor& tensor) {
  if (tensor.packing == nullptr || tensor.numel() == 0) return size_of(tensor.dtype);
  return static_cast<double>(tensor.packing->bytes_read(tensor)) / tensor.numel();
}

/// A broadcast tensor spans fewer elements than it has.
int64_t distinct_elements(const Tensor& tensor) {
  if (tensor.packing != nullptr) return tensor.numel();
  return std::min(tensor.numel(), tensor.span_bytes() / size_of(tensor.dtype));
}

}  // namespace

Work least_work(const Call& call, const Contents& contents) {
  // A view keeps its tensor's number, which tells the call's own tensors from its parts' temporaries.
  Call numbered = call;
  std::vector<FieldInfo> fields;
  numbered.for_each_tensor([&](const FieldInfo& field, Tensor& tensor) {
    tensor.placeholder = static_cast<int>(fields.size());
    fields.push_back(field);
  });

  Work work;
  std::vector<Meter::Traffic> bytes(fields.size());
  for (const Call& part : call.is_fused() ? numbered.parts() : std::vector{numbered}) {
    Meter meter(contents);
    part.measure(meter);
    work.flops += meter.flops_;
    part.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
      if (tensor.placeholder == Tensor::kPlaced) return;
      const double size = bytes_per_element(tensor);
      const double all = distinct_elements(tensor);
      const Meter::Traffic whole{field.role != Role::kOutput ? all : 0, field.is_written() ? all : 0};
      const Meter::Traffic elements = meter.traffic_.try_emplace(&tensor, whole).first->second;
      Meter::Traffic& most = bytes[tensor.placeholder];
      if (fields[tensor.placeholder].role != Role::kOutput) most.read = std::max(most.read, elements.read * size);
      most.written = std::max(most.written, elements.written * size);
    });
  }
  if (call.is_fused()) {
    Meter meter(contents);
    numbered.measure(meter);
    for (const auto& [tensor, elements] : meter.traffic_) {
      bytes[tensor->placeholder].read = elements.read * bytes_per_element(*tensor);
    }
  }
  for (const Meter::Traffic& each : bytes) work.bytes += each.read + each.written;
  return work;
}

}  // namespace tenon
