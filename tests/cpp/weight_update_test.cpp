#include "model_rig.h"
#include "seeded_checkpoint.h"

namespace tenon {
namespace {

constexpr std::array kUpdatedFamilies = {"llama", "qwen3", "qwen3_moe", "qwen3_5", "gemma4"};

/// The same values on the rig's device, with the order of the axes reversed in memory.
Tensor transposed_on_device(ModelRig& rig, DType dtype, Tensor tensor) {
  const auto reverse = [](Tensor& each) {
    for (int axis = 0; axis < each.rank(); ++axis) each = each.move_axis(each.rank() - 1, axis);
  };
  reverse(tensor);
  Tensor copy = rig.on_device(dtype, tensor.shape, get_all(tensor));
  reverse(copy);
  return copy;
}

using WeightUpdates = DeviceTest;

TEST_P(WeightUpdates, GiveTheBitsOfAFreshLoadThroughTheSamePlan) {
  for (const char* family : kUpdatedFamilies) {
    const SeededCheckpoint before(family, 1);
    const SeededCheckpoint after(family, 2);
    for (const char* dtype : {"float32", "bfloat16", "float16"}) {
      SCOPED_TRACE(text("{} in {}", family, dtype));
      ModelRig rig(rig_options(before, GetParam(), dtype));
      const PromptLogits old_logits = rig.run();
      rig.model.update_weights(after.weights.list());
      EXPECT_EQ(rig.run(), ModelRig(rig_options(after, GetParam(), dtype)).run());
      EXPECT_NE(rig.run(), old_logits);

      std::vector<NamedTensor> strided = before.weights.list();
      for (NamedTensor& each : strided) each.values = transposed_on_device(rig, DType::kFloat64, each.values);
      rig.model.update_weights(strided);
      EXPECT_EQ(rig.run(), old_logits);
    }
  }
}

TEST_P(WeightUpdates, ReplaceWholeBlocksOfPackedRowsFromTheDevice) {
  constexpr int64_t kIntermediateSize = 512;
  const SeededCheckpoint before("llama", 1, kIntermediateSize);
  const SeededCheckpoint after("llama", 2, kIntermediateSize);
  ModelRig rig(rig_options(before, GetParam(), "bfloat16"));
  std::vector<NamedTensor> list = after.weights.list();
  for (NamedTensor& each : list) each.values = transposed_on_device(rig, DType::kFloat32, each.values);
  rig.model.sleep(2);
  rig.model.wake_up();
  rig.model.update_weights(list);
  const PromptLogits expected = ModelRig(rig_options(after, GetParam(), "bfloat16")).run();
  EXPECT_EQ(rig.run(), expected);
  rig.model.sleep(1);
  rig.model.wake_up();
  rig.drop_plans();
  EXPECT_EQ(rig.run(), expected);
}

TEST_P(WeightUpdates, LeaveTheOtherPartsOfAMatrixAlone) {
  SeededCheckpoint checkpoint("llama", 1);
  const SeededCheckpoint other("llama", 2);
  ModelRig rig(rig_options(checkpoint, GetParam(), "bfloat16"));
  for (const char* name : {"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.bias",
                           "mlp.gate_proj.weight", "mlp.up_proj.weight"}) {
    const PromptLogits old_logits = rig.run();
    const std::string whole_name = text("model.layers.1.{}", name);
    const Tensor& values = checkpoint.weights.tensors[whole_name] = other.weights.tensors.at(whole_name);
    // The CPU's packing has to store corrections for such a spread of exponents.
    for (int64_t i = 0; i < values.numel(); i += 3) set(values, i, get(values, i) * 1e-12);
    checkpoint.save();
    rig.model.update_weights({{{"_orig_mod." + whole_name, transposed_on_device(rig, DType::kBFloat16, values)}}});
    EXPECT_EQ(rig.run(), ModelRig(rig_options(checkpoint, GetParam(), "bfloat16")).run()) << name;
    EXPECT_NE(rig.run(), old_logits) << name;
  }
}

TEST_P(WeightUpdates, TakeATiedHeadBesideTheEmbeddingsOrInTheirPlace) {
  const SeededCheckpoint before("qwen3", 1);
  const SeededCheckpoint after("qwen3", 2);
  const PromptLogits expected = ModelRig(rig_options(after, GetParam(), "bfloat16")).run();
  const Tensor& embeddings = after.weights.tensors.at("model.embed_tokens.weight");
  for (const std::string_view form : {"shared", "copied", "alone"}) {
    ModelRig rig(rig_options(before, GetParam(), "bfloat16"));
    std::vector<NamedTensor> list = after.weights.list();
    if (form == "alone") std::erase_if(list, [](const auto& each) { return each.name == "model.embed_tokens.weight"; });
    list.push_back(
        {"lm_head.weight", form == "shared" ? embeddings : transposed_on_device(rig, DType::kFloat32, embeddings)});
    rig.model.update_weights(list);
    EXPECT_EQ(rig.run(), expected) << form;
  }
}

TEST_P(WeightUpdates, ChangeNothingIfAnyEntryIsBad) {
  const SeededCheckpoint before("qwen3", 1);
  const SeededCheckpoint after("qwen3", 2);
  ModelRig rig(rig_options(before, GetParam(), "bfloat16"));
  const PromptLogits old_logits = rig.run();
  const Tensor& norm = before.weights.tensors.at("model.norm.weight");
  for (const auto& [bad, cause] : std::vector<std::pair<NamedTensor, std::string_view>>{
           {{"model.layers.2.input_layernorm.weight", norm}, "no weight named"},
           {{"model.norm.weight", norm.narrow(0, 0, 63)}, "must have shape [64], got [63]"},
           {{"model.norm.weight", rig.on_device(DType::kInt32, {64})}, "is int32"},
           {{"model.norm.weight", {}}, "not a plain tensor"},
           {{"model.norm.weight", norm}, "values differ"},
           {{"lm_head.weight", before.weights.tensors.at("model.embed_tokens.weight")}, "values differ"}}) {
    std::vector<NamedTensor> list = after.weights.list();
    list.push_back(bad);
    EXPECT_TRUE(mentions(refusal_from([&] { rig.model.update_weights(list); }), {bad.name, cause}));
    EXPECT_EQ(rig.run(), old_logits);
  }
}

TEST_P(WeightUpdates, SleepKeepsTheWeightsOrAsksForAllOfThem) {
  const SeededCheckpoint before("llama", 1);
  const SeededCheckpoint after("llama", 2);
  ModelRig rig(rig_options(before, GetParam(), "bfloat16"));
  const PromptLogits old_logits = rig.run();
  std::vector<NamedTensor> list = after.weights.list();
  EXPECT_TRUE(mentions(refusal_from([&] { rig.model.sleep(3); }), {"level", "3"}));

  rig.drop_plans();
  rig.model.sleep(1);
  rig.model.sleep(1);
  EXPECT_TRUE(rig.model.is_asleep());
  EXPECT_TRUE(mentions(refusal_from([&] { rig.model.update_weights(list); }), {"asleep"}));
  rig.model.wake_up();
  EXPECT_EQ(rig.model.why_incomplete(), "");
  EXPECT_EQ(rig.run(), old_logits);

  rig.drop_plans();
  rig.model.sleep(2);
  rig.model.wake_up();
  rig.model.update_weights(std::span(list).subspan(1));
  EXPECT_TRUE(mentions(rig.model.why_incomplete(), {"1 of them", list.front().name}));
  rig.model.update_weights(std::span(list).first(1));
  EXPECT_EQ(rig.model.why_incomplete(), "");
  EXPECT_EQ(rig.run(), ModelRig(rig_options(after, GetParam(), "bfloat16")).run());
}

TENON_TEST_ON_EACH_DEVICE(WeightUpdates);

TEST(WeightUpdatesOnCpu, GiveEachRankItsShare) {
  for (const char* family : kUpdatedFamilies) {
    const SeededCheckpoint before(family, 1);
    const SeededCheckpoint after(family, 2);
    const PromptLogits updated = on_ranks(2, [&](Rank rank) {
      ModelRig rig(rig_options(before, "cpu", "bfloat16"), {}, rank);
      rig.model.update_weights(after.weights.list());
      return rig.run();
    });
    EXPECT_EQ(updated,
              on_ranks(2, [&](Rank rank) { return ModelRig(rig_options(after, "cpu", "bfloat16"), {}, rank).run(); }))
        << family;
  }
}

TEST(WeightUpdatesOnCpu, WriteALargeMatrixInPieces) {
  constexpr int64_t kRows = 33001;
  SeededCheckpoint checkpoint("llama", 1, kRows);
  ModelRig rig(rig_options(checkpoint));
  const std::string name = "model.layers.0.mlp.up_proj.weight";
  const Tensor& up = checkpoint.weights.add(name, DType::kFloat32, {kRows, 64}, 0.08, 2);
  ASSERT_GT(up.bytes(), piece_bytes(up));
  checkpoint.save();
  rig.model.update_weights({{{name, up}}});
  EXPECT_EQ(rig.run(), ModelRig(rig_options(checkpoint)).run());
}

TEST(WeightUpdatesOnCpu, TakeOneExpertOfAStack) {
  const SeededCheckpoint checkpoint("qwen3_moe");
  ModelRig rig(rig_options(checkpoint, "cpu", "bfloat16"));
  const Tensor up =
      checkpoint.weights.tensors.at("model.layers.0.mlp.experts.gate_up_proj").select(0, 3).narrow(0, 40, 40);
  for (int64_t i = 0; i < up.numel(); ++i) set(up, i, -3 * get(up, i));
  checkpoint.save();
  rig.model.update_weights({{{"model.layers.0.mlp.experts.3.up_proj.weight", up}}});
  EXPECT_EQ(rig.run(), ModelRig(rig_options(checkpoint, "cpu", "bfloat16")).run());
}

TEST(WeightUpdatesOnCpu, RefuseQuantisedModulesByName) {
  const SeededCheckpoint checkpoint("qwen3_moe");
  EngineOptions options = rig_options(checkpoint, "cpu", "bfloat16");
  options.quantization = "fp8";
  ModelRig rig(options);
  const PromptLogits logits = rig.run();
  for (const char* name : {"model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.down_proj"}) {
    const NamedTensor tensor{name, checkpoint.weights.tensors.at(name)};
    EXPECT_TRUE(mentions(refusal_from([&] { rig.model.update_weights({&tensor, 1}); }), {name, "quantised"}));
  }
  EXPECT_TRUE(mentions(refusal_from([&] { rig.model.sleep(2); }), {"quantised", "level 1"}));
  EXPECT_EQ(rig.run(), logits);
}

}  // namespace
}  // namespace tenon
