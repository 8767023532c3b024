#include "tenon/engine.h"

#include <atomic>
#include <cstdlib>
#include <map>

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

class Generation : public DeviceTest {
 protected:
  Engine make_engine(const std::string& dtype = "auto") const {
    return Engine({.model = tiny.folder,
                   .device = GetParam(),
                   .dtype = dtype,
                   .load_format = "dummy",
                   .max_num_seqs = 24,
                   .max_num_batched_tokens = 64,
                   .strict = true});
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
    Engine engine = make_engine();
    for (int i = 0; i < batch; ++i) engine.add_request({1, 2, 3}, {.max_tokens = 100});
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
  Engine engine = make_engine("float32");
  const std::vector<TokenId> prompt(150, 7);
  const RequestId alone = engine.add_request(prompt, {.max_tokens = 20});
  const std::vector<TokenId> expected = finish(engine)[alone];

  const RequestId aborted = engine.add_request(std::vector<TokenId>(90, 5), {.logprobs = 2, .prompt_logprobs = 2});
  const RequestId kept = engine.add_request(prompt, {.max_tokens = 20});
  engine.step();
  engine.step();
  engine.abort_request(aborted);
  EXPECT_EQ(finish(engine), (std::map<RequestId, std::vector<TokenId>>{{kept, expected}}));
}

TENON_TEST_ON_EACH_DEVICE(Generation);

}  // namespace
}  // namespace tenon
