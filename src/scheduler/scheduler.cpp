// The life of a sequence: its states, its tokens and its end.
#include "scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace tenon {
namespace {

/// Takes the picks of the first sequence off `picks`.
template <class AnyPick>
std::span<AnyPick> take_first_sequence(std::span<AnyPick>& picks) {
  const auto is_other = [&](const Pick& pick) { return pick.request_id != picks.front().request_id; };
  const std::span<AnyPick> taken(picks.begin(), std::ranges::find_if(picks, is_other));
  picks = picks.subspan(taken.size());
  return taken;
}

}  // namespace

using enum Sequence::State;

void Scheduler::add(Sequence sequence) {
  // A bundle is never displaced, so it must leave most seats to others.
  const int64_t bundle_size = std::clamp<int64_t>(limits_.max_num_seqs / 4, 1, kMostInBundle);
  Client& client = clients_[sequence.client];
  if (client.num_sequences++ == 0) client.ticket = ++last_ticket_;
  const Sequence* const before = client.waiting.empty() ? nullptr : client.waiting.rbegin()->second;
  const bool joins = before != nullptr && sequence.id - before->bundle < bundle_size &&
                     before->params.adapter == sequence.params.adapter && before->tokens == sequence.tokens;
  sequence.bundle = joins ? before->bundle : sequence.id;
  const RequestId id = sequence.id;
  enter_state(sequences_.emplace(id, std::move(sequence)).first->second, kWaiting);
}

void Scheduler::remove(RequestId id) {
  Sequence* const sequence = find(id);
  if (sequence == nullptr || std::exchange(sequence->is_leaving, true)) return;
  leaving_.push_back(id);
  if (schedule_.chunks.empty()) remove_leaving();
}

void Scheduler::pause(RequestId id) {
  Sequence* const sequence = find(id);
  if (sequence == nullptr) return;
  sequence->wants_pause = true;
  if (sequence->state == kWaiting) move_to(*sequence, kPaused);
}

void Scheduler::resume(RequestId id) {
  Sequence* const sequence = find(id);
  if (sequence == nullptr) return;
  sequence->wants_pause = false;
  if (sequence->state == kPaused) move_to(*sequence, kWaiting);
}

bool Scheduler::rewrite(RequestId id, std::span<const TokenId> prompt, int64_t max_tokens) {
  Sequence* const sequence = find(id);
  if (sequence == nullptr) return false;
  const int64_t common = std::ranges::mismatch(prompt.first(prompt.size() - 1), sequence->tokens).in1 - prompt.begin();
  if (!pages_.rewind(*sequence, std::min(common, sequence->num_computed))) release_pages(*sequence);
  sequence->tokens.assign(prompt.begin(), prompt.end());
  sequence->prompt_length = std::ssize(prompt);
  sequence->max_length = sequence->prompt_length + max_tokens;
  sequence->adjustments = {};
  sequence->params.prompt_logprobs.reset();
  resume(id);
  return true;
}

std::vector<RequestId> Scheduler::ids() const {
  const auto keys = std::views::keys(sequences_);
  return {keys.begin(), keys.end()};
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.num_waiting = count(kWaiting);
  stats.num_running = count(kRunning) + count(kEnding);
  stats.num_paused = count(kPaused);
  const PagePool& pool = pages_.fullest_pool();
  stats.num_kv_blocks = pool.num_pages();
  stats.num_used_kv_blocks = pool.num_pages() - pool.num_free();
  return stats;
}

void Scheduler::receive(std::span<const Pick> picks) {
  while (!picks.empty()) {
    const std::span<const Pick> own = take_first_sequence(picks);
    Sequence* const sequence = find(own.front().request_id);
    if (sequence == nullptr || !sequence->awaits_token) continue;
    const bool was_needed = sequence->needs_awaited_token();
    sequence->tokens.back() = own.front().token_id;
    if (sequence->num_awaited_drafts > 0 && own.front().is_finite) accept_drafts(*sequence, own);
    if (was_needed) {
      sequence->adjustments.update(sequence->params, sequence->tokens, sequence->prompt_length, sequence->max_length);
    }
  }
}

