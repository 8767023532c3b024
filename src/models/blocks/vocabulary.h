#pragma once

#include "checkpoint/settings.h"
#include "models/blocks/projection.h"

namespace tenon {

/// The embeddings and the head, which may be one matrix. Each rank holds a share of the tokens.
class Vocabulary final : public LmHead {
 public:
  static constexpr std::string_view kEmbeddingModule = "model.embed_tokens";
  static constexpr std::string_view kHeadModule = "lm_head";

  /// Reads vocab_size, hidden_size and tie_word_embeddings (default: false). Unless `soft_cap` is 0, the logits are
  /// soft_cap * tanh(x / soft_cap).
  Vocabulary(const Scope& root, const Settings& settings, double soft_cap = 0);

  /// Starts the residual stream, with `hidden` as its workspace.
  Residual embed(CallSink& sink, const Tensor& token_ids, const Tensor& hidden) const;

  Tensor logits(CallSink& sink, const Tensor& hidden) const override;
  const Tensor* plain_weight() const override { return head_.plain_weight(); }
  bool can_pick(const ops::LinearPick& call) const override;
  void pick(CallSink& sink, const ops::LinearPick& call) const override;

  /// Declares another matrix with a row for each token.
  Projection matrix(const Scope& root, std::string_view module, int64_t width) const;
  /// Writes the tokens' rows of such a matrix to `out`.
  void look_up(CallSink& sink, const Projection& table, const Tensor& token_ids, const Tensor& out) const;

 private:
  Shard shard_;
  int64_t size_;
  int64_t hidden_size_;
  double soft_cap_;
  Share tokens_;
  Projection embeddings_;
  Projection head_;
  /// With several ranks, each token's row of this rank's matrix. Other ranks' tokens get a row of zeros.
  const Tensor* token_rows_ = nullptr;
};

}  // namespace tenon
