#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "lent_arguments.h"
#include "verify/activations.h"
#include "verify/call_checker.h"

// What `tenon verify` asks of the core. Both runs keep the GIL, since they need no other thread.
namespace tenon {
namespace {

using namespace nb::literals;

nb::dict describe(const verify::Answer& answer) {
  const nb::dict result;
  result["token_ids"] = answer.token_ids;
  result["device"] = answer.device;
  result["dtype"] = answer.dtype;
  return result;
}

/// The kind of fault, the report, then the call's arguments as given, as the provider left them, and as the reference
/// did.
void report_fault(const verify::WrongCall& wrong, const nb::callable& on_fault) {
  nb::list parts;
  for (const Call& part : wrong.given->parts()) parts.append(part.name());
  const nb::object report = nb::builtins()["dict"](
      "op"_a = wrong.given->name(), "provider"_a = wrong.provider->name, "slot"_a = wrong.provider->slot,
      "kernel"_a = wrong.provider->kernel, "parts"_a = parts, "layer"_a = wrong.layer, "step"_a = wrong.step.index,
      "phase"_a = wrong.step.is_decode ? "decode" : "prefill", "tensor"_a = wrong.fault.tensor,
      "error"_a = wrong.fault.error, "allowed_error"_a = wrong.fault.allowed, "fault"_a = wrong.fault.description);
  constexpr std::array kKinds = {"element", "bias", "not_finite"};
  on_fault(kKinds.at(static_cast<size_t>(wrong.fault.kind)), report, LentArguments(*wrong.given, true).by_name,
           LentArguments(*wrong.got, true).by_name, LentArguments(*wrong.expected, true).by_name);
}

nb::dict check_calls(const EngineOptions& options, const std::vector<TokenId>& prompt, int64_t max_tokens,
                     const nb::callable& on_fault, const nb::callable& on_call) {
  verify::CallChecker checker([&](const verify::WrongCall& wrong) { report_fault(wrong, on_fault); },
                              [&] { on_call(); });
  const nb::dict result = describe(verify::run_observed(options, {prompt, max_tokens}, checker));
  nb::list tallies;
  for (const auto& [key, tally] : checker.tallies) {
    tallies.append(nb::make_tuple(key.first, key.second, tally.calls, tally.most_used));
  }
  result["tallies"] = tallies;
  return result;
}

nb::bytes bytes_of(const std::vector<float>& values) { return nb::bytes(values.data(), values.size() * sizeof(float)); }

nb::dict record_activations(const EngineOptions& options, const std::vector<TokenId>& prompt, int64_t max_tokens) {
  verify::Activations activations(std::ssize(prompt));
  const nb::dict result = describe(verify::run_observed(options, {prompt, max_tokens, true}, activations));
  nb::list layers;
  for (const std::vector<float>& layer : activations.layers) layers.append(bytes_of(layer));
  result["layers"] = layers;
  result["logits"] = bytes_of(activations.logits);
  const nb::dict experts;
  for (const auto& [layer, ids] : activations.experts) experts[nb::int_(layer)] = bytes_of(ids);
  result["experts"] = experts;
  result["are_finite"] = activations.are_finite;
  result["are_quantized"] = activations.are_quantized;
  result["providers"] = std::vector(activations.providers.begin(), activations.providers.end());
  return result;
}

}  // namespace

void bind_verification(nb::module_& module) {
  module.def("check_calls", &check_calls);
  module.def("record_activations", &record_activations);
}

}  // namespace tenon
