#include "runner/backend.h"

#include "loader/libraries.h"
#include "loader/modules.h"
#include "selection/build_selection.h"

namespace tenon {
namespace {

Policy make_policy(const EngineOptions& options, Registry& registry, const Device& device, const Warn& warn) {
  Policy policy{options.strict, options.deterministic.value_or(false), warn,
                user_selection(options.ops, options.ops_json)};
  policy.selection.fill_from(device_selection(device.name()));
  add_selected_providers(registry, device.name(), policy.selection);
  return policy;
}

}  // namespace

Backend::Backend(const EngineOptions& options, const Warn& warn)
    : device(&open_device(registry, options.device, warn)),
      kernels(device->create_stream()),
      copies(device->create_stream()),
      selector(registry, make_policy(options, registry, *device, warn)) {}

Buffer Backend::place(Tensor& tensor) const {
  Buffer buffer = device->allocate(tensor.bytes());
  tensor.base = buffer.data();
  return buffer;
}

}  // namespace tenon
