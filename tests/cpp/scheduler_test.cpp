#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "scheduler_simulation.h"

namespace tenon {
namespace {

using Grants = std::vector<Simulation::Grant>;
using Tokens = std::vector<TokenId>;

void add_random_request(Simulation& simulation, const Limits& limits, const auto& below) {
  Tokens prompt(1 + below(28));
  for (TokenId& token : prompt) token = below(8) == 0 ? 1 : 0;  // So that prefixes often agree.
  if (below(50) == 0) prompt.back() = Simulation::kPoison;
  const Simulation::Request request{.max_tokens = 1 + below(20),
                                    .client = below(3) == 0 ? std::nullopt : std::optional(below(2)),
                                    .is_scored = below(8) == 0,
                                    .salt = below(5) == 0 ? "salt" : "",
                                    .adapter = limits.max_adapters > 0 ? below(4) : kNoAdapter,
                                    .num_rewrites = below(4) == 0 ? 3 : 0};
  for (int64_t n = below(6) == 0 ? 3 : 1; n > 0; --n) simulation.add(prompt, request);
}

/// A pool that `holds_several` sequences must see many preemptions and cache hits.
void simulate(const Limits& limits, int64_t steps, bool looks_ahead, bool holds_several = true) {
  constexpr size_t kMostQueued = 12;
  // Each other request takes at most a step for each of its tokens, and pauses and failures add a few.
  constexpr int64_t kLongestWait = kMostQueued * 48 * 2;
  std::mt19937 random(3);
  const auto below = [&](size_t bound) { return static_cast<int64_t>(random() % bound); };
  Simulation simulation(limits, looks_ahead);
  simulation.drafts_poison = true;
  auto& unfinished = simulation.unfinished;
  const auto any_id = [&] { return std::next(unfinished.begin(), below(unfinished.size()))->first; };
  while (simulation.num_steps < steps) {
    while (unfinished.empty() || (unfinished.size() < kMostQueued && below(7) == 0))
      add_random_request(simulation, limits, below);
    if (below(40) == 0) {
      simulation.remove(any_id());
    } else if (below(3) == 0) {
      simulation.set_paused(any_id(), below(8) == 0);
    } else if (below(2000) == 0) {
      simulation.fail();
    } else {
      expect(simulation.num_steps - unfinished.begin()->second.arrival < kLongestWait, "no request starves");
      simulation.step();
    }
  }
  while (!unfinished.empty()) simulation.remove(any_id());
  const EngineStats stats = simulation.scheduler.stats();
  EXPECT_EQ(stats.num_waiting + stats.num_running + stats.num_paused + stats.num_used_kv_blocks, 0);
  EXPECT_GT(simulation.num_errors, steps / 2000);
  if (!holds_several) return;
  EXPECT_EQ(stats.num_accepted_tokens > steps / 50, limits.max_draft_tokens > 0);
  EXPECT_EQ(simulation.num_moved_chunks > steps / 500, limits.max_draft_tokens > 0 && looks_ahead);
  EXPECT_GT(stats.num_preemptions, steps / 50);
  EXPECT_EQ(stats.num_cached_tokens > stats.num_prompt_tokens / 50, limits.enable_prefix_caching);
}

TEST(Scheduler, OverAMillionStepsLeaksNoPageSharesNoWrittenOneAndStarvesNoRequest) {
  for (const bool looks_ahead : {false, true}) simulate(small_limits(), 500'000, looks_ahead);
}

TEST(Scheduler, KeepsItsRulesUnderWindows) {
  const CacheGroup full{.num_pages = 14};
  for (const bool looks_ahead : {false, true}) {
    simulate(small_limits({{.window = 6, .num_pages = 7}}), 20'000, looks_ahead);
    simulate(small_limits({{.window = 9, .num_pages = 3}}), 20'000, looks_ahead, /*holds_several=*/false);
    simulate(small_limits({{.window = 8, .num_pages = 9}, full, {.window = 1, .num_pages = 5}}), 20'000, looks_ahead);
  }
}

TEST(Scheduler, KeepsItsRulesWithBundles) {
  Limits limits = small_limits({{.num_pages = 20}, {.window = 8, .num_pages = 14}});
  limits.max_num_seqs = 8;
  for (const bool looks_ahead : {false, true}) simulate(limits, 20'000, looks_ahead);
}

TEST(Scheduler, KeepsItsRulesWithNoCacheOrASmallOne) {
  Limits limits = small_limits();
  limits.max_idle_pages = 1;
  simulate(limits, 20'000, false);
  limits.enable_prefix_caching = false;
  simulate(limits, 20'000, true);
}

TEST(Scheduler, APromptsChunksShareTheirStepsWithDecoding) {
  Simulation simulation;
  simulation.add({1}, {.max_tokens = 9, .client = 0});
  simulation.step();
  simulation.add(Tokens(20, 2), {.max_tokens = 2, .client = 0});
  for (const int64_t expected : {9, 9, 2}) EXPECT_EQ(simulation.step(), (Grants{{0, 1, true}, {1, expected, false}}));
  EXPECT_EQ(simulation.step(), (Grants{{1, 1, true}, {0, 1, true}}));
}

Limits roomy_limits(int64_t max_num_seqs, int64_t num_pages) {
  Limits limits = small_limits({{.num_pages = num_pages}});
  limits.max_model_len = 4096;
  limits.max_num_seqs = max_num_seqs;
  limits.max_num_batched_tokens = 512;
  limits.least_share = 32;
  return limits;
}

TEST(Scheduler, ARewrittenSequenceComputesOnlyItsNewTokenUnlessTheWrongOnesFilledAPage) {
  Simulation simulation(roomy_limits(4, 100));
  const RequestId id = simulation.add({5}, {.num_rewrites = 30});
  int64_t num_steps = 0;
  int64_t num_longer = 0;
  for (; simulation.unfinished.contains(id); ++num_steps) num_longer += simulation.step().at(0).num_tokens > 2 ? 1 : 0;
  EXPECT_EQ(num_steps, 1 + 30 * 3);
  EXPECT_LT(num_longer, 10);
}

TEST(Scheduler, KeepsItsRulesWithMoreAdaptersThanSlots) {
  Limits limits = small_limits();
  for (limits.max_adapters = 1; limits.max_adapters <= 2; ++limits.max_adapters) {
    for (const bool looks_ahead : {false, true}) simulate(limits, 20'000, looks_ahead, /*holds_several=*/false);
  }
}

TEST(Scheduler, ARequestThatWaitsForASlotHoldsBackLaterAdaptersButNotTheBaseModel) {
  Limits limits = roomy_limits(8, 100);
  limits.max_adapters = 1;
  Simulation simulation(limits);
  for (const AdapterId adapter : {1, 2, 1, 0})
    simulation.add({1}, {.max_tokens = adapter == 0 ? 1 : 2, .adapter = adapter});
  EXPECT_EQ(simulation.step(), (Grants{{0, 1, false}, {3, 1, false}}));
  EXPECT_EQ(simulation.step(), (Grants{{0, 1, true}}));
  EXPECT_EQ(simulation.step(), (Grants{{1, 1, false}}));
}

Tokens counting(TokenId first, int64_t length) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), 100 + first);
  return tokens;
}

/// The tokens of all the steps that a request of 8 tokens in and 8 out takes.
int64_t tokens_beside_a_short_request(Simulation& simulation) {
  const RequestId id = simulation.add(Tokens(8, 3), {.max_tokens = 8});
  int64_t tokens = 0;
  while (simulation.unfinished.contains(id)) {
    for (const Simulation::Grant& grant : simulation.step()) tokens += grant.num_tokens;
  }
  return tokens;
}

TEST(Scheduler, AShortRequestStartsAtOnceBesideALongPromptAndItsStepsAreShort) {
  Simulation simulation(roomy_limits(256, 2000));
  simulation.add(counting(0, 4000), {});
  EXPECT_EQ(simulation.step(), (Grants{{0, 512, false}}));
  EXPECT_EQ(tokens_beside_a_short_request(simulation), 8 + 7 + 8 * 32);
  EXPECT_EQ(simulation.step(), (Grants{{0, 512, false}}));
}

TEST(Scheduler, AShortRequestGetsASeatAndPagesFromAClientWithThousandsOfPrompts) {
  for (const auto& [seats, pages] : {std::pair(256, 4000), {256, 300}, {1, 300}}) {
    Simulation simulation(roomy_limits(seats, pages));
    for (int i = 0; i < 2000; ++i) simulation.add(counting(i, 10), {.max_tokens = 20, .client = 0});
    for (int i = 0; i < 10; ++i) simulation.step();
    EXPECT_LE(tokens_beside_a_short_request(simulation), 8 + 7 + 8 * 32);
    simulation.finish(1999);
  }
}

/// For each request, the steps that gave it tokens; and the tokens of all.
std::pair<std::map<RequestId, std::vector<int64_t>>, int64_t> run_to_the_end(Simulation& simulation) {
  std::map<RequestId, std::vector<int64_t>> steps;
  int64_t tokens = 0;
  while (!simulation.unfinished.empty()) {
    for (const Simulation::Grant& grant : simulation.step()) {
      steps[grant.id].push_back(simulation.num_steps);
      tokens += grant.num_tokens;
    }
  }
  return {steps, tokens};
}

TEST(Scheduler, PromptsOfOneLengthEndInOrderOfArrivalAndAShortOneCutsIn) {
  Limits limits = roomy_limits(64, 8000);
  limits.least_share = limits.max_num_batched_tokens;
  Simulation simulation(limits);
  for (int i = 0; i < 12; ++i) simulation.add(counting(i, i < 11 ? 1024 : 8), {});
  const auto steps = run_to_the_end(simulation).first;
  EXPECT_EQ(steps.at(11), std::vector<int64_t>{1});
  for (int i = 0; i < 11; ++i) EXPECT_LE(steps.at(i).back(), 2 * (i + 1) + 1);
}

TEST(Scheduler, APreemptedAnswerGoesOnBeforeAnyNewOneStarts) {
  Simulation simulation(roomy_limits(64, 40));
  for (int i = 0; i < 40; ++i) simulation.add(counting(i, 8), {.max_tokens = 30});
  const auto steps = run_to_the_end(simulation).first;
  EXPECT_GT(simulation.scheduler.stats().num_preemptions, 0);
  for (int i = 1; i < 40; ++i) EXPECT_LE(steps.at(i - 1).back(), steps.at(i).back());
}

TEST(Scheduler, TheAnswersToOnePromptRunTogetherInAFullPool) {
  Simulation simulation(roomy_limits(16, 160));
  for (int i = 0; i < 20 * 4; ++i) simulation.add(counting(i / 4, 201), {.max_tokens = 20, .client = i / 4});
  EXPECT_LT(run_to_the_end(simulation).second, 20 * (201 + 4 * 20) * 12 / 10);
  EXPECT_LT(simulation.num_steps, 10 * 30);  // Two requests fit at a time.
}

TEST(Scheduler, LongPromptsUnderAWindowAreComputedOnce) {
  Limits limits = roomy_limits(16, 0);
  limits.groups = {{.window = 256, .num_pages = 500}};
  Simulation simulation(limits);
  for (int i = 0; i < 8; ++i) simulation.add(counting(i, 3000), {.max_tokens = 10});
  EXPECT_LT(run_to_the_end(simulation).second, 8 * 3010);
}

TEST(Scheduler, ClientsWithTheSamePromptComputeItOnce) {
  Simulation simulation(roomy_limits(8, 8000));
  for (int i = 0; i < 6; ++i) simulation.add(counting(0, 4000), {});
  EXPECT_LT(run_to_the_end(simulation).second, 4400);
}

TEST(Scheduler, APausedSequenceKeepsItsPagesUntilAnotherNeedsThem) {
  Limits limits = small_limits();
  limits.enable_prefix_caching = false;
  Simulation simulation(limits);
  simulation.add(Tokens(9, 2), {.max_tokens = 9});
  simulation.step();
  for (const auto& [others_length, to_compute] : {std::pair(30, 1), {40, 10}}) {
    simulation.set_paused(0, true);
    simulation.cached_of(Tokens(others_length, 3));
    EXPECT_FALSE(simulation.scheduler.has_work());
    simulation.set_paused(0, false);
    EXPECT_EQ(simulation.step(), (Grants{{0, to_compute, false}}));
  }
}

TEST(Scheduler, SharesAPrefixOnlyUnderTheSameSalt) {
  Simulation simulation;
  const Tokens prompt(2 * kPageSize + 1, 1);
  for (const char* salt : {"", "a", "b"}) EXPECT_EQ(simulation.cached_of(prompt, salt), 0);
  for (const char* salt : {"", "a", "b"}) EXPECT_EQ(simulation.cached_of(prompt, salt), 2 * kPageSize);
}

TEST(Scheduler, ResumesUnderAWindowThoughThePagesBeforeItAreGone) {
  Simulation simulation(small_limits({{.window = 6, .num_pages = 5}}));
  EXPECT_EQ(simulation.cached_of(counting(0, 41)), 0);
  EXPECT_EQ(simulation.cached_of(counting(0, 45)), 40);
  EXPECT_EQ(simulation.cached_of(counting(0, 13)), 0);
}

TEST(Scheduler, EvictsTheLeastRecentlyUsedPrefixFromItsEnd) {
  Simulation simulation;
  const auto prompt = [](TokenId token) { return Tokens(4 * kPageSize + 1, token); };
  EXPECT_EQ(simulation.cached_of(prompt(1)), 0);
  EXPECT_EQ(simulation.cached_of(prompt(2)), 0);
  EXPECT_EQ(simulation.cached_of(prompt(1)), 4 * kPageSize);
  EXPECT_EQ(simulation.cached_of(prompt(3)), 0);  // Five pages, where four hold nothing.
  EXPECT_EQ(simulation.cached_of(prompt(1)), 4 * kPageSize);
  EXPECT_EQ(simulation.cached_of(prompt(2)), 3 * kPageSize);
}

Limits with_states(Limits limits, int64_t num_slots) {
  limits.num_state_slots = limits.max_idle_states = num_slots;
  return limits;
}

TEST(RecurrentStates, AreRightUnderEveryKindOfPressure) {
  Limits bundles = small_limits({{.num_pages = 20}, {.window = 8, .num_pages = 14}});
  bundles.max_num_seqs = 8;
  Limits uncached = small_limits();
  uncached.enable_prefix_caching = false;
  for (const bool looks_ahead : {false, true}) {
    simulate(with_states(small_limits(), 24), 50'000, looks_ahead);
    simulate(with_states(bundles, 24), 20'000, looks_ahead);
    simulate(with_states(uncached, 4), 10'000, looks_ahead);
    for (const int64_t slots : {2, 3, 6}) {
      simulate(with_states(small_limits({{.num_pages = 40}}), slots), 20'000, looks_ahead, /*holds_several=*/false);
    }
  }
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Runs one request, and returns its prompt with all but the last token of its answer.
Tokens answered(Simulation& simulation, const Tokens& prompt, int64_t max_tokens) {
  simulation.finish(simulation.add(prompt, {.max_tokens = max_tokens}));
  return simulation.last_computed;
}

TEST(RecurrentStates, ANextTurnResumesWhetherItRepeatsTheAnswerOrRewritesIt) {
  for (const bool looks_ahead : {false, true}) {
    Simulation simulation(with_states(roomy_limits(4, 400), 5), looks_ahead);
    const Tokens turn = answered(simulation, counting(0, 41), 102);
    EXPECT_EQ(simulation.cached_of(joined(counting(0, 39), {7, 7, 7})), 32);
    EXPECT_EQ(simulation.cached_of(joined(turn, {7, 7, 7})), 140);
  }
}

Limits with_drafts(Limits limits) {
  limits.max_draft_tokens = 9;
  return limits;
}

TEST(Drafts, LeaveNoRejectedTokenInThePrefixCacheAWindowOrAState) {
  Limits uncached = small_limits();
  uncached.enable_prefix_caching = false;
  const Limits windows =
      small_limits({{.window = 8, .num_pages = 9}, {.num_pages = 14}, {.window = 1, .num_pages = 7}});
  for (const bool looks_ahead : {false, true}) {
    for (const Limits& limits : {small_limits(), windows, uncached}) {
      simulate(with_drafts(limits), 30'000, looks_ahead);
      simulate(with_drafts(with_states(limits, 24)), 30'000, looks_ahead);
    }
    simulate(with_drafts(with_states(small_limits({{.num_pages = 40}}), 8)), 20'000, looks_ahead,
             /*holds_several=*/false);
  }
}

TEST(Drafts, LeaveTheSnapshotsThatPlainDecodingWould) {
  for (int64_t round = 0; round < 28; ++round) {
    const int64_t length = 96 + round / 2;
    Simulation simulation(with_drafts(with_states(roomy_limits(4, 400), 20)), /*looks_ahead=*/round % 2 == 1);
    const Tokens turn = answered(simulation, counting(0, 41), length);
    ASSERT_GT(simulation.scheduler.stats().num_accepted_tokens, 0);
    EXPECT_EQ(simulation.cached_of(joined(counting(0, 39), {7, 7, 7})), 32);
    EXPECT_EQ(simulation.cached_of(joined(turn, {7, 7, 7})), (40 + length) / kPageSize * kPageSize);
  }
}

TEST(RecurrentStates, ASystemPromptIsReusedOnceTwoPromptsHaveSharedIt) {
  Simulation simulation(with_states(roomy_limits(4, 400), 5));
  const auto ask = [&](TokenId token) { return simulation.cached_of(joined(counting(0, 102), Tokens(30, token))); };
  EXPECT_EQ(ask(1), 0);
  EXPECT_EQ(ask(2), 0);
  for (TokenId token = 3; token < 20; ++token) EXPECT_EQ(ask(token), 100);
}

TEST(RecurrentStates, ASecondQuestionReusesMostOfALongText) {
  Simulation simulation(with_states(roomy_limits(4, 4000), 5));
  EXPECT_EQ(simulation.cached_of(joined(counting(0, 2000), Tokens(40, 1))), 0);
  EXPECT_EQ(simulation.cached_of(joined(counting(0, 2000), Tokens(40, 2))), 2040 - 256);
}

TEST(RecurrentStates, RequestsThatArriveTogetherWaitForEachOthersSnapshots) {
  for (const std::optional<ClientId> client : {std::optional<ClientId>(0), std::optional<ClientId>()}) {
    Simulation simulation(with_states(roomy_limits(32, 8000), 64));
    for (int i = 0; i < 8; ++i) simulation.add(counting(0, 200), {.client = client});
    EXPECT_EQ(run_to_the_end(simulation).second, 200 + 7 * 8);
    for (int i = 0; i < 20; ++i) simulation.add(joined(counting(1, 100), Tokens(20, i)), {.client = client});
    EXPECT_EQ(run_to_the_end(simulation).second, 2 * 100 + 20 * 20);
  }
}

TEST(PagePool, StopsTouchingNewPagesOnceEnoughAreIdleAndForgetsTheirSalts) {
  PrefixTree prefixes(1, 1);
  PagePool pool(prefixes, 1000, /*max_idle_pages=*/5);
  PageId highest = 0;
  for (TokenId token = 0; token < 100; ++token) {
    pool.reserve(1);
    const PageId page = pool.allocate();
    const PrefixId prefix = prefixes.descend(prefixes.hold_root(std::to_string(token)), std::span(&token, 1));
    pool.publish(page, prefix);
    prefixes.release(prefix);
    pool.release(page);
    highest = std::max(highest, page);
  }
  EXPECT_EQ(highest, 4);
  EXPECT_FALSE(prefixes.root("94"));
  EXPECT_TRUE(prefixes.root("95"));
}

}  // namespace
}  // namespace tenon
