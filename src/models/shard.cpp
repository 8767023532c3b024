#include "models/shard.h"

#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "ops/copy.h"

namespace tenon {
namespace {

/// The fast kernels need aligned rows, which is worth some zeros in all but the narrowest shards.
int64_t aligned(int64_t width) { return width < 256 ? width : round_up(width, 16); }

}  // namespace

Shard::Shard(Rank rank, int64_t granule) : rank_(rank), granule_(granule) {
  require(rank.count >= 1, "tensor_parallel_size must be at least 1, got {}", rank.count);
}

Share Shard::cut(int64_t size) const {
  const int64_t width = rank_.count == 1 ? size : round_up(aligned(ceil_div(size, rank_.count)), granule_);
  const int64_t start = std::min(rank_.index * width, size);
  return {start, std::min(width, size - start), width};
}

Share Shard::cut_with_spare_zero(int64_t size) const {
  Share share = cut(size);
  share.padded_length = aligned(share.padded_length + 1);
  return share;
}

Shard::Heads Shard::cut_heads(int64_t num_heads, int64_t num_kv_heads, int64_t head_dim) const {
  const int ranks = rank_.count;
  require(num_heads % ranks == 0 && (num_kv_heads % ranks == 0 || ranks % num_kv_heads == 0),
          "tensor_parallel_size={} cannot split a layer's {} attention heads and {} KV heads", ranks, num_heads,
          num_kv_heads);
  const auto share_of = [&](int64_t count) {
    const int64_t width = ceil_div(count, rank_.count) * head_dim;
    return Share{rank_.index * count / rank_.count * head_dim, width, width};
  };
  return {share_of(num_heads), share_of(num_kv_heads)};
}

void Shard::sum(CallSink& sink, const Tensor& partial) const {
  if (rank_.count > 1) sink.call(ops::AllReduce{partial});
}

Tensor Shard::join_columns(CallSink& sink, const Tensor& own, int64_t size) const {
  return rank_.count == 1 ? own : side_by_side(sink, own, cut(size).padded_length).narrow(1, 0, size);
}

Tensor Shard::side_by_side(CallSink& sink, const Tensor& own, int64_t width) const {
  const Tensor by_rank = sink.temporary(own.dtype, {rank_.count, own.shape[0], own.shape[1]});
  sink.call(ops::AllGather{by_rank, own});
  const Tensor whole = sink.temporary(own.dtype, own.shape.with(1, rank_.count * width));
  sink.call(ops::Copy{whole.unflatten(1, width), by_rank.narrow(2, 0, width).move_axis(0, 1)});
  return whole;
}

}  // namespace tenon
