#pragma once

#include "scheduler/limits.h"
#include "scheduler/sequence.h"

namespace tenon {

/// Gives each sequence a slot for its recurrent state. A state cannot be rewound, so a cached prefix can be resumed
/// only where a *snapshot* was left: a slot that holds the state at the end of a page. Snapshots take free slots, and
/// are evicted least recently used first. They are left:
/// - shortly before the end of a prompt, for its other answers and for a next turn that rewrites this answer;
/// - further back in a long prompt, for another question about the same text;
/// - where a prompt leaves the cached pages, since more will probably branch off there;
/// - at the last full page of an answer, for a next turn that repeats it, and for a return from preemption.
///
/// Nothing is copied. A step reads each state from one slot, and can store it in any other after any token.
class StateKeeper {
 public:
  StateKeeper(PrefixTree& prefixes, const Limits& limits);

  const PagePool& pool() const { return pool_; }
  /// Before each schedule.
  void begin_step() { ++step_; }

  /// A `prefix` of kNoPrefix stands for where the sequence is now.
  bool has_room(const Sequence& sequence, PrefixId prefix) const;
  /// Makes the prefix's snapshot the sequence's state, and gives it a slot if it has none.
  void resume(Sequence& sequence, PrefixId prefix);
  /// Notes that cached pages go on to `position`, further than any snapshot.
  void note_branch(Sequence& sequence, int64_t position) const;
  /// False if its state is a snapshot that the step being scheduled has yet to write.
  bool is_ready(const Sequence& sequence) const;

  /// Gives slots to the snapshots that are due as a chunk grows from `begin` to `end`.
  void plan_snapshots(Sequence& sequence, int64_t begin, int64_t end);
  /// Offers later requests the snapshot at `position`, if one was planned.
  void publish(Sequence& sequence, int64_t position, PrefixId prefix);
  /// Once its chunk has been queued.
  void advance(Sequence& sequence);
  void release_all(Sequence& sequence);

  /// Drafts leave half of the free slots alone, since those may hold snapshots.
  bool has_room_for_drafts(int64_t count) const { return count <= pool_.num_free() / 2; }
  void allocate_drafts(Sequence& sequence, int64_t count);
  /// Keeps the state after the drafts that the sequence now counts as computed, and makes a snapshot of one that ends
  /// a page. `publish` and `release_snapshots` must follow.
  void settle_drafts(Sequence& sequence, int64_t num_accepted);
  void release_snapshots(RecurrentState& state);
  /// For a decode that was scheduled before its position was known. If it ends a page, its state becomes a snapshot.
  void plan_late_snapshot(Sequence& sequence);

  void forget(PrefixId prefix) { pool_.discard(prefix); }
  void forget_all() { pool_.evict_all(); }

 private:
  PageId allocate();
  void plan_snapshot(RecurrentState& state, int64_t position);
  void discard_answer(RecurrentState& state);
  void release(std::vector<PageId>& slots);
  void set_latest(RecurrentState& state, PageId slot);

  int64_t page_size_;
  bool takes_snapshots_;
  PagePool pool_;
  int64_t step_ = 0;
  std::vector<int64_t> written_in_;  ///< For each slot, the step that last wrote a snapshot to it.
};

}  // namespace tenon
