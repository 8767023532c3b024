#include "core/uniform.h"
#include "runner/explanation.h"
#include "runner/sizing.h"
#include "support.h"

namespace tenon {
namespace {

class Int8HeadInEngine : public DeviceTest {
 protected:
  using Answers = std::vector<std::vector<TokenId>>;

  static constexpr int64_t kVocabulary = 9001;
  static constexpr int64_t kWidth = 128;

  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    if (std::ranges::count(registry.providers(), "linear_pick", &Provider::op) == 0) {
      GTEST_SKIP() << "no kernel reads an int8 copy of the head";
    }
  }

  EngineOptions options(std::string_view overrides, const std::string& selection = "") const {
    return {.model = tiny.folder,
            .device = GetParam(),
            .load_format = "dummy",
            .max_num_seqs = 8,
            .max_num_batched_tokens = 64,
            .ops_json = selection,
            .strict = true,
            .deterministic = true,
            .hf_overrides = text(R"({{"vocab_size": {}, {}}})", kVocabulary, overrides)};
  }

  static bool screens(const EngineOptions& options) {
    return std::ranges::count(explain(options), "linear_pick", &ExplainedCall::op) > 0;
  }

  /// Each setting alone, and then all together. Log-probabilities need the whole head.
  static Answers answers(Engine& engine, std::optional<int64_t> logprobs = {}) {
    std::vector<EngineRequest> requests;
    for (SamplingParams params : {SamplingParams{},
                                  {.temperature = 0.02F},
                                  {.temperature = 1},
                                  {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F}}) {
      params.max_tokens = 12;
      params.logprobs = logprobs;
      params.seed = std::ssize(requests);
      requests.push_back({{5, 8000, static_cast<TokenId>(requests.size())}, params});
    }
    Answers tokens;
    const auto run = [&](std::vector<EngineRequest> batch) {
      const std::vector<RequestId> ids = engine.add_requests(std::move(batch));
      std::map<RequestId, std::vector<TokenId>> by_request;
      while (engine.has_unfinished_requests()) {
        for (const TokenOutput& output : engine.step()) by_request[output.request_id].push_back(output.token_id);
      }
      for (const RequestId id : ids) tokens.push_back(by_request.at(id));
    };
    for (const EngineRequest& request : requests) run({request});
    run(requests);
    return tokens;
  }

  TinyModel tiny;
};

TEST_P(Int8HeadInEngine, ChangesNoTokenThroughUpdatesAndSleep) {
  std::vector<float> values(kVocabulary * kWidth);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(uniform(1, 2, i) - 0.5) / 16;
  const NewWeight new_head{"lm_head.weight", {values.data(), DType::kFloat32, {kVocabulary, kWidth}}};
  for (const char* overrides :
       {R"("tie_word_embeddings": true)", R"("tie_word_embeddings": false, "dtype": "float16")",
        R"("model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "final_logit_softcapping": 0.9)"}) {
    SCOPED_TRACE(overrides);
    ASSERT_TRUE(screens(options(overrides)));
    Engine engine(options(overrides));
    const Answers first = answers(engine);
    EXPECT_EQ(first, answers(engine, /*logprobs=*/0));

    engine.update_weights({&new_head, 1});
    const Answers updated = answers(engine);
    EXPECT_NE(updated, first);
    EXPECT_EQ(updated, answers(engine, /*logprobs=*/0));

    engine.sleep();
    engine.wake_up();
    EXPECT_EQ(answers(engine), updated);
  }
}

TEST_P(Int8HeadInEngine, YieldsToASelectionOfAnyPart) {
  for (const char* part : {"linear", "argmax"}) {
    EXPECT_FALSE(screens(options(R"("dtype": "bfloat16")", text(R"({{"{}": {{"implementations": [0]}}}})", part))));
  }
}

TENON_TEST_ON_EACH_DEVICE(Int8HeadInEngine);

/// Only tells its memory.
class SizedDevice final : public Device {
 public:
  explicit SizedDevice(int64_t bytes) : bytes_(bytes) {}
  std::string_view name() const override { return "sized"; }
  MemoryInfo memory() const override { return {bytes_, bytes_}; }
  Buffer allocate(int64_t /*bytes*/) override { return {}; }
  Buffer allocate_staging(int64_t /*bytes*/) override { return {}; }
  std::unique_ptr<Stream> create_stream() override { return nullptr; }
  std::unique_ptr<Stream> borrow_stream(void* /*handle*/) override { return nullptr; }

 private:
  int64_t bytes_;
};

TEST(OptionalBytes, AreTakenOnlyWhereTheCacheCanSpareThem) {
  constexpr int64_t kMiB = 1 << 20;
  const MemoryNeeds needs{.weight_bytes = 5400 * kMiB, .activation_bytes = 800 * kMiB, .bytes_per_page = {2 * kMiB}};
  const auto pages_lost = [&](int64_t gibibytes, std::optional<int64_t> length) -> std::optional<int64_t> {
    const SizedDevice card(gibibytes << 30);
    const EngineOptions options{.max_model_len = length};
    const Limits requested = requested_limits(options, 131072, {LayerCache{8, 128}}, 0, card, 1);
    const Limits without = fit_to_memory(requested, options, needs, card, [](const std::string& /*warning*/) {});
    const auto with = fit_with_optional_bytes(500 * kMiB, without, requested, options, needs, card);
    return with ? std::optional(without.groups[0].num_pages - with->groups[0].num_pages) : std::nullopt;
  };
  EXPECT_EQ(pages_lost(8, 8192), std::nullopt) << "the model would not fit";
  EXPECT_EQ(pages_lost(10, 8192), std::nullopt) << "the cache would lose over an eighth";
  EXPECT_EQ(pages_lost(24, 8192), 250);
  EXPECT_EQ(pages_lost(24, {}), std::nullopt) << "the context would be shorter";
  EXPECT_EQ(pages_lost(80, {}), 250);
}

}  // namespace
}  // namespace tenon
