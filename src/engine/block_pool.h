#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tenon/engine.h"

namespace tenon {

using BlockId = int32_t;

/// Names all the tokens from a sequence's start to the end of some block. None is ever used for a second prefix.
using PrefixId = int64_t;
constexpr PrefixId kEmptyPrefix = 0;

/// Lends out the pages of the KV cache, and remembers what full ones hold until their memory is needed again.
/// Prefixes are compared token by token, so no collision of hashes can give one request another's keys.
/// Nothing is allocated after construction.
class BlockPool {
 public:
  /// Once `max_idle_blocks` are cached and held by no one, they are evicted before an untouched block is used.
  BlockPool(int64_t num_blocks, int64_t block_size, int64_t max_idle_blocks);

  /// Blocks that no one holds, cached or not.
  int64_t num_free() const { return num_blocks_ - num_held_; }
  bool is_held(BlockId block) const { return blocks_[block].holders > 0; }

  /// Needs a free block. Evicts the one that has been idle longest, if it must.
  BlockId allocate();
  /// Adds a holder to a block that `find` gave.
  void share(BlockId block);
  void release(BlockId block);

  /// The block that holds `tokens`, which come after `parent`.
  std::optional<BlockId> find(PrefixId parent, std::span<const TokenId> tokens) const;
  PrefixId prefix_of(BlockId block) const { return blocks_[block].prefix; }
  /// Offers a full block to later requests, unless one with the same contents is cached. Returns their prefix.
  PrefixId publish(BlockId block, PrefixId parent, std::span<const TokenId> tokens);
  void forget_prefixes();

 private:
  static constexpr BlockId kNone = -1;

  struct Block {
    PrefixId parent = kEmptyPrefix;
    PrefixId prefix = kEmptyPrefix;  ///< Empty unless it is cached.
    int32_t holders = 0;
    BlockId next_in_bucket = kNone;
    BlockId earlier = kNone;  ///< Its neighbours in the queue of idle blocks.
    BlockId later = kNone;
  };

  std::span<const TokenId> tokens_of(BlockId block) const;
  size_t bucket_of(PrefixId parent, std::span<const TokenId> tokens) const;
  void evict(BlockId block);
  void join(BlockId earlier, BlockId later);

  int64_t num_blocks_;
  int64_t block_size_;
  int64_t max_idle_blocks_;
  int64_t num_held_ = 0;
  PrefixId last_prefix_ = kEmptyPrefix;
  // These two grow, within their reserve, as blocks are first used.
  std::vector<Block> blocks_;
  std::vector<TokenId> tokens_;
  std::vector<BlockId> buckets_;
  // The queue has the blocks that hold nothing first, then the cached ones from the least recently used.
  BlockId first_idle_ = kNone;
  BlockId last_idle_ = kNone;
};

}  // namespace tenon
