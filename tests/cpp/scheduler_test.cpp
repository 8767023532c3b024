#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace tenon {
namespace {

constexpr SchedulerLimits kLimits{.max_num_seqs = 4, .max_num_batched_tokens = 24, .block_size = 16, .num_blocks = 9};

class Simulation {
 public:
  void add(int64_t prompt, int64_t output) {
    unfinished.push_back(next_id_);
    scheduler.add({.id = next_id_++,
                   .tokens = std::vector<TokenId>(prompt),
                   .prompt_length = prompt,
                   .max_length = prompt + output});
  }

  void remove(RequestId id) {
    scheduler.remove(id);
    std::erase(unfinished, id);
    std::erase_if(owners_, [&](const auto& owner) { return owner.second == id; });
  }

  void step() {
    const Schedule& schedule = scheduler.schedule();
    ASSERT_FALSE(schedule.chunks.empty());
    ASSERT_LE(std::ssize(schedule.chunks), kLimits.max_num_seqs);
    int64_t tokens = 0;
    for (const Chunk& chunk : schedule.chunks) {
      Sequence& sequence = *chunk.sequence;
      tokens += chunk.num_tokens;
      ASSERT_EQ(schedule.is_decode, sequence.num_computed >= sequence.prompt_length);
      ASSERT_GE(std::ssize(sequence.blocks) * kLimits.block_size, chunk.end());
      for (const int32_t block : sequence.blocks) {
        ASSERT_LT(block, kLimits.num_blocks);
        ASSERT_EQ(owners_.try_emplace(block, sequence.id).first->second, sequence.id);
      }
      if (chunk.samples()) sequence.tokens.push_back(0);
      sequence.num_computed = chunk.end();
      if (std::ssize(sequence.tokens) == sequence.max_length) remove(sequence.id);
    }
    ASSERT_LE(tokens, kLimits.max_num_batched_tokens);
  }

  Scheduler scheduler{kLimits};
  std::vector<RequestId> unfinished;

 private:
  RequestId next_id_ = 0;
  std::map<int32_t, RequestId> owners_;
};

TEST(Scheduler, SharesNoBlockLeaksNoneAndFinishesEveryRequest) {
  std::mt19937 random(3);
  Simulation simulation;
  for (int step = 0; step < 30000; ++step) {
    if (random() % 10 == 0)
      simulation.add(static_cast<int64_t>(1 + random() % 70), static_cast<int64_t>(1 + random() % 30));
    if (simulation.unfinished.empty()) continue;
    if (random() % 50 == 0) {
      simulation.remove(simulation.unfinished[random() % simulation.unfinished.size()]);
    } else {
      ASSERT_NO_FATAL_FAILURE(simulation.step());
    }
  }
  simulation.add(kLimits.num_blocks * kLimits.block_size - 1, 1);  // Starts only if every block has come back.
  while (!simulation.unfinished.empty()) ASSERT_NO_FATAL_FAILURE(simulation.step());
  EXPECT_TRUE(simulation.scheduler.is_idle());
}

}  // namespace
}  // namespace tenon
