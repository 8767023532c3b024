// Gemma 4: Gemma 3's shape with plain norms, wider heads in its full layers, and a scalar on each layer's output.
// Experts may run beside the MLP. The E sizes add embeddings for each layer, and their last layers keep no keys.
#include <charconv>
#include <cmath>
#include <map>
#include <numbers>

#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/blocks/mlp.h"
#include "models/blocks/rope.h"
#include "models/blocks/scaling.h"
#include "models/blocks/vocabulary.h"
#include "models/config.h"
#include "models/family.h"
#include "ops/fused/norm_add_norm.h"
#include "ops/fused/rms_norm_pair.h"
#include "ops/gelu_tanh_and_mul.h"

namespace tenon {
namespace {

/// What all sliding layers have in common, or all full ones.
struct LayerType {
  AttentionConfig attention;
  Rope rope;
  Window window;
};

struct Gemma4Config {
  std::vector<bool> is_full;        ///< Of each layer.
  std::map<bool, LayerType> types;  ///< Those in use, by `is_full`.
  int64_t max_positions = Settings::kMaxSize;
};

/// The layers from this one on attend to the keys and values of the last earlier layer of their type.
int64_t read_first_sharing_layer(const Settings& settings) {
  const int64_t first = read_num_layers(settings) - settings.count("num_kv_shared_layers", 0);
  settings.expect(first > 0, "num_kv_shared_layers", "below num_hidden_layers");
  return first;
}

/// `settings` with each layer's own head_dim and num_key_value_heads, however the config gives them.
class LayerSettings {
 public:
  explicit LayerSettings(const Settings& settings) : settings_(settings) {
    const Settings layers = settings.object("per_layer_config");
    for (const std::string& key : layers.keys()) {
      int64_t index = -1;
      const bool is_number = std::from_chars(key.data(), key.data() + key.size(), index).ptr == key.data() + key.size();
      settings.expect(is_number && index >= 0, "per_layer_config", "keyed by the numbers of layers");
      overrides_.emplace(index, layers.object(key.c_str()));
    }
  }

  Settings operator()(int64_t layer, bool is_full) const {
    Settings own = settings_;
    const auto take = [&](const char* key, int64_t size) { own = own.with(key, static_cast<double>(size)); };
    if (const auto found = overrides_.find(layer); found != overrides_.end()) {
      for (const std::string& key : found->second.keys()) {
        found->second.refuse_if(key != "head_dim" && key != "num_key_value_heads", key.c_str(),
                                "only head_dim and num_key_value_heads in per_layer_config");
        take(key.c_str(), found->second.size(key.c_str()));
      }
    } else if (is_full && !settings_.has("per_layer_config") && !settings_.is_null("per_layer_config")) {
      take("head_dim", settings_.size("global_head_dim", 512));
      if (settings_.flag("attention_k_eq_v") && settings_.has("num_global_key_value_heads")) {
        take("num_key_value_heads", settings_.size("num_global_key_value_heads"));
      }
    }
    return own;
  }

