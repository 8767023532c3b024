#include <gtest/gtest.h>

#include "cards/stand_in.h"
#include "conformance/trial.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/fused/add_norm_linear.h"
#include "ops/fused/conv_delta_rule_norm.h"
#include "ops/fused/fp8_block_mlp.h"
#include "ops/fused/ggml_projection.h"
#include "ops/fused/linear_pick.h"
#include "ops/fused/rope_cache_attention.h"
#include "ops/fused/routed_experts.h"
#include "ops/ggml_experts.h"
#include "ops/quantized_experts.h"
#include "plan/recorder.h"
#include "providers/cuda/nvidia/card.h"
#include "runner/sizing.h"

// Usage: tenon_card_tests CARD
// Holds the CUDA module to one card's limits, with no GPU. With TENON_KERNELS set, the stand-in is an H100, on which
// the module must keep to CARD's limits by itself.
namespace tenon::cards {
namespace {

using enum DType;

const Card* card = nullptr;

bool is_hopper() { return card->capability == 90; }

const Registry& registry() {
  static const Registry instance = [] {
    Registry filled;
    tenon_register(filled);
    return filled;
  }();
  return instance;
}

/// Throws Error if the card would reject anything.
std::vector<Launched> launch(const Provider& provider, const Call& call) {
  static const std::unique_ptr<Stream> stream = host_device().create_stream();
  provider.prepare(call)->run(call, {*stream, nullptr});
  const std::vector<Launched> launches = take_launches();
  for (const Launched& each : launches) {
    EXPECT_EQ(each.is_dependent, card->code >= 90) << each.kernel;
    EXPECT_TRUE(is_hopper() || !each.has_clusters) << each.kernel;
  }
  return launches;
}

TEST(Card, RunsEveryCaseOfTheSweepThatAKernelAccepts) {
  std::set<const Provider*> reached;
  const auto is_collective = [](const Provider& provider) { return provider.op.starts_with("all_"); };
  for (const conformance::Case& test_case : conformance::all_cases()) {
    // float16 has the resources of bfloat16.
    for (const DType dtype : {kFloat32, kBFloat16}) {
      const conformance::Trial trial(test_case, dtype, conformance::Spacing::kDense);
      for (const Provider& provider : registry().providers()) {
        if (provider.op != trial.call().name() || is_collective(provider) || provider.supports(trial.call())) continue;
        EXPECT_NO_THROW(launch(provider, trial.call())) << provider.op << ": " << test_case.name;
        reached.insert(&provider);
      }
    }
  }
  for (const Provider& provider : registry().providers()) {
    EXPECT_TRUE(is_collective(provider) || reached.contains(&provider)) << "no case reaches " << provider.kernel;
  }
}

struct Model {
  std::string_view name;
  int64_t hidden;
  int64_t inner;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t vocabulary;
  int64_t experts = 0;
  const char* activation = "silu";
  bool gemma_norm = false;
};

constexpr Model kQwen3{"Qwen3-0.6B", 1024, 3072, 16, 8, 128, 151936};
constexpr Model kLlama{"Llama-3.1-8B", 4096, 14336, 32, 8, 128, 128256};
constexpr Model kQwen3Moe{"Qwen3-30B-A3B", 2048, 768, 32, 4, 128, 151936, 128};
constexpr Model kQwen35{"Qwen3.5-27B", 5120, 17408, 24, 4, 256, 248320, 0, "silu", true};
constexpr Model kGemma3{"Gemma-3-27B", 5376, 21504, 32, 16, 128, 262144, 0, "gelu_tanh", true};
constexpr Model kGemma4Moe{"Gemma-4-26B-A4B", 2816, 704, 16, 8, 256, 262144, 128, "gelu_tanh"};
constexpr Model kSmolLm2{"SmolLM2-135M", 576, 1536, 9, 3, 64, 49152};
constexpr Model kGemma4Full{"Gemma-4-26B-A4B's full layers", 2816, 2112, 16, 2, 512, 262144};

/// Chooses and launches the kernels of a model's calls, on tensors that have no memory.
class Step {
 public:
  Step(const Model& model, int64_t tokens, bool deterministic = false)
      : m_(model), tokens_(tokens), selector_(registry(), {.strict = true, .deterministic = deterministic}) {}

