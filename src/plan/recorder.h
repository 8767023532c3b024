#pragma once

#include "plan/arena.h"
#include "selection/selector.h"

namespace tenon {

/// Checks calls, gives each a provider and writes them down. Nothing runs, and the tensors that it lends are
/// placeholders with no memory behind them.
class Recorder final : public CallSink {
 public:
  struct Step {
    Call call;
    const Provider* provider;
    std::optional<int> layer;
    std::string reason;  ///< Why it has that provider.
    bool may_run_beside_previous = false;
  };

  struct Placeholder {
    int64_t bytes;
    std::optional<std::vector<std::byte>> constant;
  };

  Recorder(Device& device, Selector& selector) : device_(&device), selector_(&selector) {}

  void call(Call call) override;
  Tensor temporary(DType dtype, const Dims& shape) override;
  Tensor constant(DType dtype, const Dims& shape, const void* host_data) override;
  void set_layer(std::optional<int> layer) override { layer_ = layer; }

  /// For each placeholder, the packed form that every provider that reads it accepts. Null means row-major.
  std::vector<const Packing*> agreed_packings() const;
  /// For each placeholder, the steps that use it. Empty for a constant.
  std::vector<Lifetime> lifetimes() const;

  Device& device() const { return *device_; }
  const std::vector<Step>& steps() const { return steps_; }
  const std::vector<Placeholder>& placeholders() const { return placeholders_; }

 private:
  Device* device_;
  Selector* selector_;
  std::optional<int> layer_;
  std::vector<Step> steps_;
  std::vector<Placeholder> placeholders_;
};

}  // namespace tenon