 private:
  Settings settings_;
  std::map<int64_t, Settings> overrides_;
};

Gemma4Config read_config(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  settings.refuse_if(settings.word("use_bidirectional_attention", "vision") != "vision", "use_bidirectional_attention",
                     "causal attention");
  settings.refuse_if(settings.has("attn_logit_softcapping"), "attn_logit_softcapping", "Gemma 4 without it");
  Gemma4Config config{read_full_layers(settings, "sliding_attention", /*period=*/6)};
  // As in Transformers. A longer list belongs to a model that hf_overrides has cut short.
  if (settings.words("layer_types").size() <= config.is_full.size()) config.is_full.back() = true;

  const LayerSettings settings_of(settings);
  for (int64_t layer = 0; const bool is_full : config.is_full) {
    AttentionConfig attention = read_attention(settings_of(layer++, is_full));
    if (const auto known = config.types.find(is_full); known != config.types.end()) {
      const AttentionConfig& first = known->second.attention;
      settings.refuse_if(attention.head_dim != first.head_dim || attention.num_kv_heads != first.num_kv_heads,
                         "per_layer_config", "one shape of heads for each type of layer");
      continue;
    }
    attention.qkv_bias = attention.output_bias = settings.flag("attention_bias");
    attention.qk_norm = true;
    attention.values =
        is_full && settings.flag("attention_k_eq_v") ? ValueSource::kNormedKeys : ValueSource::kNormedProjection;
    attention.softmax_scale = 1;
    settings.expect(settings.object("rope_parameters").has(is_full ? "full_attention" : "sliding_attention"),
                    "rope_parameters", "given for each type of layer");
    const Rope rope = read_rope_of_layers(settings, is_full, attention.head_dim, blueprint.warn);
    config.max_positions = std::min(config.max_positions, rope.max_positions);
    config.types[is_full] = {attention, rope, is_full ? Window() : settings.size("sliding_window")};
  }
  return config;
}

/// A linear layer that every rank holds whole.
Projection linear(const Scope& scope, std::string_view module, int64_t inputs, int64_t outputs) {
  return Projection::column_parallel(scope, inputs, {{module, outputs}}, /*has_bias=*/false);
}

/// The call that adds a block's `output`, under its `norm`, to the residual stream. It is not made yet.
ops::NormAddNorm end_of_block(CallSink& sink, Residual& x, const Tensor& output, const RmsNorm& norm) {
  return {output, x.sum(sink), norm.weight(), norm.epsilon()};
}

/// The experts beside a layer's MLP. They and their router each normalise the residual stream for themselves.
class Mixture {
 public:
  Mixture(const Scope& layer, const Settings& settings)
      : config_(read_config(settings)),
        router_scale_((layer / "router").weight("scale", {config_.hidden_size})),
        router_(linear(layer / "router", "proj", config_.hidden_size, config_.num_experts)),
        expert_scales_(layer.weight(DType::kFloat32, {{layer.name("router.per_expert_scale"), {config_.num_experts}}})),
        before_experts_(layer / "pre_feedforward_layernorm_2", settings),
        experts_(layer / "experts", config_),
        after_experts_(layer / "post_feedforward_layernorm_2", settings),
        after_mlp_(layer / "post_feedforward_layernorm_1", settings) {}

  /// Runs the experts, and makes their output the second branch of the MLP's `end`.
  void join(CallSink& sink, ops::NormAddNorm& end) const {
    const Tensor& residual = end.residual;
    const Tensor for_router = sink.temporary(residual.dtype, residual.shape);
    const Tensor for_experts = sink.temporary(residual.dtype, residual.shape);
    sink.call(ops::RmsNormPair{.input = residual,
                               .epsilon = end.epsilon,
                               .first_weight = *router_scale_,
                               .first_scale = 1 / std::sqrt(static_cast<double>(config_.hidden_size)),
                               .first = for_router,
                               .second_weight = before_experts_.weight(),
                               .second = for_experts});
    end.input_weight = after_mlp_.weight();
    BlockInput routed(for_router);
    end.other = experts_(sink, for_experts, {router_(sink, routed), /*renormalize=*/true, *expert_scales_});
    end.other_weight = after_experts_.weight();
  }

 private:
  static ExpertsConfig read_config(const Settings& settings) {
    ExpertsConfig config = read_experts(settings, "top_k_experts");
    config.activation = Activation::kGeluTanh;
    return config;
  }

  ExpertsConfig config_;
  const Tensor* router_scale_;
  Projection router_;
  const Tensor* expert_scales_;
  RmsNorm before_experts_;
  RoutedExperts experts_;
  RmsNorm after_experts_;
  RmsNorm after_mlp_;
};

/// Per-layer embeddings: a small input for each layer, which joins the residual stream through a gate.
class LayerEmbeddings {
 public:
  LayerEmbeddings(const Scope& model, const Settings& settings, const Vocabulary& vocabulary)
      : width_(settings.size("hidden_size_per_layer_input", {}, Settings::kMaxSize / read_num_layers(settings))),
        table_(vocabulary.matrix(model, "embed_tokens_per_layer", read_num_layers(settings) * width_)),
        projection_(linear(model, "per_layer_model_projection", settings.size("hidden_size"),
                           read_num_layers(settings) * width_)),
        norm_(model / "per_layer_projection_norm", width_, read_rms_norm_eps(settings)) {
    settings.refuse_if(settings.size("vocab_size_per_layer_input") != settings.size("vocab_size"),
                       "vocab_size_per_layer_input", "per-layer embeddings of vocab_size tokens");
    const int64_t hidden_size = settings.size("hidden_size");
    for (int64_t index = 0; index < read_num_layers(settings); ++index) {
      const Scope layer = model / "layers" / index;
      gates_.push_back({linear(layer, "per_layer_input_gate", hidden_size, width_),
                        linear(layer, "per_layer_projection", width_, hidden_size),
                        RmsNorm(layer / "post_per_layer_input_norm", settings)});
    }
  }

