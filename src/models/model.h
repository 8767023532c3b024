#pragma once

#include "models/batch.h"
#include "models/linear_module.h"

namespace tenon {

/// What an engine needs to know of any model.
struct ModelTraits {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t max_positions = 0;
  DType dtype = DType::kFloat32;  ///< What "auto" means.
  std::vector<int64_t> eos_token_ids;
};

/// What a layer keeps of each token: a key and a value for each of this rank's heads.
struct LayerCache {
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  std::optional<int64_t> window;  ///< A token attends to this many, itself included. Older ones need not be kept.

  bool operator==(const LayerCache&) const = default;
};

/// What a recurrent layer keeps of a sequence, however long: the last inputs of its convolution, and a matrix for each
/// of this rank's heads.
struct LayerState {
  int64_t conv_channels = 0;
  int64_t conv_tokens = 0;
  int64_t num_heads = 0;
  int64_t value_dim = 0;
  int64_t key_dim = 0;
};

/// A tensor that follows from the config, such as RoPE's cosines and sines.
struct ComputedTensor {
  Tensor* tensor;
  DType dtype;
  Dims shape;
  std::function<void(const Tensor& on_host)> fill;
};

namespace ops {
struct LinearPick;
}

/// Turns rows of a model's final states into logits, or straight into tokens.
class LmHead {
 public:
  virtual ~LmHead() = default;

  /// [rows, vocab_size], on every rank.
  virtual Tensor logits(CallSink& sink, const Tensor& hidden) const = 0;
  /// This rank's share of the matrix. Null if it is quantised.
  virtual const Tensor* plain_weight() const = 0;
  /// Whether `pick` can stand in for `logits` and what follows, and would spare any work.
  virtual bool can_pick(const ops::LinearPick& call) const = 0;
  /// Makes the call, to which it adds its own fields. The tokens are of the whole vocabulary.
  virtual void pick(CallSink& sink, const ops::LinearPick& call) const = 0;
};

/// What round_rows_to_int8 makes of an LmHead's plain weight, or no tensors.
struct Int8Head {
  Tensor codes;
  Tensor measures;
};

class MtpHead;

/// One rank's part of a model. It declares its tensors, which the engine places and fills, and computes only through
/// the calls that it gives a sink.
class Model {
 public:
  virtual ~Model() = default;

  virtual ModelTraits traits() const = 0;
  /// These two point into the model.
  virtual WeightTable weight_table() = 0;
  virtual std::vector<ComputedTensor> computed_tensors(int64_t max_positions) = 0;
  /// In the order of `Batch::caches`.
  virtual std::vector<LayerCache> layer_caches() const = 0;
  /// In the order of `Batch::states`.
  virtual std::vector<LayerState> layer_states() const { return {}; }
  /// The projections that add an adapter's delta if `forward` is given an AdaptedSink.
  virtual std::vector<LoraSite> lora_sites() const { return {}; }

  /// Writes the final, normalised state of every token to `hidden` [T, hidden_size].
  virtual void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const = 0;
  /// If so, a batch may have `read_tokens`, and `forward` then writes only their states, to the first rows of `hidden`.
  virtual bool can_drop_unread_tokens() const { return false; }
  virtual const LmHead& head() const = 0;
  /// Null unless the model was opened with one.
  virtual const MtpHead* mtp() const { return nullptr; }
};

}  // namespace tenon
