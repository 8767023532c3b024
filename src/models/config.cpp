#include "models/config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/file.h"
#include "models/settings.h"
#include "ops/attention.h"

namespace tenon {
namespace {

constexpr int64_t kMaxCount = 4096;
constexpr int64_t kMaxExpertSize = 1 << 16;
// The table of weights names each one.
constexpr int64_t kMaxExpertsInAll = 1 << 17;

enum class Biases : uint8_t { kNone, kQkv, kAttentionIfAsked, kAllIfAsked };
/// Which layers slide where the config has no layer_types. To ask is to set use_sliding_window.
enum class Windows : uint8_t { kNone, kAll, kAllIfAsked, kLaterIfAsked };

/// What Transformers assumes for a family where config.json is silent.
struct Family {
  std::string_view architecture;
  std::string_view model_type;
  int64_t max_positions;
  Biases biases;
  Windows windows;
  bool qk_norm = false;
  bool has_experts = false;
  std::optional<int64_t> head_dim = {};
};

constexpr std::array kFamilies = {
    Family{"LlamaForCausalLM", "llama", 2048, Biases::kAllIfAsked, Windows::kNone},
    Family{"MistralForCausalLM", "mistral", 131072, Biases::kNone, Windows::kAll},
    Family{"MinistralForCausalLM", "ministral", 131072, Biases::kNone, Windows::kAll},
    Family{"Qwen2ForCausalLM", "qwen2", 32768, Biases::kQkv, Windows::kLaterIfAsked},
    Family{"Qwen3ForCausalLM", "qwen3", 32768, Biases::kAttentionIfAsked, Windows::kLaterIfAsked, /*qk_norm=*/true,
           /*has_experts=*/false, /*head_dim=*/128},
    Family{"Qwen3MoeForCausalLM", "qwen3_moe", 32768, Biases::kAttentionIfAsked, Windows::kAllIfAsked,
           /*qk_norm=*/true, /*has_experts=*/true},
};

const Family& find_family(const Settings& settings) {
  const std::vector<std::string> architectures = settings.words("architectures");
  const std::string model_type = settings.word("model_type", "");
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
    if (architectures.empty() ? model_type == family.model_type : architectures[0] == family.architecture)
      return family;
    known.push_back(family.architecture);
  }
  settings.refuse_if(true, architectures.empty() ? "model_type" : "architectures", joined(known));
  __builtin_unreachable();
}

void refuse_other_maths(const Settings& settings) {
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    settings.refuse_if(settings.has(key), key, "unquantised weights");
  }
  const std::string activation = settings.word("hidden_act", "silu");
  settings.refuse_if(activation != "silu" && activation != "swish", "hidden_act", "silu");
  settings.refuse_if(!settings.flag("is_causal", true), "is_causal", "causal attention");
  settings.refuse_if(!settings.object("per_layer_config").is_empty(), "per_layer_config", "layers of one shape");
}

void read_sizes(const Settings& settings, const Family& family, ModelConfig& config) {
  config.vocab_size = settings.size("vocab_size");
  config.hidden_size = settings.size("hidden_size");
  config.intermediate_size = settings.size("intermediate_size");
  config.num_layers = settings.size("num_hidden_layers", {}, kMaxCount);
  config.num_heads = settings.size("num_attention_heads", {}, kMaxCount);
  config.num_kv_heads = settings.size("num_key_value_heads", config.num_heads, kMaxCount);
  settings.expect(config.num_heads % config.num_kv_heads == 0, "num_key_value_heads",
                  "a divisor of num_attention_heads");
  config.head_dim = settings.size("head_dim", family.head_dim.value_or(config.hidden_size / config.num_heads));
  require(config.head_dim >= 2 && config.head_dim <= ops::kMaxHeadDim && config.head_dim % 2 == 0,
          "{}: the head size must be even and at most {}, got {}", settings.file(), ops::kMaxHeadDim, config.head_dim);
  config.max_positions = settings.size("max_position_embeddings", family.max_positions);
  config.layers.resize(config.num_layers);
}

void read_biases(const Settings& settings, Biases biases, ModelConfig& config) {
  const bool may_ask = biases == Biases::kAttentionIfAsked || biases == Biases::kAllIfAsked;
  config.output_bias = may_ask && settings.flag("attention_bias");
  config.qkv_bias = biases == Biases::kQkv || config.output_bias;
  config.mlp_bias = biases == Biases::kAllIfAsked && settings.flag("mlp_bias");
}

void read_windows(const Settings& settings, Windows windows, ModelConfig& config) {
  const bool is_on = windows == Windows::kAll || (windows != Windows::kNone && settings.flag("use_sliding_window"));
  std::optional<int64_t> window;
  if (is_on && !settings.is_null("sliding_window")) window = settings.size("sliding_window", 4096);
  const int64_t first = window && windows == Windows::kLaterIfAsked ? settings.count("max_window_layers", 28) : 0;

  const std::vector<std::string> types = settings.words("layer_types");
  settings.expect(types.empty() || std::ssize(types) >= config.num_layers, "layer_types", "given for every layer");
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const bool slides = types.empty() ? layer >= first : types[layer] != "full_attention";
    settings.refuse_if(slides && !types.empty() && (types[layer] != "sliding_attention" || !window), "layer_types",
                       "full_attention, and sliding_attention where a sliding_window is in use");
    if (slides) config.layers[layer].window = window;
  }
}

