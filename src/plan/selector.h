#pragma once

#include <set>

#include "ops/registry.h"

namespace tenon {

struct Policy {
  /// Refuse a call that only the reference could run.
  bool strict = false;
  /// Pass over providers that are not batch-invariant.
  bool deterministic = false;
  Warn warn;
};

/// Why `provider` cannot run `call`, which is of its operator and on its device.
Refusal refusal_of(const Provider& provider, const Call& call);

/// Decides which provider runs a call.
class Selector {
 public:
  Selector(const Registry& registry, Policy policy) : registry_(&registry), policy_(std::move(policy)) {}

  /// The first provider that supports the call, else the reference. Null means that a fused call must be decomposed.
  const Provider* choose(const Call& call);

 private:
  const Registry* registry_;
  Policy policy_;
  std::set<std::string_view> warned_ops_;
};

}  // namespace tenon
