#include "models/config.h"

#include <algorithm>
#include <array>

#include "core/json.h"
#include "ops/attention.h"

namespace tenon {
namespace {

// Far above any real model, and small enough that no product of sizes overflows.
constexpr int64_t kMaxSize = 1 << 24;
constexpr int64_t kMaxCount = 4096;

/// What Transformers assumes for a family where config.json is silent.
struct Family {
  std::string_view architecture;
  std::string_view model_type;
  int64_t max_positions;
  std::optional<int64_t> head_dim;
  bool qk_norm;
};

constexpr std::array kFamilies = {
    Family{"LlamaForCausalLM", "llama", 2048, {}, false},
    Family{"Qwen2ForCausalLM", "qwen2", 32768, {}, false},
    Family{"Qwen3ForCausalLM", "qwen3", 32768, 128, true},
};

/// Typed access to a JSON object, in which null counts as absent.
class Settings {
 public:
  Settings(Json json, std::string file) : json_(std::move(json)), file_(std::move(file)) {}
  explicit Settings(const std::filesystem::path& path) : Settings(read_json_object(path), path.string()) {}

  bool has(const char* key) const { return json_.contains(key) && !json_[key].is_null(); }

  int64_t size(const char* key, std::optional<int64_t> fallback = {}, int64_t most = kMaxSize) const {
    if (!has(key) && fallback) return *fallback;
    const double value = at(key).is_number() ? at(key).get<double>() : 0;
    expect(value >= 1 && value <= static_cast<double>(most) && value == std::floor(value), key,
           text("a whole number from 1 to {}", most));
    return static_cast<int64_t>(value);
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    if (!has(key) && fallback) return *fallback;
    expect(at(key).is_number() && at(key).get<double>() > 0, key, "a positive number");
    return at(key);
  }

  bool flag(const char* key) const {
    if (has(key)) expect(at(key).is_boolean(), key, "true or false");
    return has(key) && at(key).get<bool>();
  }

  std::string word(const char* key, const std::optional<std::string>& fallback) const {
    if (!has(key) && fallback) return *fallback;
    expect(at(key).is_string(), key, "a string");
    return at(key);
  }

  /// A single value counts as a list of one.
  Json list(const char* key) const {
    if (!has(key)) return Json::array();
    return at(key).is_array() ? at(key) : Json::array({at(key)});
  }

  Settings object(const char* key) const {
    if (has(key)) expect(at(key).is_object(), key, "an object");
    return {has(key) ? at(key) : Json::object(), file_};
  }

  void expect(bool holds, const char* key, std::string_view wanted) const {
    if (!holds) refuse("{}: {} must be {}, got {}", file_, key, wanted, excerpt(at(key)));
  }

  void refuse_if(bool unsupported, const char* key, std::string_view supported) const {
    if (unsupported) refuse("{}: {} {} is not supported; Tenon runs {}", file_, key, excerpt(at(key)), supported);
  }

 private:
  const Json& at(const char* key) const {
    require(has(key), "{}: {} is missing", file_, key);
    return json_[key];
  }

  Json json_;
  std::string file_;
};

/// Gives each setting one name and place, so that an override replaces it however either side spells it.
Json respelled(Json json) {
  const auto rename = [&](const char* from, const char* to, bool wins) {
    if (!json.contains(from)) return;
    if (!json.contains(to) || json[to].is_null() || (wins && !json[from].empty())) json[to] = json[from];
    json.erase(from);
  };
  // Transformers 4 writes rope_theta and rope_scaling. Transformers 5 puts both in rope_parameters.
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!json.contains(key) || !json[key].contains("rope_theta") || json[key]["rope_theta"].is_null()) continue;
    json["rope_theta"] = json[key]["rope_theta"];
  }
  rename("rope_scaling", "rope_parameters", /*wins=*/true);
  rename("torch_dtype", "dtype", /*wins=*/false);
  rename("num_local_experts", "num_experts", /*wins=*/false);
  return json;
}

