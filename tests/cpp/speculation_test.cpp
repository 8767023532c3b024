#include <random>
#include <set>

#include "engine/stepper.h"
#include "speculation/lookup.h"
#include "support.h"

namespace tenon {
namespace {

using Text = std::vector<TokenId>;

/// Feeds a lookup the tokens of one sequence.
class LookupOfText {
 public:
  explicit LookupOfText(const Text& prompt, int64_t shortest = 2, int64_t longest = 32) : lookup_(shortest, longest) {
    sequence_ = {.tokens = prompt, .prompt_length = std::ssize(prompt), .max_length = 5000};
    sequence_.draft_notes = lookup_.start_notes();
  }

  /// The chance of the first draft.
  float add(TokenId token) {
    sequence_.tokens.push_back(token);
    std::array<float, 4> chances = {};
    lookup_.foresee(sequence_, chances);
    return chances[0];
  }

  Text drafts_after(TokenId token) {
    if (add(token) == 0) return {};
    Text drafts(4);
    lookup_.draft(std::array{Chunk{&sequence_, 1, drafts}});
    return drafts;
  }

 private:
  Lookup lookup_;
  Sequence sequence_;
};

TEST(Lookup, DraftsWhatFollowedTheLongestMatchAndThenTheLatest) {
  const Text text = {1, 2, 3, 10, 11, 12, 13, 9, 2, 3, 20, 21, 22, 23, 8, 2, 3, 30, 31, 32, 33};
  const auto after = [&](const Text& end, int64_t shortest, int64_t longest) {
    Text prompt = text;
    prompt.insert(prompt.end(), end.begin(), end.end() - 1);
    return LookupOfText(prompt, shortest, longest).drafts_after(end.back());
  };
  EXPECT_EQ(after({1, 2, 3}, 2, 32), (Text{10, 11, 12, 13}));
  EXPECT_EQ(after({7, 2, 3}, 2, 32), (Text{30, 31, 32, 33}));
  EXPECT_EQ(after({9, 2, 3}, 2, 32), (Text{20, 21, 22, 23}));
  EXPECT_EQ(after({7, 2, 3}, 3, 32), Text());
  EXPECT_EQ(after({5, 6, 5, 6}, 2, 32), (Text{5, 6, 5, 6}));
  EXPECT_EQ(LookupOfText({4}, 5, 5).drafts_after(4), Text());
}

TEST(Lookup, LearnsWithoutDraftingWhetherItsMatchesGoOn) {
  std::mt19937 random(1);
  Text noise(2000);
  for (TokenId& token : noise) token = static_cast<TokenId>(random() % 12);
  LookupOfText of_noise({0});
  LookupOfText of_copy(noise);
  std::array<float, 2> sums = {};
  for (const TokenId token : noise) {
    sums[0] += of_noise.add(token);
    sums[1] += of_copy.add(token);
  }
  EXPECT_LT(sums[0] / 2000, 0.2);
  EXPECT_GT(sums[1] / 2000, 0.95);
}

class SteadyDrafter : public Drafter {
 public:
  explicit SteadyDrafter(const float& acceptance) : acceptance_(&acceptance) {}

  std::shared_ptr<DraftNotes> start_notes() override { return nullptr; }
  void foresee(const Sequence& /*sequence*/, std::span<float> chances) override {
    for (float so_far = 1; float& chance : chances) chance = so_far *= *acceptance_;
  }
  void draft(std::span<const Chunk> /*chunks*/) override {}

 private:
  const float* acceptance_;
};

/// A device whose steps are free of charge up to `free_rows`, and whose timings are noisy.
struct ImaginedLoad {
  int64_t batch;
  float acceptance;
  double free_rows;
  double seconds_per_round = 0;
  double host_seconds = 0;    ///< Between steps, unless they look ahead.
  double plan_seconds = 0;    ///< For each new size.
  int period = 0;             ///< If not 0, the drafter has a guess only in three steps of so many.
  int steps_per_plan = 1000;  ///< Contexts grow, and then need new plans.

  double seconds(const StepCosts::Size& size) const {
    return std::max(1.0, static_cast<double>(batch + size.drafted * size.width) / free_rows);
  }
  double tokens(const StepCosts::Size& size) const {
    auto sum = static_cast<double>(batch);
    for (int64_t index = 1; index <= size.width; ++index)
      sum += static_cast<double>(size.drafted) * std::pow(acceptance, index);
    return sum;
  }
  double drafting_seconds(const StepCosts::Size& size) const {
    return seconds_per_round * static_cast<double>(size.width);
  }

