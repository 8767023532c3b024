#pragma once

#include <set>

#include "selection/selection.h"

namespace tenon {

struct Policy {
  /// Refuse to fall back to the reference, and to copy a GPU's tensors to the host.
  bool strict = false;
  /// Pass over providers that are not batch-invariant.
  bool deterministic = false;
  Warn warn;
  Selection selection;
};

/// Why `provider` cannot run `call`, which is of its operator and on its device.
Refusal refusal_of(const Provider& provider, const Call& call);

struct Choice {
  const Provider* provider = nullptr;  ///< Null means that a fused call must be decomposed.
  std::string reason;
};

/// Decides which provider runs a call.
class Selector {
 public:
  Selector(const Registry& registry, Policy policy) : registry_(&registry), policy_(std::move(policy)) {}

  /// The first allowed provider that supports the call: the preferred slot's, then by slot.
  Choice choose(const Call& call);

  /// The KV page size that suits every provider which the selection allows.
  int64_t page_multiple() const;
  /// Whether the selection leaves only Tenon's own kernels for the call's operator. Those of them that are
  /// batch-invariant agree to the bit, which no other provider promises.
  bool allows_only_native(const Call& call) const;
  /// Whether the selection names a provider that `deterministic` would refuse, for any operator.
  bool names_variable_provider() const;
  bool is_deterministic() const { return policy_.deterministic; }
  void make_deterministic() { policy_.deterministic = true; }

 private:
  std::vector<const Provider*> candidates(const Call& call, const Selection::Rule* rule) const;
  Refusal refusal(const Provider& provider, const Call& call) const;
  Choice fall_back(const Call& call, const std::string& refusals);

  const Registry* registry_;
  Policy policy_;
  std::set<std::string_view> warned_ops_;
};

}  // namespace tenon
