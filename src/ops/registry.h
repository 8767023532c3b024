#pragma once

#include <list>

#include "ops/provider.h"

namespace tenon {

/// The devices and providers that the loaded modules offer.
class Registry {
 public:
  void add(Device& device) { devices_.push_back(&device); }
  void add(Provider provider);

  void remove_if(const std::function<bool(const Provider&)>& is_unwanted) { providers_.remove_if(is_unwanted); }

  /// Kernels for one operator are tried in the order in which they were added.
  template <class... Kernels>
  void add_native(std::string_view device) {
    (add(native_provider<Kernels>(device)), ...);
  }

  /// Null if no module has registered it.
  Device* find_device(std::string_view name) const;
  /// By slot, then in order of registration. Their addresses do not change.
  const std::list<Provider>& providers() const { return providers_; }

 private:
  std::vector<Device*> devices_;
  std::list<Provider> providers_;
};

}  // namespace tenon

/// The one entry point of a module. Throws InvalidInput if the module cannot work on this machine.
extern "C" __attribute__((visibility("default"))) void tenon_register(tenon::Registry& registry);
