#pragma once

#include <array>
#include <set>
#include <unordered_map>

#include "scheduler/client.h"
#include "scheduler/page_keeper.h"
#include "scheduler/schedule.h"

namespace tenon {

/// Owns the sequences, and picks each batch. Clients share the seats, the pages and a step's tokens. Within a client,
/// the first to come is the first served.
///
/// One step is `schedule`, then `receive` for the tokens of the batch before, then `advance`. The other methods may be
/// called between any two of those, and leave the schedule valid. An unknown id is ignored.
class Scheduler {
 public:
  explicit Scheduler(const Limits& limits) : limits_(limits), pages_(limits), drafts_(limits.max_draft_tokens) {}

  /// It must fit the empty pools, and ids must grow.
  void add(Sequence sequence);
  void remove(RequestId id);
  /// From the next schedule on, the sequence has no seat. It keeps its pages until another needs them.
  void pause(RequestId id);
  void resume(RequestId id);
  /// Gives a kept sequence that has ended a new prompt, which is not scored. What it has computed of their common start
  /// stays, if it can. False for an unknown id.
  bool rewrite(RequestId id, std::span<const TokenId> prompt, int64_t max_tokens);
  std::vector<RequestId> ids() const;
  /// False if every sequence is paused, or there is none.
  bool has_work() const { return std::ssize(sequences_) > count(State::kPaused); }
  EngineStats stats() const;

  /// False if the awaited drafts may take a sequence to its end, or too near it for as many drafts again.
  bool may_look_ahead() const { return !awaits_last_drafts_; }
  /// Picks the next batch and gives it pages. Allocates nothing in steady decoding. If `may_look_ahead`, the tokens of
  /// the batch before may still be awaited, and the batch is empty if those are all that is left.
  const Schedule& schedule();
  /// Gives `count` drafts each to those of the schedule's `chunks` that there is room for, the first ones first. The
  /// schedule must hold only decodes.
  void add_drafts(std::span<const int64_t> chunks, int64_t count);
  /// Puts tokens in the place of their stand-ins, and moves each sequence and its chunk on by the drafts that were
  /// right. The tokens stay awaited, so that a failed step computes them again.
  void receive(std::span<const Pick> picks);
  /// Once the batch is queued: commits the received picks as outputs, takes the batch's scores, and empties the
  /// schedule. Each sequence that samples then awaits a token. Batches run in order, so the next one may reuse the
  /// pages that this one frees.
  void advance(std::span<Pick> picks, std::span<Scores> scores, std::vector<TokenOutput>& outputs);
  /// After a batch that did not run to its end: trusts nothing in the cache, and has every sequence start again.
  void recover();
  void forget_prefixes() { pages_.forget_all(); }
  /// Whether an unfinished sequence has given out a token or holds scores, which `recover` would keep.
  bool has_partial_answers() const;

 private:
  using State = Sequence::State;

  /// A client with prompts under way.
  struct Contender {
    int64_t num_pending;  ///< Their tokens, or the greatest number if it has more prompts to start.
    int64_t start;        ///< Of the earliest.
    Client* client;
  };

  // scheduler.cpp: the life of a sequence.
  Sequence* find(RequestId id);
  Client& client_of(const Sequence& sequence) { return clients_.at(sequence.client); }
  void leave_state(Sequence& sequence);
  void enter_state(Sequence& sequence, State state);
  void requeue(Client& client);
  void move_to(Sequence& sequence, State state);
  void release_pages(Sequence& sequence);
  void start_again(Sequence& sequence);
  void commit(Sequence& sequence, std::span<Pick> picks, std::vector<TokenOutput>& outputs);
  void accept_drafts(Sequence& sequence, std::span<const Pick> picks);
  static void take_back_awaited(Sequence& sequence);
  void advance_chunk(const Chunk& chunk, int64_t row);
  void clear_schedule();
  void settle_non_finite(Sequence& sequence, std::vector<TokenOutput>& outputs);
  void remove_leaving();

  // batching.cpp: who runs next.
  void keep_pages_for_running();
  void admit_in_turn();
  bool admit(Client& client);
  bool may_admit(const Client& client) const { return client.place && (!blocked_at_ || client.place < blocked_at_); }
  bool has_room_for_adapter(const Client& client) const;
  bool displace_for(const Client& client);
  bool reuse_and_reserve(Sequence& sequence);
  bool evict_parked(const Sequence& spared);
  void preempt(Sequence& sequence);
  Sequence& latest_of_busiest() const;
  int64_t fair_share() const;
  void add_decodes(int64_t share);
  void add_prompts(int64_t share);
  void grant(Client& client, int64_t share, int64_t most_tokens);
  bool open_chunk(Client& client);
  void grow_chunk(Client& client, Chunk& chunk, int64_t num_tokens);

  int64_t& count(State state) { return counts_[static_cast<size_t>(state)]; }
  int64_t count(State state) const { return counts_[static_cast<size_t>(state)]; }

  Limits limits_;
  PageKeeper pages_;
  std::unordered_map<RequestId, Sequence> sequences_;
  std::unordered_map<ClientId, Client> clients_;
  std::vector<Client*> active_;  ///< Those with running sequences. A step's cost depends on no others.
  std::map<Client::Place, Client*> line_;
  std::set<RequestId> parked_;                     ///< Sequences that hold pages but no seat.
  std::map<AdapterId, int64_t> running_adapters_;  ///< With the number of running sequences of each.
  std::vector<RequestId> leaving_;
  std::vector<RequestId> non_finite_;
  std::array<int64_t, 4> counts_ = {};
  int64_t last_ticket_ = 0;
  bool awaits_last_drafts_ = false;
  EngineStats totals_;

  Schedule schedule_;
  std::vector<TokenId> drafts_;              ///< The memory of its chunks' drafts.
  int64_t budget_ = 0;                       ///< The tokens that the schedule has yet to give out.
  std::optional<Client::Place> blocked_at_;  ///< No client from this place on may take the room that it waits for.
  std::optional<Client::Place> adapters_closed_at_;  ///< The same for adapters, so that some running one drains.
  // Scratch, kept for its capacity.
  std::vector<Sequence*> seated_;
  std::vector<Contender> contenders_;
};

}  // namespace tenon
