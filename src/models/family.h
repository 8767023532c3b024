#pragma once

#include "checkpoint/settings.h"
#include "models/scope.h"

namespace tenon {

/// What a family builds a model from.
struct Blueprint {
  Settings settings;  ///< With the family's defaults.
  Rank rank;
  Warn warn;
  const Quantization* quantization = nullptr;
  bool with_mtp = false;  ///< Only for a family that `has_mtp`.
  const StoredWeights* cache_scales = nullptr;
};

/// The models that share a class in Transformers. docs/adding-a-family.md shows how to write one.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  /// A JSON object: what Transformers assumes where config.json is silent.
  std::string_view defaults;
  std::unique_ptr<Model> (*build)(const Blueprint& blueprint);
  /// The same two names of a multimodal model that holds this one, with its settings in text_config.
  std::string_view multimodal_type = {};
  std::string_view multimodal_architecture = {};
  /// Modules that checkpoints may hold and that Transformers passes over.
  std::vector<std::string> (*unused_modules)(const Settings& settings) = nullptr;
  /// Whether its activations outgrow float16, so that "auto" never means that.
  bool overflows_float16 = false;
  bool reads_per_layer_config = false;
  /// Whether its checkpoints hold an MtpHead, under "mtp".
  bool has_mtp = false;
};

/// As in Transformers, model_type decides. `architectures`, which holds whatever class saved the model, is the
/// fallback.
const Family& find_family(const Settings& settings);

/// The base of a family's model. It tells the engine what the blocks have declared, which leaves the family its
/// constructor, `forward` and `head`.
class Decoder : public Model {
 public:
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  ModelTraits traits() const final { return traits_; }
  WeightTable weight_table() final { return declarations_.weights; }
  std::vector<ComputedTensor> computed_tensors(int64_t max_positions) final;
  std::vector<LayerCache> layer_caches() const final { return declarations_.caches; }
  std::vector<LayerState> layer_states() const final { return declarations_.states; }
  std::vector<LoraSite> lora_sites() const final { return declarations_.lora_sites; }

 protected:
  Decoder(const Blueprint& blueprint, int64_t max_positions);

  /// The top of the checkpoint's tree of modules.
  Scope root() { return {declarations_, rank_}; }

 private:
  ModelTraits traits_;
  Rank rank_;
  Declarations declarations_;
};

}  // namespace tenon
