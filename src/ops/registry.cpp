#include "ops/registry.h"

namespace tenon {

void Registry::add(Provider provider) {
  const auto later =
      std::ranges::find_if(providers_, [&](const Provider& other) { return other.slot > provider.slot; });
  providers_.insert(later, std::move(provider));
}

Device* Registry::find_device(std::string_view name) const {
  const auto found = std::ranges::find(devices_, name, &Device::name);
  return found == devices_.end() ? nullptr : *found;
}

}  // namespace tenon