  /// [T, layers, 2 * width]: room for each layer's gate, and then its input.
  Tensor inputs(CallSink& sink, const Vocabulary& vocabulary, const Tensor& token_ids, const Tensor& embeddings) const {
    BlockInput input(embeddings);
    const Tensor projected = projection_(sink, input).unflatten(1, width_);
    scale(sink, projected, 1 / std::sqrt(static_cast<double>(embeddings.shape[1])));
    const Tensor looked_up = sink.temporary(projected.dtype, {projected.shape[0], projected.shape[1] * width_});
    vocabulary.look_up(sink, table_, token_ids, looked_up);
    scale_embeddings(sink, looked_up, width_);
    const Tensor both = sink.temporary(projected.dtype, projected.shape.with(2, 2 * width_));
    const Tensor sums = both.narrow(2, width_, width_);
    sink.call(ops::Add{norm_.in_place(sink, projected), looked_up.unflatten(1, width_), 1, sums});
    scale(sink, sums, 1 / std::numbers::sqrt2);
    return both;
  }

  ops::NormAddNorm gated_input(CallSink& sink, Residual& x, const Tensor& inputs, int layer) const {
    const Gate& gate = gates_[layer];
    const Tensor both = inputs.select(1, layer);
    const Tensor gated = sink.temporary(both.dtype, both.shape.with(1, width_));
    gate.in(sink, x.sum(sink), /*out=*/both.narrow(1, 0, width_));
    sink.call(ops::GeluTanhAndMul{gated, both});
    return end_of_block(sink, x, gate.out(sink, gated, /*out=*/x.workspace()), gate.norm);
  }

 private:
  struct Gate {
    Projection in;
    Projection out;
    RmsNorm norm;
  };

  int64_t width_;
  Projection table_;
  Projection projection_;
  RmsNorm norm_;
  std::vector<Gate> gates_;
};

class Gemma4 final : public Decoder {
 public:
  Gemma4(const Blueprint& blueprint, const Gemma4Config& config)
      : Decoder(blueprint, config.max_positions),
        vocabulary_(root(), blueprint.settings, blueprint.settings.positive("final_logit_softcapping", 0)),
        final_norm_(root() / "model.norm", blueprint.settings) {
    const Settings& settings = blueprint.settings;
    if (settings.count("hidden_size_per_layer_input", 0) > 0)
      layer_embeddings_.emplace(root() / "model", settings, vocabulary_);
    std::map<bool, const Tensor*> ropes;
    for (const auto& [is_full, type] : config.types) ropes[is_full] = declare_rope_table(root(), type.rope);
    std::map<bool, Attention> last_with_keys;
    for (int index = 0; const bool is_full : config.is_full) {
      const bool shares = index >= read_first_sharing_layer(settings);
      const Scope layer = root() / "model.layers" / index++;
      const LayerType& type = config.types.at(is_full);
      settings.expect(!shares || last_with_keys.contains(is_full), "num_kv_shared_layers",
                      "small enough to leave a layer of each type");
      const Attention attention = shares ? Attention(layer / "self_attn", type.attention, last_with_keys.at(is_full))
                                         : Attention(layer / "self_attn", type.attention, ropes[is_full], type.window);
      if (!shares) last_with_keys.insert_or_assign(is_full, attention);
      MlpConfig mlp = read_gelu_mlp(settings);
      if (shares && settings.flag("use_double_wide_mlp")) mlp.intermediate_size *= 2;
      layers_.push_back({RmsNorm(layer / "input_layernorm", settings), attention,
                         RmsNorm(layer / "post_attention_layernorm", settings),
                         RmsNorm(layer / "pre_feedforward_layernorm", settings), Mlp(layer / "mlp", mlp),
                         settings.flag("enable_moe_block") ? std::optional(Mixture(layer, settings)) : std::nullopt,
                         RmsNorm(layer / "post_feedforward_layernorm", settings),
                         layer.untrained().weight("layer_scalar", {1})});
    }
  }

  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const override {
    Residual x = vocabulary_.embed(sink, batch.token_ids, hidden);
    scale_embeddings(sink, x.sum(sink), hidden.shape[1]);
    const Tensor layer_inputs =
        layer_embeddings_ ? layer_embeddings_->inputs(sink, vocabulary_, batch.token_ids, x.sum(sink)) : Tensor();
    layers_.front().before_attention(sink, x.sum(sink), hidden);
    for (int index = 0; index < std::ssize(layers_); ++index) {
      const Layer& layer = layers_[index];
      sink.set_layer(index);
      x += layer.after_attention.in_place(sink, layer.attention(sink, BlockInput(hidden), batch));
      ops::NormAddNorm end = end_of_block(sink, x, layer.mlp(sink, layer.before_mlp(sink, x)), layer.after_mlp);
      if (layer.mixture) layer.mixture->join(sink, end);
      if (layer_embeddings_) {
        sink.call(end);
        end = layer_embeddings_->gated_input(sink, x, layer_inputs, index);
      }
      // The layer's last call also writes the next one's input to `hidden`.
      end.scale = *layer.scalar;
      end.next_weight = (index + 1 < std::ssize(layers_) ? layers_[index + 1].before_attention : final_norm_).weight();
      sink.call(end);
    }
    sink.set_layer({});
  }

