#include "scheduler/state_keeper.h"

#include <algorithm>
#include <utility>

namespace tenon {
namespace {

// A chat template may end a prompt with a few tokens that the next turn leaves out, such as "<think>".
constexpr int64_t kTemplateTokens = 8;
constexpr int64_t kQuestionTokens = 256;
constexpr size_t kMostSnapshotsInChunk = 4;

}  // namespace

StateKeeper::StateKeeper(PrefixTree& prefixes, const Limits& limits)
    : page_size_(limits.page_size),
      takes_snapshots_(limits.enable_prefix_caching),
      pool_(prefixes, limits.num_state_slots, limits.max_idle_states),
      written_in_(limits.num_state_slots) {}

bool StateKeeper::has_room(const Sequence& sequence, PrefixId prefix) const {
  if (sequence.recurrent.own != kNoPage) return true;
  return pool_.num_free() >= (prefix == kNoPrefix || pool_.is_held(pool_.find(prefix)) ? 1 : 2);
}

void StateKeeper::resume(Sequence& sequence, PrefixId prefix) {
  RecurrentState& state = sequence.recurrent;
  if (prefix != kNoPrefix) {
    set_latest(state, pool_.find(prefix));
    state.of_prompt = prefix;
  }
  if (state.own != kNoPage) return;
  state.own = allocate();
  state.snapshots.reserve(kMostSnapshotsInChunk);
}

// A conversation's pages often end just after its snapshot, and a second one there would gain next to nothing.
void StateKeeper::note_branch(Sequence& sequence, int64_t position) const {
  if (position > sequence.num_computed + (sequence.num_computed > 0 ? page_size_ : 0)) {
    sequence.recurrent.branch = position;
  }
}

bool StateKeeper::is_ready(const Sequence& sequence) const {
  return sequence.recurrent.latest == kNoPage || written_in_[sequence.recurrent.latest] < step_;
}

void StateKeeper::plan_snapshots(Sequence& sequence, int64_t begin, int64_t end) {
  if (!takes_snapshots_) return;
  RecurrentState& state = sequence.recurrent;
  const auto before_end = [&](int64_t tokens) { return (sequence.prompt_length - tokens) / page_size_ * page_size_; };
  const int64_t question = before_end(kQuestionTokens);
  const bool is_long = question - sequence.num_cached_tokens >= kQuestionTokens;
  // The first have the first claim to free slots.
  for (const int64_t position : {state.branch, before_end(kTemplateTokens), is_long ? question : 0}) {
    if (position > begin && position <= end) plan_snapshot(state, position);
  }
  if (end > sequence.prompt_length && end == std::ssize(sequence.tokens) && end % page_size_ == 0) {
    discard_answer(state);
    plan_snapshot(state, end);
  }
}

// The queued chunk writes to the sequence's own slot, so the sequence takes another.
void StateKeeper::plan_late_snapshot(Sequence& sequence) {
  RecurrentState& state = sequence.recurrent;
  const int64_t end = sequence.num_computed + 1;
  if (!takes_snapshots_ || end % page_size_ != 0) return;
  discard_answer(state);
  if (pool_.num_free() > 0) state.snapshots.push_back({end, std::exchange(state.own, allocate())});
}

void StateKeeper::discard_answer(RecurrentState& state) {
  if (state.of_answer != kNoPrefix) pool_.discard(std::exchange(state.of_answer, kNoPrefix));
}

void StateKeeper::plan_snapshot(RecurrentState& state, int64_t position) {
  if (pool_.num_free() == 0 || state.slot_after(position) != kNoPage) return;
  const PageId slot = allocate();
  written_in_[slot] = step_;
  state.snapshots.push_back({position, slot});
}

void StateKeeper::publish(Sequence& sequence, int64_t position, PrefixId prefix) {
  RecurrentState& state = sequence.recurrent;
  const PageId slot = state.slot_after(position);
  if (slot == kNoPage || pool_.find(prefix) != kNoPage) return;
  pool_.publish(slot, prefix);
  (position > sequence.prompt_length ? state.of_answer : state.of_prompt) = prefix;
}

void StateKeeper::advance(Sequence& sequence) {
  RecurrentState& state = sequence.recurrent;
  set_latest(state, state.final_slot(sequence.num_computed));
  release_snapshots(state);
  state.after_awaited_drafts.swap(state.after_drafts);
}

void StateKeeper::release_all(Sequence& sequence) {
  RecurrentState& state = sequence.recurrent;
  if (state.own == kNoPage) return;
  release_snapshots(state);
  release(state.after_drafts);
  release(state.after_awaited_drafts);
  // The next turn comes after the answer, however long that took. So the prompt's snapshot counts as just used.
  set_latest(state, state.of_prompt == kNoPrefix ? kNoPage : pool_.find(state.of_prompt));
  set_latest(state, kNoPage);
  pool_.release(state.own);
  state = {};
}

// Only a chunk's last token may write the slot that the chunk reads, which is usually its own.
void StateKeeper::allocate_drafts(Sequence& sequence, int64_t count) {
  RecurrentState& state = sequence.recurrent;
  std::generate_n(std::back_inserter(state.after_drafts), count, [&] { return allocate(); });
  std::swap(state.own, state.after_drafts.back());
}

void StateKeeper::settle_drafts(Sequence& sequence, int64_t num_accepted) {
  RecurrentState& state = sequence.recurrent;
  const int64_t past_page = sequence.num_computed % page_size_;
  if (takes_snapshots_ && past_page < num_accepted) {
    discard_answer(state);
    const PageId slot = state.latest_after(num_accepted - past_page);
    pool_.share(slot);
    state.snapshots.push_back({sequence.num_computed - past_page, slot});
  }
  set_latest(state, state.latest_after(num_accepted));
  release(state.after_awaited_drafts);
}

void StateKeeper::release(std::vector<PageId>& slots) {
  for (const PageId slot : slots) pool_.release(slot);
  slots.clear();
}

PageId StateKeeper::allocate() {
  pool_.reserve(1);
  return pool_.allocate();
}

void StateKeeper::release_snapshots(RecurrentState& state) {
  for (const RecurrentState::Snapshot& snapshot : state.snapshots) pool_.release(snapshot.slot);
  state.snapshots.clear();
}

void StateKeeper::set_latest(RecurrentState& state, PageId slot) {
  if (slot != kNoPage) pool_.share(slot);
  if (state.latest != kNoPage) pool_.release(state.latest);
  state.latest = slot;
}

}  // namespace tenon
