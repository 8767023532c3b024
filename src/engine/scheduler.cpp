#include "engine/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/integer.h"

namespace tenon {

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), pool_(limits.num_blocks, limits.block_size, limits.max_idle_blocks) {}

void Scheduler::add(Sequence sequence) {
  const auto place = waiting_.insert(waiting_.end(), std::move(sequence));
  places_.emplace(place->id, place);
}

void Scheduler::remove(RequestId id) {
  const auto entry = places_.extract(id);
  if (!entry) return;
  Sequence& sequence = *entry.mapped();
  std::list<Sequence>& without_blocks = sequence.is_at_max_length() ? ending_ : waiting_;
  std::list<Sequence>& queue = sequence.blocks.empty() ? without_blocks : running_;
  release_blocks(sequence);
  queue.erase(entry.mapped());
}

Sequence* Scheduler::find(RequestId id) {
  const auto entry = places_.find(id);
  return entry == places_.end() ? nullptr : &*entry->second;
}

std::vector<RequestId> Scheduler::ids() const {
  const auto keys = std::views::keys(places_);
  return {keys.begin(), keys.end()};
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.num_waiting = std::ssize(waiting_);
  stats.num_running = std::ssize(running_) + std::ssize(ending_);
  stats.num_kv_blocks = limits_.num_blocks;
  stats.num_used_kv_blocks = limits_.num_blocks - pool_.num_free();
  return stats;
}

const Schedule& Scheduler::schedule() {
  schedule_.chunks.clear();
  schedule_.num_decodes = 0;
  const int64_t earlier_preemptions = totals_.num_preemptions;
  // Only the last can be in the middle of a prompt, so the budget reaches them all.
  int64_t budget = limits_.max_num_batched_tokens;
  for (Sequence& sequence : running_) {
    if (!extend(sequence)) break;
    budget -= add_chunk(sequence, budget);
  }
  const bool is_short_of_blocks = totals_.num_preemptions > earlier_preemptions;
  while (!is_short_of_blocks && budget > 0 && admit_next()) budget -= add_chunk(running_.back(), budget);
  // A device takes rows in order, and a long one that started last would run on alone.
  std::ranges::sort(std::span(schedule_.chunks).first(schedule_.num_decodes), {},
                    [](const Chunk& chunk) { return std::pair(-chunk.end(), chunk.sequence->id); });
  return schedule_;
}

void Scheduler::advance() {
  for (int64_t row = 0; row < std::ssize(schedule_.chunks); ++row) {
    const Chunk& chunk = schedule_.chunks[row];
    Sequence* const sequence = chunk.sequence;
    const bool samples = chunk.samples();
    sequence->num_computed = chunk.end();
    publish_blocks(*sequence, sequence->num_computed);
    if (!samples) continue;
    sequence->tokens.push_back(0);
    sequence->awaits_token = true;
    sequence->picked_row = row;
    if (!sequence->is_at_max_length()) continue;
    release_blocks(*sequence);
    ending_.splice(ending_.end(), running_, places_.at(sequence->id));
  }
}

void Scheduler::recover() {
  pool_.forget_prefixes();
  while (!running_.empty()) preempt_latest();
  waiting_.splice(waiting_.begin(), ending_);
  waiting_.sort([](const Sequence& a, const Sequence& b) { return a.id < b.id; });
  for (Sequence& sequence : waiting_) {
    if (std::exchange(sequence.awaits_token, false)) sequence.tokens.pop_back();
    sequence.picked_row.reset();
    sequence.adjustments = {};
  }
}

std::span<const TokenId> Scheduler::tokens_of_block(const Sequence& sequence, int64_t index) const {
  return std::span(sequence.tokens).subspan(index * limits_.block_size, limits_.block_size);
}

// Finds room for a running sequence's newest token. False if it had to be preempted itself.
bool Scheduler::extend(Sequence& sequence) {
  if (std::ssize(sequence.tokens) <= std::ssize(sequence.blocks) * limits_.block_size) return true;
  while (pool_.num_free() == 0) {
    preempt_latest();
    if (sequence.blocks.empty()) return false;
  }
  sequence.blocks.push_back(pool_.allocate());
  return true;
}

void Scheduler::find_cached_blocks(const Sequence& sequence) {
  // A position whose logits are needed must be computed, and the last one's always are.
  const int64_t reusable = sequence.awaits_scores() ? sequence.num_scored : std::ssize(sequence.tokens) - 1;
  cached_blocks_.clear();
  PrefixId prefix = kEmptyPrefix;
  for (int64_t index = 0; index < reusable / limits_.block_size; ++index) {
    const std::optional<BlockId> block = pool_.find(prefix, tokens_of_block(sequence, index));
    if (!block) return;
    cached_blocks_.push_back(*block);
    prefix = pool_.prefix_of(*block);
  }
}

// A sequence starts with blocks for all its tokens, or a long prompt could be preempted half done, over and over.
bool Scheduler::admit_next() {
  if (waiting_.empty() || std::ssize(running_) == limits_.max_num_seqs) return false;
  Sequence& sequence = waiting_.front();
  find_cached_blocks(sequence);
  const int64_t num_blocks = ceil_div(std::ssize(sequence.tokens), limits_.block_size);
  const int64_t num_held = std::ranges::count_if(cached_blocks_, [&](BlockId block) { return pool_.is_held(block); });
  if (num_blocks - num_held > pool_.num_free()) return false;

  sequence.tokens.reserve(sequence.max_length);
  sequence.blocks.reserve(ceil_div(sequence.max_length, limits_.block_size));
  for (const BlockId block : cached_blocks_) {
    pool_.share(block);
    sequence.blocks.push_back(block);
  }
  sequence.num_published = std::ssize(cached_blocks_);
  sequence.published = cached_blocks_.empty() ? kEmptyPrefix : pool_.prefix_of(cached_blocks_.back());
  sequence.num_computed = sequence.num_published * limits_.block_size;
  while (std::ssize(sequence.blocks) < num_blocks) sequence.blocks.push_back(pool_.allocate());

  if (!sequence.num_cached_tokens) {
    sequence.num_cached_tokens = sequence.num_computed;
    totals_.num_prompt_tokens += sequence.prompt_length;
    totals_.num_cached_tokens += sequence.num_computed;
  }
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return true;
}

void Scheduler::preempt_latest() {
  release_blocks(running_.back());
  running_.back().picked_row.reset();
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++totals_.num_preemptions;
}

// From the end, so that a prefix is evicted after what depends on it.
void Scheduler::release_blocks(Sequence& sequence) {
  for (; !sequence.blocks.empty(); sequence.blocks.pop_back()) pool_.release(sequence.blocks.back());
}

int64_t Scheduler::add_chunk(Sequence& sequence, int64_t budget) {
  const Chunk chunk{&sequence, std::min(budget, sequence.num_pending())};
  if (sequence.picked_row) ++schedule_.num_decodes;
  schedule_.chunks.push_back(chunk);
  // A layer writes all its keys before it reads any, so a block can be shared in the step that fills it.
  publish_blocks(sequence, chunk.end() - (sequence.awaits_token ? 1 : 0));
  return chunk.num_tokens;
}

void Scheduler::publish_blocks(Sequence& sequence, int64_t num_tokens) {
  while (limits_.enable_prefix_caching && (sequence.num_published + 1) * limits_.block_size <= num_tokens) {
    const int64_t index = sequence.num_published++;
    sequence.published = pool_.publish(sequence.blocks[index], sequence.published, tokens_of_block(sequence, index));
  }
}

}  // namespace tenon
