#include "scheduler/page_keeper.h"

#include <algorithm>
#include <utility>

#include "core/integer.h"

namespace tenon {
namespace {

// A node for each page, and for each running sequence a root and the prefixes that a window has passed.
int64_t expected_prefixes(const Limits& limits) {
  constexpr int64_t kMostTokens = 1 << 26;
  int64_t count = limits.max_num_seqs * (1 + ceil_div(limits.max_model_len, limits.page_size));
  for (const CacheGroup& group : limits.groups) count += group.num_pages;
  return std::min(count, kMostTokens / limits.page_size);
}

}  // namespace

PageKeeper::PageKeeper(const Limits& limits)
    : page_size_(limits.page_size),
      step_tokens_(limits.max_num_batched_tokens),
      caches_prefixes_(limits.enable_prefix_caching),
      prefixes_(limits.page_size, caches_prefixes_ ? expected_prefixes(limits) : 1) {
  for (const auto& [window, num_pages] : limits.groups) {
    groups_.push_back({window, PagePool(prefixes_, num_pages, limits.max_idle_pages)});
  }
  if (limits.num_state_slots > 0) states_.emplace(prefixes_, limits);
}

// The first page that the token at `position` attends to.
int64_t PageKeeper::first_page(const Group& group, int64_t position) const {
  return group.window ? std::max<int64_t>(position - *group.window + 1, 0) / page_size_ : 0;
}

// The end of the pages to reserve for a sequence that goes on from `position`.
int64_t PageKeeper::end_page(const Group& group, const Sequence& sequence, int64_t position) const {
  const int64_t length = std::ssize(sequence.tokens);
  if (!group.window) return ceil_div(length, page_size_);
  return std::min(ceil_div(std::min(length, std::max(position, *group.window) + step_tokens_), page_size_),
                  first_page(group, position) + group.pool.num_pages());
}

bool PageKeeper::reserve(Sequence& sequence) {
  const auto end_of = [&](size_t index) {
    return std::ssize(sequence.page_tables[index].pages) + sequence.page_tables[index].num_reserved;
  };
  for (size_t index = 0; index < groups_.size(); ++index) {
    if ((end_of(index) + groups_[index].pool.num_free()) * page_size_ <= sequence.num_computed) return false;
  }
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    const int64_t count =
        std::clamp<int64_t>(end_page(group, sequence, sequence.num_computed) - end_of(index), 0, group.pool.num_free());
    group.pool.reserve(count);
    sequence.page_tables[index].num_reserved += count;
  }
  return true;
}

bool PageKeeper::reuse_and_reserve(Sequence& sequence) {
  // A position whose logits are needed must be computed, and the last one's always are.
  const int64_t reusable = sequence.awaits_scores() ? sequence.num_scored : std::ssize(sequence.tokens) - 1;
  const int64_t own_end = sequence.num_computed / page_size_;
  find_path(sequence, own_end, sequence.may_reuse_pages ? reusable / page_size_ : 0);
  const int64_t end_of_pages = cut_path_to_resumable(own_end);
  const PrefixId resumed = path_.empty() ? kNoPrefix : path_.back();
  if (states_ && !states_->has_room(sequence, resumed)) return false;
  const int64_t cached_end = own_end + std::ssize(path_);
  const int64_t position = std::max(sequence.num_computed, cached_end * page_size_);
  const auto cached_page = [&](const Group& group, int64_t page) { return group.pool.find(path_[page - own_end]); };

  const bool is_new = sequence.page_tables.empty();
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    const bool keeps_partial_page = path_.empty() && position > own_end * page_size_;
    int64_t needed = end_page(group, sequence, position) - cached_end - (keeps_partial_page ? 1 : 0);
    for (int64_t page = std::max(first_page(group, position), own_end); page < cached_end; ++page) {
      needed += group.pool.is_held(cached_page(group, page)) ? 0 : 1;
    }
    if (needed > group.pool.num_free() + (is_new ? 0 : sequence.page_tables[index].num_reserved)) return false;
  }

  if (is_new) {
    sequence.page_tables.resize(groups_.size());
    for (PageTable& table : sequence.page_tables) table.pages.reserve(ceil_div(sequence.max_length, page_size_));
    if (caches_prefixes_) sequence.published = prefixes_.hold_root(sequence.params.cache_salt);
  }
  if (!path_.empty()) {
    for (size_t index = 0; index < groups_.size(); ++index) {
      Group& group = groups_[index];
      PageTable& table = sequence.page_tables[index];
      if (std::ssize(table.pages) > own_end) group.pool.release(table.pages.back());
      table.pages.resize(own_end);
      release_before(group, table, first_page(group, position));
      table.pages.resize(std::max(table.first, own_end), kNoPage);
      while (std::ssize(table.pages) < cached_end) {
        group.pool.share(table.pages.emplace_back(cached_page(group, std::ssize(table.pages))));
      }
    }
    prefixes_.hold(resumed);
    prefixes_.release(std::exchange(sequence.published, resumed));
    sequence.num_published = cached_end;
    sequence.num_computed = position;
    sequence.has_reused_pages = true;
  }
  if (states_) {
    states_->resume(sequence, resumed);
    states_->note_branch(sequence, end_of_pages * page_size_);
  }
  return reserve(sequence);
}

