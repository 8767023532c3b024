#include <set>

#include "conformance/sweep.h"
#include "conformance/trial.h"
#include "ops/catalog.h"
#include "ops/silu_and_mul.h"
#include "selection/reference_provider.h"
#include "support.h"

namespace tenon::conformance {
namespace {

using Conformance = DeviceTest;

TEST_P(Conformance, EveryProviderMatchesTheReference) {
  const char* only = std::getenv("TENON_SWEEP");
  Filter filter{.cases = only != nullptr ? only : ""};
  if (const char* most = std::getenv("TENON_SWEEP_ELEMENTS")) filter.most_elements = std::stoll(most);
  const Report report = sweep(registry, *device, filter);
  EXPECT_EQ(report.untaken, std::vector<std::string>());
  int passed = 0;
  for (const Tally& tally : report.tallies) {
    for (const Failure& failure : tally.failures) {
      ADD_FAILURE() << failure.label << " on " << tally.kernel << ": " << failure.fault;
    }
    const bool lacks_library = tally.first_refusal.starts_with("cannot be loaded");  // One GPU needs no NCCL.
    EXPECT_TRUE(only != nullptr || lacks_library || tally.passed > 0)
        << "no case reaches " << tally.op << " on " << tally.kernel;
    passed += tally.passed;
  }
  EXPECT_GT(passed, 0);
}

TEST_P(Conformance, TheReferenceRunsOnTheDevicesTensors) {
  std::vector<Case> cases = dense_cases();
  std::ranges::move(token_cases(), std::back_inserter(cases));
  for (const Case& test_case : cases) {
    Trial trial(test_case, DType::kBFloat16, Spacing::kPadded);
    if (trial.call().is_fused()) continue;
    const Trial::Outcome outcome = trial.run(reference_provider(), *device, *stream, false);
    EXPECT_TRUE(!outcome.refusal && !outcome.fault) << trial.call().name() << ": " << outcome.fault.value_or("");
  }
}

TENON_TEST_ON_EACH_DEVICE(Conformance);

TEST(Sweep, HasCasesOfEveryOperator) {
  std::set<std::string_view> lacking(ops::Canonical::kNames.begin(), ops::Canonical::kNames.end());
  for (const Case& test_case : all_cases())
    lacking.erase(Trial(test_case, DType::kBFloat16, Spacing::kDense).call().name());
  EXPECT_EQ(lacking, std::set<std::string_view>());
}

TEST(Sweep, ChecksTheInvarianceOfProductsNormsAndAttention) {
  std::set<std::string_view> unchecked = {"flash_attn_varlen_func",
                                          "flash_attn_with_kvcache",
                                          "rope_cache_attention",
                                          "linear",
                                          "add_norm_linear",
                                          "scaled_linear",
                                          "weight_only_linear",
                                          "quantized_projection",
                                          "fp8_block_mlp",
                                          "ggml_mul_mat_a8",
                                          "fused_experts",
                                          "quantized_experts",
                                          "ggml_experts",
                                          "lora_shrink",
                                          "lora_expand",
                                          "rms_norm",
                                          "fused_add_rms_norm",
                                          "rmsnorm_fn",
                                          "topk_softmax",
                                          "sample_tokens",
                                          "compute_topk_logprobs"};
  for (const Case& test_case : all_cases()) {
    Operands operands(DType::kBFloat16, Spacing::kPadded);
    const Call call = test_case.make(operands);
    if (last_row_of(call, operands)) unchecked.erase(call.name());
  }
  EXPECT_EQ(unchecked, std::set<std::string_view>());
}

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
void write_past_end(const ops::SiluAndMul& args) { args.out.data()[args.out.span_bytes() + 2] = {}; }
void vary_last_bit(const ops::SiluAndMul& args) {
  static int runs = 0;
  args.out.data<uint16_t>()[0] ^= runs++ % 2;
}
void vary_with_batch(const ops::SiluAndMul& args) { args.out.row(0).data<uint16_t>()[0] ^= args.out.shape[0] % 2; }

TEST(Sweep, FindsPlantedFaults) {
  EXPECT_EQ(fault_found<change_nothing>(), "none");
  EXPECT_TRUE(mentions(fault_found<change_output>(), {"out: element [1, 1]", "off by 0.0"}));
  EXPECT_TRUE(mentions(fault_found<change_input>(), {"changed input"}));
  EXPECT_TRUE(mentions(fault_found<write_past_row>(), {"between the rows of out"}));
  EXPECT_TRUE(mentions(fault_found<write_past_end>(), {"at byte 3 after out"}));
  EXPECT_TRUE(mentions(fault_found<vary_last_bit>(), {"out varies between runs"}));
  EXPECT_TRUE(mentions(fault_found<vary_with_batch>(), {"promises batch invariance", "another out"}));
}

TEST(Sweep, FindsInvariantKernelsThatDisagreeWithEachOther) {
  const Case test_case{"", [](Operands& o) { return ops::SiluAndMul{o.blank({2, 8}), o.normal({2, 16})}; }};
  const Provider of_many = native_provider<Spoilt<change_nothing>>("cpu");
  Provider of_one = native_provider<Spoilt<vary_with_batch>>("cpu");
  of_one.kernel = "one_row";
  of_one.supports = [](const Call& call) {
    return call.args<ops::SiluAndMul>().out.shape[0] == 1 ? Refusal() : "takes one row";
  };
  const std::array<const Provider*, 2> registered = {&of_one, &of_many};
  Trial trial(test_case, DType::kBFloat16, Spacing::kPadded, registered);
  const Trial::Outcome outcome = trial.run(of_many, host_device(), *host_device().create_stream(), false);
  EXPECT_TRUE(mentions(outcome.fault.value_or("none"), {"another out from one_row"}));
}

}  // namespace
}  // namespace tenon::conformance