  void products() {
    layer_products();
    project(m_.hidden, m_.vocabulary);
  }

  void layer_products() {
    norm_and_project((m_.heads + 2 * m_.kv_heads) * m_.head_dim, /*gated=*/false);
    project(m_.heads * m_.head_dim, m_.hidden);
    norm_and_project(m_.experts > 0 ? m_.experts : m_.inner, /*gated=*/m_.experts == 0);
    if (m_.experts == 0) project(m_.inner, m_.hidden);
  }

  void greedy_pick() {
    call(ops::LinearPick{.input = rows(m_.hidden),
                         .weight = tensor({m_.vocabulary, m_.hidden}),
                         .codes = tensor({m_.vocabulary, m_.hidden}, kInt8),
                         .measures = tensor({m_.vocabulary, ops::RoundRowsToInt8::kMeasures}, kFloat32),
                         .num_tokens = m_.vocabulary,
                         .tokens = tensor({tokens_}, kInt64),
                         .picked_logits = tensor({tokens_})});
  }

  void decode(int64_t keys, DType cached = kBFloat16, int64_t tokens_each = 1) {
    const int64_t sequences = tokens_ / tokens_each;
    const Tensor cache = tensor({1000, kPageSize, m_.kv_heads, m_.head_dim}, cached);
    call(ops::RopeCacheAttention{.query = heads(m_.heads),
                                 .key = heads(m_.kv_heads),
                                 .value = heads(m_.kv_heads),
                                 .positions = tensor({tokens_}, kInt64),
                                 .cos_sin_cache = tensor({keys, m_.head_dim}, kFloat32),
                                 .key_cache = cache,
                                 .value_cache = cache,
                                 .slot_mapping = tensor({tokens_}, kInt64),
                                 .cache_seqlens = tensor({sequences}, kInt32),
                                 .block_table = tensor({sequences, keys / kPageSize}, kInt32),
                                 .out = heads(m_.heads)});
  }

  void prefill(DType cached = kBFloat16) {
    const Tensor cache = tensor({1000, kPageSize, m_.kv_heads, m_.head_dim}, cached);
    call(ops::FlashAttnVarlenFunc{.q = heads(m_.heads),
                                  .k = cache,
                                  .v = cache,
                                  .cu_seqlens_q = tensor({2}, kInt32),
                                  .cu_seqlens_k = tensor({2}, kInt32),
                                  .max_seqlen_q = tokens_,
                                  .max_seqlen_k = tokens_,
                                  .causal = true,
                                  .block_table = tensor({1, tokens_ / kPageSize}, kInt32),
                                  .out = heads(m_.heads)});
  }

  void experts() {
    constexpr int64_t kChosen = 8;
    const ops::FusedExperts experts{.hidden_states = rows(m_.hidden),
                                    .w1 = tensor({m_.experts, 2 * m_.inner, m_.hidden}),
                                    .w2 = tensor({m_.experts, m_.hidden, m_.inner}),
                                    .topk_weights = tensor({tokens_, kChosen}, kFloat32),
                                    .topk_ids = tensor({tokens_, kChosen}, kInt32),
                                    .activation = m_.activation,
                                    .out = rows(m_.hidden)};
    call(ops::Routed<ops::FusedExperts>{experts, {rows(m_.experts)}});
  }

  /// Of one sequence.
  void linear_attention() {
    constexpr int64_t kHeads = 48;
    constexpr int64_t kHeadDim = 128;
    constexpr int64_t kChannels = (2 * 16 + kHeads) * kHeadDim;
    call(ops::ConvDeltaRuleNorm{.x = rows(kChannels),
                                .conv_state = tensor({2, 3, kChannels}).move_axis(1, 2),
                                .conv_weight = tensor({kChannels, 4}),
                                .a_log = tensor({kHeads}, kFloat32),
                                .a = rows(kHeads),
                                .b = rows(kHeads),
                                .dt_bias = tensor({kHeads}, kFloat32),
                                .state = tensor({2, kHeads, kHeadDim, kHeadDim}, kFloat32),
                                .z = rows(kHeads * kHeadDim),
                                .norm_weight = tensor({kHeadDim}, kFloat32),
                                .cu_seqlens = tensor({2}, kInt32),
                                .state_indices = tensor({1}, kInt32),
                                .max_seqlen = tokens_,
                                .mixed = rows(kChannels),
                                .out = rows(kHeads * kHeadDim)});
  }

