// Gemma 2 and 3: sliding and full layers, GELU, scaled embeddings, and a norm of 1 + weight before and after each
// block. Gemma 2 caps its attention scores. Gemma 3 normalises queries and keys instead, and has a RoPE for each type
// of layer.
#include <cmath>

#include "models/blocks/attention.h"
#include "models/blocks/mlp.h"
#include "models/blocks/rope.h"
#include "models/blocks/scaling.h"
#include "models/blocks/vocabulary.h"
#include "models/config.h"
#include "models/family.h"

namespace tenon {
namespace {

struct GemmaConfig {
  AttentionConfig attention;
  std::vector<bool> is_full;  ///< Of each layer.
  Rope full_rope;
  std::optional<Rope> sliding_rope;  ///< Nothing means the same.

  int64_t max_positions() const {
    return std::min(full_rope.max_positions, sliding_rope.value_or(full_rope).max_positions);
  }
};

class Gemma final : public Decoder {
 public:
  Gemma(const Blueprint& blueprint, const GemmaConfig& config)
      : Decoder(blueprint, config.max_positions()),
        vocabulary_(root(), blueprint.settings, blueprint.settings.positive("final_logit_softcapping", 0)),
        final_norm_(root() / "model.norm", blueprint.settings, NormWeight::kOnePlus) {
    const Settings& settings = blueprint.settings;
    const Tensor* full_rope = declare_rope_table(root(), config.full_rope);
    const Tensor* sliding_rope = config.sliding_rope ? declare_rope_table(root(), *config.sliding_rope) : full_rope;
    for (int index = 0; const bool is_full : config.is_full) {
      const Scope layer = root() / "model.layers" / index++;
      const Window window = is_full ? Window() : settings.size("sliding_window");
      layers_.push_back({RmsNorm(layer / "input_layernorm", settings, NormWeight::kOnePlus),
                         Attention(layer / "self_attn", config.attention, is_full ? full_rope : sliding_rope, window),
                         RmsNorm(layer / "post_attention_layernorm", settings, NormWeight::kOnePlus),
                         RmsNorm(layer / "pre_feedforward_layernorm", settings, NormWeight::kOnePlus),
                         Mlp(layer / "mlp", read_gelu_mlp(settings)),
                         RmsNorm(layer / "post_feedforward_layernorm", settings, NormWeight::kOnePlus)});
    }
  }

  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const override {
    Residual x = vocabulary_.embed(sink, batch.token_ids, hidden);
    scale_embeddings(sink, x.sum(sink), hidden.shape[1]);
    for (int index = 0; const Layer& layer : layers_) {
      sink.set_layer(index++);
      x += layer.after_attention.in_place(sink, layer.attention(sink, layer.before_attention(sink, x), batch));
      if (&layer == &layers_.back()) x.keep_rows(sink, batch.read_tokens);
      x += layer.after_mlp.in_place(sink, layer.mlp(sink, layer.before_mlp(sink, x)));
    }
    sink.set_layer({});
    final_norm_(sink, x).computed(sink);
  }

  bool can_drop_unread_tokens() const override { return true; }
  const LmHead& head() const override { return vocabulary_; }

 private:
  struct Layer {
    RmsNorm before_attention;
    Attention attention;
    RmsNorm after_attention;
    RmsNorm before_mlp;
    Mlp mlp;
    RmsNorm after_mlp;
  };

  Vocabulary vocabulary_;
  RmsNorm final_norm_;
  std::vector<Layer> layers_;
};

AttentionConfig read_gemma_attention(const Settings& settings) {
  settings.refuse_if(settings.flag("use_bidirectional_attention"), "use_bidirectional_attention", "causal attention");
  AttentionConfig config = read_attention(settings);
  config.qkv_bias = config.output_bias = settings.flag("attention_bias");
  config.softmax_scale = 1 / std::sqrt(settings.positive("query_pre_attn_scalar"));
  return config;
}

std::unique_ptr<Model> build_gemma2(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  AttentionConfig attention = read_gemma_attention(settings);
  attention.softcap = settings.positive("attn_logit_softcapping", 0);
  return std::make_unique<Gemma>(blueprint,
                                 GemmaConfig{attention, read_full_layers(settings, "sliding_attention", /*period=*/2),
                                             read_rope(settings, attention.head_dim, blueprint.warn)});
}

std::unique_ptr<Model> build_gemma3(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  // Transformers ignores the first always, and the second in a multimodal model.
  settings.refuse_if(settings.has("attn_logit_softcapping"), "attn_logit_softcapping", "Gemma 3 without it");
  settings.refuse_if(settings.has("final_logit_softcapping") && settings.word("model_type", "") == "gemma3",
                     "final_logit_softcapping", "multimodal Gemma 3 without it");
  AttentionConfig attention = read_gemma_attention(settings);
  attention.qk_norm = true;
  attention.qk_norm_weight = NormWeight::kOnePlus;
  const auto rope = [&](bool is_full) {
    return read_rope_of_layers(settings, is_full, attention.head_dim, blueprint.warn);
  };
  const int64_t period = settings.size("sliding_window_pattern", 6);
  return std::make_unique<Gemma>(
      blueprint, GemmaConfig{attention, read_full_layers(settings, "sliding_attention", period), rope(/*is_full=*/true),
                             rope(/*is_full=*/false)});
}

}  // namespace

extern const Family kGemma2 = {
    .model_type = "gemma2",
    .architecture = "Gemma2ForCausalLM",
    .defaults = R"({"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "eos_token_id": 1,
                    "max_position_embeddings": 8192, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                    "sliding_window": 4096, "final_logit_softcapping": 30, "attn_logit_softcapping": 50})",
    .build = build_gemma2,
    .overflows_float16 = true};

extern const Family kGemma3 = {
    .model_type = "gemma3_text",
    .architecture = "Gemma3ForCausalLM",
    .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "eos_token_id": 1,
                    "max_position_embeddings": 131072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
                    "sliding_window": 4096, "rope_theta": 1000000, "rope_local_base_freq": 10000})",
    .build = build_gemma3,
    .multimodal_type = "gemma3",
    .multimodal_architecture = "Gemma3ForConditionalGeneration",
    .overflows_float16 = true};

}  // namespace tenon
