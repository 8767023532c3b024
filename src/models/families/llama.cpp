#include "models/families/llama.h"

#include "models/blocks/vocabulary.h"
#include "models/config.h"

namespace tenon {
namespace {

class Llama final : public Decoder {
 public:
  Llama(const Blueprint& blueprint, const LlamaConfig& config)
      : Decoder(blueprint, config.rope.max_positions),
        vocabulary_(root(), blueprint.settings),
        final_norm_(root() / "model.norm", config.hidden_size, config.rms_norm_eps) {
    const Tensor* rope = declare_rope_table(root(), config.rope);
    for (int index = 0; index < std::ssize(config.windows); ++index) {
      const Scope layer = root() / "model.layers" / index;
      layers_.push_back({RmsNorm(layer / "input_layernorm", config.hidden_size, config.rms_norm_eps),
                         Attention(layer / "self_attn", config.attention, rope, config.windows[index]),
                         RmsNorm(layer / "post_attention_layernorm", config.hidden_size, config.rms_norm_eps),
                         Mlp(layer / "mlp", config.mlp)});
    }
  }

  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const override {
    Residual x = vocabulary_.embed(sink, batch.token_ids, hidden);
    for (int index = 0; const Layer& layer : layers_) {
      sink.set_layer(index++);
      x += layer.attention(sink, layer.attention_norm(sink, x), batch);
      if (&layer == &layers_.back()) x.keep_rows(sink, batch.read_tokens);
      x += layer.mlp(sink, layer.mlp_norm(sink, x));
    }
    sink.set_layer({});
    final_norm_(sink, x).computed(sink);
  }

  bool can_drop_unread_tokens() const override { return true; }
  const LmHead& head() const override { return vocabulary_; }

 private:
  struct Layer {
    RmsNorm attention_norm;
    Attention attention;
    RmsNorm mlp_norm;
    Mlp mlp;
  };

  Vocabulary vocabulary_;
  RmsNorm final_norm_;
  std::vector<Layer> layers_;
};

std::unique_ptr<Model> build(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  LlamaConfig config = read_llama_config(blueprint);
  config.attention.qkv_bias = config.attention.output_bias = settings.flag("attention_bias");
  config.mlp.has_bias = settings.flag("mlp_bias");
  config.windows = read_windows(settings, /*slides=*/false);
  return make_llama(blueprint, config);
}

}  // namespace

LlamaConfig read_llama_config(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  const AttentionConfig attention = read_attention(settings);
  return {.hidden_size = settings.size("hidden_size"),
          .rms_norm_eps = read_rms_norm_eps(settings),
          .attention = attention,
          .mlp = read_mlp(settings),
          .rope = read_rope(settings, attention.head_dim, blueprint.warn),
          .windows = std::vector<Window>(read_num_layers(settings))};
}

std::unique_ptr<Model> make_llama(const Blueprint& blueprint, const LlamaConfig& config) {
  return std::make_unique<Llama>(blueprint, config);
}

extern const Family kLlama = {
    .model_type = "llama",
    .architecture = "LlamaForCausalLM",
    .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                    "num_attention_heads": 32, "max_position_embeddings": 2048})",
    .build = build};

}  // namespace tenon
