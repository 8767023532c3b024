#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "core/uniform.h"

namespace tenon {
namespace {

constexpr int64_t kBlockSize = 4;
constexpr SchedulerLimits kLimits{.max_num_seqs = 4,
                                  .max_num_batched_tokens = 10,
                                  .block_size = kBlockSize,
                                  .num_blocks = 12,
                                  .max_idle_blocks = 12,
                                  .enable_prefix_caching = true};

void expect(bool condition, const char* rule) {
  if (!condition) throw std::logic_error(rule);
}

/// Stands in for the model. A slot of its cache holds a hash of the tokens up to that position, as real keys do.
class Simulation {
 public:
  explicit Simulation(const SchedulerLimits& limits = kLimits, bool looks_ahead = false)
      : scheduler(limits),
        limits_(limits),
        looks_ahead_(looks_ahead),
        slots_(limits.num_blocks * kBlockSize),
        holders_(limits.num_blocks) {}

  RequestId add(std::vector<TokenId> prompt, int64_t output, bool scored = false) {
    const int64_t length = std::ssize(prompt);
    Sequence sequence{
        .id = next_id_, .tokens = std::move(prompt), .prompt_length = length, .max_length = length + output};
    if (scored) sequence.params.prompt_logprobs = 0;
    scheduler.add(std::move(sequence));
    arrivals[next_id_] = num_steps;
    return next_id_++;
  }

  void remove(RequestId id) {
    scheduler.remove(id);
    arrivals.erase(id);
  }

  const Schedule& step() {
    const Schedule& schedule = scheduler.schedule();
    const std::vector<RequestId> ended = receive_tokens();
    const auto goes_on = [&](const auto& arrival) { return !scheduler.find(arrival.first)->is_at_max_length(); };
    const auto oldest = std::ranges::find_if(arrivals, goes_on);
    const auto is_oldest = [&](const Chunk& chunk) { return chunk.sequence->id == oldest->first; };
    expect(oldest == arrivals.end() || std::ranges::any_of(schedule.chunks, is_oldest), "the oldest advances");
    expect(std::ranges::is_sorted(std::span(schedule.chunks).first(schedule.num_decodes), std::greater(), &Chunk::end),
           "the longest decodes come first");
    expect(std::ssize(schedule.chunks) <= limits_.max_num_seqs, "max_num_seqs holds");
    expect(std::ssize(schedule.chunks) + std::ssize(ended) == scheduler.stats().num_running,
           "every running sequence advances");
    std::ranges::fill(holders_, 0);
    int64_t tokens = 0;
    for (const Chunk& chunk : schedule.chunks) {
      const bool decodes = &chunk - schedule.chunks.data() < schedule.num_decodes;
      expect(decodes ? chunk.num_tokens == 1 : chunk.num_tokens >= 1, "a decode is a single token");
      expect(!decodes || picked_.at(chunk.sequence->picked_row.value()) == chunk.sequence->tokens.back(),
             "a decode finds its token where the last batch left it");
      tokens += chunk.num_tokens;
      write(chunk);
    }
    expect(tokens <= limits_.max_num_batched_tokens, "the budget holds");
    const int64_t num_held = limits_.num_blocks - std::ranges::count(holders_, 0);
    expect(num_held == scheduler.stats().num_used_kv_blocks, "no block leaks");
    picked_.clear();
    for (const Chunk& chunk : schedule.chunks) read_and_sample(chunk);
    scheduler.advance();
    for (const RequestId id : looks_ahead_ ? ended : receive_tokens()) remove(id);
    ++num_steps;
    return schedule;
  }

  /// A step that throws halfway leaves anything in the cache.
  void fail() {
    scheduler.schedule();
    std::ranges::fill(slots_, 0);
    awaited_.clear();
    scheduler.recover();
  }

  /// Runs one request alone, and says how many of its tokens were cached.
  int64_t cached_of(const std::vector<TokenId>& prompt) {
    const int64_t before = scheduler.stats().num_cached_tokens;
    add(prompt, 1);
    while (!arrivals.empty()) step();
    return scheduler.stats().num_cached_tokens - before;
  }

  Scheduler scheduler;
  std::map<RequestId, int64_t> arrivals;
  int64_t num_steps = 0;

 private:
  uint64_t& slot(const Sequence& sequence, int64_t position) {
    return slots_.at(sequence.blocks.at(position / kBlockSize) * kBlockSize + position % kBlockSize);
  }

  void write(const Chunk& chunk) {
    const Sequence& sequence = *chunk.sequence;
    for (const BlockId block : sequence.blocks) ++holders_.at(block);
    uint64_t hash = sequence.num_computed > 0 ? slot(sequence, sequence.num_computed - 1) : 0;
    for (int64_t position = sequence.num_computed; position < chunk.end(); ++position) {
      expect(holders_[sequence.blocks.at(position / kBlockSize)] == 1, "a written block is not an earlier sequence's");
      slot(sequence, position) = hash = mix_bits(hash + sequence.tokens[position]);
    }
  }

  void read_and_sample(const Chunk& chunk) {
    Sequence& sequence = *chunk.sequence;
    uint64_t hash = 0;
    for (int64_t position = 0; position < chunk.end(); ++position) {
      hash = mix_bits(hash + sequence.tokens[position]);
      expect(slot(sequence, position) == hash, "a sequence reads the keys of its own tokens");
    }
    if (sequence.awaits_scores()) {
      expect(sequence.num_computed <= sequence.num_scored, "no position that needs a score is skipped");
      sequence.num_scored = std::max(sequence.num_scored, std::min(chunk.end(), sequence.prompt_length - 1));
    }
    picked_.push_back(static_cast<TokenId>(hash % 2));
    if (chunk.samples()) awaited_.emplace_back(sequence.id, picked_.back());
  }

