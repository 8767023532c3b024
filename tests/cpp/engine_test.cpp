#include "tenon/engine.h"

#include <atomic>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "engine/engine_loop.h"
#include "engine/stepper.h"
#include "speculation/model_drafter.h"
#include "support.h"

namespace {
std::atomic<int64_t> heap_allocations = 0;
}

// The sanitizers bring their own allocator.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
// NOLINTBEGIN(*-no-malloc, *-inconsistent-declaration-parameter-name)
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++heap_allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
// NOLINTEND(*-no-malloc, *-inconsistent-declaration-parameter-name)
constexpr bool kCountsHeap = true;
#else
constexpr bool kCountsHeap = false;
#endif

namespace tenon {
namespace {

// MetaX's default selection needs Python.
constexpr const char* kAllNative = R"({"argmax": {"implementations": [0]}, "index_select": {"implementations": [0]},
    "flash_attn_varlen_func": {"implementations": [0]}, "flash_attn_with_kvcache": {"implementations": [0]}})";

class Generation : public DeviceTest {
 protected:
  EngineOptions options(const std::string& dtype = "auto") const {
    return {.model = tiny.folder,
            .device = GetParam(),
            .dtype = dtype,
            .load_format = "dummy",
            .max_num_seqs = 24,
            .max_num_batched_tokens = 64,
            .ops_json = GetParam() == "metax" ? kAllNative : "",
            .strict = true,
            .speculative_config = {.num_speculative_tokens = 0}};
  }

  static std::map<RequestId, std::vector<TokenId>> finish(Engine& engine) {
    std::map<RequestId, std::vector<TokenId>> tokens;
    while (engine.has_unfinished_requests()) {
      for (const TokenOutput& output : engine.step()) tokens[output.request_id].push_back(output.token_id);
    }
    return tokens;
  }

  /// Gives the model a layer with a recurrent state.
  void make_hybrid() const {
    tiny.write("config.json", R"({"model_type": "qwen3_5_text", "hidden_size": 64, "intermediate_size": 64,
        "num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16,
        "vocab_size": 1000, "max_position_embeddings": 512, "dtype": "bfloat16"})");
  }

  void make_experts() const {
    tiny.write("config.json", R"({"model_type": "qwen3_moe", "hidden_size": 64, "moe_intermediate_size": 64,
        "num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 64, "vocab_size": 1000, "max_position_embeddings": 512,
        "dtype": "bfloat16"})");
  }

  TinyModel tiny;
};

TEST_P(Generation, ASteadyDecodeStepAllocatesNothing) {
  for (const auto& [batch, is_hybrid] : {std::pair(1, false), {3, false}, {20, false}, {3, true}}) {
    if (is_hybrid) make_hybrid();
    Engine engine(options());
    const SamplingParams greedy{.max_tokens = 100};
    const SamplingParams sampled{.max_tokens = 100, .repetition_penalty = 1.1F, .temperature = 0.7F, .top_k = 20};
    for (int i = 0; i < batch; ++i) engine.add_request({1, 2, 3}, i % 2 == 0 ? greedy : sampled);
    const int64_t heap_at_start = heap_allocations;
    const int64_t buffers_at_start = Buffer::allocation_count();
    for (int step = 0; step < 5; ++step) engine.step();
    // Planning allocates, which shows that the counters count.
    ASSERT_EQ(heap_allocations > heap_at_start, kCountsHeap);
    ASSERT_GT(Buffer::allocation_count(), buffers_at_start);

    const int64_t heap_before = heap_allocations;
    const int64_t buffers_before = Buffer::allocation_count();
    size_t tokens = 0;
    for (int step = 0; step < 80; ++step) tokens += engine.step().size();
    EXPECT_EQ(heap_allocations, heap_before);
    EXPECT_EQ(Buffer::allocation_count(), buffers_before);
    EXPECT_EQ(tokens, 80 * batch);
  }
}