// Every pick but the last was a right draft, and so has been computed. Takes those up to the first stop token.
void Scheduler::accept_drafts(Sequence& sequence, std::span<const Pick> picks) {
  int64_t accepted = 0;
  while (accepted + 1 < std::ssize(picks) && !sequence.stops_at(sequence.tokens.back())) {
    sequence.tokens.push_back(picks[++accepted].token_id);
  }
  sequence.num_received_drafts = accepted;
  sequence.is_overrun = accepted + 1 < std::ssize(picks);
  sequence.num_accepted += accepted;
  sequence.num_rejected += accepted < sequence.num_awaited_drafts ? 1 : 0;
  ++totals_.num_verifications;
  totals_.num_draft_tokens += std::exchange(sequence.num_awaited_drafts, 0);
  totals_.num_accepted_tokens += accepted;

  if (sequence.page_tables.empty()) return;  // It has been preempted since.
  sequence.num_computed += accepted;
  if (sequence.picked_row) *sequence.picked_row += accepted;
  pages_.settle_drafts(sequence, accepted, /*is_scheduled=*/sequence.picked_row && !schedule_.chunks.empty());
}

void Scheduler::take_back_awaited(Sequence& sequence) {
  sequence.tokens.resize(sequence.known_tokens().size());
  sequence.awaits_token = false;
  sequence.num_received_drafts = 0;
}

void Scheduler::advance(std::span<Pick> picks, std::span<Scores> scores, std::vector<TokenOutput>& outputs) {
  while (!picks.empty()) {
    const std::span<Pick> own = take_first_sequence(picks);
    Sequence* const sequence = find(own.front().request_id);
    if (sequence != nullptr && sequence->awaits_token) commit(*sequence, own, outputs);
  }
  for (auto& [id, positions] : scores) {
    if (std::ranges::any_of(positions, [](const Logprobs& entries) { return std::isnan(entries[0].logprob); })) {
      non_finite_.push_back(id);
      continue;
    }
    Sequence& sequence = sequences_.at(id);
    sequence.num_scored += std::ssize(positions);
    std::ranges::move(positions, std::back_inserter(sequence.prompt_logprobs));
  }
  std::ranges::sort(non_finite_);
  awaits_last_drafts_ = false;
  for (int64_t row = 0; const Chunk& chunk : schedule_.chunks) {
    const bool is_void = chunk.sequence->is_overrun || std::ranges::binary_search(non_finite_, chunk.sequence->id);
    if (!is_void) advance_chunk(chunk, row);
    row += 1 + std::ssize(chunk.drafts);
  }
  for (const RequestId id : non_finite_) settle_non_finite(sequences_.at(id), outputs);
  non_finite_.clear();
  clear_schedule();
}

void Scheduler::clear_schedule() {
  schedule_.chunks.clear();
  schedule_.num_decodes = schedule_.num_drafts = 0;
  remove_leaving();
}

void Scheduler::commit(Sequence& sequence, std::span<Pick> picks, std::vector<TokenOutput>& outputs) {
  if (!picks.front().is_finite) {
    take_back_awaited(sequence);
    non_finite_.push_back(sequence.id);
    return;
  }
  sequence.awaits_token = false;
  if (sequence.is_leaving) return;
  for (Pick& pick : picks.first(1 + std::exchange(sequence.num_received_drafts, 0))) {
    if (!pick.error.empty()) {
      outputs.push_back(
          {.request_id = sequence.id, .token_id = -1, .finish_reason = FinishReason::kError, .error = pick.error});
      return remove(sequence.id);
    }
    ++totals_.num_generated_tokens;
    outputs.push_back({.request_id = sequence.id,
                       .token_id = pick.token_id,
                       .logprobs = std::move(pick.logprobs),
                       .prompt_logprobs = std::exchange(sequence.prompt_logprobs, {}),
                       .num_cached_tokens = sequence.num_cached_tokens});
  }
  const bool stops = sequence.stops_at(sequence.tokens.back());
  if (!stops && !sequence.is_at_max_length()) return;
  outputs.back().finish_reason = stops ? FinishReason::kStop : FinishReason::kLength;
  if (!sequence.is_kept) return remove(sequence.id);
  sequence.wants_pause = true;
  move_to(sequence, kPaused);
}

void Scheduler::advance_chunk(const Chunk& chunk, int64_t row) {
  Sequence& sequence = sequences_.at(chunk.sequence->id);
  const bool samples = chunk.samples();
  sequence.num_computed = chunk.end();
  pages_.publish(sequence, sequence.num_computed);
  pages_.release_passed(sequence);
  if (!samples) return;
  sequence.tokens.push_back(0);
  sequence.awaits_token = true;
  sequence.picked_row = row;
  sequence.num_awaited_drafts = std::exchange(sequence.num_drafts, 0);
  awaits_last_drafts_ |= sequence.num_awaited_drafts > std::max<int64_t>(sequence.room_for_drafts(), 0);
  if (!sequence.is_at_max_length()) return;
  if (!sequence.is_kept) release_pages(sequence);
  move_to(sequence, kEnding);
}

