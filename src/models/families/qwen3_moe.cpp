// Qwen3 with a mixture of experts in place of the MLP, in some layers or in all.
#include <algorithm>
#include <variant>

#include "models/blocks/experts.h"
#include "models/blocks/vocabulary.h"
#include "models/families/llama.h"

namespace tenon {
namespace {

using FeedForward = std::variant<Mlp, Experts>;

LlamaConfig read_config(const Blueprint& blueprint) {
  const Settings& settings = blueprint.settings;
  LlamaConfig config = read_llama_config(blueprint);
  config.attention.qk_norm = true;
  config.attention.qkv_bias = config.attention.output_bias = settings.flag("attention_bias");
  const bool slides = settings.flag("use_sliding_window") && settings.has("sliding_window");
  config.windows = read_windows(settings, slides);
  settings.refuse_if(slides && std::ranges::count(config.windows, Window()) > 0, "layer_types",
                     "this family as Transformers does, with a window in every layer or in none");
  return config;
}

bool has_experts(const Settings& settings, int64_t layer) {
  return settings.count("num_experts", 0) > 0 && (layer + 1) % settings.size("decoder_sparse_step", 1) == 0;
}

class Qwen3Moe final : public Decoder {
 public:
  Qwen3Moe(const Blueprint& blueprint, const LlamaConfig& config)
      : Decoder(blueprint, config.rope.max_positions),
        vocabulary_(root(), blueprint.settings),
        final_norm_(root() / "model.norm", config.hidden_size, config.rms_norm_eps) {
    const Settings& settings = blueprint.settings;
    const std::vector<int64_t> dense_layers = settings.integers("mlp_only_layers");
    const Tensor* rope = declare_rope_table(root(), config.rope);
    for (int index = 0; index < std::ssize(config.windows); ++index) {
      const Scope layer = root() / "model.layers" / index;
      const bool is_sparse = has_experts(settings, index) && std::ranges::count(dense_layers, index) == 0;
      layers_.push_back({RmsNorm(layer / "input_layernorm", config.hidden_size, config.rms_norm_eps),
                         Attention(layer / "self_attn", config.attention, rope, config.windows[index]),
                         RmsNorm(layer / "post_attention_layernorm", config.hidden_size, config.rms_norm_eps),
                         is_sparse ? FeedForward(Experts(layer / "mlp", read_experts(settings)))
                                   : FeedForward(Mlp(layer / "mlp", config.mlp))});
    }
  }

  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const override {
    Residual x = vocabulary_.embed(sink, batch.token_ids, hidden);
    for (int index = 0; const Layer& layer : layers_) {
      sink.set_layer(index++);
      x += layer.attention(sink, layer.attention_norm(sink, x), batch);
      if (&layer == &layers_.back()) x.keep_rows(sink, batch.read_tokens);
      x += std::visit([&](const auto& mlp) { return mlp(sink, layer.mlp_norm(sink, x)); }, layer.mlp);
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
    FeedForward mlp;
  };

  Vocabulary vocabulary_;
  RmsNorm final_norm_;
  std::vector<Layer> layers_;
};

std::unique_ptr<Model> build(const Blueprint& blueprint) {
  return std::make_unique<Qwen3Moe>(blueprint, read_config(blueprint));
}

}  // namespace

extern const Family kQwen3Moe = {
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .defaults = R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                    "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32768,
                    "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
                    "moe_intermediate_size": 768})",
    .build = build};

}  // namespace tenon
