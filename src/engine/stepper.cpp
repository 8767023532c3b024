#include "engine/stepper.h"

#include <utility>

#include "core/uniform.h"
#include "speculation/lookup.h"
#include "speculation/mtp_drafter.h"

namespace tenon {
namespace {

using StepClock = std::chrono::steady_clock;

double seconds_between(StepClock::time_point start, StepClock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

// Every token that ends a request unless it sets ignore_eos. Some configs name one outside the vocabulary.
std::vector<TokenId> end_tokens_of(const ModelTraits& traits, const std::vector<TokenId>& extra) {
  std::vector<int64_t> named = traits.eos_token_ids;
  named.insert(named.end(), extra.begin(), extra.end());
  std::erase_if(named, [&](int64_t token) { return token < 0 || token >= traits.vocab_size; });
  return {named.begin(), named.end()};
}

std::string non_finite_message(DType dtype) {
  return text(
      "the model's logits are not finite (NaN or infinity), so no token can be picked. {}; `tenon verify` names "
      "the first call that goes wrong",
      dtype == DType::kFloat16 ? "float16 overflows above 65,504, so try dtype=\"bfloat16\" or \"float32\" (--dtype), "
                                 "and else suspect the weights"
                               : "The checkpoint's weights may be damaged, or a provider faulty");
}

}  // namespace

Stepper::Stepper(Worker& worker, const EngineOptions& options, Team* team, std::unique_ptr<Drafter> drafter)
    : runner_(worker, team),
      max_model_len_(worker.limits().max_model_len),
      vocab_size_(worker.model().traits().vocab_size),
      dtype_(worker.model().dtype()),
      end_tokens_(end_tokens_of(worker.model().traits(), options.extra_eos_token_ids)),
      seed_(options.seed),
      scheduler_(worker.limits()) {
  using enum SpeculationSettings::Method;
  const SpeculationSettings& settings = worker.speculation();
  if (!drafter && settings.method == kNgram) {
    drafter = std::make_unique<Lookup>(settings.shortest_match, settings.longest_match);
  }
  if (!drafter && settings.method == kMtp) drafter = std::make_unique<MtpDrafter>();
  if (!drafter) return;
  speculator_.emplace(std::move(drafter), settings, worker.limits(),
                      [this](const Schedule& schedule, const StepCosts::Size& size) {
                        return runner_.seconds_to_plan(schedule, size.drafted, size.width);
                      });
}

Sequence Stepper::to_sequence(EngineRequest request) const {
  std::vector<TokenId>& stops = request.params.stop_token_ids;
  if (!request.params.ignore_eos) stops.insert(stops.end(), end_tokens_.begin(), end_tokens_.end());
  std::shared_ptr<Constraint> constraint;
  if (request.params.grammar) {
    constraint = std::make_shared<Constraint>(vocab_size_, stops);
    if (request.params.ignore_eos) stops.insert(stops.end(), end_tokens_.begin(), end_tokens_.end());
  }
  std::ranges::sort(stops);
  const AdapterId adapter = request.params.adapter;
  request.params.cache_salt.insert(0, text("{}:", adapter));
  const int64_t length = std::ssize(request.prompt);
  const int64_t room = max_model_len_ - length;
  const int64_t max_length = length + std::min(request.params.max_tokens.value_or(room), room);
  return {.params = std::move(request.params),
          .tokens = std::move(request.prompt),
          .prompt_length = length,
          .max_length = max_length,
          .constraint = std::move(constraint),
          .adapter = adapters_.at(adapter),
          .draft_notes = speculator_ ? speculator_->drafter().start_notes() : nullptr,
          .wants_pause = request.is_paused};
}

std::vector<RequestId> Stepper::add(std::vector<EngineRequest> requests, bool are_kept) {
  std::vector<Sequence> sequences;
  sequences.reserve(requests.size());
  for (EngineRequest& request : requests) sequences.push_back(to_sequence(std::move(request)));
  std::vector<RequestId> ids;
  ids.reserve(requests.size());
  const std::scoped_lock lock(mutex_);
  require(refusal_.empty(), "{}", refusal_);
  for (Sequence& sequence : sequences) {
    sequence.id = ids.emplace_back(next_id_++);
    sequence.client = ids.front();
    sequence.is_kept = are_kept;
    sequence.params.seed = sequence.params.seed.value_or(static_cast<int64_t>(mix_bits(mix_bits(seed_) + sequence.id)));
    scheduler_.add(std::move(sequence));
  }
  return ids;
}

bool Stepper::rewrite(RequestId id, std::span<const TokenId> prompt, int64_t max_tokens) {
  const std::scoped_lock lock(mutex_);
  return scheduler_.rewrite(id, prompt, max_tokens);
}

void Stepper::abort(std::optional<RequestId> id) {
  const std::scoped_lock lock(mutex_);
  for (const RequestId each : id ? std::vector{*id} : scheduler_.ids()) scheduler_.remove(each);
}

void Stepper::set_paused(RequestId id, bool is_paused) {
  const std::scoped_lock lock(mutex_);
  is_paused ? scheduler_.pause(id) : scheduler_.resume(id);
}

EngineStats Stepper::stats() const {
  const std::scoped_lock lock(mutex_);
  return scheduler_.stats();
}

void Stepper::between_steps(const std::function<void()>& work) {
  Lock lock(mutex_);
  ++num_awaiting_turn_;
  turn_ended_.wait(lock, [&] { return !is_running_ && !is_between_steps_; });
  --num_awaiting_turn_;
  is_between_steps_ = true;
  lock.unlock();
  const auto end_turn = [&] {
    lock.lock();
    is_between_steps_ = false;
    turn_ended_.notify_all();
  };
  try {
    work();
  } catch (...) {
    end_turn();
    throw;
  }
  end_turn();
}

void Stepper::forget_prefixes() {
  const std::scoped_lock lock(mutex_);
  scheduler_.forget_prefixes();
}

void Stepper::start_afresh() {
  const std::scoped_lock lock(mutex_);
  require(!scheduler_.has_partial_answers(),
          "a request has given only part of its answer, and the rest must come from the same weights; let it end, or "
          "abort it");
  runner_.collect(picks_);
  scheduler_.recover();
}

void Stepper::refuse_requests(std::string reason) {
  const std::scoped_lock lock(mutex_);
  require(reason.empty() || scheduler_.ids().empty(), "some requests are unfinished; let them end, or abort them");
  refusal_ = std::move(reason);
}

std::span<const TokenOutput> Stepper::step(const std::function<void(const Schedule&)>& observe) {
  Lock lock(mutex_);
  turn_ended_.wait(lock, [&] { return !is_between_steps_ && num_awaiting_turn_ == 0; });
  require(!is_running_, "another thread is in Engine::step");
  outputs_.clear();
  if (!scheduler_.has_work()) return {};
  is_running_ = true;
  try {
    if (runner_.holds_batch() && !may_look_ahead()) {
      exchange_batches({}, lock);
    } else {
      run_next_batch(observe, lock);
    }
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    is_running_ = false;
    turn_ended_.notify_all();
    scheduler_.recover();
    runner_.abandon();
    throw;
  }
  is_running_ = false;
  if (!scheduler_.has_work()) timing_.reset();  // A batch that is still held is collected only after an idle time.
  turn_ended_.notify_all();
  for (TokenOutput& output : outputs_) {
    if (output.finish_reason == FinishReason::kError && output.error.empty()) output.error = non_finite_message(dtype_);
  }
  return outputs_;
}

bool Stepper::may_look_ahead() const {
  return runner_.looks_ahead() && scheduler_.may_look_ahead() && !(speculator_ && speculator_->needs_last_tokens());
}

// One call collects at most one batch, since a failure in a second would lose the outputs of the first.
void Stepper::run_next_batch(const std::function<void(const Schedule&)>& observe, Lock& lock) {
  const bool runs_alone = !runner_.holds_batch();
  const Schedule& schedule = scheduler_.schedule();
  const std::optional timing = speculator_ ? add_drafts(*speculator_, schedule, lock) : std::nullopt;
  if (observe) observe(schedule);
  exchange_batches(schedule, lock, timing);
  if (runs_alone && !may_look_ahead()) exchange_batches({}, lock);
}

std::optional<Speculator::Timing> Stepper::add_drafts(Speculator& speculator, const Schedule& schedule, Lock& lock) {
  const bool runs_alone = !runner_.holds_batch();
  const auto [chunks, num_drafts] = speculator.choose(schedule, /*is_collected=*/runs_alone);
  if (schedule.chunks.empty() || !schedule.after_decodes().empty()) return {};
  if (num_drafts > 0) scheduler_.add_drafts(chunks, num_drafts);
  const std::span drafted = schedule.after_decodes();
  const StepCosts::Size size{std::ssize(schedule.chunks), std::ssize(drafted), schedule.num_drafts};
  Speculator::Timing timing{size, speculator.yield(size),
                            /*gave_up_looking_ahead=*/runs_alone && runner_.looks_ahead()};
  if (drafted.empty()) return timing;
  const auto start = StepClock::now();
  lock.unlock();
  speculator.drafter().draft(drafted);
  lock.lock();
  timing.drafting_seconds = seconds_between(start, StepClock::now());
  return timing;
}

// Queues `next`, which may be empty, and puts the tokens of the batch before it in the outputs.
void Stepper::exchange_batches(const Schedule& next, Lock& lock, const std::optional<Speculator::Timing>& timing) {
  picks_.clear();
  scores_.clear();
  lock.unlock();
  runner_.start(next);
  const bool collects = runner_.holds_batch();
  runner_.collect(picks_);
  if (collects && speculator_) time_collected(*speculator_);
  timing_ = timing;
  lock.lock();
  scheduler_.receive(picks_);
  lock.unlock();
  runner_.finish(next, scores_);
  lock.lock();
  scheduler_.advance(picks_, scores_, outputs_);
}

void Stepper::time_collected(Speculator& speculator) {
  const auto now = StepClock::now();
  const auto start = std::exchange(last_collected_, now);
  const bool has_built = std::exchange(num_plans_then_, runner_.num_plans_built()) != runner_.num_plans_built();
  if (!timing_ || has_built) return;
  timing_->seconds = seconds_between(start, now);
  timing_->drafting_seconds += runner_.drafting_seconds();
  speculator.note(*timing_);
}

}  // namespace tenon
