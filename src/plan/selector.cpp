#include "plan/selector.h"

#include "core/packing.h"
#include "plan/reference_provider.h"

namespace tenon {

Refusal refusal_of(const Provider& provider, const Call& call) {
  Refusal refusal;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (tensor.packing != nullptr && tensor.packing != provider.packing) {
      refusal = text("cannot read {} packed as {}", field.name, tensor.packing->name());
    }
  });
  return refusal ? refusal : provider.supports(call);
}

const Provider* Selector::choose(const Call& call) {
  const std::string_view device = call.device().name();
  std::vector<std::string> reasons;
  for (const Provider& provider : registry_->providers()) {
    if (provider.op != call.name() || provider.device != device) continue;
    const Refusal refusal =
        policy_.deterministic && !provider.batch_invariant ? "not batch-invariant" : refusal_of(provider, call);
    if (!refusal) return &provider;
    reasons.push_back(text("{}/{}: {}", provider.name, provider.kernel, *refusal));
  }
  if (call.is_fused()) return nullptr;

  const std::string why = reasons.empty() ? "there is none" : joined(reasons, "; ");
  require(!policy_.strict, "{}: no provider on {} supports this call ({}), and strict forbids the reference",
          call.name(), device, why);
  if (policy_.warn && warned_ops_.insert(call.name()).second) {
    policy_.warn(text("{}: no provider on {} supports this call ({}), so the slow reference runs it on the host",
                      call.name(), device, why));
  }
  return &reference_provider();
}

}  // namespace tenon