  /// The gate and up projections, or the experts. Weights of float8 get inputs of float8.
  void quantized_mlp(DType format, int64_t group_size) {
    const bool is_float8 = format == kFloat8E4M3;
    const auto matrix = [&](const Dims& shape) {
      const Dims grid = shape.with(-1, shape[-1] / group_size).with(-2, shape[-2] / (is_float8 ? group_size : 1));
      return ops::QuantizedMatrix{tensor(shape.with(-1, shape[-1] / ops::QuantizedMatrix::per_element(format)), format),
                                  tensor(grid, kFloat32)};
    };
    if (m_.experts == 0) {
      const ops::QuantizedMatrix weight = matrix({2 * m_.inner, m_.hidden});
      return call(ops::QuantizedProjection{.input = rows(m_.hidden),
                                           .residual = rows(m_.hidden),
                                           .norm_weight = tensor({m_.hidden}),
                                           .use_fp8_w8a8 = is_float8,
                                           .weight = weight.values,
                                           .scales = weight.scales,
                                           .gated = true,
                                           .out = rows(m_.inner)});
    }
    const ops::QuantizedMatrix first = matrix({m_.experts, 2 * m_.inner, m_.hidden});
    const ops::QuantizedMatrix second = matrix({m_.experts, m_.hidden, m_.inner});
    call(ops::QuantizedExperts{.hidden_states = rows(m_.hidden),
                               .w1 = first.values,
                               .w2 = second.values,
                               .topk_weights = tensor({tokens_, 8}, kFloat32),
                               .topk_ids = tensor({tokens_, 8}, kInt32),
                               .use_fp8_w8a8 = is_float8,
                               .w1_scale = first.scales,
                               .w2_scale = second.scales,
                               .out = rows(m_.hidden)});
  }

  void fp8_block_mlp() {
    call(ops::Fp8BlockMlp{.input = rows(m_.hidden),
                          .w1 = tensor({2 * m_.inner, m_.hidden}, kFloat8E4M3),
                          .w1_scale = tensor({2 * m_.inner / 128, m_.hidden / 128}, kFloat32),
                          .w2 = tensor({m_.hidden, m_.inner}, kFloat8E4M3),
                          .w2_scale = tensor({m_.hidden / 128, m_.inner / 128}, kFloat32),
                          .out = rows(m_.hidden)});
  }

  /// The MLP or the experts, in GGUF's blocks of this type.
  void gguf_mlp(int64_t type) {
    const auto blocks = [&](const Dims& shape) { return tensor(find_block_format(type)->stored_shape(shape), kUInt8); };
    if (m_.experts > 0) {
      const Tensor gates = blocks({m_.experts, m_.inner, m_.hidden});
      return call(ops::GgmlExperts{rows(m_.hidden), gates, gates, blocks({m_.experts, m_.hidden, m_.inner}),
                                   tensor({tokens_, 8}, kFloat32), tensor({tokens_, 8}, kInt32), type, type, type,
                                   "silu", rows(m_.hidden)});
    }
    call(ops::GgmlProjection{rows(m_.hidden), rows(m_.hidden), tensor({m_.hidden}), 1e-6,
                             blocks({2 * m_.inner, m_.hidden}), type, Tensor(), /*gated=*/true, rows(m_.inner)});
    call(ops::GgmlMulMatA8{blocks({m_.hidden, m_.inner}), rows(m_.inner), type, {}, rows(m_.hidden)});
  }

  /// Of each call, the kernel that multiplies or attends, which is the last of its provider's.
  std::vector<std::string> kernels;
  std::vector<Launched> launches;
  int64_t counted_workspace = 0;

 private:
  static constexpr int64_t kPageSize = 16;