void read_experts(const Settings& settings, ModelConfig& config) {
  if (settings.count("num_experts", 1) == 0) return;
  config.num_experts = settings.size("num_experts", {}, std::min(kMaxCount, kMaxExpertsInAll / config.num_layers));
  config.experts_per_token = settings.size("num_experts_per_tok", {}, config.num_experts);
  config.expert_size = settings.size("moe_intermediate_size", {}, kMaxExpertSize);
  config.renormalize_routing = settings.flag("norm_topk_prob");
  const int64_t step = settings.size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = settings.integers("mlp_only_layers");
  for (int64_t layer = step - 1; layer < config.num_layers; layer += step) {
    config.layers[layer].has_experts = std::ranges::find(dense, layer) == dense.end();
  }
}

YarnScaling read_yarn(const Settings& rope, int64_t original_positions, int64_t max_positions) {
  const double implied = static_cast<double>(max_positions) / static_cast<double>(original_positions);
  const double factor = rope.positive("factor", rope.is_null("factor") ? std::optional(implied) : std::nullopt);
  const auto gain = [&](double weight) { return 0.1 * weight * std::log(std::max(factor, 1.0)) + 1; };
  const double weight = rope.positive_or("mscale", 0);
  const double divisor_weight = rope.positive_or("mscale_all_dim", 0);
  const double amplitude = weight > 0 && divisor_weight > 0 ? gain(weight) / gain(divisor_weight) : gain(1);
  return {.factor = factor,
          .amplitude = rope.positive("attention_factor", amplitude),
          .beta_fast = rope.positive_or("beta_fast", 32),
          .beta_slow = rope.positive_or("beta_slow", 1),
          .truncate = rope.flag("truncate", true),
          .original_max_positions = original_positions};
}

void read_rope(const Settings& settings, ModelConfig& config) {
  const Settings rope = settings.object("rope_parameters");
  config.rope_theta = settings.positive("rope_theta", 10000);
  settings.expect(config.rope_theta > 1, "rope_theta", "above 1");
  for (const Settings* place : {&settings, &rope}) {
    place->refuse_if(place->positive("partial_rotary_factor", 1) != 1, "partial_rotary_factor", "whole rotary heads");
  }
  for (const char* key : {"full_attention", "sliding_attention"}) {
    rope.refuse_if(rope.has(key), key, "one RoPE setting for all layers");
  }
  const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.word(type_key, rope.has("factor") ? std::nullopt : std::optional("default"));
  if (type == "default") return;

  const char* original_key = "original_max_position_embeddings";
  const int64_t original = settings.size(original_key, rope.size(original_key, config.max_positions));
  // As in vLLM, these two types lengthen the context, whether or not max_position_embeddings says so.
  const auto stretch = [&](int64_t positions, double factor) {
    const double stretched = std::min(static_cast<double>(positions) * factor, double{Settings::kMaxSize});
    config.max_positions = std::max(config.max_positions, static_cast<int64_t>(stretched));
  };
  if (type == "linear") {
    config.rope_scaling = LinearScaling{rope.positive("factor")};
    stretch(original, rope.positive("factor"));
  } else if (type == "yarn") {
    const YarnScaling yarn = read_yarn(rope, original, config.max_positions);
    config.rope_scaling = yarn;
    stretch(original, yarn.factor);
  } else {
    rope.refuse_if(type != "llama3", type_key, "default, linear, llama3 and yarn RoPE");
    config.rope_scaling = Llama3Scaling{rope.positive("factor"), rope.positive("low_freq_factor"),
                                        rope.positive("high_freq_factor"), original};
  }
}

/// An id outside the vocabulary is never generated, so it ends nothing.
void add_eos_tokens(const Settings& settings, ModelConfig& config) {
  for (const int64_t token : settings.integers("eos_token_id")) {
    if (token >= 0 && token < config.vocab_size) config.eos_token_ids.push_back(token);
  }
}

std::optional<DType> float_dtype_named(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  if (name == "float32" || name == "float" || name == "fp32") return DType::kFloat32;
  if (name == "float16" || name == "half" || name == "fp16") return DType::kFloat16;
  if (name == "bfloat16" || name == "bf16") return DType::kBFloat16;
  return {};
}

/// The dtype to compute in that is nearest to the one the model was saved in.
DType read_dtype(const Settings& settings) {
  const std::string name = settings.word("dtype", "float32");
  if (name.ends_with("float64")) return DType::kFloat32;
  if (name.ends_with("float8_e4m3fn") || name.ends_with("float8_e5m2")) return DType::kBFloat16;
  const std::optional<DType> dtype = float_dtype_named(name);
  settings.refuse_if(!dtype, "dtype", "floating-point weights");
  return *dtype;
}

}  // namespace

DType parse_float_dtype(std::string_view name) {
  const std::optional<DType> dtype = float_dtype_named(name);
  require(dtype.has_value(), "dtype must be auto, float32, bfloat16 or float16, got '{}'", name);
  return *dtype;
}

ModelConfig read_config(const std::filesystem::path& folder, const std::string& hf_overrides) {
  const Settings settings = Settings::read(folder / "config.json", hf_overrides);
  const Family& family = find_family(settings);
  refuse_other_maths(settings);

  ModelConfig config;
  read_sizes(settings, family, config);
  read_biases(settings, family.biases, config);
  read_windows(settings, family.windows, config);
  if (family.has_experts) read_experts(settings, config);
  read_rope(settings, config);
  config.rms_norm_eps = settings.positive("rms_norm_eps", 1e-6);
  config.tie_word_embeddings = settings.flag("tie_word_embeddings");
  config.qk_norm = family.qk_norm;
  config.dtype = read_dtype(settings);

  add_eos_tokens(settings, config);
  const std::filesystem::path generation = folder / "generation_config.json";
  if (is_listed(generation)) add_eos_tokens(Settings::read(generation), config);
  return config;
}

}  // namespace tenon
