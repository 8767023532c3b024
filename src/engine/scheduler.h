#pragma once

#include <list>

#include "tenon/engine.h"

namespace tenon {

struct Sequence {
  RequestId id = 0;
  SamplingParams params;
  std::vector<TokenId> tokens;  ///< The prompt, then the output.
  int64_t prompt_length = 0;
  int64_t max_length = 0;
  int64_t num_computed = 0;  ///< Tokens whose keys and values are in the cache.
  std::vector<int32_t> blocks;
  std::vector<Logprobs> prompt_logprobs;

  int64_t num_pending() const { return std::ssize(tokens) - num_computed; }
};

/// The next `num_tokens` pending tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int64_t num_tokens;

  int64_t end() const { return sequence->num_computed + num_tokens; }
  bool samples() const { return num_tokens == sequence->num_pending(); }
};

struct Schedule {
  bool is_decode = false;
  std::vector<Chunk> chunks;
};

struct SchedulerLimits {
  int64_t max_num_seqs;
  int64_t max_num_batched_tokens;
  int64_t block_size;
  int64_t num_blocks;
};

/// First come, first served, with prompts run in chunks before any decoding. A sequence starts only when the blocks
/// for its greatest length can be promised to it, so none is ever preempted.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits) : limits_(limits) {}

  /// Its max_length must fit the whole pool.
  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  void remove(RequestId id);
  bool is_idle() const { return waiting_.empty() && running_.empty(); }

  /// Picks the next batch and gives it blocks. Valid until the next call. Allocates nothing in steady decoding.
  const Schedule& schedule();

 private:
  int64_t blocks_needed(const Sequence& sequence) const;
  void admit();
  void add_chunk(Sequence& sequence, int64_t num_tokens);

  SchedulerLimits limits_;
  std::list<Sequence> waiting_;
  std::list<Sequence> running_;
  int64_t promised_blocks_ = 0;
  // Freed blocks are used again before fresh ones, whose memory the CPU has not yet had to supply.
  std::vector<int32_t> freed_blocks_;
  int32_t first_fresh_block_ = 0;
  Schedule schedule_;
};

}  // namespace tenon
