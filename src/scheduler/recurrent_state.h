#pragma once

#include <algorithm>

#include "scheduler/page_pool.h"

namespace tenon {

/// The slots that a sequence holds in the pool of recurrent states. See StateKeeper.
struct RecurrentState {
  struct Snapshot {
    int64_t position;  ///< The number of tokens that the state has taken in.
    PageId slot;
  };

  PageId own = kNoPage;
  /// Has the state after the computed tokens: `own`, a snapshot or a right draft's, or none before the first token.
  PageId latest = kNoPage;
  std::vector<Snapshot> snapshots;  ///< Those that the scheduled chunk leaves.
  /// A state cannot be rewound, so the chunk leaves one after each of its drafts.
  std::vector<PageId> after_drafts;
  std::vector<PageId> after_awaited_drafts;  ///< Those of the chunk before.

  int64_t branch = 0;  ///< Where it leaves the cached pages.
  // Its last snapshots, which may have been evicted since. They are prefixes of the one that the sequence holds.
  PrefixId of_prompt = kNoPrefix;
  PrefixId of_answer = kNoPrefix;

  /// What `latest` becomes if so many of the awaited drafts are right.
  PageId latest_after(int64_t num_accepted) const {
    return num_accepted == 0 ? latest : after_awaited_drafts[num_accepted - 1];
  }
  /// The scheduled snapshot at a position, or none.
  PageId slot_after(int64_t position) const {
    const auto found = std::ranges::find(snapshots, position, &Snapshot::position);
    return found == snapshots.end() ? kNoPage : found->slot;
  }
  /// Where the scheduled chunk leaves the state.
  PageId final_slot(int64_t end) const {
    const PageId snapshot = slot_after(end);
    return snapshot == kNoPage ? own : snapshot;
  }
};

}  // namespace tenon
