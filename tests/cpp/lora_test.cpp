#include <future>
#include <random>

#include "model_rig.h"
#include "ops/lora_expand.h"
#include "ops/lora_shrink.h"
#include "seeded_checkpoint.h"

namespace tenon {
namespace {

/// A module's rank and the factor on its B * A. Rank 0 leaves it out.
using RankAndScaling = std::function<std::pair<int64_t, double>(const std::string& module)>;

/// A folder as PEFT saves it, with seeded factors for the linear modules of a checkpoint.
struct SeededAdapter : TemporaryFolder {
  SeededAdapter(const SeededCheckpoint& base, std::string_view settings, RankAndScaling choose,
                DType dtype = DType::kFloat32)
      : of_module(std::move(choose)) {
    configure(settings);
    for (const auto& [name, weight] : base.weights.tensors) {
      if (weight.rank() != 2 || name.find("embed_tokens") != std::string::npos || name == "lm_head.weight") continue;
      const std::string module = name.substr(0, name.rfind('.'));
      const int64_t rank = of_module(module).first;
      if (rank == 0) continue;
      modules.push_back(module);
      factors.add(factor(module, 'A'), dtype, {rank, weight.shape[1]}, 0.1, rank);
      factors.add(factor(module, 'B'), dtype, {weight.shape[0], rank}, 0.1, rank);
    }
    save();
  }

  static std::string factor(std::string_view module, char which) {
    return text("base_model.model.{}.lora_{}.weight", module, which);
  }
  void configure(std::string_view settings) const {
    write("adapter_config.json",
          text(R"({{"peft_type": "LORA", "use_dora": false, "modules_to_save": null, {}}})", settings));
  }
  void save() const { factors.save(folder / "adapter_model.safetensors"); }

  void merge_into(SeededCheckpoint& checkpoint) const {
    for (const std::string& module : modules) {
      const auto [rank, scaling] = of_module(module);
      const Tensor& weight = checkpoint.weights.tensors.at(module + ".weight");
      const std::vector<double> a = get_all(factors.tensors.at(factor(module, 'A')));
      const std::vector<double> b = get_all(factors.tensors.at(factor(module, 'B')));
      const int64_t inputs = weight.shape[1];
      std::vector<double> merged = get_all(weight);
      for (int64_t i = 0; i < weight.numel(); ++i) {
        for (int64_t r = 0; r < rank; ++r) merged[i] += scaling * b[i / inputs * rank + r] * a[r * inputs + i % inputs];
      }
      set_all(weight, merged);
    }
    checkpoint.save();
  }

