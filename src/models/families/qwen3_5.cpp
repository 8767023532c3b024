// Qwen3.5 and its successors, dense or with experts. Most layers have linear attention, and a few have full attention.
#include <algorithm>
#include <variant>

#include "models/blocks/attention.h"
#include "models/blocks/experts.h"
#include "models/blocks/linear_attention.h"
#include "models/blocks/mlp.h"
#include "models/blocks/rope.h"
#include "models/blocks/vocabulary.h"
#include "models/config.h"
#include "models/family.h"
#include "models/mtp_head.h"
#include "ops/fused/mul_sigmoid.h"

namespace tenon {
namespace {

AttentionConfig read_gated_attention(const Settings& settings) {
  settings.refuse_if(!settings.flag("attn_output_gate", true), "attn_output_gate", "this family with the gate");
  AttentionConfig config = read_attention(settings);
  config.qkv_bias = config.output_bias = settings.flag("attention_bias");
  config.qk_norm = config.output_gate = true;
  config.qk_norm_weight = NormWeight::kOnePlus;
  return config;
}

ExpertsConfig read_renormalized_experts(const Settings& settings) {
  settings.refuse_if(!settings.flag("norm_topk_prob", true), "norm_topk_prob", "this family with it true");
  return read_experts(settings.with("norm_topk_prob", true));
}

/// Routed experts, and one more that every token passes through, scaled by a gate.
class SharedAndRoutedExperts {
 public:
  SharedAndRoutedExperts(const Scope& scope, const Settings& settings)
      : routed_(scope, read_renormalized_experts(settings)),
        shared_(scope / "shared_expert", {.hidden_size = settings.size("hidden_size"),
                                          .intermediate_size = settings.size("shared_expert_intermediate_size")}),
        gate_(Projection::column_parallel(scope, settings.size("hidden_size"), {{"shared_expert_gate", 1}},
                                          /*has_bias=*/false)) {}

  Tensor operator()(CallSink& sink, BlockInput&& x) const {
    const Tensor gate = gate_(sink, x);
    const Tensor hidden = x.computed(sink);
    const Tensor shared = shared_(sink, x, /*out=*/sink.temporary(hidden.dtype, hidden.shape));
    sink.call(ops::MulSigmoid{shared, gate});
    sink.call(ops::Add{routed_(sink, std::move(x)), shared, 1, hidden});
    return hidden;
  }

 private:
  Experts routed_;
  Mlp shared_;
  Projection gate_;
};

using Mixer = std::variant<Attention, LinearAttention>;
using FeedForward = std::variant<Mlp, SharedAndRoutedExperts>;

class Layer {
 public:
  Layer(const Scope& scope, const Settings& settings, const Tensor* rope_table, bool is_full, bool has_experts)
      : mixer_norm_(scope / "input_layernorm", settings, NormWeight::kOnePlus),
        mixer_(is_full ? Mixer(Attention(scope / "self_attn", read_gated_attention(settings), rope_table, Window()))
                       : Mixer(LinearAttention(scope / "linear_attn", read_linear_attention(settings)))),
        mlp_norm_(scope / "post_attention_layernorm", settings, NormWeight::kOnePlus),
        mlp_(has_experts ? FeedForward(SharedAndRoutedExperts(scope / "mlp", settings))
                         : FeedForward(Mlp(scope / "mlp", read_mlp(settings)))) {}

  void operator()(CallSink& sink, Residual& x, const Batch& batch, const Tensor& kept_rows = {}) const {
    x += std::visit([&](const auto& mixer) { return mixer(sink, mixer_norm_(sink, x), batch); }, mixer_);
    x.keep_rows(sink, kept_rows);
    x += std::visit([&](const auto& mlp) { return mlp(sink, mlp_norm_(sink, x)); }, mlp_);
  }

  /// Of a layer with full attention.
  void remember(CallSink& sink, Residual& x, const Batch& batch) const {
    std::get<Attention>(mixer_).remember(sink, mixer_norm_(sink, x), batch);
  }

 private:
  RmsNorm mixer_norm_;
  Mixer mixer_;
  RmsNorm mlp_norm_;
  FeedForward mlp_;
};

/// One more layer of full attention, whose input joins the next token's embedding with the model's state.
class Qwen35Mtp final : public MtpHead {
 public:
  Qwen35Mtp(const Scope& scope, const Settings& settings, const Vocabulary& vocabulary, const Tensor* rope_table,
            bool has_experts)
      : vocabulary_(&vocabulary),
        embedding_norm_(scope / "pre_fc_norm_embedding", settings, NormWeight::kOnePlus),
        state_norm_(scope / "pre_fc_norm_hidden", settings, NormWeight::kOnePlus),
        join_(Projection::column_parallel(scope, 2 * settings.size("hidden_size"),
                                          {{"fc", settings.size("hidden_size")}}, /*has_bias=*/false)),
        layer_(scope / "layers" / 0, settings, rope_table, /*is_full=*/true, has_experts),
        final_norm_(scope / "norm", settings, NormWeight::kOnePlus) {
    settings.refuse_if(settings.size("mtp_num_hidden_layers", 1) != 1, "mtp_num_hidden_layers", "one such layer");
    settings.refuse_if(settings.flag("mtp_use_dedicated_embeddings"), "mtp_use_dedicated_embeddings",
                       "the head with the model's embeddings");
  }

