#include "engine/scheduler.h"

#include <algorithm>

#include "core/integer.h"

namespace tenon {

int64_t Scheduler::blocks_needed(const Sequence& sequence) const {
  return ceil_div(sequence.max_length, limits_.block_size);
}

void Scheduler::remove(RequestId id) {
  if (const auto running = std::ranges::find(running_, id, &Sequence::id); running != running_.end()) {
    freed_blocks_.insert(freed_blocks_.end(), running->blocks.rbegin(), running->blocks.rend());
    promised_blocks_ -= blocks_needed(*running);
    running_.erase(running);
  } else if (const auto waiting = std::ranges::find(waiting_, id, &Sequence::id); waiting != waiting_.end()) {
    waiting_.erase(waiting);
  }
}

void Scheduler::admit() {
  // A decode step has a token for every running sequence.
  const int64_t max_running = std::min(limits_.max_num_seqs, limits_.max_num_batched_tokens);
  while (!waiting_.empty() && std::ssize(running_) < max_running) {
    Sequence& next = waiting_.front();
    if (promised_blocks_ + blocks_needed(next) > limits_.num_blocks) return;
    promised_blocks_ += blocks_needed(next);
    next.blocks.reserve(blocks_needed(next));
    next.tokens.reserve(next.max_length);
    running_.splice(running_.end(), waiting_, waiting_.begin());
  }
}

void Scheduler::add_chunk(Sequence& sequence, int64_t num_tokens) {
  const Chunk& chunk = schedule_.chunks.emplace_back(Chunk{&sequence, num_tokens});
  while (std::ssize(sequence.blocks) * limits_.block_size < chunk.end()) {
    if (freed_blocks_.empty()) {
      sequence.blocks.push_back(first_fresh_block_++);
    } else {
      sequence.blocks.push_back(freed_blocks_.back());
      freed_blocks_.pop_back();
    }
  }
}

const Schedule& Scheduler::schedule() {
  admit();
  schedule_.chunks.clear();
  int64_t budget = limits_.max_num_batched_tokens;
  for (Sequence& sequence : running_) {
    if (sequence.num_computed >= sequence.prompt_length || budget == 0) continue;
    add_chunk(sequence, std::min(budget, sequence.num_pending()));
    budget -= schedule_.chunks.back().num_tokens;
  }
  schedule_.is_decode = schedule_.chunks.empty();
  if (schedule_.is_decode) {
    for (Sequence& sequence : running_) add_chunk(sequence, 1);
  }
  return schedule_;
}

}  // namespace tenon