TEST_P(Generation, ASteadyStepWithDraftsAllocatesNothingEither) {
  make_hybrid();
  EngineOptions drafting = options();
  drafting.speculative_config = {.num_speculative_tokens_per_batch_size = {{1, 1, 3}}};
  Engine engine(drafting);
  engine.add_request({5, 5, 5}, {.max_tokens = 200, .logit_bias = {{5, 1000}}});
  for (int step = 0; step < 8; ++step) engine.step();
  const int64_t heap_before = heap_allocations;
  size_t tokens = 0;
  for (int step = 0; step < 30; ++step) tokens += engine.step().size();
  EXPECT_EQ(heap_allocations, heap_before);
  EXPECT_EQ(tokens, 30 * 4);
}

/// Looks ahead or not on any device.
struct SteppedWorker {
  SteppedWorker(const EngineOptions& options, bool looks_ahead)
      : worker(options, {}, looks_ahead), stepper((worker.load(options, {}), worker), options) {}

  Worker worker;
  Stepper stepper;
};

TEST_P(Generation, ASteadyStepWithAnMtpHeadLooksAheadAndAllocatesNothing) {
  make_hybrid();
  EngineOptions drafting = options();
  drafting.speculative_config = {.method = "mtp", .num_speculative_tokens_per_batch_size = {{1, 1, 3}}};
  auto [worker, stepper] = SteppedWorker(drafting, /*looks_ahead=*/true);
  stepper.add({{{5, 5, 5}, {.max_tokens = 200, .logit_bias = {{5, 1000}}}}});
  for (int step = 0; step < 8; ++step) stepper.step();
  int steps_ahead = 0;
  const std::function<void(const Schedule&)> observe = [&](const Schedule& schedule) {
    steps_ahead += schedule.num_drafts == 3 && schedule.chunks[0].sequence->num_awaited_drafts == 3 ? 1 : 0;
  };
  const int64_t heap_before = heap_allocations;
  size_t tokens = 0;
  for (int step = 0; step < 30; ++step) tokens += stepper.step(observe).size();
  EXPECT_EQ(heap_allocations, heap_before);
  EXPECT_EQ(tokens, 30 * 4);
  EXPECT_EQ(steps_ahead, 30);
}

// The steps' times decide when drafts start and stop, and so when the engine looks ahead.
TEST_P(Generation, TuningChangesNoToken) {
  make_hybrid();
  const auto answer = [&](const SpeculativeConfig& config) {
    EngineOptions drafting = options();
    drafting.deterministic = true;
    drafting.speculative_config = config;
    auto [worker, stepper] = SteppedWorker(drafting, /*looks_ahead=*/true);
    stepper.add({{{5, 9}, {.max_tokens = 400, .logit_bias = {{5, 104}, {9, 100}}, .temperature = 1}}});
    std::vector<TokenId> tokens;
    while (tokens.size() < 400) {
      for (const TokenOutput& output : stepper.step()) tokens.push_back(output.token_id);
    }
    EXPECT_EQ(stepper.stats().num_accepted_tokens > 0, !config.method.empty());
    return tokens;
  };
  const std::vector<TokenId> plain = answer({.num_speculative_tokens = 0});
  EXPECT_EQ(answer({.method = "ngram"}), plain);
  EXPECT_EQ(answer({.method = "mtp"}), plain);
}

