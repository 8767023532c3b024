#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "core/dtype.h"

namespace tenon {

struct Llama3Scaling {
  double factor;
  double low_freq_factor;
  double high_freq_factor;
  int64_t original_max_positions;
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
  double rms_norm_eps = 0;
  double rope_theta = 0;
  std::optional<Llama3Scaling> rope_scaling;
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