  /// Gives the sequences that end with these tokens.
  std::vector<RequestId> receive_tokens() {
    std::vector<RequestId> ended;
    for (const auto& [id, token] : awaited_) {
      Sequence* const sequence = scheduler.find(id);
      if (sequence == nullptr) continue;
      sequence->tokens.back() = token;
      sequence->awaits_token = false;
      if (sequence->is_at_max_length()) ended.push_back(id);
    }
    awaited_.clear();
    return ended;
  }

  SchedulerLimits limits_;
  bool looks_ahead_;  ///< A batch is scheduled before the last one's tokens are known.
  std::vector<TokenId> picked_;
  std::vector<std::pair<RequestId, TokenId>> awaited_;
  RequestId next_id_ = 0;
  std::vector<uint64_t> slots_;
  std::vector<int> holders_;
};

void simulate(const SchedulerLimits& limits, int64_t steps, bool looks_ahead = false) {
  constexpr size_t kMostQueued = 12;
  // Each request ahead takes at most a step for each of its tokens, and failures repeat a few.
  constexpr int64_t kLongestWait = kMostQueued * 48;
  std::mt19937 random(3);
  const auto below = [&](size_t bound) { return static_cast<int64_t>(random() % bound); };
  Simulation simulation(limits, looks_ahead);
  while (simulation.num_steps < steps) {
    while (simulation.arrivals.empty() || (simulation.arrivals.size() < kMostQueued && below(7) == 0)) {
      std::vector<TokenId> prompt(1 + below(28));
      for (TokenId& token : prompt) token = below(8) == 0 ? 1 : 0;  // So that prefixes often agree.
      simulation.add(prompt, 1 + below(20), /*scored=*/below(8) == 0);
    }
    if (below(40) == 0) {
      simulation.remove(std::next(simulation.arrivals.begin(), below(simulation.arrivals.size()))->first);
    } else if (below(2000) == 0) {
      simulation.fail();
    } else {
      expect(simulation.num_steps - simulation.arrivals.begin()->second < kLongestWait, "no request starves");
      simulation.step();
    }
  }
  simulation.cached_of(std::vector<TokenId>(limits.num_blocks * kBlockSize - 1, 5));  // Needs every block back.
  const EngineStats stats = simulation.scheduler.stats();
  EXPECT_EQ(stats.num_waiting + stats.num_running + stats.num_used_kv_blocks, 0);
  EXPECT_GT(stats.num_preemptions, steps / 50);
  EXPECT_EQ(stats.num_cached_tokens > stats.num_prompt_tokens / 10, limits.enable_prefix_caching);
}

TEST(Scheduler, OverAMillionStepsLeaksNoBlockSharesNoWrittenOneAndStarvesNoRequest) {
  for (const bool looks_ahead : {false, true}) simulate(kLimits, 500'000, looks_ahead);
}

TEST(Scheduler, KeepsItsRulesWithNoCacheOrASmallOne) {
  SchedulerLimits limits = kLimits;
  limits.max_idle_blocks = 1;
  simulate(limits, 20'000);
  limits.enable_prefix_caching = false;
  simulate(limits, 20'000);
}

TEST(Scheduler, APromptsChunksShareTheirStepsWithDecoding) {
  Simulation simulation;
  simulation.add({1}, 9);
  simulation.step();
  simulation.add(std::vector<TokenId>(20, 2), 2);
  for (const int64_t expected : {9, 9, 2, 1}) {
    const Schedule& schedule = simulation.step();
    ASSERT_EQ(schedule.chunks.size(), 2);
    EXPECT_EQ(schedule.chunks[0].num_tokens, 1);
    EXPECT_EQ(schedule.chunks[1].num_tokens, expected);
    EXPECT_EQ(schedule.num_decodes, expected == 1 ? 2 : 1);
  }
}

TEST(Scheduler, EvictsTheLeastRecentlyUsedPrefixFromItsEnd) {
  Simulation simulation;
  const auto prompt = [](TokenId token, int blocks) { return std::vector<TokenId>(blocks * kBlockSize + 1, token); };
  EXPECT_EQ(simulation.cached_of(prompt(1, 4)), 0);
  EXPECT_EQ(simulation.cached_of(prompt(2, 4)), 0);
  EXPECT_EQ(simulation.cached_of(prompt(1, 4)), 4 * kBlockSize);
  EXPECT_EQ(simulation.cached_of(prompt(3, 4)), 0);  // Five blocks, where four hold nothing.
  EXPECT_EQ(simulation.cached_of(prompt(1, 4)), 4 * kBlockSize);
  EXPECT_EQ(simulation.cached_of(prompt(2, 4)), 3 * kBlockSize);
}

TEST(BlockPool, StopsTouchingNewBlocksOnceEnoughAreIdle) {
  BlockPool pool(1000, 1, /*max_idle_blocks=*/5);
  BlockId highest = 0;
  for (TokenId token = 0; token < 100; ++token) {
    const BlockId block = pool.allocate();
    pool.publish(block, kEmptyPrefix, std::span(&token, 1));
    pool.release(block);
    highest = std::max(highest, block);
  }
  EXPECT_EQ(highest, 4);
}

}  // namespace
}  // namespace tenon