  /// Of any one size.
  double best_rate() const {
    double best = 0;
    for (int64_t width = 0; width <= 15; ++width) {
      for (StepCosts::Size size{batch, 0, width}; size.drafted <= batch; ++size.drafted) {
        best = std::max(best, tokens(size) / (seconds(size) + drafting_seconds(size)));
      }
    }
    return best;
  }

  double tuned_rate() const {
    float chance = acceptance;
    std::set<std::pair<int64_t, int64_t>> planned;
    const auto stall = [&](const Schedule& /*schedule*/, const StepCosts::Size& size) {
      return size.drafted == 0 || planned.contains({size.drafted, size.width}) ? 0 : plan_seconds;
    };
    Speculator speculator(std::make_unique<SteadyDrafter>(chance), SpeculationSettings::of({.method = "ngram"}),
                          {.max_num_seqs = batch, .max_draft_tokens = 128}, stall);
    const Sequence sequence{.max_length = 100};
    const Schedule schedule{std::vector(batch, Chunk{&sequence, 1}), batch};
    std::mt19937 random(2);
    const auto noisy = [&](double time) {
      return time * (random() % 50 == 0 ? 3 : 1 + static_cast<double>(random() % 50) / 1000);
    };
    double all_tokens = 0;
    double all_seconds = 0;
    for (int step = 0; step < 1000; ++step) {
      if (step % steps_per_plan == 0) planned.clear();
      chance = period == 0 || step % period < 3 ? acceptance : 0;
      const bool waits = host_seconds > 0 && speculator.needs_last_tokens();
      const auto [chunks, width] = speculator.choose(schedule, /*is_collected=*/waits || host_seconds == 0);
      const StepCosts::Size size{batch, std::ssize(chunks), width};
      const double stalled = stall(schedule, size);
      planned.emplace(size.drafted, size.width);
      const double stepping = seconds(size) + (waits ? host_seconds : 0);
      const double drafting = noisy(drafting_seconds(size));
      if (stalled == 0) speculator.note({size, speculator.yield(size), waits, drafting, drafting + noisy(stepping)});
      all_tokens += tokens(size);
      all_seconds += stepping + drafting_seconds(size) + stalled;
    }
    return all_tokens / all_seconds;
  }
};

TEST(Speculator, ComesNearTheBestFixedChoiceForEachLoadAndNeverFarBelowPlainDecoding) {
  for (const int64_t batch : {1, 4, 32, 100}) {
    for (const float acceptance : {0.05F, 0.5F, 0.8F, 0.98F}) {
      for (const auto& [free_rows, per_round] :
           {std::pair(1.0, 0.0), {4, 0}, {4, 0.1}, {100, 0}, {100, 0.1}, {100, 1}}) {
        const ImaginedLoad load{batch, acceptance, free_rows, per_round};
        SCOPED_TRACE(
            text("batch {}, acceptance {}, {} free rows, {} a round", batch, acceptance, free_rows, per_round));
        const double rate = load.tuned_rate();
        EXPECT_GT(rate, 0.85 * load.best_rate());
        EXPECT_GT(rate, 0.98 * load.tokens({}) / load.seconds({}));
      }
    }
  }
}

// The step is that of a small model on a GPU, where the host's work and a new plan count for most.
TEST(Speculator, LosesAtMostTwoPercentToWaitingForTheHostAndToNewPlans) {
  for (const int64_t batch : {1, 4, 32}) {
    for (const float acceptance : {0.05F, 0.15F, 0.3F, 0.9F}) {
      for (const int period : {0, 10, 100}) {
        const ImaginedLoad load{batch,
                                acceptance,
                                /*free_rows=*/100,
                                /*seconds_per_round=*/0,
                                /*host_seconds=*/0.15,
                                /*plan_seconds=*/10,
                                period,
                                /*steps_per_plan=*/250};
        SCOPED_TRACE(text("batch {}, acceptance {}, period {}", batch, acceptance, period));
        const double speed_up = load.tuned_rate() / (load.tokens({}) / load.seconds({}));
        EXPECT_GT(speed_up, acceptance > 0.5 && period == 0 ? 1.5 : 0.98);
      }
    }
  }
}

}  // namespace
}  // namespace tenon
