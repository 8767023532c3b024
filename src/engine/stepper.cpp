#include "engine/stepper.h"

#include "core/uniform.h"

namespace tenon {

RequestId Stepper::add(std::vector<TokenId> prompt, SamplingParams params) {
  const ModelConfig& config = runner_->config();
  for (const int64_t token : config.eos_token_ids) {
    const bool can_occur = token >= 0 && token < config.vocab_size;
    if (can_occur && !params.ignore_eos) params.stop_token_ids.push_back(static_cast<TokenId>(token));
  }
  std::ranges::sort(params.stop_token_ids);
  const int64_t length = std::ssize(prompt);
  const int64_t room = runner_->limits().max_model_len - length;
  const int64_t max_length = length + std::min(params.max_tokens.value_or(room), room);

  const std::scoped_lock lock(mutex_);
  params.seed = params.seed.value_or(static_cast<int64_t>(mix_bits(mix_bits(seed_) + next_id_)));
  scheduler_.add({.id = next_id_,
                  .params = std::move(params),
                  .tokens = std::move(prompt),
                  .prompt_length = length,
                  .max_length = max_length});
  return next_id_++;
}

void Stepper::abort(std::optional<RequestId> id) {
  const std::scoped_lock lock(mutex_);
  for (const RequestId each : id ? std::vector{*id} : scheduler_.ids()) leaving_.push_back(each);
  if (!is_running_) remove_leaving();
}

EngineStats Stepper::stats() const {
  const std::scoped_lock lock(mutex_);
  EngineStats stats = scheduler_.stats();
  stats.num_generated_tokens = num_generated_tokens_;
  return stats;
}

std::span<const TokenOutput> Stepper::step() {
  Lock lock(mutex_);
  require(!is_running_, "another thread is in Engine::step");
  outputs_.clear();
  if (scheduler_.is_idle()) return {};
  is_running_ = true;
  try {
    exchange_batches(scheduler_.schedule(), lock);
    if (!runner_->looks_ahead()) exchange_batches({}, lock);
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    is_running_ = false;
    scheduler_.recover();
    remove_leaving();
    runner_->abandon();
    throw;
  }
  is_running_ = false;
  return outputs_;
}

// Queues `next`, which may be empty, and puts the tokens of the batch before it in the outputs.
void Stepper::exchange_batches(const Schedule& next, Lock& lock) {
  lock.unlock();
  runner_->start(next);
  runner_->collect(outputs_);
  receive_tokens();
  runner_->finish(next);
  lock.lock();

  std::ranges::sort(leaving_);
  std::erase_if(outputs_, [&](const auto& each) { return std::ranges::binary_search(leaving_, each.request_id); });
  for (TokenOutput& output : outputs_) settle(output);
  if (!next.chunks.empty()) scheduler_.advance();
  remove_leaving();
}

// The tokens stay awaited until nothing can fail, so that a failed step computes them again.
void Stepper::receive_tokens() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(outputs_, [&](const TokenOutput& output) {
    Sequence* const sequence = scheduler_.find(output.request_id);
    if (sequence != nullptr) sequence->tokens.back() = output.token_id;
    return sequence == nullptr;
  });
}

void Stepper::settle(TokenOutput& output) {
  Sequence& sequence = *scheduler_.find(output.request_id);
  sequence.awaits_token = false;
  ++num_generated_tokens_;
  output.prompt_logprobs.swap(sequence.prompt_logprobs);
  output.num_cached_tokens = sequence.num_cached_tokens.value();
  if (std::ranges::binary_search(sequence.params.stop_token_ids, output.token_id)) {
    output.finish_reason = FinishReason::kStop;
  } else if (sequence.is_at_max_length()) {
    output.finish_reason = FinishReason::kLength;
  }
  if (output.finish_reason != FinishReason::kNone) leaving_.push_back(sequence.id);
}

void Stepper::remove_leaving() {
  for (const RequestId id : leaving_) scheduler_.remove(id);
  leaving_.clear();
}

}  // namespace tenon