  RankAndScaling of_module;
  std::vector<std::string> modules;
  HostTensors factors;
};

/// One of every module, one of a few with rsLoRA, and one whose patterns overlap.
std::array<SeededAdapter, 3> three_adapters(const SeededCheckpoint& base) {
  using Choice = std::pair<int64_t, double>;
  return {
      SeededAdapter(base, R"("r": 8, "lora_alpha": 4)", [](const std::string&) { return Choice(8, 0.5); }),
      SeededAdapter(
          base, R"("r": 3, "lora_alpha": 2, "use_rslora": true)",
          [](const std::string& module) {
            return Choice(module.ends_with("v_proj") || module.ends_with("up_proj") ? 3 : 0, 2 / std::sqrt(3));
          },
          DType::kBFloat16),
      SeededAdapter(
          base,
          R"x("r": 2, "lora_alpha": 1, "rank_pattern": {"q_proj": 11, "proj": 7, "layers.1.mlp.(gate|down)_proj": 5},
                  "alpha_pattern": {"self_attn.o_proj": 3, "o_proj": 0.5})x",
          [](const std::string& module) {
            const bool is_five = module.ends_with("1.mlp.gate_proj") || module.ends_with("1.mlp.down_proj");
            const int64_t rank = module.ends_with(".q_proj") ? 11 : (is_five ? 5 : 2);
            return Choice(rank, (module.ends_with(".o_proj") ? 3.0 : 1.0) / static_cast<double>(rank));
          },
          DType::kFloat16)};
}

constexpr LoraSettings kFourSlots{.max_loras = 4, .max_lora_rank = 12};

double greatest_gap(const std::vector<double>& left, const std::vector<double>& right) {
  double gap = 0;
  for (size_t i = 0; i < left.size(); ++i) {
    gap = std::max(gap, std::isnan(left[i] - right.at(i)) ? INFINITY : std::abs(left[i] - right[i]));
  }
  return gap;
}

/// Prompts 0, 1 and 3 get an adapter each, 4 shares the first, and 2 has none.
PromptLogits run_mixed(const EngineOptions& options, const std::array<SeededAdapter, 3>& adapters, Rank rank = {}) {
  ModelRig rig(options, kFourSlots, rank);
  const std::array slots = {3, 0, 1};
  for (size_t i = 0; i < slots.size(); ++i)
    rig.model.put_adapter(slots[i], rig.model.share_of(rig.model.read_adapter(adapters[i].folder)));
  return rig.run({3, 0, -1, 1, 3});
}

/// `make_base` gives a checkpoint of plain weights to merge into.
template <class MakeBase>
void expect_as_merged(const PromptLogits& got, const std::array<SeededAdapter, 3>& adapters,
                      const MakeBase& make_base) {
  const PromptLogits of_base = ModelRig(rig_options(*make_base())).run();
  EXPECT_LT(greatest_gap(got[2], of_base[2]), 1e-4);
  for (const auto& [prompt, adapter] : {std::pair(0, 0), {1, 1}, {3, 2}, {4, 0}}) {
    const auto merged = make_base();
    adapters[adapter].merge_into(*merged);
    EXPECT_LT(greatest_gap(got[prompt], ModelRig(rig_options(*merged)).run()[prompt]), 1e-4) << "prompt " << prompt;
    EXPECT_GT(greatest_gap(got[prompt], of_base[prompt]), 0.05) << "prompt " << prompt;
  }
}

constexpr std::array kLoraFamilies = {"llama", "qwen3", "qwen3_moe", "qwen3_5", "gemma4"};

using Lora = DeviceTest;

TEST_P(Lora, EachAdapterOfABatchMatchesItsMergedModel) {
  for (const char* family : kLoraFamilies) {
    SCOPED_TRACE(family);
    const SeededCheckpoint base(family);
    const auto adapters = three_adapters(base);
    expect_as_merged(run_mixed(rig_options(base, GetParam()), adapters), adapters,
                     [&] { return std::make_unique<SeededCheckpoint>(family); });
  }
}

TEST_P(Lora, ARowKeepsItsBitsWhateverTheOthersUse) {
  for (const char* dtype : {"float32", "bfloat16", "float16"}) {
    const SeededCheckpoint base("llama");
    const auto adapters = three_adapters(base);
    const EngineOptions options = rig_options(base, GetParam(), dtype);
    const PromptLogits mixed = run_mixed(options, adapters);
    const PromptLogits plain = ModelRig(options).run();
    EXPECT_EQ(mixed[2], plain[2]) << dtype;

    ModelRig rig(options, {.max_loras = 2, .max_lora_rank = 64});
    rig.model.put_adapter(0, rig.model.share_of(rig.model.read_adapter(adapters[0].folder)));
    EXPECT_EQ(rig.run({-1, 1, -1, 1, -1}), plain) << "an empty slot changes nothing";
    EXPECT_EQ(rig.run({0, 0, 0, 0, 0})[4], mixed[4]) << dtype;
    // The same plan then sees a smaller adapter, and nothing of the one before.
    rig.model.put_adapter(0, rig.model.share_of(rig.model.read_adapter(adapters[1].folder)));
    EXPECT_EQ(rig.run({0, 0, 0, 0, 0})[1], mixed[1]) << dtype;
  }
}

TEST_P(Lora, TheKernelsGiveATokenTheSameBitsAloneAndInATile) {
  constexpr int64_t kTokens = 140;
  constexpr int64_t kWidth = 1064;
  std::mt19937 random(1);
  const auto normal = [&](const Dims& shape) {
    std::vector<double> values(shape.product());
    for (double& value : values) value = std::normal_distribution<double>()(random);
    return upload(DType::kFloat32, shape, values);
  };
  const Tensor x = normal({kTokens, kWidth});
  const Tensor a = normal({1, 1, 6, kWidth});
  const Tensor b = normal({1, 6, kWidth});
  const Tensor scaling = normal({1, 1});
  const Tensor ranks = upload(DType::kInt32, {1, 1}, {5});
  const auto delta = [&](int64_t first, int64_t count) {
    Selector selector(registry, {.strict = true, .deterministic = true});
    Recorder recorder(*device, selector);
    const Tensor slots = upload(DType::kInt32, {count}, std::vector<double>(count));
    const Tensor out = upload(DType::kFloat32, {count, kWidth}, std::vector<double>(count * kWidth));
    const Tensor shrunk = recorder.temporary(DType::kFloat32, {1, count, 6});
    recorder.call(ops::LoraShrink{x.narrow(0, first, count), a, shrunk, slots, ranks, scaling});
    recorder.call(ops::LoraExpand{shrunk, b, out, slots, ranks, upload(DType::kInt32, {2}, {0, kWidth})});
    Arena arena(*device, *stream);
    Plan plan(recorder, *stream, Plan::Replay::kGraph);
    plan.run(arena);
    stream->synchronize();
    return out;
  };
  const Tensor together = delta(0, kTokens);
  for (const int64_t token : {0, 7, 139}) EXPECT_EQ(download(delta(token, 1)), download(together.select(0, token)));
}

TENON_TEST_ON_EACH_DEVICE(Lora);

TEST(LoraOnCpu, RanksShareOutTheAdapters) {
  for (const char* family : kLoraFamilies) {
    SCOPED_TRACE(family);
    const SeededCheckpoint base(family);
    const auto adapters = three_adapters(base);
    expect_as_merged(on_ranks(2, [&](Rank rank) { return run_mixed(rig_options(base), adapters, rank); }), adapters,
                     [&] { return std::make_unique<SeededCheckpoint>(family); });
  }
}

// Only the attention is quantised, to GPTQ's 4 bits. The plain model has the values that those stand for.
TEST(LoraOnCpu, AdaptsAQuantisedBase) {
  constexpr int64_t kInputs = 64;
  constexpr double kScale = 1.0 / 64;
  const auto nibble = [](int64_t output, int64_t input) { return (output * 7 + input * input + output * input) % 16; };
  const auto is_quantised = [](const std::string& name) {
    return name.find("self_attn") != std::string::npos && name.ends_with("_proj.weight");
  };
  const auto make_plain = [&] {
    auto plain = std::make_unique<SeededCheckpoint>("qwen3");
    for (const auto& [name, weight] : plain->weights.tensors) {
      for (int64_t i = 0; is_quantised(name) && i < weight.numel(); ++i) {
        set(weight, i, static_cast<double>(nibble(i / kInputs, i % kInputs) - 8) * kScale);
      }
    }
    plain->save();
    return plain;
  };
  SeededCheckpoint quantised("qwen3");
  const auto adapters = three_adapters(quantised);
  for (const auto& [name, weight] : quantised.weights.list()) {
    if (!is_quantised(name)) continue;
    const std::string module = name.substr(0, name.rfind('.'));
    const int64_t outputs = weight.shape[0];
    HostTensors& stored = quantised.weights;
    stored.tensors.erase(name);
    auto* const words = stored.add(module + ".qweight", DType::kInt32, {kInputs / 8, outputs}).data<uint32_t>();
    for (int64_t i = 0; i < weight.numel(); ++i) {
      words[i % kInputs / 8 * outputs + i / kInputs] |= nibble(i / kInputs, i % kInputs) << i % 8 * 4;
    }
    set_all(stored.add(module + ".qzeros", DType::kInt32, {1, outputs / 8}),
            std::vector<double>(outputs / 8, 0x77777777));
    set_all(stored.add(module + ".scales", DType::kFloat16, {1, outputs}), std::vector<double>(outputs, kScale));
  }
  quantised.save();
  EngineOptions options = rig_options(quantised);
  options.hf_overrides = R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 64}})";
  expect_as_merged(run_mixed(options, adapters), adapters, make_plain);
}