  void remember(CallSink& sink, const Batch& batch, const Tensor& states) const override {
    Residual x = start(sink, batch, states, sink.temporary(states.dtype, states.shape));
    layer_.remember(sink, x, batch);
  }

  void predict(CallSink& sink, const Batch& batch, const Tensor& states, const Tensor& hidden) const override {
    Residual x = start(sink, batch, states, hidden);
    layer_(sink, x, batch);
    final_norm_(sink, x).computed(sink);
  }

 private:
  Residual start(CallSink& sink, const Batch& batch, const Tensor& states, const Tensor& workspace) const {
    const int64_t width = states.shape[1];
    const Tensor both = sink.temporary(states.dtype, {states.shape[0], 2 * width});
    embedding_norm_(sink, vocabulary_->embed(sink, batch.token_ids, workspace).sum(sink), both.narrow(1, 0, width));
    state_norm_(sink, states, both.narrow(1, width, width));
    BlockInput input(both);
    return {join_(sink, input), workspace};
  }

  const Vocabulary* vocabulary_;
  RmsNorm embedding_norm_;
  RmsNorm state_norm_;
  Projection join_;
  Layer layer_;
  RmsNorm final_norm_;
};

class Qwen35 final : public Decoder {
 public:
  Qwen35(const Blueprint& blueprint, const Rope& rope, bool has_experts)
      : Decoder(blueprint, rope.max_positions),
        vocabulary_(root(), blueprint.settings),
        final_norm_(root() / "model.norm", blueprint.settings, NormWeight::kOnePlus) {
    const Settings& settings = blueprint.settings;
    const std::vector<bool> is_full =
        read_full_layers(settings, "linear_attention", settings.size("full_attention_interval", 4));
    settings.expect(std::ranges::count(is_full, true) > 0, "num_hidden_layers",
                    "large enough to include a full_attention layer");
    const Tensor* table = declare_rope_table(root(), rope);
    for (int index = 0; index < std::ssize(is_full); ++index) {
      layers_.emplace_back(root() / "model.layers" / index, settings, table, is_full[index], has_experts);
    }
    if (blueprint.with_mtp) mtp_.emplace(root().untrained() / "mtp", settings, vocabulary_, table, has_experts);
  }

  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const override {
    Residual x = vocabulary_.embed(sink, batch.token_ids, hidden);
    for (int index = 0; const Layer& layer : layers_) {
      sink.set_layer(index++);
      layer(sink, x, batch, &layer == &layers_.back() ? batch.read_tokens : Tensor());
    }
    sink.set_layer({});
    final_norm_(sink, x).computed(sink);
  }

  bool can_drop_unread_tokens() const override { return true; }
  const LmHead& head() const override { return vocabulary_; }
  const MtpHead* mtp() const override { return mtp_ ? &*mtp_ : nullptr; }

 private:
  Vocabulary vocabulary_;
  RmsNorm final_norm_;
  std::vector<Layer> layers_;
  std::optional<Qwen35Mtp> mtp_;
};

// mrope_section is not read: text has the same position on all three of its axes.
template <bool kHasExperts>
std::unique_ptr<Model> build(const Blueprint& blueprint) {
  const Rope rope = read_partial_rope(blueprint.settings, read_attention(blueprint.settings).head_dim, blueprint.warn);
  return std::make_unique<Qwen35>(blueprint, rope, kHasExperts);
}

}  // namespace

extern const Family kQwen35 = {
    .model_type = "qwen3_5_text",
    .architecture = "Qwen3_5ForCausalLM",
    .defaults = R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
                    "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256,
                    "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
                    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
                    "linear_num_value_heads": 32})",
    .build = build</*kHasExperts=*/false>,
    .multimodal_type = "qwen3_5",
    .multimodal_architecture = "Qwen3_5ForConditionalGeneration",
    .has_mtp = true};

extern const Family kQwen35Moe = {
    .model_type = "qwen3_5_moe_text",
    .architecture = "Qwen3_5MoeForCausalLM",
    .defaults = R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
                    "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768,
                    "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
                    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
                    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                    "shared_expert_intermediate_size": 512})",
    .build = build</*kHasExperts=*/true>,
    .multimodal_type = "qwen3_5_moe",
    .multimodal_architecture = "Qwen3_5MoeForConditionalGeneration",
    .has_mtp = true};

}  // namespace tenon