  const LmHead& head() const override { return vocabulary_; }

 private:
  struct Layer {
    RmsNorm before_attention;
    Attention attention;
    RmsNorm after_attention;
    RmsNorm before_mlp;
    Mlp mlp;
    std::optional<Mixture> mixture;
    RmsNorm after_mlp;
    const Tensor* scalar;
  };

  Vocabulary vocabulary_;
  RmsNorm final_norm_;
  std::optional<LayerEmbeddings> layer_embeddings_;
  std::vector<Layer> layers_;
};

std::unique_ptr<Model> build(const Blueprint& blueprint) {
  return std::make_unique<Gemma4>(blueprint, read_config(blueprint));
}

/// The unified model is the dense one. Transformers ignores these two settings in it.
std::unique_ptr<Model> build_unified(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  settings.refuse_if(settings.flag("enable_moe_block"), "enable_moe_block", "gemma4_unified without experts");
  settings.refuse_if(settings.count("hidden_size_per_layer_input", 0) > 0, "hidden_size_per_layer_input",
                     "gemma4_unified without per-layer embeddings");
  return build(blueprint);
}

/// Checkpoints may hold these for the layers that share keys and values.
std::vector<std::string> unused_modules(const Settings& settings) {
  std::vector<std::string> modules;
  for (int64_t layer = read_first_sharing_layer(settings); layer < read_num_layers(settings); ++layer) {
    for (const char* module : {"k_proj", "v_proj", "k_norm", "v_norm"}) {
      modules.push_back(text("model.layers.{}.self_attn.{}", layer, module));
    }
  }
  return modules;
}

}  // namespace

extern const Family kGemma4 = {
    .model_type = "gemma4_text",
    .architecture = "Gemma4ForCausalLM",
    .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "eos_token_id": 1,
                    "max_position_embeddings": 131072, "tie_word_embeddings": true, "sliding_window": 512,
                    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
                    "rope_theta": 1000000, "rope_local_base_freq": 10000, "rope_parameters": {"sliding_attention": {},
                    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})",
    .build = build,
    .multimodal_type = "gemma4",
    .multimodal_architecture = "Gemma4ForConditionalGeneration",
    .unused_modules = unused_modules,
    .overflows_float16 = true,
    .reads_per_layer_config = true};

extern const Family kGemma4Unified = {
    .model_type = "gemma4_unified_text",
    .architecture = "Gemma4UnifiedForCausalLM",
    .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "eos_token_id": 1,
                    "max_position_embeddings": 262144, "tie_word_embeddings": true, "sliding_window": 1024,
                    "rope_theta": 1000000, "rope_local_base_freq": 10000, "rope_parameters": {"sliding_attention": {},
                    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})",
    .build = build_unified,
    .multimodal_type = "gemma4_unified",
    .multimodal_architecture = "Gemma4UnifiedForConditionalGeneration",
    .unused_modules = unused_modules,
    .overflows_float16 = true,
    .reads_per_layer_config = true};

}  // namespace tenon