TEST(LoraOnCpu, AStepWithoutAdaptersHasTheBaseModelsCalls) {
  const SeededCheckpoint base("llama");
  ModelRig plain(rig_options(base));
  ModelRig enabled(rig_options(base), kFourSlots);
  EXPECT_EQ(enabled.calls(/*has_adapters=*/false), plain.calls(/*has_adapters=*/false));
  EXPECT_EQ(std::ranges::count(enabled.calls(/*has_adapters=*/true), "lora_expand"), 2 * 4);
  EXPECT_TRUE(mentions(refusal_from([&] { plain.calls(/*has_adapters=*/true); }), {"enable_lora"}));

  const int64_t inputs_and_outputs = (3 * 64 + 128) + (64 + 64) + (2 * 64 + 2 * 299) + (299 + 64);
  const auto slot_bytes = static_cast<double>(enabled.model.weight_bytes() - plain.model.weight_bytes());
  EXPECT_NEAR(slot_bytes, 2 * inputs_and_outputs * 4 * 12 * sizeof(float), 20 * Buffer::kAlignment);
}

class LoraFolders : public testing::Test {
 protected:
  static constexpr std::string_view kQuery = "model.layers.0.self_attn.q_proj";

  SeededAdapter make(int64_t rank = 8) const {
    return {base, text(R"("r": {})", rank), [=](const std::string&) { return std::pair(rank, 8.0 / rank); }};
  }
  std::string refusal(const SeededAdapter& adapter) const {
    adapter.save();
    return refusal_from([&] { rig.model.read_adapter(adapter.folder); });
  }

