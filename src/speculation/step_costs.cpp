#include "speculation/step_costs.h"

#include <algorithm>
#include <bit>
#include <span>

namespace tenon {
namespace {

// Contexts grow, so a plain step's time holds for only so many steps.
constexpr int64_t kStepsPerReference = 64;
// As often, every cost shrinks a little. A size that was unlucky once is then tried again some day.
constexpr double kKeptPerAgeing = 0.9;
constexpr double kFirstCostPerDraft = 0.03;
constexpr int64_t kFirstAllowance = 3;
constexpr double kShareForTries = 0.005;
constexpr double kMostBalance = 4;
// A step is slow for many reasons and fast for only one, so a lower time counts for more.
constexpr double kWeightOfLower = 0.5;
constexpr double kWeightOfHigher = 0.2;
// A step that differs from its like by more than this has probably been held up, or the one before it has.
constexpr double kMostSurprise = 1.3;
// A drafting model may first have a whole prompt to catch up on.
constexpr double kMostFirstCostPerRound = 0.3;

// One for each size up to 8, and then four to an octave.
size_t size_class(int64_t size) {
  const int shift = std::max<int>(std::bit_width(static_cast<uint64_t>(size)) - 3, 0);
  return 4 * shift + (size >> shift);
}

// The size's own cost, or else the lesser of those of the nearest known sizes on either side.
std::optional<double> nearest(std::span<const std::optional<double>> costs, int64_t size) {
  const auto next = costs.begin() + static_cast<ptrdiff_t>(size_class(size)) + 1;
  if (next[-1]) return next[-1];
  const auto is_known = &std::optional<double>::has_value;
  const auto above = std::ranges::find_if(next, costs.end(), is_known);
  const auto below = std::ranges::find_if(std::reverse_iterator(next), costs.rend(), is_known);
  if (below == costs.rend()) return above == costs.end() ? std::nullopt : *above;
  return above == costs.end() ? *below : std::min(*above, *below);
}

double blend(double old, double sample) {
  return old + (sample < old ? kWeightOfLower : kWeightOfHigher) * (sample - old);
}

}  // namespace

double StepCosts::cost_per_draft(const Size& size) const {
  return nearest(batches_[size_class(size.batch)].per_draft, size.drafted * size.width)
      .value_or(kFirstCostPerDraft / static_cast<double>(size.batch));
}

double StepCosts::cost(const Size& size) const {
  const OfBatch& known = batches_[size_class(size.batch)];
  return 1 + static_cast<double>(size.drafted * size.width) * cost_per_draft(size) +
         static_cast<double>(size.width) * nearest(known.per_round, size.width).value_or(0);
}

double StepCosts::seconds(const Size& size) const {
  return cost(size) * batches_[size_class(size.batch)].plain_seconds;
}

int64_t StepCosts::allowance(int64_t batch) const {
  const OfBatch& known = batches_[size_class(batch)];
  return known.balance > 0 ? std::max({kFirstAllowance, batch, 2 * known.most_tried + 1}) : 0;
}

bool StepCosts::has_reference(int64_t batch) const { return steps_left_ > 0 && reference_class_ == size_class(batch); }

void StepCosts::age(int64_t batch) {
  --steps_left_;
  OfBatch& known = batches_[size_class(batch)];
  known.balance = std::min(known.balance + kShareForTries, kMostBalance);
  if (++known.age % kStepsPerReference != 0) return;
  for (auto* const costs : {&known.per_draft, &known.per_round}) {
    for (std::optional<double>& cost : *costs) {
      if (cost) *cost *= kKeptPerAgeing;
    }
  }
}

// A surprise becomes the reference only once another plain step has confirmed it.
void StepCosts::note_plain(int64_t batch, double seconds) {
  double& plain = batches_[size_class(batch)].plain_seconds;
  const bool is_surprise = seconds > kMostSurprise * plain || plain > kMostSurprise * seconds;
  plain = has_reference(batch) && !is_surprise ? blend(plain, seconds) : seconds;
  reference_class_ = size_class(batch);
  steps_left_ = is_surprise ? 0 : kStepsPerReference;
}

void StepCosts::note_waiting(int64_t batch, double seconds) {
  OfBatch& known = batches_[size_class(batch)];
  known.balance -= std::clamp(seconds / known.plain_seconds, 1.0, kMostSurprise) - 1;
}

void StepCosts::note_drafted(const Size& size, double yield, double drafting_seconds, double step_seconds) {
  OfBatch& known = batches_[size_class(size.batch)];
  const auto drafts = static_cast<double>(size.drafted * size.width);
  std::optional<double>& verifying = known.per_draft[size_class(size.drafted * size.width)];
  double steps = std::max(step_seconds / known.plain_seconds, 1.0);
  const double most_expected = kMostSurprise * (1 + drafts * cost_per_draft(size));
  // A size that seems dear is not tried again for long, so a first surprise must be confirmed.
  known.has_doubted = !verifying && steps > most_expected && !known.has_doubted;
  if (verifying || known.has_doubted) steps = std::min(steps, most_expected);
  const double per_draft = (steps - 1) / drafts;
  if (!known.has_doubted) verifying = blend(verifying.value_or(per_draft), per_draft);

  const std::optional<double> expected = nearest(known.per_round, size.width);
  const double per_round = std::min(drafting_seconds / known.plain_seconds / static_cast<double>(size.width),
                                    kMostFirstCostPerRound + 2 * expected.value_or(0));
  std::optional<double>& drafting = known.per_round[size_class(size.width)];
  drafting = blend(drafting.value_or(per_round), per_round);

  if (!known.has_doubted) known.most_tried = std::max(known.most_tried, size.drafted * size.width);
  known.balance += yield - steps - per_round * static_cast<double>(size.width);
}

}  // namespace tenon
