#pragma once

#include "core/process_group.h"
#include "models/config.h"
#include "models/weights.h"
#include "ops/call.h"

namespace tenon {

/// One rank's share of a model under tensor parallelism, and the calls that join the ranks' results. With one rank, it
/// is the whole model and there are no such calls.
///
/// Heads are dealt out whole, and ranks repeat KV heads if there are too few. The other widths are cut anywhere, and
/// filled up with zeros so that all ranks have the same shapes.
class Shard {
 public:
  /// Throws InvalidInput, with the numbers of ranks that would do, if the heads cannot be dealt out.
  Shard(const ModelConfig& config, Rank rank);

  /// Writes the embeddings of `token_ids` to `out`. `table` holds this rank's share of the vocabulary, and
  /// `table_rows` is `vocabulary_rows()` on the device.
  void embed(CallSink& sink, const Tensor& token_ids, const Tensor& table, const Tensor& table_rows,
             const Tensor& out) const;
  /// For the output of a product whose weight is cut by columns.
  void sum(CallSink& sink, const Tensor& partial) const;
  /// The logits of the whole vocabulary, from this rank's.
  Tensor join_logits(CallSink& sink, const Tensor& own) const;
  /// Rank 0's copy of a tensor.
  Tensor from_leader(CallSink& sink, const Tensor& own) const;

  /// For each token, its row of this rank's table, or one of zeros. Empty with one rank.
  std::vector<int32_t> vocabulary_rows() const;

  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  Share queries;
  Share keys;
  Share intermediate;
  Share expert;
  Share vocabulary;
  /// Of a bias that is added before the ranks are summed, and so by one of them.
  Share summed_bias;

 private:
  Tensor gather(CallSink& sink, const Tensor& own) const;

  int num_ranks_;
  int64_t vocab_size_;
};

}  // namespace tenon
