#include "selection/selector.h"

#include <numeric>

#include "core/packing.h"
#include "selection/reference_provider.h"

namespace tenon {
namespace {

// Native kernels that are not invariant are passed over, since others in their slot stand in for them.
bool is_named_and_variable(const Provider& provider, const Selection::Rule* rule) {
  return rule != nullptr && provider.slot != kNativeSlot && rule->names(provider.slot) && !provider.batch_invariant;
}

}  // namespace

Refusal refusal_of(const Provider& provider, const Call& call) {
  Refusal refusal;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (tensor.packing != nullptr && tensor.packing != provider.packing) {
      refusal = text("cannot read {} packed as {}", field.name, tensor.packing->name());
    }
    if (field.is_cache && tensor.dtype == DType::kFloat8E4M3 && !provider.takes_float8_cache) {
      refusal = "does not take a float8 cache";
    }
  });
  return refusal ? refusal : provider.supports(call);
}

std::vector<const Provider*> Selector::candidates(const Call& call, const Selection::Rule* rule) const {
  const std::string_view device = call.device().name();
  std::vector<const Provider*> found;
  for (const Provider& provider : registry_->providers()) {
    const bool allowed = rule != nullptr ? rule->allows(provider.slot) : provider.slot == kNativeSlot;
    if (allowed && provider.op == call.name() && provider.device == device) found.push_back(&provider);
  }
  if (rule == nullptr) return found;
  // Unless it is asked for by name, the reference is only a fallback.
  if (rule->names(kReferenceSlot)) found.push_back(&reference_provider());
  std::ranges::stable_partition(found, [&](const Provider* provider) { return provider->slot == rule->preferred; });
  return found;
}

int64_t Selector::page_multiple() const {
  constexpr int64_t kLargestPage = 1 << 16;
  int64_t multiple = 1;
  for (const Provider& provider : registry_->providers()) {
    const Selection::Rule* rule = policy_.selection.find(provider.op);
    if (rule == nullptr || !rule->allows(provider.slot)) continue;
    multiple = std::lcm(multiple, std::min(provider.page_multiple, kLargestPage + 1));
    require(multiple <= kLargestPage, "no page size up to {} suits {} and the other selected providers", kLargestPage,
            provider.name);
  }
  return multiple;
}

bool Selector::allows_only_native(const Call& call) const {
  return std::ranges::all_of(candidates(call, policy_.selection.find(call.name())),
                             [](const Provider* provider) { return provider->slot == kNativeSlot; });
}

bool Selector::names_variable_provider() const {
  return std::ranges::any_of(registry_->providers(), [&](const Provider& provider) {
    return is_named_and_variable(provider, policy_.selection.find(provider.op));
  });
}

Refusal Selector::refusal(const Provider& provider, const Call& call) const {
  if (policy_.deterministic && !provider.batch_invariant) return "is not batch-invariant";
  if (policy_.strict && provider.copies_to_host && &call.device() != &host_device()) {
    return "copies to the host, which strict forbids";
  }
  return provider.slot == kReferenceSlot ? Refusal() : refusal_of(provider, call);
}

Choice Selector::fall_back(const Call& call, const std::string& refusals) {
  const std::string problem = text("no provider on {} supports this call ({})", call.device().name(), refusals);
  require(!policy_.strict, "{}: {}, and strict forbids the reference", call.name(), problem);
  if (policy_.warn && warned_ops_.insert(call.name()).second) {
    policy_.warn(text("{}: {}, so the slow reference runs it on the host", call.name(), problem));
  }
  return {&reference_provider(), problem};
}

Choice Selector::choose(const Call& call) {
  for (const Call& part : call.parts()) {
    if (policy_.selection.find(part.name()) != nullptr) return {};
  }
  const Selection::Rule* rule = policy_.selection.find(call.name());
  std::vector<std::string> refusals;
  for (const Provider* provider : candidates(call, rule)) {
    if (policy_.deterministic && is_named_and_variable(*provider, rule)) {
      refuse("{}: {} selects the provider '{}', which is not batch-invariant, so deterministic forbids it", call.name(),
             rule->source, provider->name);
    }
    if (const Refusal refused = refusal(*provider, call)) {
      refusals.push_back(text("{}/{} {}", provider->name, provider->kernel, *refused));
      continue;
    }
    const char* ground =
        rule == nullptr ? "the default" : (rule->preferred == provider->slot ? "preferred" : "selected");
    refusals.insert(refusals.begin(), ground);
    return {provider, joined(refusals, "; ")};
  }
  if (call.is_fused()) return {};
  const std::string why = refusals.empty() ? "there is none" : joined(refusals, "; ");
  require(rule == nullptr || !rule->slots, "{}: no selected provider on {} supports this call: {}", call.name(),
          call.device().name(), why);
  return fall_back(call, why);
}

}  // namespace tenon
