#include "speculation/speculator.h"

#include <numeric>
#include <ranges>

#include "runner/step_inputs.h"

namespace tenon {
namespace {

// The estimates are rough.
constexpr double kLeastSpeedUp = 1.05;
// It takes a step or two to stop looking ahead, so a short gap between matches does not start it again.
constexpr int64_t kStepsToWait = 4;
// Small gains that come seldom never add up to a plan.
constexpr double kForgoneKeptPerStep = 0.99;
// Planning a call takes about as long as running a few. So a plan that took more steps than this was held up.
constexpr double kMostStepsForPlan = 16;

// Each width needs plans of its own, so few are used.
bool is_usual_width(int64_t width) { return bucket(1 + width, 4) == 1 + width; }

}  // namespace

Speculator::Speculator(std::unique_ptr<Drafter> drafter, SpeculationSettings settings, const Limits& limits,
                       Stall stall)
    : drafter_(std::move(drafter)),
      settings_(std::move(settings)),
      max_draft_tokens_(limits.max_draft_tokens),
      stall_(std::move(stall)),
      gains_(limits.max_num_seqs * settings_.max_drafts) {
  hopeful_.reserve(limits.max_num_seqs);
}

Speculator::Choice Speculator::choose(const Schedule& schedule, bool is_collected) {
  const int64_t batch = std::ssize(schedule.chunks);
  // Prompts keep a device's arithmetic busy, so beside them a draft costs as much as a token.
  if (batch == 0 || schedule.num_decodes < batch) {
    costs_.drop_reference();
    steps_to_wait_ = 0;
    return {};
  }
  foresee(schedule);
  if (!hopeful_.empty()) costs_.age(batch);
  forgone_seconds_ *= kForgoneKeptPerStep;
  const bool is_tuned = settings_.drafts_by_batch_size.empty();
  const Candidate best = is_tuned ? best_size(schedule) : Candidate{{batch, std::ssize(hopeful_), fixed_width(batch)}};
  const bool can_be_timed = !is_tuned || costs_.has_reference(batch);
  const bool wants_drafts = best.size.drafted * best.size.width > 0;
  if (drafter_->needs_last_tokens()) {
    // While steps look ahead, it lets one of them give a missing reference first.
    const bool waits = wants_drafts && (can_be_timed || needs_last_tokens());
    steps_to_wait_ = waits ? kStepsToWait : std::max<int64_t>(steps_to_wait_ - 1, 0);
    if (!is_collected) return {};
  }
  if (!wants_drafts || !can_be_timed) return {};
  forgone_seconds_ -= best.stall;
  rank(best.size.width);
  return {std::span(hopeful_).first(best.size.drafted), best.size.width};
}

double Speculator::yield(const StepCosts::Size& size) const {
  double gains = 0;
  for (const int64_t chunk : std::span(hopeful_).first(size.drafted)) gains += gain(chunk, size.width);
  return 1 + gains / static_cast<double>(size.batch);
}

void Speculator::note(const Timing& timing) {
  const auto& [size, yield, gave_up_looking_ahead, drafting_seconds, seconds] = timing;
  if (!costs_.has_reference(size.batch)) {
    if (size.drafted == 0) costs_.note_plain(size.batch, seconds);
  } else if (size.drafted > 0) {
    costs_.note_drafted(size, yield, drafting_seconds, seconds - drafting_seconds);
  } else {
    gave_up_looking_ahead ? costs_.note_waiting(size.batch, seconds) : costs_.note_plain(size.batch, seconds);
  }
}

void Speculator::foresee(const Schedule& schedule) {
  hopeful_.clear();
  for (int64_t chunk = 0; chunk < std::ssize(schedule.chunks); ++chunk) {
    const Sequence& sequence = *schedule.chunks[chunk].sequence;
    const std::span gains = std::span(gains_).subspan(chunk * settings_.max_drafts, settings_.max_drafts);
    drafter_->foresee(sequence, gains);
    if (gains.front() == 0 || sequence.room_for_drafts() < 1) continue;
    std::partial_sum(gains.begin(), gains.end(), gains.begin());
    std::ranges::fill(gains | std::views::drop(sequence.room_for_drafts()), 0);
    hopeful_.push_back(chunk);
  }
}

void Speculator::rank(int64_t width) {
  std::ranges::sort(hopeful_, {}, [&](int64_t chunk) { return std::pair(-gain(chunk, width), chunk); });
}

// A size that needs a new plan is taken only once going without has lost as much time as the plan will. So neither
// choice can lose much more than the other would have.
Speculator::Candidate Speculator::best_size(const Schedule& schedule) {
  const int64_t batch = std::ssize(schedule.chunks);
  Candidate best{{batch}, kLeastSpeedUp * static_cast<double>(batch)};
  Candidate best_planned = best;
  const double most_stall = kMostStepsForPlan * costs_.seconds(best.size);
  const int64_t most = hopeful_.empty() ? 0 : std::min(max_draft_tokens_, costs_.allowance(batch));
  for (int64_t width = 1; width <= std::min(settings_.max_drafts, most); ++width) {
    if (!is_usual_width(width) && width < settings_.max_drafts) continue;
    rank(width);
    auto tokens = static_cast<double>(batch);
    for (int64_t drafted = 1; drafted <= std::min(std::ssize(hopeful_), most / width); ++drafted) {
      tokens += gain(hopeful_[drafted - 1], width);
      if (tokens <= best_planned.rate) continue;
      const StepCosts::Size size{batch, drafted, width};
      const double rate = tokens / costs_.cost(size);
      if (rate <= best_planned.rate) continue;
      const Candidate candidate{size, rate, std::min(stall_(schedule, size), most_stall)};
      if (rate > best.rate) best = candidate;
      if (candidate.stall == 0) best_planned = candidate;
    }
  }
  forgone_seconds_ += (1 - best_planned.rate / best.rate) * costs_.seconds(best_planned.size);
  return forgone_seconds_ >= best.stall ? best : best_planned;
}

// As in vLLM, a batch size that no row names has the count of the row before.
int64_t Speculator::fixed_width(int64_t batch) const {
  int64_t width = 0;
  for (const auto& [first, last, drafts] : settings_.drafts_by_batch_size) {
    if (batch >= first) width = drafts;
  }
  return std::min(width, max_draft_tokens_);
}

}  // namespace tenon