// A draft from the wrong position, state or noise would change no output, and show only in how many were right.
TEST_P(Generation, AnMtpHeadDraftsTheSameWhetherOrNotItLooksAhead) {
  make_hybrid();
  EngineOptions drafting = options("float32");
  drafting.deterministic = true;
  drafting.speculative_config = {.method = "mtp", .num_speculative_tokens_per_batch_size = {{1, 24, 3}}};
  const auto steps_of = [&](bool looks_ahead) {
    auto [worker, stepper] = SteppedWorker(drafting, looks_ahead);
    std::vector<EngineRequest> requests;
    for (const float temperature : {0.0F, 0.02F, 0.1F, 0.3F, 1.0F}) {
      requests.push_back({std::vector<TokenId>(3 + 2 * requests.size(), 7),
                          {.max_tokens = 60, .logit_bias = {{5, 50}, {9, 50}, {11, 50}}, .temperature = temperature}});
    }
    stepper.add(std::move(requests));
    std::map<RequestId, std::vector<std::vector<TokenId>>> steps;
    while (stepper.stats().num_running + stepper.stats().num_waiting > 0) {
      for (RequestId last = -1; const TokenOutput& output : stepper.step()) {
        if (std::exchange(last, output.request_id) != output.request_id) steps[last].emplace_back();
        steps[last].back().push_back(output.token_id);
      }
    }
    return steps;
  };
  const auto ahead = steps_of(true);
  EXPECT_EQ(ahead, steps_of(false));
  std::set<size_t> lengths;
  for (const auto& [id, steps] : ahead) {
    for (const std::vector<TokenId>& step : steps) lengths.insert(step.size());
  }
  EXPECT_EQ(lengths, (std::set<size_t>{1, 2, 3, 4}));
}

TEST_P(Generation, AnAbortedRequestLeavesTheOthersAsTheyWere) {
  Engine engine(options("float32"));
  const std::vector<TokenId> prompt(150, 7);
  const RequestId alone = engine.add_request(prompt, {.max_tokens = 20});
  const std::vector<TokenId> expected = finish(engine)[alone];

  engine = Engine(options("float32"));  // With nothing cached.
  const RequestId aborted = engine.add_request(std::vector<TokenId>(90, 5), {.logprobs = 2, .prompt_logprobs = 2});
  const RequestId kept = engine.add_request(prompt, {.max_tokens = 20});
  engine.step();
  engine.step();
  engine.abort_request(aborted);
  EXPECT_EQ(finish(engine), (std::map<RequestId, std::vector<TokenId>>{{kept, expected}}));
}

/// Each token modulo 7 is the sum of those before it modulo 5. The answer may end at an even length.
class Checksum final : public Grammar {
 public:
  Checksum(size_t max_length, bool ends_well) : max_length_(max_length), ends_well_(ends_well) {}

  static bool fits(std::span<const TokenId> before, TokenId token) {
    return token % 7 == std::accumulate(before.begin(), before.end(), 0) % 5;
  }
  std::unique_ptr<Matcher> start() const override { return std::make_unique<Follower>(*this); }

 private:
  class Follower final : public Matcher {
   public:
    explicit Follower(const Checksum& grammar) : grammar_(&grammar) {}

    void fill_mask(std::span<uint32_t> mask) override {
      std::ranges::fill(mask, 0);
      for (TokenId token = 0; token < 32 * std::ssize(mask) && tokens_.size() < grammar_->max_length_; ++token) {
        mask[token / 32] |= static_cast<uint32_t>(fits(tokens_, token)) << (token % 32);
      }
    }
    bool is_complete() override { return grammar_->ends_well_ && tokens_.size() % 2 == 0; }
    void accept(TokenId token) override {
      require(fits(tokens_, token), "token {} does not fit", token);
      tokens_.push_back(token);
    }
    void roll_back(int64_t count) override { tokens_.resize(tokens_.size() - count); }

   private:
    const Checksum* grammar_;
    std::vector<TokenId> tokens_;
  };

  size_t max_length_;
  bool ends_well_;
};

TEST(Constraint, FollowsAnAnswerThatLosesItsLastToken) {
  const SamplingParams params{.stop_token_ids = {1}, .grammar = std::make_shared<Checksum>(8, true)};
  Constraint constraint(20, {});
  const auto mask_after = [&](const std::vector<TokenId>& answer) {
    std::array<uint32_t, 1> mask = {};
    return constraint.fill_mask(params, answer, {}, mask) == Constraint::Outlook::kFailed ? 0 : mask[0];
  };
  const uint32_t of_sevens = 1 | 1 << 7 | 1 << 14;
  EXPECT_EQ(mask_after({7, 9}), of_sevens << 1);
  EXPECT_EQ(mask_after({7}), of_sevens << 2);
  EXPECT_EQ(mask_after({7, 3}), 0);
  EXPECT_TRUE(mentions(constraint.error(), {"after 2 tokens", "token 3 does not fit"}));
  EXPECT_EQ(mask_after({7}), of_sevens << 2);
}

