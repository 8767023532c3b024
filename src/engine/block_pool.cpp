#include "engine/block_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/uniform.h"

namespace tenon {
namespace {

constexpr size_t kMostBuckets = 1 << 20;

}  // namespace

BlockPool::BlockPool(int64_t num_blocks, int64_t block_size, int64_t max_idle_blocks)
    : num_blocks_(num_blocks),
      block_size_(block_size),
      max_idle_blocks_(max_idle_blocks),
      buckets_(std::min(std::bit_ceil(static_cast<size_t>(num_blocks)), kMostBuckets), kNone) {
  blocks_.reserve(num_blocks);
  tokens_.reserve(num_blocks * block_size);
}

BlockId BlockPool::allocate() {
  const int64_t num_touched = std::ssize(blocks_);
  const bool may_evict = num_touched == num_blocks_ || num_touched - num_held_ >= max_idle_blocks_;
  if (const BlockId block = first_idle_; block != kNone && (may_evict || prefix_of(block) == kEmptyPrefix)) {
    evict(block);
    share(block);
    return block;
  }
  blocks_.push_back({.holders = 1});
  tokens_.resize(tokens_.size() + block_size_);
  ++num_held_;
  return static_cast<BlockId>(num_touched);
}

void BlockPool::share(BlockId block) {
  if (blocks_[block].holders++ > 0) return;
  ++num_held_;
  join(blocks_[block].earlier, blocks_[block].later);
}

void BlockPool::release(BlockId block) {
  if (--blocks_[block].holders > 0) return;
  --num_held_;
  if (prefix_of(block) == kEmptyPrefix) {
    join(block, first_idle_);
    join(kNone, block);
  } else {
    join(last_idle_, block);
    join(block, kNone);
  }
}

std::optional<BlockId> BlockPool::find(PrefixId parent, std::span<const TokenId> tokens) const {
  for (BlockId block = buckets_[bucket_of(parent, tokens)]; block != kNone; block = blocks_[block].next_in_bucket) {
    if (blocks_[block].parent == parent && std::ranges::equal(tokens_of(block), tokens)) return block;
  }
  return {};
}

PrefixId BlockPool::publish(BlockId block, PrefixId parent, std::span<const TokenId> tokens) {
  if (const std::optional<BlockId> twin = find(parent, tokens)) return prefix_of(*twin);
  std::ranges::copy(tokens, tokens_.begin() + block * block_size_);
  blocks_[block].parent = parent;
  blocks_[block].next_in_bucket = std::exchange(buckets_[bucket_of(parent, tokens)], block);
  return blocks_[block].prefix = ++last_prefix_;
}

void BlockPool::forget_prefixes() {
  std::ranges::fill(buckets_, kNone);
  for (Block& block : blocks_) block.prefix = kEmptyPrefix;
}

std::span<const TokenId> BlockPool::tokens_of(BlockId block) const {
  return std::span(tokens_).subspan(block * block_size_, block_size_);
}

size_t BlockPool::bucket_of(PrefixId parent, std::span<const TokenId> tokens) const {
  uint64_t hash = mix_bits(parent);
  for (const TokenId token : tokens) hash = mix_bits(hash + token);
  return hash & (buckets_.size() - 1);
}

void BlockPool::evict(BlockId block) {
  if (std::exchange(blocks_[block].prefix, kEmptyPrefix) == kEmptyPrefix) return;
  BlockId* link = &buckets_[bucket_of(blocks_[block].parent, tokens_of(block))];
  while (*link != block) link = &blocks_[*link].next_in_bucket;
  *link = blocks_[block].next_in_bucket;
}

void BlockPool::join(BlockId earlier, BlockId later) {
  (earlier == kNone ? first_idle_ : blocks_[earlier].later) = later;
  (later == kNone ? last_idle_ : blocks_[later].earlier) = earlier;
}

}  // namespace tenon
