#include "models/blocks/mlp.h"
#include "models/open_model.h"
#include "ops/linear.h"
#include "plan/recorder.h"
#include "runner/step_inputs.h"
#include "sampling/sampler.h"
#include "support.h"

namespace tenon {
namespace {

using Names = std::vector<std::string_view>;

// The model is recorded on tensors with no memory behind them, so it can compute only through what is recorded.
// With no providers, every fused call is decomposed.
class CanonicalCalls : public testing::Test {
 protected:
  Names record(bool is_decode) {
    Model& model = *opened.model;
    const ModelTraits traits = model.traits();
    for (const Weight& weight : model.weight_table()) *weight.tensor = recorder.temporary(traits.dtype, weight.shape());
    for (const ComputedTensor& computed : model.computed_tensors(32)) {
      *computed.tensor = recorder.temporary(computed.dtype, computed.shape);
    }
    const StepShape shape = is_decode ? StepShape{3, 3, 0, 0, 2} : StepShape{40, 0, 3, 20, 2};
    const StepInputs inputs(
        host_device(),
        {.max_model_len = 32, .max_num_seqs = 3, .max_num_batched_tokens = 40, .page_size = 16, .groups = {{}}});
    const Sampler sampler(host_device(), traits.dtype, traits.vocab_size, 3);
    if (is_decode) inputs.record_decoded_tokens(recorder, shape, sampler.picked());
    Batch batch = inputs.batch(shape);
    for (const LayerCache& layer : model.layer_caches()) {
      const auto pages = [&] { return recorder.temporary(traits.dtype, {6, 16, layer.num_kv_heads, layer.head_dim}); };
      batch.caches.push_back({pages(), pages(), inputs.addresses(shape).front()});
    }
    const Tensor hidden = recorder.temporary(traits.dtype, {shape.tokens, traits.hidden_size});
    model.forward(recorder, batch, hidden);
    const auto task = is_decode ? HeadShape::Task::kPickAfterEach : HeadShape::Task::kPickAfterLast;
    sampler.record(recorder, {.task = task, .rows = 3}, model.head(), {}, hidden, inputs.input_offsets(3),
                   inputs.draw_positions(3));

    Names names;
    for (const Recorder::Step& step : recorder.steps()) names.push_back(step.call.name());
    return names;
  }

  static Names expected(Names names, std::string_view attention, const Names& before_head) {
    for (const std::string_view first_norm : {"rms_norm", "fused_add_rms_norm"}) {
      names.insert(names.end(),
                   {first_norm, "linear", "rms_norm", "rms_norm", "rotary_embedding", "reshape_and_cache_flash",
                    attention, "linear", "fused_add_rms_norm", "linear", "silu_and_mul", "linear"});
    }
    names.insert(names.end(), "fused_add_rms_norm");
    names.insert(names.end(), before_head.begin(), before_head.end());
    names.insert(names.end(), {"linear", "argmax", "add", "index_select"});
    return names;
  }

  TinyModel tiny;
  OpenModel opened = open_model(tiny.folder, "dummy", 0, {});
  Registry no_providers;
  Selector selector{no_providers, {}};
  Recorder recorder{host_device(), selector};
};

TEST_F(CanonicalCalls, MakeUpPrefill) {
  EXPECT_EQ(record(false), expected({"embedding"}, "flash_attn_varlen_func", {"add", "index_select"}));
}

TEST_F(CanonicalCalls, MakeUpDecode) {
  EXPECT_EQ(record(true), expected({"index_select", "embedding"}, "flash_attn_with_kvcache", {}));
}

TEST_F(CanonicalCalls, SendOneRowOfEachSequenceToTheHead) {
  record(false);
  EXPECT_EQ(to_string(recorder.steps().rbegin()[3].call.args<ops::Linear>().out.shape), "[3, 1000]");
}

// What a family may do that none of today's does.
class Blocks : public testing::Test {
 protected:
  void SetUp() override {
    for (const Weight& weight : declared.weights) *weight.tensor = recorder.temporary(DType::kFloat32, weight.shape());
  }

  Declarations declared;
  Scope root{declared, {}};
  RmsNorm norm{root / "norm", 8, 1e-6};
  Mlp mlp{root / "mlp", {.hidden_size = 8, .intermediate_size = 4}};
  Registry no_providers;
  Selector selector{no_providers, {}};
  Recorder recorder{host_device(), selector};
  Tensor hidden = recorder.temporary(DType::kFloat32, {3, 8});
  Residual x{recorder.temporary(DType::kFloat32, {3, 8}), hidden};
};

TEST_F(Blocks, NeedNoAdditionBeforeThem) {
  x += mlp(recorder, norm(recorder, x));
  Names names;
  for (const Recorder::Step& step : recorder.steps()) names.push_back(step.call.name());
  EXPECT_EQ(names, (Names{"rms_norm", "linear", "silu_and_mul", "linear"}));
}

TEST_F(Blocks, LoseNoOutputSilently) {
  EXPECT_THROW(x += recorder.temporary(DType::kFloat32, {3, 8}), Error);
  x += hidden;
  EXPECT_THROW(x += hidden, Error);
}

std::vector<double> dummy_values(const std::string& name, uint64_t seed, int64_t first_row, int64_t rows) {
  std::vector<float> values(rows * 100);
  const Tensor tensor = Tensor::contiguous(host_device(), values.data(), DType::kFloat32, {rows, 100});
  dummy_weights(seed)->read(name, first_row * 100, tensor);
  return get_all(tensor);
}

TEST(DummyWeights, AreSeededNormals) {
  for (const auto& [name, mean, deviation] : {std::tuple("up_proj.weight", 0.0, 0.02), {"q_norm.weight", 1.0, 0.1}}) {
    std::array<double, 5> moments = {};
    for (const double value : dummy_values(name, 0, 0, 1000)) {
      for (int power = 0; power < 5; ++power) moments[power] += std::pow((value - mean) / deviation, power) / 1e5;
    }
    EXPECT_NEAR(moments[1], 0, 0.02);
    EXPECT_NEAR(moments[2], 1, 0.02);
    EXPECT_NEAR(moments[4], 3, 0.15);
  }
  EXPECT_EQ(dummy_values("a", 0, 0, 3).back(), dummy_values("a", 0, 2, 1).back());
  EXPECT_NE(dummy_values("a", 0, 0, 1), dummy_values("a", 1, 0, 1));
  EXPECT_NE(dummy_values("a", 0, 0, 1), dummy_values("b", 0, 0, 1));
}

}  // namespace
}  // namespace tenon