// Fills `path_` with the prefixes that end pages [first, end) of the sequence, as far as the tree has them.
void PageKeeper::find_path(const Sequence& sequence, int64_t first, int64_t end) {
  path_.clear();
  if (!caches_prefixes_) return;
  std::optional<PrefixId> prefix = first == 0 ? prefixes_.root(sequence.params.cache_salt) : sequence.published;
  for (int64_t index = first; prefix && index < end; ++index) {
    prefix = prefixes_.child(*prefix, tokens_of_page(sequence, index));
    if (prefix) path_.push_back(*prefix);
  }
}

// A group can resume after a page if an unbroken run of pages goes back from there to the start of its window. The
// sequence itself has those before `first`. Returns the page that it could skip to if it needed no snapshot.
int64_t PageKeeper::cut_path_to_resumable(int64_t first) {
  run_starts_.assign(groups_.size(), 0);
  size_t length = 0;
  int64_t end_of_pages = first;
  for (size_t step = 0; step < path_.size(); ++step) {
    const int64_t end = first + static_cast<int64_t>(step) + 1;
    bool can_resume = true;
    for (size_t index = 0; index < groups_.size(); ++index) {
      if (groups_[index].pool.find(path_[step]) == kNoPage) run_starts_[index] = end;
      can_resume &= run_starts_[index] <= first_page(groups_[index], end * page_size_);
    }
    if (!can_resume) continue;
    end_of_pages = end;
    if (!states_ || states_->pool().find(path_[step]) != kNoPage) length = step + 1;
  }
  path_.resize(length);
  return end_of_pages;
}

int64_t PageKeeper::reach(const Sequence& sequence) const {
  int64_t end = std::ssize(sequence.tokens);
  for (const PageTable& table : sequence.page_tables) {
    end = std::min(end, (std::ssize(table.pages) + table.num_reserved) * page_size_);
  }
  return end;
}

void PageKeeper::allocate(Sequence& sequence, int64_t begin, int64_t end) {
  if (states_ && sequence.num_awaited_drafts == 0) states_->plan_snapshots(sequence, begin, end);
  for (size_t index = 0; index < groups_.size(); ++index) {
    PageTable& table = sequence.page_tables[index];
    for (; std::ssize(table.pages) * page_size_ < end; --table.num_reserved) {
      table.pages.push_back(groups_[index].pool.allocate());
    }
  }
}

void PageKeeper::publish(Sequence& sequence, int64_t num_tokens) {
  while (caches_prefixes_ && (sequence.num_published + 1) * page_size_ <= num_tokens) {
    const int64_t page = sequence.num_published++;
    sequence.published = prefixes_.descend(sequence.published, tokens_of_page(sequence, page));
    for (size_t index = 0; index < groups_.size(); ++index) {
      PagePool& pool = groups_[index].pool;
      // For want of a snapshot, cached pages are often computed again. The old ones would be evicted before those that
      // now come to depend on them.
      if (const PageId old = states_ ? pool.find(sequence.published) : kNoPage; old != kNoPage && !pool.is_held(old)) {
        pool.discard(sequence.published);
      }
      pool.publish(sequence.page_tables[index].pages[page], sequence.published);
    }
    if (states_) states_->publish(sequence, sequence.num_published * page_size_, sequence.published);
  }
}

bool PageKeeper::allocate_drafts(Sequence& sequence, int64_t count) {
  const int64_t end = ceil_div(sequence.greatest_length() + count + 1, page_size_);
  const int64_t missing = end - std::ssize(sequence.page_tables.front().pages);
  if (std::ranges::any_of(groups_, [&](const Group& group) { return group.pool.num_free() < missing; })) return false;
  if (states_ && !states_->has_room_for_drafts(count)) return false;
  for (size_t index = 0; index < groups_.size(); ++index) {
    PagePool& pool = groups_[index].pool;
    pool.reserve(missing);
    std::generate_n(std::back_inserter(sequence.page_tables[index].pages), missing, [&] { return pool.allocate(); });
  }
  if (states_) states_->allocate_drafts(sequence, count);
  return true;
}