// Attention multiplies masked values by zero, so one NaN can spoil the pages of the tokens before it, which others may
// have reused. So the pages leave the cache, and a sequence fails only on logits that it has computed from its own
// pages and without drafts.
void Scheduler::settle_non_finite(Sequence& sequence, std::vector<TokenOutput>& outputs) {
  pages_.forget(sequence);
  if (sequence.is_leaving) return;
  if (std::exchange(sequence.has_reused_pages, false) || sequence.num_awaited_drafts + sequence.num_drafts > 0) {
    sequence.may_reuse_pages = sequence.may_draft = false;
    start_again(sequence);
    return;
  }
  outputs.push_back({.request_id = sequence.id, .token_id = -1, .finish_reason = FinishReason::kError});
  remove(sequence.id);
}

void Scheduler::recover() {
  clear_schedule();
  awaits_last_drafts_ = false;
  pages_.forget_all();
  for (Sequence& sequence : std::views::values(sequences_)) {
    take_back_awaited(sequence);
    start_again(sequence);
  }
}

bool Scheduler::has_partial_answers() const {
  return std::ranges::any_of(std::views::values(sequences_), [](const Sequence& sequence) {
    return std::ssize(sequence.known_tokens()) > sequence.prompt_length || sequence.num_scored > 0;
  });
}

Sequence* Scheduler::find(RequestId id) {
  const auto entry = sequences_.find(id);
  return entry == sequences_.end() ? nullptr : &entry->second;
}

void Scheduler::leave_state(Sequence& sequence) {
  Client& client = client_of(sequence);
  --count(sequence.state);
  if (sequence.state == kWaiting) client.waiting.erase(sequence.id);
  if (sequence.state == kRunning) {
    std::erase(client.running, &sequence);
    if (--client.running_bundles.at(sequence.bundle) == 0) client.running_bundles.erase(sequence.bundle);
    if (client.running.empty()) std::erase(active_, &client);
    if (const AdapterId adapter = sequence.params.adapter;
        adapter != kNoAdapter && --running_adapters_.at(adapter) == 0) {
      running_adapters_.erase(adapter);
    }
    pages_.release_reserved(sequence);
    sequence.picked_row.reset();
  }
  parked_.erase(sequence.id);
  requeue(client);
}

void Scheduler::enter_state(Sequence& sequence, State state) {
  Client& client = client_of(sequence);
  sequence.state = state == kWaiting && sequence.wants_pause ? kPaused : state;
  ++count(sequence.state);
  if (sequence.state == kWaiting) client.waiting.emplace(sequence.id, &sequence);
  if (sequence.state == kRunning) {
    if (client.running.empty()) active_.push_back(&client);
    client.running.push_back(&sequence);
    ++client.running_bundles[sequence.bundle];
    if (sequence.params.adapter != kNoAdapter) ++running_adapters_[sequence.params.adapter];
    if (client.waiting.empty() || client.next().bundle != sequence.bundle) client.ticket = ++last_ticket_;
  } else if (!sequence.page_tables.empty()) {
    parked_.insert(sequence.id);
  }
  requeue(client);
}

void Scheduler::requeue(Client& client) {
  if (client.place) line_.erase(*client.place);
  client.place.reset();
  if (client.waiting.empty()) return;
  const std::optional<int64_t> start = client.next().start;
  client.place = {client.load_beside_next(), !start, start.value_or(client.ticket)};
  line_.emplace(*client.place, &client);
}

void Scheduler::move_to(Sequence& sequence, State state) {
  leave_state(sequence);
  enter_state(sequence, state);
}

void Scheduler::release_pages(Sequence& sequence) {
  sequence.was_preempted |= !sequence.page_tables.empty();
  pages_.release_all(sequence);
  parked_.erase(sequence.id);
}

void Scheduler::start_again(Sequence& sequence) {
  release_pages(sequence);
  sequence.adjustments = {};
  sequence.num_awaited_drafts = sequence.num_drafts = 0;
  move_to(sequence, kWaiting);
}

void Scheduler::remove_leaving() {
  for (const RequestId id : leaving_) {
    Sequence& sequence = sequences_.at(id);
    release_pages(sequence);
    leave_state(sequence);
    if (--client_of(sequence).num_sequences == 0) clients_.erase(sequence.client);
    sequences_.erase(id);
  }
  leaving_.clear();
}

}  // namespace tenon