  static Tensor tensor(const Dims& shape, DType dtype = kBFloat16) {
    return Tensor::contiguous(cuda::gpu_device(), nullptr, dtype, shape);
  }
  Tensor rows(int64_t width) const { return tensor({tokens_, width}); }
  Tensor heads(int64_t count) const { return tensor({tokens_, count, m_.head_dim}); }

  void project(int64_t from, int64_t to) { call(ops::Linear{rows(from), tensor({to, from}), {}, rows(to)}); }

  void norm_and_project(int64_t to, bool gated) {
    const Tensor weight = tensor({gated ? 2 * to : to, m_.hidden});
    call(ops::AddNormLinear{rows(m_.hidden),
                            rows(m_.hidden),
                            tensor({m_.hidden}),
                            1e-6,
                            weight,
                            {},
                            gated,
                            rows(to),
                            m_.activation,
                            m_.gemma_norm});
  }

  void call(const Call& whole) {
    Recorder recorder(cuda::gpu_device(), selector_);
    recorder.call(whole);
    counted_workspace = largest_workspace_bytes(recorder);
    for (const Recorder::Step& step : recorder.steps()) {
      std::ranges::copy(launch(*step.provider, step.call), std::back_inserter(launches));
      const std::set<std::string_view> passes = {
          "fused_add_rms_norm", "silu_and_mul",         "qk_norm_rope_cache", "gemma_fused_add_rms_norm",
          "gelu_tanh_and_mul",  "causal_conv1d_update", "rmsnorm_fn",         "topk_softmax"};
      const std::string& kernel = step.provider->kernel;
      if (!passes.contains(step.call.name())) kernels.push_back(kernel.substr(kernel.rfind('+') + 1));
    }
  }

