#include <fnmatch.h>

#include <map>

#include "conformance/sweep.h"
#include "ops/silu_and_mul.h"
#include "plan/reference_provider.h"
#include "support.h"

namespace tenon::conformance {
namespace {

class Conformance : public DeviceTest {
 protected:
  /// Says whether any provider took the call.
  bool run_providers(Trial& trial, const std::string& label) {
    bool supported = false;
    for (const Provider& provider : registry.providers()) {
      if (provider.op != trial.call().name()) continue;
      for (const bool as_model_weight : {false, true}) {
        if (as_model_weight && !has_weight(trial.call())) continue;
        const Trial::Outcome outcome = trial.run(provider, *device, *stream, as_model_weight);
        EXPECT_FALSE(outcome.fault) << label << " on " << provider.kernel << ": " << outcome.fault.value_or("");
        runs[&provider] += outcome.supported ? 1 : 0;
        supported |= outcome.supported;
      }
    }
    return supported;
  }

  static bool has_weight(const Call& call) {
    bool found = false;
    call.for_each_tensor([&](const FieldInfo& field, const Tensor&) { found |= field.role == Role::kWeight; });
    return found;
  }

  std::map<const Provider*, int> runs;
};

TEST_P(Conformance, EveryProviderMatchesTheReference) {
  const char* only = std::getenv("TENON_SWEEP");
  for (const std::vector<Case>& cases :
       {dense_cases(), attention_cases(), expert_cases(), gemm_cases(), sampling_cases()}) {
    for (const Case& test_case : cases) {
      for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
        for (const Spacing spacing : {Spacing::kDense, Spacing::kPadded, Spacing::kMisaligned}) {
          Trial trial(test_case, dtype, spacing);
          const std::string label =
              text("{} ({}), {}, spacing {}", trial.call().name(), test_case.name, dtype, static_cast<int>(spacing));
          if (only != nullptr && fnmatch(only, label.c_str(), 0) != 0) continue;
          EXPECT_TRUE(run_providers(trial, label) || trial.call().is_fused()) << "no provider takes " << label;
        }
      }
    }
  }
  EXPECT_FALSE(runs.empty());
  if (only != nullptr) return;
  for (const Provider& provider : registry.providers()) {
    EXPECT_GT(runs[&provider], 0) << "no case reaches " << provider.op << " on " << provider.kernel;
  }
}

TEST_P(Conformance, TheReferenceRunsOnTheDevicesTensors) {
  for (const Case& test_case : dense_cases()) {
    Trial trial(test_case, DType::kBFloat16, Spacing::kPadded);
    if (trial.call().is_fused()) continue;
    const Trial::Outcome outcome = trial.run(reference_provider(), *device, *stream, false);
    EXPECT_TRUE(outcome.supported && !outcome.fault) << trial.call().name() << ": " << outcome.fault.value_or("");
  }
}

TENON_TEST_ON_EACH_DEVICE(Conformance);

template <void (*kSpoil)(const ops::SiluAndMul&)>
struct Spoilt : Kernel<ops::SiluAndMul> {
  static constexpr std::string_view kName = "spoilt";
  static void run(const Op& args, const Launch& /*launch*/) {
    args.reference();
    kSpoil(args);
  }
};

template <void (*kSpoil)(const ops::SiluAndMul&)>
std::string fault_found() {
  const Case test_case{"", [](Operands& o) { return ops::SiluAndMul{o.blank({2, 8}), o.normal({2, 16})}; }};
  const auto stream = host_device().create_stream();
  Trial trial(test_case, DType::kBFloat16, Spacing::kPadded);
  return trial.run(native_provider<Spoilt<kSpoil>>("cpu"), host_device(), *stream, false).fault.value_or("none");
}

void change_nothing(const ops::SiluAndMul& /*args*/) {}
void change_output(const ops::SiluAndMul& args) { set(args.out, 9, get(args.out, 9) + 0.05); }
void change_input(const ops::SiluAndMul& args) { set(args.input, 0, 7); }
void write_past_row(const ops::SiluAndMul& args) { args.out.data<uint16_t>()[8] = 0; }

TEST(Sweep, FindsPlantedFaults) {
  EXPECT_EQ(fault_found<change_nothing>(), "none");
  EXPECT_TRUE(mentions(fault_found<change_output>(), {"out: element 9"}));
  EXPECT_TRUE(mentions(fault_found<change_input>(), {"no output"}));
  EXPECT_TRUE(mentions(fault_found<write_past_row>(), {"no output"}));
}

}  // namespace
}  // namespace tenon::conformance
