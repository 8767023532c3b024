#pragma once

#include "scheduler/state_keeper.h"

namespace tenon {

/// Gives sequences their pages in every cache group, from the prefix cache where it can. A group with a window takes
/// back the pages that the window has passed. Recurrent states are one more group, which StateKeeper looks after.
class PageKeeper {
 public:
  explicit PageKeeper(const Limits& limits);
  PageKeeper(const PageKeeper&) = delete;
  PageKeeper& operator=(const PageKeeper&) = delete;

  /// Before each schedule.
  void begin_step() {
    if (states_) states_->begin_step();
  }
  /// Skips to the longest prefix from which every group can resume, and sets aside pages for all the other tokens, or a
  /// long prompt could be preempted half done, over and over. Under a window, those of the window and one step are
  /// enough. False, with nothing changed, if there are too few.
  bool reuse_and_reserve(Sequence& sequence);
  /// Tops that up as far as pages are free. False if the next token has none.
  bool reserve(Sequence& sequence);
  /// The position up to which it has pages, held or reserved.
  int64_t reach(const Sequence& sequence) const;
  /// False if it has skipped to a state that the step being scheduled has yet to write.
  bool is_ready(const Sequence& sequence) const { return !states_ || states_->is_ready(sequence); }
  /// Turns reserved pages into held ones, for a chunk that grows from `begin` to `end`.
  void allocate(Sequence& sequence, int64_t begin, int64_t end);
  /// Offers later requests the full pages among the first `num_tokens`.
  void publish(Sequence& sequence, int64_t num_tokens);

  /// Gives a decode that has its own page the pages and states of `count` drafts, and a page for the decode after them.
  /// False, with nothing changed, if they are not free.
  bool allocate_drafts(Sequence& sequence, int64_t count);
  /// Once the accepted drafts count as computed: gives back what only the others needed. The sequence may already have
  /// its next decode scheduled.
  void settle_drafts(Sequence& sequence, int64_t num_accepted, bool is_scheduled);

  /// Takes back the computed tokens after the first `length`. False, with nothing changed, if they have reached the
  /// prefix cache or a recurrent state, or if a window has moved on to a later page.
  bool rewind(Sequence& sequence, int64_t length);

  /// Once its chunk has been queued: gives back what the computed tokens have left behind.
  void release_passed(Sequence& sequence);
  void release_reserved(Sequence& sequence);
  /// Leaves it with nothing computed.
  void release_all(Sequence& sequence);

  /// Takes every page of the sequence's tokens out of the prefix cache.
  void forget(const Sequence& sequence);
  void forget_all();

  /// The pool with the smallest share of free pages.
  const PagePool& fullest_pool() const;

 private:
  struct Group {
    std::optional<int64_t> window;
    PagePool pool;
  };

  int64_t first_page(const Group& group, int64_t position) const;
  int64_t end_page(const Group& group, const Sequence& sequence, int64_t position) const;
  std::span<const TokenId> tokens_of_page(const Sequence& sequence, int64_t index) const;
  void find_path(const Sequence& sequence, int64_t first, int64_t end);
  int64_t cut_path_to_resumable(int64_t first);
  void release_after(Sequence& sequence, int64_t num_tokens);
  void release_behind_windows(Sequence& sequence);
  void release_before(Group& group, PageTable& table, int64_t end);

  int64_t page_size_;
  int64_t step_tokens_;
  bool caches_prefixes_;
  PrefixTree prefixes_;
  std::vector<Group> groups_;
  std::optional<StateKeeper> states_;
  // Scratch, kept for its capacity.
  std::vector<PrefixId> path_;  ///< The known prefixes of a sequence, a page apart.
  std::vector<int64_t> run_starts_;
};

}  // namespace tenon