void PageKeeper::release_after(Sequence& sequence, int64_t num_tokens) {
  for (size_t index = 0; index < groups_.size(); ++index) {
    std::vector<PageId>& pages = sequence.page_tables[index].pages;
    for (; std::ssize(pages) > ceil_div(num_tokens, page_size_); pages.pop_back()) {
      groups_[index].pool.release(pages.back());
    }
  }
}

bool PageKeeper::rewind(Sequence& sequence, int64_t length) {
  if (length == sequence.num_computed) return true;
  if (states_ || length < sequence.num_published * page_size_) return false;
  for (size_t index = 0; index < groups_.size(); ++index) {
    if (first_page(groups_[index], length) < sequence.page_tables[index].first) return false;
  }
  sequence.num_computed = length;
  release_after(sequence, length);
  return true;
}

void PageKeeper::settle_drafts(Sequence& sequence, int64_t num_accepted, bool is_scheduled) {
  const int64_t for_drafts = sequence.num_drafts > 0 ? sequence.num_drafts + 1 : 0;
  release_after(sequence, sequence.num_computed + (is_scheduled ? 1 + for_drafts : 0));
  if (states_) states_->settle_drafts(sequence, num_accepted);
  publish(sequence, sequence.num_computed);
  release_behind_windows(sequence);
  if (!states_) return;
  states_->release_snapshots(sequence.recurrent);
  if (is_scheduled) states_->plan_late_snapshot(sequence);
}

void PageKeeper::release_passed(Sequence& sequence) {
  if (states_) states_->advance(sequence);
  release_behind_windows(sequence);
}

void PageKeeper::release_behind_windows(Sequence& sequence) {
  for (size_t index = 0; index < groups_.size(); ++index) {
    release_before(groups_[index], sequence.page_tables[index], first_page(groups_[index], sequence.num_computed));
  }
}

void PageKeeper::release_before(Group& group, PageTable& table, int64_t end) {
  for (; table.first < end; ++table.first) {
    if (table.first < std::ssize(table.pages)) group.pool.release(std::exchange(table.pages[table.first], kNoPage));
  }
}

void PageKeeper::release_reserved(Sequence& sequence) {
  for (size_t index = 0; index < sequence.page_tables.size(); ++index) {
    groups_[index].pool.reserve(-std::exchange(sequence.page_tables[index].num_reserved, 0));
  }
}

void PageKeeper::release_all(Sequence& sequence) {
  release_reserved(sequence);
  for (size_t index = 0; index < sequence.page_tables.size(); ++index) {
    PageTable& table = sequence.page_tables[index];
    // From the end, so that a prefix is evicted after what depends on it.
    for (; std::ssize(table.pages) > table.first; table.pages.pop_back())
      groups_[index].pool.release(table.pages.back());
  }
  sequence.page_tables.clear();
  if (states_) states_->release_all(sequence);
  prefixes_.release(std::exchange(sequence.published, kNoPrefix));
  sequence.num_published = sequence.num_computed = 0;
}

void PageKeeper::forget(const Sequence& sequence) {
  find_path(sequence, 0, std::ssize(sequence.tokens) / page_size_);
  for (const PrefixId prefix : path_) {
    for (Group& group : groups_) {
      if (const PageId page = group.pool.find(prefix); page != kNoPage) group.pool.evict(page);
    }
    if (states_) states_->forget(prefix);
  }
}

void PageKeeper::forget_all() {
  for (Group& group : groups_) group.pool.evict_all();
  if (states_) states_->forget_all();
}

const PagePool& PageKeeper::fullest_pool() const {
  const auto free_share = [](const PagePool& pool) {
    return static_cast<double>(pool.num_free()) / static_cast<double>(pool.num_pages());
  };
  const PagePool& pages =
      std::ranges::min_element(groups_, {}, [&](const Group& group) { return free_share(group.pool); })->pool;
  return states_ && free_share(states_->pool()) < free_share(pages) ? states_->pool() : pages;
}

std::span<const TokenId> PageKeeper::tokens_of_page(const Sequence& sequence, int64_t index) const {
  return std::span(sequence.tokens).subspan(index * page_size_, page_size_);
}

}  // namespace tenon