SamplingParams params_in_a_crowd(RequestId id, const std::function<int(int)>& below) {
  SamplingParams params{.max_tokens = 1 + below(40), .temperature = static_cast<float>(below(2))};
  for (int i = below(2) * 150; i > 0; --i) params.stop_token_ids.push_back(below(1000));
  if (below(3) == 0) params.frequency_penalty = 2;
  if (id % 5 == 0) params.sequence_bias = {{{1, 7}, 50}, {{7, 8}, 50}, {{8, 7}, 50}};
  if (id % 4 == 2) params.min_tokens = std::min<int64_t>(id, params.max_tokens.value());
  if (below(3) == 0) params.logprobs = below(3);
  if (below(4) == 0) params.prompt_logprobs = 0;
  if (id % 3 == 1) {
    params.stop_token_ids = {1};
    params.grammar = std::make_shared<Checksum>(id == 7 ? 0 : id / 2 * 2, /*ends_well=*/id != 7);
  }
  return params;
}

/// Each output as a line that starts with its token.
using Transcript = std::map<RequestId, std::vector<std::string>>;

/// Knows the answers, and gets `percent` of its drafts right.
class Oracle final : public ModelDrafter {
 public:
  Oracle(Transcript answers, int percent) : answers_(std::move(answers)), percent_(percent) {}

  void draft(std::span<const Chunk> chunks) override {
    for (const Chunk& chunk : chunks) {
      const std::vector<std::string>& answer = answers_[chunk.sequence->id];
      for (int64_t next = chunk.end() - chunk.sequence->prompt_length; TokenId& draft : chunk.drafts) {
        draft = next < std::ssize(answer) ? std::max(std::stoi(answer[next++]), 0) : 0;
        if (std::cmp_greater_equal(random_() % 100, percent_)) draft = (draft + 7) % 1000;
      }
    }
  }

 private:
  Transcript answers_;
  int percent_;
  std::mt19937 random_{9};
};

/// Requests of every kind arrive while others run, in a pool so small that some are preempted.
Transcript serve_a_crowd(EngineOptions options, bool looks_ahead, std::unique_ptr<Drafter> drafter = {},
                         EngineStats* stats = nullptr) {
  constexpr RequestId kRequests = 24;
  options.max_model_len = 96;
  options.num_kv_blocks = 7;
  options.deterministic = true;
  const std::string method = options.speculative_config.method;
  options.speculative_config = {.method = method,
                                .num_speculative_tokens = drafter || !method.empty() ? 5 : 0,
                                .num_speculative_tokens_per_batch_size = {{1, 1, 5}, {2, 2, 2}, {3, 24, 3}}};
  Worker worker(options, {}, looks_ahead);
  worker.load(options, {});
  Stepper stepper(worker, options, /*team=*/nullptr, std::move(drafter));
  std::mt19937 random(5);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const auto describe = [](const Logprobs& entries) {
    std::string line;
    for (const auto& [token, logprob, rank] : entries) line += text(" {}:{}:{}", token, logprob, rank);
    return line;
  };

  Transcript lines;
  std::map<FinishReason, int> reasons;
  std::map<RequestId, std::vector<TokenId>> constrained;
  for (RequestId next = 0; next < kRequests || stepper.stats().num_running + stepper.stats().num_waiting > 0; ++next) {
    if (next < kRequests) {
      const SamplingParams params = params_in_a_crowd(next, below);
      stepper.add({{std::vector<TokenId>(1 + below(40), below(2)), params}});
      if (next % 8 == 3) stepper.abort(next - 3);
    }
    for (const TokenOutput& output : stepper.step()) {
      if (output.request_id % 8 == 0) continue;  // How far these come depends on timing.
      std::string line = text("{} {}{}", output.token_id, int(output.finish_reason), describe(output.logprobs));
      for (const Logprobs& entries : output.prompt_logprobs) line += describe(entries);
      lines[output.request_id].push_back(line);
      ++reasons[output.finish_reason];
      if (output.request_id % 3 != 1 || output.finish_reason != FinishReason::kNone) continue;
      EXPECT_TRUE(Checksum::fits(constrained[output.request_id], output.token_id));
      constrained[output.request_id].push_back(output.token_id);
    }
  }
  EXPECT_GT(reasons[FinishReason::kStop], 1);
  EXPECT_EQ(reasons[FinishReason::kStop] + reasons[FinishReason::kLength], kRequests - kRequests / 8 - 1);
  EXPECT_EQ(reasons[FinishReason::kError], 1);
  EXPECT_GT(stepper.stats().num_preemptions, 0);
  EXPECT_GT(stepper.stats().num_cached_tokens, 0);
  EXPECT_EQ(stepper.stats().num_used_kv_blocks, 0);
  if (stats != nullptr) *stats = stepper.stats();
  return lines;
}

