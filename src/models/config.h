#pragma once

#include <filesystem>
#include <optional>
#include <variant>
#include <vector>

#include "core/dtype.h"

namespace tenon {

struct LinearScaling {
  double factor;
};

struct Llama3Scaling {
  double factor;
  double low_freq_factor;
  double high_freq_factor;
  int64_t original_max_positions;
};

struct YarnScaling {
  double factor;
  double amplitude;  ///< Of the cosines and sines.
  double beta_fast;
  double beta_slow;
  bool truncate;
  int64_t original_max_positions;
};

using RopeScaling = std::variant<LinearScaling, Llama3Scaling, YarnScaling>;

/// What may differ from layer to layer.
struct LayerConfig {
  std::optional<int64_t> window;  ///< A token attends to this many, itself included.
  bool has_experts = false;
};

struct ModelConfig {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t num_layers = 0;
  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t max_positions = 0;
  std::vector<LayerConfig> layers;
  int64_t num_experts = 0;
  int64_t experts_per_token = 0;
  int64_t expert_size = 0;
  bool renormalize_routing = false;
  double rms_norm_eps = 0;
  double rope_theta = 0;
  std::optional<RopeScaling> rope_scaling;
  bool tie_word_embeddings = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  DType dtype = DType::kFloat32;
  /// From config.json and generation_config.json together.
  std::vector<int64_t> eos_token_ids;
};

/// Reads a Hugging Face folder's settings. One that changes the maths and that Tenon lacks is refused by name.
/// `hf_overrides` is empty, or a JSON object whose keys replace those of config.json.
ModelConfig read_config(const std::filesystem::path& folder, const std::string& hf_overrides = {});

/// "float32", "bfloat16" or "float16", or one of their usual short names.
DType parse_float_dtype(std::string_view name);

}  // namespace tenon
