#include "models/llama.h"

#include "ops/fused/add_norm_linear.h"

namespace tenon {

WeightTable Llama::weight_table() {
  constexpr int kColumns = 1;
  const int64_t hidden = config_.hidden_size;
  const int64_t inner = config_.intermediate_size;
  const int64_t q = config_.num_heads * config_.head_dim;
  const int64_t kv = config_.num_kv_heads * config_.head_dim;

  WeightTable table = {{&embedding_, {{kEmbeddingName, {config_.vocab_size, hidden}, shard_.vocabulary}}},
                       {&final_norm_, {{"model.norm.weight", {hidden}}}}};
  if (!config_.tie_word_embeddings) {
    table.push_back({&head_, {{kHeadName, {config_.vocab_size, hidden}, shard_.vocabulary}}});
  }

  for (size_t index = 0; index < layers_.size(); ++index) {
    const auto norm = [&](Tensor& tensor, const char* name, int64_t size) {
      table.push_back({&tensor, {{text("model.layers.{}.{}.weight", index, name), {size}}}});
    };
    const auto projection = [&](Projection& tensors, bool has_bias, const std::vector<Weight::Part>& parts) {
      Weight weight{&tensors.weight, {}};
      Weight bias{&tensors.bias, {}};
      for (const auto& [name, shape, share, axis] : parts) {
        weight.parts.push_back({text("model.layers.{}.{}.weight", index, name), shape, share, axis});
        bias.parts.push_back(
            {text("model.layers.{}.{}.bias", index, name), {shape[0]}, axis == 0 ? share : shard_.summed_bias});
      }
      table.push_back(weight);
      if (has_bias) table.push_back(bias);
    };

    Layer& layer = layers_[index];
    norm(layer.attention_norm, "input_layernorm", hidden);
    projection(layer.qkv, config_.qkv_bias,
               {{"self_attn.q_proj", {q, hidden}, shard_.queries},
                {"self_attn.k_proj", {kv, hidden}, shard_.keys},
                {"self_attn.v_proj", {kv, hidden}, shard_.keys}});
    if (config_.qk_norm) {
      norm(layer.query_norm, "self_attn.q_norm", config_.head_dim);
      norm(layer.key_norm, "self_attn.k_norm", config_.head_dim);
    }
    projection(layer.output, config_.output_bias, {{"self_attn.o_proj", {hidden, q}, shard_.queries, kColumns}});
    norm(layer.mlp_norm, "post_attention_layernorm", hidden);
    if (config_.layers[index].has_experts) {
      const WeightTable experts =
          layer.experts.weight_table(config_, shard_.expert, text("model.layers.{}.mlp", index));
      table.insert(table.end(), experts.begin(), experts.end());
      continue;
    }
    projection(layer.gate_up, config_.mlp_bias,
               {{"mlp.gate_proj", {inner, hidden}, shard_.intermediate},
                {"mlp.up_proj", {inner, hidden}, shard_.intermediate}});
    projection(layer.down, config_.mlp_bias, {{"mlp.down_proj", {hidden, inner}, shard_.intermediate, kColumns}});
  }
  return table;
}

void Llama::forward(CallSink& sink, const Batch& batch, const Tensor& hidden) const {
  const double epsilon = config_.rms_norm_eps;
  const int64_t q_heads = shard_.num_heads;
  const int64_t kv_heads = shard_.num_kv_heads;
  const auto activations = [&](int64_t width) { return sink.temporary(hidden.dtype, {hidden.shape[0], width}); };

  const Tensor residual = activations(config_.hidden_size);
  shard_.embed(sink, batch.token_ids, embedding_, batch.vocabulary_rows, residual);

  for (int index = 0; index < config_.num_layers; ++index) {
    const Layer& layer = layers_[index];
    sink.set_layer(index);

    const Tensor qkv = activations(layer.qkv.weight.shape[0]);
    if (index == 0) {
      sink.call(ops::RmsNorm{hidden, residual, layer.attention_norm, epsilon});
      sink.call(ops::Linear{hidden, layer.qkv.weight, layer.qkv.bias, qkv});
    } else {
      sink.call(ops::AddNormLinear{hidden, residual, layer.attention_norm, epsilon, layer.qkv.weight, layer.qkv.bias,
                                   /*gated=*/false, qkv});
    }
    const Tensor heads = qkv.unflatten(1, config_.head_dim);
    const Tensor attended = attend(sink, batch, index,
                                   {.query = heads.narrow(1, 0, q_heads),
                                    .key = heads.narrow(1, q_heads, kv_heads),
                                    .value = heads.narrow(1, q_heads + kv_heads, kv_heads),
                                    .query_norm = layer.query_norm,
                                    .key_norm = layer.key_norm,
                                    .epsilon = epsilon,
                                    .window = config_.layers[index].window});
    sink.call(ops::Linear{attended, layer.output.weight, layer.output.bias, hidden});
    shard_.sum(sink, hidden);
    feed_forward(sink, layer, hidden, residual);
    shard_.sum(sink, hidden);
  }

  sink.set_layer({});
  sink.call(ops::FusedAddRmsNorm{hidden, residual, final_norm_, epsilon});
}

void Llama::feed_forward(CallSink& sink, const Layer& layer, const Tensor& hidden, const Tensor& residual) const {
  const double epsilon = config_.rms_norm_eps;
  if (layer.experts.router) {
    const Tensor router_logits = sink.temporary(hidden.dtype, hidden.shape.with(1, config_.num_experts));
    sink.call(ops::AddNormLinear{hidden, residual, layer.mlp_norm, epsilon, layer.experts.router, /*bias=*/{},
                                 /*gated=*/false, router_logits});
    layer.experts.mix(sink, config_, router_logits, hidden);
    return;
  }
  const Tensor gated = sink.temporary(hidden.dtype, hidden.shape.with(1, shard_.intermediate.padded_length));
  sink.call(ops::AddNormLinear{hidden, residual, layer.mlp_norm, epsilon, layer.gate_up.weight, layer.gate_up.bias,
                               /*gated=*/true, gated});
  sink.call(ops::Linear{gated, layer.down.weight, layer.down.bias, hidden});
}

Tensor Llama::logits(CallSink& sink, const Tensor& hidden) const {
  const Tensor out = sink.temporary(hidden.dtype, hidden.shape.with(-1, shard_.vocabulary.padded_length));
  sink.call(ops::Linear{hidden, config_.tie_word_embeddings ? embedding_ : head_, {}, out});
  return shard_.join_logits(sink, out);
}

}  // namespace tenon
