#include "engine/sampler.h"
#include "engine/step_inputs.h"
#include "models/open_model.h"
#include "ops/linear.h"
#include "plan/recorder.h"
#include "support.h"

namespace tenon {
namespace {

using Names = std::vector<std::string_view>;

// The model is recorded on tensors with no memory behind them, so it can compute only through what is recorded.
// With no providers, every fused call is decomposed.
class CanonicalCalls : public testing::Test {
 protected:
  Names record(bool is_decode) {
    const Llama& model = *opened.model;
    const ModelConfig& config = model.config();
    for (const Weight& weight : opened.model->weight_table()) {
      *weight.tensor = recorder.temporary(config.dtype, weight.shape());
    }
    const StepShape shape = is_decode ? StepShape{3, 3, 0, 0, 2} : StepShape{40, 0, 3, 20, 2};
    const StepInputs inputs(host_device(), {.max_num_seqs = 3, .max_num_batched_tokens = 40, .block_size = 16}, 32);
    const Sampler sampler(host_device(), 3);
    Batch batch = inputs.record(recorder, shape, sampler.picked());
    batch.cos_sin_cache = recorder.temporary(DType::kFloat32, {32, config.head_dim});
    batch.kv_cache =
        recorder.temporary(config.dtype, {config.num_layers, 2, 6, 16, config.num_kv_heads, config.head_dim});
    const Tensor hidden = recorder.temporary(config.dtype, {shape.tokens, config.hidden_size});
    model.forward(recorder, batch, hidden);
    const auto task = is_decode ? HeadShape::Task::kPickAfterEach : HeadShape::Task::kPickAfterLast;
    sampler.record(recorder, {.task = task, .rows = 3}, model, hidden, inputs.input_offsets(3));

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
    names.insert(names.end(), {"linear", "argmax"});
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
  EXPECT_EQ(to_string(recorder.steps().rbegin()[1].call.args<ops::Linear>().out.shape), "[3, 1000]");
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