TEST_P(Generation, LookingAheadChangesNoOutput) {
  EXPECT_EQ(serve_a_crowd(options("float32"), true), serve_a_crowd(options("float32"), false));
}

TEST_P(Generation, LookingAheadChangesNoOutputOfAHybrid) {
  make_hybrid();
  EXPECT_EQ(serve_a_crowd(options("float32"), true), serve_a_crowd(options("float32"), false));
}

TEST_P(Generation, DraftsChangeNoOutputHoweverOftenTheyAreRight) {
  for (const std::string_view kind : {"dense", "experts", "hybrid"}) {
    if (kind == "experts") make_experts();
    if (kind == "hybrid") make_hybrid();
    const Transcript plain = serve_a_crowd(options(), /*looks_ahead=*/false);
    for (const auto& [percent, looks_ahead] : {std::pair(100, true), {70, true}, {70, false}, {0, false}}) {
      SCOPED_TRACE(text("{}, {}% right", kind, percent));
      EngineStats stats;
      EXPECT_EQ(serve_a_crowd(options(), looks_ahead, std::make_unique<Oracle>(plain, percent), &stats), plain);
      const double accepted =
          static_cast<double>(stats.num_accepted_tokens) / static_cast<double>(stats.num_draft_tokens);
      EXPECT_GT(stats.num_verifications, 20);
      EXPECT_NEAR(accepted, percent == 70 ? 0.45 : percent / 100.0, percent == 0 ? 0.02 : 0.2);
    }
  }
}

// Seeded logits are nearly flat, so the head's sampled drafts are mostly right and its greedy ones wrong.
TEST_P(Generation, AnMtpHeadChangesNoOutput) {
  make_hybrid();
  const Transcript plain = serve_a_crowd(options(), /*looks_ahead=*/false);
  EngineOptions drafting = options();
  drafting.speculative_config.method = "mtp";
  for (const bool looks_ahead : {false, true}) {
    EngineStats stats;
    EXPECT_EQ(serve_a_crowd(drafting, looks_ahead, /*drafter=*/{}, &stats), plain);
    EXPECT_GT(stats.num_accepted_tokens, 20);
    EXPECT_GT(stats.num_draft_tokens, stats.num_accepted_tokens + 20);
  }
}

/// Serves the requests in `num_steps`, over and over, each time with a failure at another of the calls.
void fail_all_over(EngineOptions options, const std::vector<EngineRequest>& requests, int num_steps, int stride) {
  struct Saboteur : CallObserver {
    void observe(const ObservedCall& observed) override {
      if (--calls_left == 0) throw Error("planted");
      observed.run();
    }
    int calls_left = 0;
  } saboteur;
  options.deterministic = true;
  Worker worker(options, {}, /*looks_ahead=*/true);
  worker.load(options, {});
  worker.plans().observe_calls(saboteur);

  const auto serve = [&] {
    Stepper stepper(worker, options);
    stepper.add(requests);
    std::map<RequestId, std::vector<TokenId>> tokens;
    for (int step = 0; step < num_steps; ++step) {
      try {
        for (const TokenOutput& output : stepper.step()) tokens[output.request_id].push_back(output.token_id);
      } catch (const Error& error) {
        EXPECT_STREQ(error.what(), "planted");
      }
    }
    return tokens;
  };
  const auto expected = serve();
  ASSERT_EQ(expected.at(1).size(), requests.at(1).params.max_tokens);
  // The last call of all is in a head that is queued after the tokens before it have arrived.
  for (int call = -saboteur.calls_left; call > 0; call -= stride) {
    saboteur.calls_left = call;
    EXPECT_EQ(serve(), expected) << "failing at call " << call;
  }
}