  SeededCheckpoint base{"qwen3_moe"};
  ModelRig rig{rig_options(base, "cpu", "float16"), kFourSlots};
};

TEST_F(LoraFolders, SettingsThatTenonLacksAreRefusedByName) {
  const SeededAdapter adapter = make();
  for (const std::string_view setting :
       {R"("use_dora": true)", R"("modules_to_save": ["lm_head"])", R"("bias": "all")", R"("lora_bias": true)",
        R"("peft_type": "IA3")", R"("task_type": "SEQ_CLS")", R"("init_lora_weights": "pissa")",
        R"("target_parameters": ["mlp.experts.down_proj"])", R"("layer_replication": [[0, 1]])",
        R"("alora_invocation_tokens": [1])", R"("a_future_variant": {"on": 1})", R"("r": 0)", R"("lora_alpha": NaN)",
        R"("rank_pattern": {"(": 2})", R"("alpha_pattern": [])", R"("use_rslora": "yes")"}) {
    adapter.configure(setting);
    EXPECT_TRUE(mentions(refusal(adapter), {"adapter_config.json: ", setting.substr(1, setting.find('"', 1) - 1)}));
  }
}

TEST_F(LoraFolders, TensorsThatDoNotFitAreRefusedByName) {
  for (const auto& [name, cause] :
       std::map<std::string, std::string_view>{{"model.layers.0.mlp.experts.0.up_proj.lora_A.weight", "adapts experts"},
                                               {"model.layers.2.self_attn.q_proj.lora_A.weight", "no linear layer"},
                                               {"model.layers.0.self_attn.q_proj.lora_magnitude_vector", "DoRA"},
                                               {"model.layers.0.self_attn.q_proj.lora_B.bias", "bias"},
                                               {"model.embed_tokens.lora_embedding_A", "embeddings"},
                                               {"lm_head.lora_A.weight", "lm_head"},
                                               {"model.norm.weight", "modules_to_save"},
                                               {"model.layers.0.self_attn.q_proj.lora_B.weight",
                                                "[8, 63], but the model and adapter_config.json imply [64, 8]"}}) {
    SeededAdapter adapter = make();
    adapter.factors.add("base_model.model." + name, DType::kFloat32, {8, 63});
    EXPECT_TRUE(mentions(refusal(adapter), {name, cause}));
  }
  EXPECT_TRUE(mentions(refusal(make(13)), {kQuery, "rank 13", "max_lora_rank is 12"}));

  SeededAdapter adapter = make();
  const std::string a = SeededAdapter::factor(kQuery, 'A');
  for (const double value : {double{NAN}, 1e6}) {
    set(adapter.factors.tensors.at(a), 5, value);
    EXPECT_TRUE(mentions(refusal(adapter), {a, "not finite in float16"}));
  }
  adapter.factors.add(a, DType::kInt32, {8, 64});
  EXPECT_TRUE(mentions(refusal(adapter), {a, "I32"}));
  adapter.factors.tensors.erase(a);
  EXPECT_TRUE(mentions(refusal(adapter), {"q_proj.lora_A.weight is missing"}));
  adapter.factors.tensors.clear();
  EXPECT_TRUE(mentions(refusal(adapter), {"adapts no module"}));
  EXPECT_TRUE(mentions(refusal_from([&] { rig.model.read_adapter(base.folder); }), {"adapter_config.json"}));
}

TEST_F(LoraFolders, SlotsTakeOnlyTheirOwnModelsAdapters) {
  const SeededAdapter folder = make();
  const auto adapter =
      std::async(std::launch::async, [&] { return rig.model.share_of(rig.model.read_adapter(folder.folder)); }).get();
  EXPECT_TRUE(mentions(refusal_from([&] { rig.model.put_adapter(4, adapter); }), {"slot 4", "max_loras is 4"}));
  ModelRig other(rig_options(base), kFourSlots);
  EXPECT_TRUE(mentions(refusal_from([&] { other.model.put_adapter(0, adapter); }), {"not read for this model"}));
  EXPECT_TRUE(mentions(refusal_from([&] { rig.run({4, 0, 0, 0, 0}); }), {"lora_shrink", "out of range [0, 4)"}));
  EXPECT_TRUE(
      mentions(refusal_from([&] { ModelRig(rig_options(base)).model.read_adapter(folder.folder); }), {"enable_lora"}));
  EXPECT_TRUE(mentions(refusal_from([&] { ModelRig(rig_options(base), {1, 0}).run(); }), {"max_lora_rank", "got 0"}));
}

TEST(LoraOnCpu, ReadsTheNamesOfAMultimodalModel) {
  const SeededCheckpoint base("qwen3_5");
  auto adapters = three_adapters(base);
  const PromptLogits expected = run_mixed(rig_options(base), adapters);
  for (SeededAdapter& adapter : adapters) {
    for (const auto& [name, tensor] : std::exchange(adapter.factors.tensors, {})) {
      adapter.factors.tensors["base_model.model.model.language_model" + name.substr(name.find(".layers"))] = tensor;
    }
    adapter.factors.add("base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight", DType::kFloat32, {8, 16});
    adapter.save();
  }
  EXPECT_EQ(run_mixed(rig_options(base), adapters), expected);
}

TEST_P(Lora, AdaptersOutliveASleep) {
  const SeededCheckpoint base("qwen3");
  const auto adapters = three_adapters(base);
  const PromptLogits expected = run_mixed(rig_options(base, GetParam()), adapters);
  ModelRig rig(rig_options(base, GetParam()), kFourSlots);
  rig.model.put_adapter(3, rig.model.share_of(rig.model.read_adapter(adapters[0].folder)));
  rig.model.put_adapter(0, rig.model.share_of(rig.model.read_adapter(adapters[1].folder)));
  rig.model.sleep(1);
  rig.model.put_adapter(1, rig.model.share_of(rig.model.read_adapter(adapters[2].folder)));
  rig.model.wake_up();
  EXPECT_EQ(rig.run({3, 0, -1, 1, 3}), expected);
}

}  // namespace
}  // namespace tenon
