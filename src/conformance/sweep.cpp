#include "conformance/sweep.h"

#include <fnmatch.h>

#include "conformance/describe.h"
#include "conformance/trial.h"

namespace tenon::conformance {
namespace {

constexpr std::array kDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr std::array<std::string_view, 3> kSpacingNames = {"dense", "padded", "misaligned"};

template <class Value>
bool admits(const std::vector<Value>& allowed, Value value) {
  return allowed.empty() || std::ranges::count(allowed, value) > 0;
}

struct Outline {
  explicit Outline(const Call& call) : op(call.name()) {
    call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
      if (size < 0 && is_float(tensor.dtype) && tensor.rank() > 0) size = tensor.shape[-1];
      elements += tensor.numel();
      has_weight |= field.role == Role::kWeight;
    });
  }

  std::string_view op;
  int64_t size = -1;
  int64_t elements = 0;
  bool has_weight = false;
};

class Sweep {
 public:
  Sweep(const Registry& registry, Device& device) : device_(&device), stream_(device.create_stream()) {
    for (const Provider& provider : registry.providers()) {
      providers_.push_back(&provider);
      report.tallies.push_back({provider.op, provider.name, provider.slot, provider.kernel});
    }
  }

  std::span<const Provider* const> providers() const { return providers_; }
  bool has_provider_of(std::string_view op) const { return std::ranges::count(providers_, op, &Provider::op) > 0; }

  void run(Trial& trial, const Outline& outline, const std::string& label) {
    bool taken = false;
    for (size_t i = 0; i < providers_.size(); ++i) {
      if (providers_[i]->op != outline.op) continue;
      Trial::Outcome outcome = trial.run(*providers_[i], *device_, *stream_, /*pack_weights=*/false);
      if (outline.has_weight && !outcome.fault) {
        const Trial::Outcome in_a_model = trial.run(*providers_[i], *device_, *stream_, /*pack_weights=*/true);
        if (!in_a_model.refusal) outcome = in_a_model;
      }
      Tally& tally = report.tallies[i];
      taken |= !outcome.refusal;
      if (outcome.fault) {
        tally.failures.push_back({label, outline.elements, *outcome.fault, describe_arguments(trial.call())});
      } else if (!outcome.refusal) {
        ++tally.passed;
      } else if (tally.declined++ == 0) {
        tally.first_refusal = *outcome.refusal;
      }
    }
    if (!taken && !trial.call().is_fused()) report.untaken.push_back(label);
  }

  Report report;

 private:
  Device* device_;
  std::unique_ptr<Stream> stream_;
  std::vector<const Provider*> providers_;
};

}  // namespace

Report sweep(const Registry& registry, Device& device, const Filter& filter,
             const std::function<void(const std::string& label)>& on_case) {
  Sweep state(registry, device);
  for (const Case& test_case : all_cases()) {
    const Outline outline(Trial(test_case, DType::kFloat32, Spacing::kDense).call());
    if (!state.has_provider_of(outline.op) || !admits(filter.sizes, outline.size)) continue;
    if (outline.elements > filter.most_elements) continue;
    for (const DType dtype : kDTypes) {
      for (size_t spacing = 0; spacing < kSpacingNames.size() && admits(filter.dtypes, dtype); ++spacing) {
        const std::string label = text("{} ({}), {}, {}", outline.op, test_case.name, dtype, kSpacingNames[spacing]);
        const std::string& wanted = filter.cases;
        if (!wanted.empty() && wanted != label && fnmatch(wanted.c_str(), label.c_str(), 0) != 0) continue;
        if (on_case) on_case(label);
        Trial trial(test_case, dtype, static_cast<Spacing>(spacing), state.providers());
        try {
          state.run(trial, outline, label);
        } catch (const Error& error) {
          throw Error(text("the device failed in the case '{}': {}", label, error.what()));
        }
      }
    }
  }
  for (Tally& tally : state.report.tallies) std::ranges::stable_sort(tally.failures, {}, &Failure::elements);
  return state.report;
}

}  // namespace tenon::conformance