Settings read_settings(const std::filesystem::path& path, const std::string& hf_overrides) {
  Json json = respelled(read_json_object(path));
  if (hf_overrides.empty()) return {std::move(json), path.string()};
  const Json overrides = respelled(parse_json_object(hf_overrides, "hf_overrides"));
  // Transformers derives layer_types from these, and then saves it.
  if (overrides.contains("use_sliding_window") || overrides.contains("max_window_layers")) json.erase("layer_types");
  json.update(overrides);
  return {std::move(json), path.string() + (overrides.empty() ? "" : " with hf_overrides")};
}

const Family& find_family(const Settings& settings) {
  const Json architectures = settings.list("architectures");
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
  settings.refuse_if(settings.has("quantization_config"), "quantization_config", "unquantised weights");
  const std::string activation = settings.word("hidden_act", "silu");
  settings.refuse_if(activation != "silu" && activation != "swish", "hidden_act", "silu");
  settings.refuse_if(settings.flag("use_sliding_window"), "use_sliding_window", "full attention");
  for (const Json& type : settings.list("layer_types")) {
    settings.refuse_if(type != "full_attention", "layer_types", "full attention");
  }
}

void read_rope(const Settings& settings, ModelConfig& config) {
  const Settings scaling = settings.object("rope_parameters");
  config.rope_theta = settings.positive("rope_theta", 10000);
  for (const Settings* place : {&settings, &scaling}) {
    place->refuse_if(place->positive("partial_rotary_factor", 1) != 1, "partial_rotary_factor", "whole rotary heads");
  }
  const char* type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.word(type_key, scaling.has("factor") ? std::nullopt : std::optional("default"));
  scaling.refuse_if(scaling.has("full_attention"), "full_attention", "one RoPE setting for all layers");
  scaling.refuse_if(type != "default" && type != "llama3", type_key, "default and llama3 RoPE");
  if (type == "llama3") {
    config.rope_scaling = {scaling.positive("factor"), scaling.positive("low_freq_factor"),
                           scaling.positive("high_freq_factor"),
                           scaling.size("original_max_position_embeddings", config.max_positions)};
  }
}

void add_eos_tokens(const Settings& settings, ModelConfig& config) {
  for (const Json& token : settings.list("eos_token_id")) {
    settings.expect(token.is_number_integer(), "eos_token_id", "a token id or a list of them");
    config.eos_token_ids.push_back(token);
  }
}

std::optional<DType> float_dtype_named(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  if (name == "float32" || name == "float" || name == "fp32") return DType::kFloat32;
  if (name == "float16" || name == "half" || name == "fp16") return DType::kFloat16;
  if (name == "bfloat16" || name == "bf16") return DType::kBFloat16;
  return {};
}

}  // namespace

DType parse_float_dtype(std::string_view name) {
  const std::optional<DType> dtype = float_dtype_named(name);
  require(dtype.has_value(), "dtype must be auto, float32, bfloat16 or float16, got '{}'", name);
  return *dtype;
}

ModelConfig read_config(const std::filesystem::path& folder, const std::string& hf_overrides) {
  const Settings settings = read_settings(folder / "config.json", hf_overrides);
  const Family& family = find_family(settings);
  refuse_other_maths(settings);

  ModelConfig config;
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
          "{}: the head size must be even and at most {}, got {}", (folder / "config.json").string(), ops::kMaxHeadDim,
          config.head_dim);
  config.max_positions = settings.size("max_position_embeddings", family.max_positions);
  config.rms_norm_eps = settings.positive("rms_norm_eps", 1e-6);
  config.tie_word_embeddings = settings.flag("tie_word_embeddings");
  config.output_bias = family.model_type != "qwen2" && settings.flag("attention_bias");
  config.qkv_bias = family.model_type == "qwen2" || config.output_bias;
  config.mlp_bias = family.model_type == "llama" && settings.flag("mlp_bias");
  config.qk_norm = family.qk_norm;
  read_rope(settings, config);

  const std::optional<DType> dtype = float_dtype_named(settings.word("dtype", "float32"));
  settings.refuse_if(!dtype, "dtype", "float32, bfloat16 and float16");
  config.dtype = *dtype;

  add_eos_tokens(settings, config);
  const std::filesystem::path generation = folder / "generation_config.json";
  if (std::filesystem::exists(generation)) add_eos_tokens(Settings(generation), config);
  return config;
}

}  // namespace tenon
