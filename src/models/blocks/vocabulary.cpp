#include "models/blocks/vocabulary.h"

#include <algorithm>
#include <numeric>

#include "ops/all_gather.h"
#include "ops/fused/linear_pick.h"

namespace tenon {

Vocabulary::Vocabulary(const Scope& root, const Settings& settings, double soft_cap)
    : shard_(root.shard()),
      size_(settings.size("vocab_size")),
      hidden_size_(settings.size("hidden_size")),
      soft_cap_(soft_cap),
      tokens_(shard_.num_ranks() == 1 ? shard_.cut(size_) : shard_.cut_with_spare_zero(size_)),
      embeddings_(matrix(root, kEmbeddingModule, hidden_size_)),
      head_(settings.flag("tie_word_embeddings") ? embeddings_ : matrix(root, kHeadModule, hidden_size_)) {
  if (shard_.num_ranks() == 1) return;
  const auto shape = [size = size_](int64_t /*max_positions*/) { return Dims{size}; };
  token_rows_ = root.computed(DType::kInt32, shape, [tokens = tokens_](const Tensor& table) {
    int32_t* const rows = table.data<int32_t>();
    std::fill_n(rows, table.numel(), static_cast<int32_t>(tokens.length));
    std::iota(rows + tokens.start, rows + tokens.start + tokens.length, 0);
  });
}

Projection Vocabulary::matrix(const Scope& root, std::string_view module, int64_t width) const {
  return Projection::of_vocabulary(root, width, {module, size_, tokens_});
}

Residual Vocabulary::embed(CallSink& sink, const Tensor& token_ids, const Tensor& hidden) const {
  const Tensor embeddings = sink.temporary(hidden.dtype, hidden.shape);
  look_up(sink, embeddings_, token_ids, embeddings);
  return {embeddings, hidden};
}

void Vocabulary::look_up(CallSink& sink, const Projection& table, const Tensor& token_ids, const Tensor& out) const {
  Tensor rows = token_ids;
  if (token_rows_ != nullptr) {
    rows = sink.temporary(token_rows_->dtype, token_ids.shape);
    sink.call(ops::IndexSelect{*token_rows_, 0, token_ids, rows});
  }
  table.look_up(sink, rows, out);
  shard_.sum(sink, out);
}

Tensor Vocabulary::logits(CallSink& sink, const Tensor& hidden) const {
  BlockInput input(hidden);
  const Tensor logits = shard_.join_columns(sink, head_(sink, input), size_);
  ops::call_soft_cap(sink, logits, soft_cap_);
  return logits;
}

bool Vocabulary::can_pick(const ops::LinearPick& call) const {
  if (plain_weight() == nullptr) return false;
  if (shard_.num_ranks() == 1) return call.codes && call.input.shape[0] <= ops::LinearPick::kMostScreenedRows;
  // Only rank 0 has the settings of a draw, and each rank needs a token to offer.
  return !call.temperature && (shard_.num_ranks() - 1) * shard_.cut(size_).padded_length < size_;
}

// Each rank offers its own greatest logit. Among equals argmax takes the first rank, which has the first token.
void Vocabulary::pick(CallSink& sink, const ops::LinearPick& call) const {
  ops::LinearPick own = call;
  own.weight = *plain_weight();
  own.num_tokens = tokens_.length;
  own.soft_cap = soft_cap_;
  if (shard_.num_ranks() == 1) return sink.call(own);

  const auto like = [&](const Tensor& other) { return sink.temporary(other.dtype, other.shape); };
  const auto of_all_ranks = [&](const Tensor& part) {
    const Tensor by_rank = sink.temporary(part.dtype, {shard_.num_ranks(), part.shape[0]});
    sink.call(ops::AllGather{by_rank, part});
    return by_rank.move_axis(0, 1);
  };
  own.tokens = like(call.tokens);
  own.picked_logits = like(call.picked_logits);
  sink.call(own);
  sink.call(ops::Add{own.tokens, sink.constant(DType::kInt64, {1}, &tokens_.start), /*alpha=*/1, own.tokens});
  const Tensor tokens = of_all_ranks(own.tokens);
  const Tensor logits = of_all_ranks(own.picked_logits);
  const Tensor best_ranks = like(call.tokens);
  sink.call(ops::Argmax{.input = logits, .dim = -1, .out = best_ranks});
  ops::call_take_along_rows(sink, tokens, best_ranks, call.tokens);
  ops::call_take_along_rows(sink, logits, best_ranks, call.picked_logits);
}

}  // namespace tenon
