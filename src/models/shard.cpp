#include "models/shard.h"

#include <numeric>

#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "ops/copy.h"
#include "ops/embedding.h"
#include "ops/index_select.h"

namespace tenon {
namespace {

/// The fast kernels need aligned rows, which is worth some zeros in all but the narrowest shards.
int64_t aligned(int64_t width) { return width < 256 ? width : round_up(width, 16); }

int64_t width_of_each(int64_t size, int ranks) { return ranks == 1 ? size : aligned(ceil_div(size, ranks)); }

Share cut(int64_t size, Rank rank) {
  const int64_t width = width_of_each(size, rank.count);
  const int64_t start = std::min(rank.index * width, size);
  return {start, std::min(width, size - start), width};
}

void check_heads(const ModelConfig& config, int ranks) {
  const auto deals_out = [&](int64_t count) {
    return config.num_heads % count == 0 && (config.num_kv_heads % count == 0 || count % config.num_kv_heads == 0);
  };
  if (ranks >= 1 && deals_out(ranks)) return;
  std::vector<int64_t> sizes;
  for (int64_t count = 1; count <= config.num_heads; ++count) {
    if (deals_out(count)) sizes.push_back(count);
  }
  refuse("tensor_parallel_size={} cannot split the model's {} attention heads and {} KV heads; these sizes can: {}",
         ranks, config.num_heads, config.num_kv_heads, joined(sizes));
}

}  // namespace

Shard::Shard(const ModelConfig& config, Rank rank) : num_ranks_(rank.count), vocab_size_(config.vocab_size) {
  check_heads(config, rank.count);
  const auto heads = [&](int64_t first, int64_t count) {
    return Share{first * config.head_dim, count * config.head_dim, count * config.head_dim};
  };
  num_heads = config.num_heads / rank.count;
  num_kv_heads = ceil_div(config.num_kv_heads, rank.count);
  queries = heads(rank.index * num_heads, num_heads);
  keys = heads(rank.index * config.num_kv_heads / rank.count, num_kv_heads);
  intermediate = cut(config.intermediate_size, rank);
  expert = cut(config.expert_size, rank);
  vocabulary = cut(config.vocab_size, rank);
  // At least one row of zeros, which stands for the other ranks' tokens.
  if (rank.count > 1) vocabulary.padded_length = aligned(vocabulary.padded_length + 1);
  summed_bias = {0, rank.index == 0 ? config.hidden_size : 0, config.hidden_size};
}

std::vector<int32_t> Shard::vocabulary_rows() const {
  if (num_ranks_ == 1) return {};
  std::vector<int32_t> rows(vocab_size_, static_cast<int32_t>(vocabulary.length));
  std::iota(rows.begin() + vocabulary.start, rows.begin() + vocabulary.start + vocabulary.length, 0);
  return rows;
}

void Shard::embed(CallSink& sink, const Tensor& token_ids, const Tensor& table, const Tensor& table_rows,
                  const Tensor& out) const {
  Tensor rows = token_ids;
  if (num_ranks_ > 1) {
    rows = sink.temporary(table_rows.dtype, token_ids.shape);
    sink.call(ops::IndexSelect{table_rows, 0, token_ids, rows});
  }
  sink.call(ops::Embedding{.input = rows, .weight = table, .out = out});
  sum(sink, out);
}

void Shard::sum(CallSink& sink, const Tensor& partial) const {
  if (num_ranks_ > 1) sink.call(ops::AllReduce{partial});
}

Tensor Shard::gather(CallSink& sink, const Tensor& own) const {
  const Tensor all = sink.temporary(own.dtype, own.shape.appended(num_ranks_));
  Dims stacked = {num_ranks_};
  for (const int64_t size : own.shape) stacked.push_back(size);
  sink.call(ops::AllGather{all.view(stacked), own});
  return all.view(stacked);
}

Tensor Shard::join_logits(CallSink& sink, const Tensor& own) const {
  if (num_ranks_ == 1) return own;
  const int64_t width = width_of_each(vocab_size_, num_ranks_);
  const Tensor by_rank = gather(sink, own);
  const Tensor logits = sink.temporary(own.dtype, own.shape.with(1, num_ranks_ * width));
  sink.call(ops::Copy{logits.unflatten(1, width), by_rank.narrow(2, 0, width).move_axis(0, 1)});
  return logits.narrow(1, 0, vocab_size_);
}

Tensor Shard::from_leader(CallSink& sink, const Tensor& own) const {
  return num_ranks_ == 1 ? own : gather(sink, own).select(0, 0);
}

}  // namespace tenon
