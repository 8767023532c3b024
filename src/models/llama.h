#pragma once

#include "models/batch.h"
#include "models/config.h"
#include "models/experts.h"
#include "models/shard.h"

namespace tenon {

/// Llama, and the families that add to it: Mistral (windows), Qwen2 (biases), Qwen3 (per-head norms), Qwen3-MoE.
class Llama {
 public:
  static constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
  static constexpr const char* kHeadName = "lm_head.weight";

  Llama(ModelConfig config, Rank rank)
      : config_(std::move(config)), shard_(config_, rank), layers_(config_.num_layers) {}

  const ModelConfig& config() const { return config_; }
  const Shard& shard() const { return shard_; }
  /// Points into this object.
  WeightTable weight_table();

  /// Writes the final, normalised state of every token to `hidden` [T, hidden_size].
  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const;
  Tensor logits(CallSink& sink, const Tensor& hidden) const;

 private:
  struct Projection {
    Tensor weight;
    Tensor bias;
  };

  struct Layer {
    Tensor attention_norm;
    Projection qkv;
    Tensor query_norm;
    Tensor key_norm;
    Projection output;
    Tensor mlp_norm;
    Projection gate_up;
    Projection down;
    Experts experts;  ///< In place of gate_up and down.
  };

  /// Adds `hidden` to `residual`, and replaces it with the output of the layer's MLP or experts.
  void feed_forward(CallSink& sink, const Layer& layer, const Tensor& hidden, const Tensor& residual) const;

  ModelConfig config_;
  Shard shard_;
  Tensor embedding_;
  std::vector<Layer> layers_;
  Tensor final_norm_;
  Tensor head_;
};

}  // namespace tenon