TEST_P(Generation, AStepThatFailsAnywhereLosesNoTokenAndRepeatsNone) {
  fail_all_over(options("float32"), {{{1, 2}, {.max_tokens = 2}}, {{3}, {.max_tokens = 3, .frequency_penalty = -2}}},
                /*num_steps=*/6, /*stride=*/7);
}

TEST_P(Generation, NorDoesOneWhoseDraftsAreAwaited) {
  make_hybrid();
  EngineOptions drafting = options("float32");
  drafting.speculative_config = {.method = "mtp", .num_speculative_tokens_per_batch_size = {{1, 24, 2}}};
  const SamplingParams params{.max_tokens = 14, .frequency_penalty = 0.1F, .temperature = 1};
  fail_all_over(drafting, {{{1, 2}, params}, {{3}, params}}, /*num_steps=*/24, /*stride=*/11);
}

TEST_P(Generation, ThreadsAddAndAbortWhileTheEngineSteps) {
  constexpr int kClients = 3;
  constexpr int kRequests = 12;
  EngineOptions small = options("float32");
  small.max_model_len = 128;
  small.num_kv_blocks = 8;
  small.deterministic = true;
  const auto request = [](int index) {
    return EngineRequest{std::vector<TokenId>(10 + 3 * index, index % 2),
                         {.max_tokens = 12, .temperature = 1, .seed = index}};
  };
  EngineLoop loop(small);
  std::thread stepper([&] { loop.run(); });
  std::vector<std::vector<RequestId>> kept(kClients);
  std::vector<std::jthread> clients;
  clients.reserve(kClients);
  for (std::vector<RequestId>& ids : kept) {
    clients.emplace_back([&] {
      for (int index = 0; index < kRequests; ++index) {
        const std::vector<RequestId> added = loop.add({{{1, 2}, {.max_tokens = 100}}, request(index)});
        ids.push_back(added[1]);
        std::this_thread::sleep_for(std::chrono::microseconds(300 * index));
        loop.pause(added[1]);
        loop.abort(added[0]);
        std::this_thread::sleep_for(std::chrono::microseconds(100 * index));
        loop.resume(added[1]);
        EXPECT_LE(loop.engine().stats().num_used_kv_blocks, 8);
      }
    });
  }
  std::map<RequestId, std::vector<TokenId>> tokens;
  for (int ended = 0; ended < kClients * kRequests;) {
    const EngineLoop::Delivery delivery = loop.collect(std::chrono::milliseconds(1)).value();
    for (const TokenOutput& output : delivery.outputs) {
      tokens[output.request_id].push_back(output.token_id);
      ended += output.finish_reason != FinishReason::kNone && tokens[output.request_id].size() == 12 ? 1 : 0;
    }
  }
  clients.clear();
  loop.stop();
  stepper.join();
  EXPECT_FALSE(loop.engine().has_unfinished_requests());
  EXPECT_EQ(loop.engine().stats().num_used_kv_blocks, 0);

  Engine alone(small);
  for (int index = 0; index < kRequests; ++index) {
    const RequestId id = alone.add_request(request(index).prompt, request(index).params);
    const std::vector<TokenId> expected = finish(alone)[id];
    for (const std::vector<RequestId>& ids : kept) EXPECT_EQ(tokens[ids[index]], expected);
  }
}

TENON_TEST_ON_EACH_DEVICE(Generation);

}  // namespace
}  // namespace tenon