  Model m_;
  int64_t tokens_;
  Selector selector_;
};

/// The kernels that a step of so many tokens may get, with "|" between them.
struct Pin {
  std::vector<int64_t> tokens;
  bool deterministic;
  std::string on_hopper;
  std::string elsewhere;
};

void expect_pins(std::initializer_list<Model> models, const std::function<void(Step&)>& make_calls,
                 std::initializer_list<Pin> pins) {
  for (const Model& model : models) {
    for (const Pin& pin : pins) {
      for (const int64_t tokens : pin.tokens) {
        SCOPED_TRACE(text("{}, {} tokens, deterministic {}", model.name, tokens, pin.deterministic));
        Step step(model, tokens, pin.deterministic);
        make_calls(step);
        ASSERT_FALSE(step.kernels.empty());
        const std::string allowed = text("|{}|", is_hopper() ? pin.on_hopper : pin.elsewhere);
        for (const std::string& kernel : step.kernels) {
          EXPECT_PRED_FORMAT2(testing::IsSubstring, text("|{}|", kernel), allowed);
        }
      }
    }
  }
}

constexpr auto kModels = {kQwen3, kLlama, kQwen3Moe, kSmolLm2};
constexpr auto kAttendingModels = {kQwen3, kLlama, kQwen3Moe, kSmolLm2, kQwen35, kGemma4Full};

TEST(Card, GivesProductsTheirKernels) {
  const std::string few_rows = "linear_mma_kernel|add_norm_linear_kernel";
  const std::string streaming = "linear_streaming_kernel";
  const std::string either = streaming + "|linear_wgmma_kernel";
  const std::string tiled = "linear_mma_tiled_kernel";
  expect_pins({kQwen3, kLlama, kQwen3Moe, kSmolLm2, kQwen35, kGemma3}, &Step::products,
              {{{1, 2}, false, few_rows + "|" + streaming, few_rows},
               {{1, 2}, true, few_rows + "|" + streaming, few_rows},
               {{4, 16}, false, streaming, "linear_mma_kernel"},
               {{4, 16}, true, streaming, "linear_mma_kernel"},
               {{32, 64}, false, streaming, "cublaslt"},
               {{32, 64}, true, streaming, tiled},
               {{128, 256}, false, either, "cublaslt"},
               {{128, 256}, true, either, tiled},
               {{512, 4096}, false, "linear_wgmma_kernel", "cublaslt"},
               {{512, 4096}, true, "linear_wgmma_kernel", tiled}});
  // Large weights are coded, and small ones are left to the kernels with the least latency.
  expect_pins({kLlama, kQwen35, kGemma3}, &Step::products, {{{1, 2}, false, streaming, few_rows}});
  expect_pins({kQwen3, kQwen3Moe, kSmolLm2}, &Step::layer_products, {{{1, 2}, false, few_rows, few_rows}});
}

TEST(Card, ScreensTheHeadForAFewRows) {
  expect_pins({kQwen3, kLlama, kSmolLm2, kGemma3}, &Step::greedy_pick,
              {{{1, 8}, true, "pick_candidate_kernel", "pick_candidate_kernel"}});
}

TEST(Card, GivesPrefillAttentionItsKernels) {
  for (const DType cached : {kBFloat16, kFloat8E4M3}) {
    expect_pins(kAttendingModels, [&](Step& step) { step.prefill(cached); },
                {{{16, 512, 4096}, false, "attention_wgmma_kernel", "attention_mma_kernel"},
                 {{16, 512, 4096}, true, "attention_wgmma_kernel", "attention_mma_kernel"}});
  }
}

TEST(Card, GivesDecodesAndDraftsTheirAttentionKernels) {
  const std::string kernel = "attention_decode_kernel";
  const std::string resident = "attention_resident_kernel";
  const std::string either = resident + "|" + kernel;
  for (const int64_t keys : {64, 1024, 32768}) {
    for (const DType cached : {kBFloat16, kFloat8E4M3}) {
      for (const int64_t each : {1, 5, 16}) {
        SCOPED_TRACE(text("{} keys, {} tokens of each sequence", keys, each));
        const std::vector<int64_t> few = {each, 2 * each, 8 * each};
        const std::vector<int64_t> many = {32 * each, 256 * each};
        const std::string of_few = cached == kBFloat16 && keys <= 1024 ? either : kernel;
        expect_pins(kAttendingModels, [&](Step& step) { step.decode(keys, cached, each); },
                    {{few, false, of_few, kernel},
                     {few, true, of_few, kernel},
                     {many, false, kernel, kernel},
                     {many, true, kernel, kernel}});
      }
    }
  }
  expect_pins(kAttendingModels, [](Step& step) { step.decode(256); }, {{{1, 2}, true, resident, kernel}});
  expect_pins({kQwen3, kLlama, kQwen3Moe}, [](Step& step) { step.decode(1024); }, {{{1}, true, resident, kernel}});
}

TEST(Card, GivesExpertsTheirKernels) {
  expect_pins({kQwen3Moe, kGemma4Moe}, &Step::experts,
              {{{1, 3}, true, "experts_gemv_kernel", "experts_gemv_kernel"},
               {{4, 128}, true, "experts_mma_kernel", "experts_mma_kernel"},
               {{256, 4096}, true, "experts_wgmma_kernel", "experts_mma_kernel"}});
}

TEST(Card, GivesLinearAttentionItsKernels) {
  const std::string fused = "conv_delta_rule_norm_kernel";
  expect_pins({kQwen35}, &Step::linear_attention,
              {{{1, 16}, false, fused + "<Cluster>", fused},
               {{1, 16}, true, fused + "<Cluster>", fused},
               {{64, 4096}, false, "gated_delta_rule_mma_kernel", "gated_delta_rule_mma_kernel"},
               {{64, 4096}, true, "gated_delta_rule_kernel", "gated_delta_rule_kernel"}});
}

TEST(Card, KeepsQuantizedWeightsOnTensorCores) {
  const std::string general = "quantized_mma_kernel";
  const std::string gemv = "int4_gemv_kernel";
  const std::string pipelined = "quantized_wgmma_kernel";
  const std::vector<int64_t> tokens = {1, 9, 32, 64, 128, 4096};
  const std::vector<int64_t> batches = {9, 32, 64, 128};
  const auto expect = [](DType format, std::initializer_list<Pin> pins) {
    expect_pins({kQwen3, kLlama, kQwen3Moe}, [&](Step& step) { step.quantized_mlp(format, 128); }, pins);
  };
  expect(kInt32, {{{1}, true, gemv, gemv}, {batches, true, pipelined, general}});
  const auto in_4_bits = [](Step& step) { step.quantized_mlp(kInt32, 128); };
  expect_pins({kQwen3, kLlama}, in_4_bits, {{{4096}, true, "int4_tiles_kernel", general}});
  expect_pins({kQwen3Moe}, in_4_bits, {{{4096}, true, pipelined, general}});
  expect(kFloat8E4M3, {{{1}, true, "float8_gemv_kernel", general},
                       {batches, true, pipelined, general},
                       {{4096}, true, "float8_tiles_kernel", general}});
  expect(kUInt8, {{tokens, true, general, general}});
  expect_pins(kModels, [](Step& step) { step.quantized_mlp(kInt32, 32); }, {{tokens, true, general, general}});
}

TEST(Card, StagesOnlyTheInputOfALongFloat8MlpOnHopper) {
  for (const Model& model : {kQwen3, kLlama}) {
    Step step(model, 4096);
    step.fp8_block_mlp();
    EXPECT_EQ(step.launches.size(), is_hopper() ? 3 : 4) << model.name;
  }
}

TEST(Card, GivesGgufBlocksTheirKernels) {
  for (const BlockFormat& format : kBlockFormats) {
    SCOPED_TRACE(format.name);
    expect_pins({kQwen3, kLlama, kQwen3Moe}, [&](Step& step) { step.gguf_mlp(format.id); },
                {{{1}, true, "ggml_few_rows_kernel", "ggml_few_rows_kernel"},
                 {{8, 32, 128, 4096}, true, "ggml_tiled_kernel", "ggml_tiled_kernel"}});
  }
}

TEST(Card, CountsTheStagedInputOfQuantizedWeightsAsMemory) {
  constexpr int64_t kTokens = 8192;
  Step step(kLlama, kTokens);
  step.quantized_mlp(kInt32, 128);
  const int64_t staged_scales = is_hopper() ? 2 * kLlama.inner * (kLlama.hidden / 128) * 8 : 0;
  EXPECT_EQ(step.counted_workspace, kTokens * kLlama.hidden * size_of(kBFloat16) + staged_scales);
}

TEST(Card, FillsItsSharedMemoryWithDecodeAttention) {
  Step step(kQwen3Moe, 64);
  step.decode(32768);
  EXPECT_GE(step.launches.back().blocks_per_sm, card->shared_kib_per_sm > 100 ? 2 : 1);
}

TEST(Card, RefusesOneByteMoreThanABlockMayHave) {
  Step step(kGemma4Full, 16);
  step.prefill();
  const auto kernel = reinterpret_cast<void (*)()>(const_cast<void*>(step.launches.front().address));
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, step.launches.front().address);
  ASSERT_GT(attributes.sharedSizeBytes, 0);
  const size_t limit = card->shared_kib_per_block << 10;
  const size_t most = limit - attributes.sharedSizeBytes;

  cuda::reserve_shared_memory(kernel, most);
  EXPECT_EQ(cuda::refusal_for_shared_memory(kernel, most + 1),
            text("needs {} bytes of shared memory, and this card allows a block {}", limit + 1, limit));
  EXPECT_THROW(cuda::reserve_shared_memory(kernel, most + 1), Error);
  const auto launch_with = [&](size_t bytes) {
    return cuda::start_kernel(kernel, 1, 32, nullptr, bytes, nullptr, /*may_start_early=*/false);
  };
  EXPECT_EQ(launch_with(most), cudaSuccess);
  EXPECT_EQ(launch_with(most + 1), cudaErrorInvalidValue);
  take_launches();
}

}  // namespace
}  // namespace tenon::cards

int main(int argc, char** argv) {
  using namespace tenon;
  using namespace tenon::cards;
  testing::InitGoogleTest(&argc, argv);
  card = &card_named(argc > 1 ? argv[1] : "");
  install(kernel_tier() == KernelTier::kBest ? *card : card_named("sm_90"));
  return RUN_ALL_TESTS();
}
