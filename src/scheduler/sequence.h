#pragma once

#include "scheduler/constraint.h"
#include "scheduler/logit_adjustments.h"
#include "scheduler/recurrent_state.h"

namespace tenon {

/// Sequences of one client share that client's part of each step.
using ClientId = int64_t;

struct LoraAdapter;

/// What a drafter keeps about one sequence.
struct DraftNotes {
  virtual ~DraftNotes() = default;
};

/// A sequence's pages in one cache group.
struct PageTable {
  std::vector<PageId> pages;  ///< In the order of their tokens.
  int64_t first = 0;          ///< The pages before this one have left the window, and are not held.
  int64_t num_reserved = 0;   ///< Set aside in the pool, to follow `pages`.
};

/// A request, and how far it has come. Only the scheduler writes it.
struct Sequence {
  enum class State : uint8_t {
    kWaiting,
    kRunning,  ///< It has one of the max_num_seqs seats.
    kPaused,
    kEnding,  ///< It awaits only its last token, and has no pages unless it is kept.
  };

  RequestId id = 0;
  ClientId client = 0;
  /// With a seed, with every token that ends the request in stop_token_ids, sorted, and with the adapter in the salt.
  SamplingParams params;
  std::vector<TokenId> tokens;  ///< The prompt, then the output.
  int64_t prompt_length = 0;
  int64_t max_length = 0;
  /// Null without a grammar. The runner has it catch up with `tokens`, since that is too slow for the scheduler's lock.
  std::shared_ptr<Constraint> constraint;
  std::shared_ptr<const LoraAdapter> adapter;  ///< That of params.adapter.
  std::shared_ptr<DraftNotes> draft_notes;     ///< The drafter writes these. Null without one.

  State state = State::kWaiting;
  /// The first of a few sequences with the same prompt. They share its pages, so they are seated together.
  RequestId bundle = 0;
  std::optional<int64_t> start;  ///< Greater for one whose bundle first ran later.
  bool wants_pause = false;
  bool is_kept = false;     ///< At max_length it pauses, so that it can be rewritten.
  bool is_leaving = false;  ///< It goes once the batch under way has been queued.

  /// The last of `tokens` is a stand-in for one that the device has yet to hand over.
  bool awaits_token = false;
  /// The drafts that were queued with it. Each right one will move the sequence on by a token, and a row.
  int64_t num_awaited_drafts = 0;
  int64_t num_received_drafts = 0;  ///< The right ones, once they have joined `tokens` and until they are given out.
  /// The device has counted right drafts past a stop token, so the queued chunk is not where the scheduler put it.
  bool is_overrun = false;
  /// Where the last batch left this sequence's token on the device. The next batch reads it there.
  std::optional<int64_t> picked_row;

  int64_t num_computed = 0;            ///< Tokens whose keys and values are in the cache, or are queued to be.
  std::vector<PageTable> page_tables;  ///< One for each cache group, or none if it holds nothing.
  RecurrentState recurrent;            ///< Only in a model with recurrent layers.
  int64_t num_published = 0;           ///< Pages that the prefix cache has been told of.
  PrefixId published = kNoPrefix;      ///< Their prefix, which it holds.
  int64_t num_cached_tokens = 0;       ///< Of the prompt: what the prefix cache supplied before any preemption.
  bool was_preempted = false;
  bool has_reused_pages = false;
  bool may_reuse_pages = true;

  int64_t num_drafts = 0;  ///< In the schedule.
  bool may_draft = true;
  // Totals. A verification ends at its first wrong draft, so only that one counts as rejected.
  int64_t num_accepted = 0;
  int64_t num_rejected = 0;

  int64_t num_scored = 0;  ///< Positions whose next token has been added to prompt_logprobs.
  std::vector<Logprobs> prompt_logprobs;
  LogitAdjustments adjustments;

  int64_t num_pending() const { return std::ssize(tokens) - num_computed; }
  bool is_at_max_length() const { return std::ssize(tokens) == max_length; }
  bool stops_at(TokenId token) const { return std::ranges::binary_search(params.stop_token_ids, token); }
  /// All but those that are awaited.
  std::span<const TokenId> known_tokens() const {
    return std::span(tokens).first(tokens.size() - (awaits_token ? 1 + num_received_drafts : 0));
  }
  /// If every awaited draft is right.
  int64_t greatest_length() const { return std::ssize(tokens) + num_awaited_drafts; }
  /// Right drafts give a token more than their number.
  int64_t room_for_drafts() const { return may_draft ? max_length - greatest_length() - 1 : 0; }
  bool awaits_scores() const { return params.prompt_logprobs && num_scored < prompt_length - 1; }
  /// Whether its next logits cannot be adjusted until the awaited token has arrived.
  bool needs_awaited_token() const {
    const bool may_reach_min_tokens = num_awaited_drafts > 0 && std::ssize(tokens) - prompt_length < params.min_tokens;
    return awaits_token && (needs_last_token(params) || may_reach_min_tokens);
  }
};

}  // namespace tenon
