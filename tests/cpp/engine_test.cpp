#include "tenon/engine.h"

#include <atomic>
#include <cstdlib>
#include <map>
#include <thread>

#include "engine/engine_loop.h"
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
            .strict = true};
  }

  static std::map<RequestId, std::vector<TokenId>> finish(Engine& engine) {
    std::map<RequestId, std::vector<TokenId>> tokens;
    while (engine.has_unfinished_requests()) {
      for (const TokenOutput& output : engine.step()) tokens[output.request_id].push_back(output.token_id);
    }
    return tokens;
  }

  TinyModel tiny;
};

TEST_P(Generation, ASteadyDecodeStepAllocatesNothing) {
  for (const int batch : {1, 3, 20}) {
    Engine engine(options());
    const SamplingParams greedy{.max_tokens = 100};
    const SamplingParams sampled{.max_tokens = 100, .repetition_penalty = 1.1F, .temperature = 0.7F, .top_k = 20};
    for (int i = 0; i < batch; ++i) engine.add_request({1, 2, 3}, i % 2 == 0 ? greedy : sampled);
    const int64_t heap_at_start = heap_allocations;
    const int64_t buffers_at_start = Buffer::allocation_count();
    for (int step = 0; step < 3; ++step) engine.step();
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

TEST_P(Generation, ThreadsAddAndAbortWhileTheEngineSteps) {
  constexpr int kClients = 3;
  constexpr int kRequests = 12;
  EngineOptions small = options("float32");
  small.max_model_len = 128;
  small.num_kv_blocks = 8;
  small.deterministic = true;
  const auto request = [](int index) {
    return EngineLoop::Request(std::vector<TokenId>(10 + 3 * index, index % 2),
                               {.max_tokens = 12, .temperature = 1, .seed = index});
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
        loop.abort(added[0]);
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
    const RequestId id = alone.add_request(request(index).first, request(index).second);
    const std::vector<TokenId> expected = finish(alone)[id];
    for (const std::vector<RequestId>& ids : kept) EXPECT_EQ(tokens[ids[index]], expected);
  }
}

TENON_TEST_ON_EACH_DEVICE(Generation);

}  // namespace
}  // namespace tenon
