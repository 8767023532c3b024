#pragma once

#include "core/process_group.h"
#include "models/weights.h"
#include "ops/call.h"

namespace tenon {

/// Tensor parallelism as one rank sees it: its share of each width, and the calls that join the ranks' results. With
/// one rank, the share is everything and there are no such calls.
class Shard {
 public:
  /// `cut` gives each rank a multiple of `granule`.
  explicit Shard(Rank rank, int64_t granule = 1);

  int num_ranks() const { return rank_.count; }

  /// A width that may be cut anywhere. Shares are filled up with zeros, so that all ranks have the same shapes.
  Share cut(int64_t size) const;
  /// The same, with at least one zero in each share.
  Share cut_with_spare_zero(int64_t size) const;
  /// Everything for rank 0 and zeros for the others, as a bias needs that is added before the ranks are summed.
  Share once(int64_t size) const { return {0, rank_.index == 0 ? size : 0, size}; }

  struct Heads {
    Share queries;
    Share keys;
  };
  /// Heads stay whole, and ranks repeat KV heads if there are too few. Throws InvalidInput if they cannot be split
  /// evenly.
  Heads cut_heads(int64_t num_heads, int64_t num_kv_heads, int64_t head_dim) const;

  /// Replaces `partial` with its sum over the ranks.
  void sum(CallSink& sink, const Tensor& partial) const;
  /// [rows, size], from each rank's columns of it, as `cut(size)` shares them out.
  Tensor join_columns(CallSink& sink, const Tensor& own, int64_t size) const;
  /// The first `width` columns of each rank's `own`, in the order of the ranks.
  Tensor side_by_side(CallSink& sink, const Tensor& own, int64_t width) const;

 private:
  Rank rank_;
  int64_t granule_;
};

}  // namespace tenon
