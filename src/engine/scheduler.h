#pragma once

#include <list>
#include <unordered_map>

#include "engine/sequence.h"

namespace tenon {

/// The next `num_tokens` pending tokens of a sequence.
struct Chunk {
  Sequence* sequence;
  int64_t num_tokens;

  int64_t end() const { return sequence->num_computed + num_tokens; }
  bool samples() const { return num_tokens == sequence->num_pending(); }
};

struct Schedule {
  std::vector<Chunk> chunks;
  int64_t num_decodes = 0;  ///< The first this many are each the token that the batch before picked, longest first.
};

struct SchedulerLimits {
  int64_t max_num_seqs;  ///< At most max_num_batched_tokens.
  int64_t max_num_batched_tokens;
  int64_t block_size;
  int64_t num_blocks;
  int64_t max_idle_blocks;  ///< As for BlockPool.
  bool enable_prefix_caching;
};

/// First come, first served. Each step gives a token to every sequence that is decoding, and the rest of its budget to
/// chunks of prompts. When blocks run out, the latest sequence gives up its own and is computed again later. So the
/// earliest always advances, and none starves.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  /// Its max_length must fit the whole pool, and ids must grow. Leaves the last schedule valid.
  void add(Sequence sequence);
  /// Does nothing for an unknown id.
  void remove(RequestId id);
  /// Null for an unknown id.
  Sequence* find(RequestId id);
  std::vector<RequestId> ids() const;
  bool is_idle() const { return places_.empty(); }
  EngineStats stats() const;

  /// Picks the next batch and gives it blocks. Valid until the next call. Allocates nothing in steady decoding.
  /// A chunk may read blocks that an earlier chunk of the same batch writes. The tokens of the batch before may still
  /// be awaited, and the batch is empty if those are all that is left.
  const Schedule& schedule();
  /// Once the batch is queued and earlier tokens have arrived. Each sequence that samples then awaits a token.
  /// Batches run in order, so the next one may reuse the blocks of a sequence that this one ends.
  void advance();
  /// After a batch that did not run to its end: trusts nothing in the cache, and has every sequence start again.
  void recover();

 private:
  std::span<const TokenId> tokens_of_block(const Sequence& sequence, int64_t index) const;
  bool extend(Sequence& sequence);
  void find_cached_blocks(const Sequence& sequence);
  bool admit_next();
  void preempt_latest();
  void release_blocks(Sequence& sequence);
  int64_t add_chunk(Sequence& sequence, int64_t budget);
  void publish_blocks(Sequence& sequence, int64_t num_tokens);

  SchedulerLimits limits_;
  BlockPool pool_;
  // Both are in order of arrival, and every running sequence came before every waiting one.
  std::list<Sequence> running_;
  std::list<Sequence> waiting_;
  std::list<Sequence> ending_;  ///< These have no blocks, and await only their last token.
  std::unordered_map<RequestId, std::list<Sequence>::iterator> places_;
  std::vector<BlockId> cached_blocks_;
  Schedule schedule_;
  EngineStats totals_;
};

}  // namespace tenon
