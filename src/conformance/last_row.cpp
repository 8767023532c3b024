#include "conformance/last_row.h"

#include <map>

#include "ops/flash_attn_varlen_func.h"
#include "ops/fused/rope_cache_attention.h"

namespace tenon::conformance {
namespace {

struct PerRow {
  std::string_view name;
  int axis = 0;
};

/// An operator's tensors that have a part for each row: first the result to compare, and then the main input.
const std::vector<PerRow>* per_row_tensors(std::string_view op) {
  static const std::vector<PerRow> in_and_out = {{"out"}, {"input"}};
  static const std::vector<PerRow> with_residual = {{"input"}, {"residual"}};
  static const std::vector<PerRow> normed_product = {{"out"}, {"input"}, {"residual"}};
  static const std::vector<PerRow> experts = {{"out"}, {"hidden_states"}, {"topk_weights"}, {"topk_ids"}};
  static const std::vector<PerRow> routed = {
      {"out"}, {"hidden_states"}, {"topk_weights"}, {"topk_ids"}, {"gating_output"}};
  static const std::map<std::string_view, std::vector<PerRow>> table = {
      {"add_norm_linear", normed_product},
      {"compute_topk_logprobs",
       {{"logprobs"}, {"logits"}, {"sampled_token_ids"}, {"logprob_token_ids"}, {"selected_token_ranks"}}},
      {"fp8_block_mlp", normed_product},
      {"fused_add_rms_norm", with_residual},
      {"fused_experts", experts},
      {"gelu_tanh_and_mul", in_and_out},
      {"gemma_fused_add_rms_norm", with_residual},
      {"gemma_rms_norm", in_and_out},
      {"ggml_experts", experts},
      {"ggml_mul_mat_a8", {{"out"}, {"X"}}},
      {"ggml_projection", normed_product},
      {"linear", in_and_out},
      {"lora_expand", {{"output_tensor"}, {"inputs", 1}, {"token_lora_mapping"}}},
      {"lora_shrink", {{"output_tensor", 1}, {"inputs"}, {"token_lora_mapping"}}},
      {"norm_add_norm", {{"input"}, {"residual"}, {"other"}}},
      {"per_token_group_quant_fp8", {{"out_q"}, {"x"}, {"out_s"}}},
      {"qk_norm_rope_cache", {{"query"}, {"key"}, {"value"}, {"positions"}, {"slot_mapping"}}},
      {"quantized_experts", experts},
      {"quantized_projection", normed_product},
      {"rms_norm", in_and_out},
      {"rms_norm_pair", {{"first"}, {"input"}, {"second"}}},
      {"rmsnorm_fn", {{"out"}, {"x"}, {"z"}}},
      {"rotary_embedding", {{"query"}, {"query"}, {"key"}, {"positions"}}},
      {"routed_experts", routed},
      {"routed_quantized_experts", routed},
      {"sample_tokens",
       {{"out"}, {"logits"}, {"temperature"}, {"min_p"}, {"top_k"}, {"top_p"}, {"seeds"}, {"positions"}}},
      {"scaled_fp8_quant", {{"output"}, {"input"}, {"output_scale"}}},
      {"scaled_linear", {{"out"}, {"a"}, {"scale_a"}}},
      {"sigmoid", in_and_out},
      {"silu_and_mul", in_and_out},
      {"tanh", in_and_out},
      {"topk_softmax", {{"topk_weights"}, {"gating_output"}, {"topk_ids"}, {"token_expert_indices"}, {"is_padding"}}},
      {"weight_only_linear", {{"out"}, {"a"}}}};
  const auto found = table.find(op);
  return found == table.end() ? nullptr : &found->second;
}

std::optional<LastRow> narrow_to_last(Call call, const std::vector<PerRow>& tensors) {
  bool is_batch = true;
  Tensor result;
  call.for_each_tensor([&](const FieldInfo& field, Tensor& tensor) {
    const auto entry = std::ranges::find(tensors, field.name, &PerRow::name);
    if (entry == tensors.end()) return;
    const int64_t rows = tensor.rank() > 0 ? tensor.shape[entry->axis] : 0;
    if (field.name == tensors[1].name) is_batch = tensor.rank() > 1 && rows > 1;
    if (rows > 0) tensor = tensor.narrow(entry->axis, rows - 1, 1);
    if (entry == tensors.begin()) result = tensor;
  });
  return is_batch ? std::optional(LastRow{call, tensors.front().name, result}) : std::nullopt;
}

template <class Attention>
void keep_sequence(Attention& args, int64_t sequence) {
  for (Tensor* tensor : {&args.block_table, &args.alibi_slopes, &args.k_descale, &args.v_descale}) {
    if (tensor->rank() == 2) *tensor = tensor->narrow(0, sequence, 1);
  }
  args.softmax_lse = {};
}

/// The last query sits at the last key, however many come before it. So this also cuts a prompt into chunks.
std::optional<LastRow> last_query_of(ops::FlashAttnVarlenFunc args, Operands& operands) {
  const int64_t last = get_int(args.cu_seqlens_q, args.batch()) - 1;
  if (last < 1) return {};
  int64_t sequence = args.batch() - 1;
  while (get_int(args.cu_seqlens_q, sequence) > last) --sequence;
  const int64_t first_key = get_int(args.cu_seqlens_k, sequence);
  const int64_t keys = get_int(args.cu_seqlens_k, sequence + 1) - first_key;
  keep_sequence(args, sequence);
  for (Tensor* tensor : {&args.q, &args.out}) *tensor = tensor->narrow(0, last, 1);
  for (Tensor* tensor : {&args.k, &args.v}) {
    if (!args.block_table) *tensor = tensor->narrow(0, first_key, keys);
  }
  args.cu_seqlens_q = operands.list(DType::kInt32, {0, 1});
  args.cu_seqlens_k = operands.list(DType::kInt32, {0, static_cast<double>(keys)});
  args.max_seqlen_q = 1;
  args.max_seqlen_k = keys;
  args.return_attn_probs = false;
  return LastRow{args, "out", args.out};
}

std::optional<LastRow> last_query_of(ops::FlashAttnWithKvcache args) {
  if (args.k || args.cache_batch_idx || args.q.shape[0] * args.q.shape[1] < 2) return {};
  const int64_t sequence = args.q.shape[0] - 1;
  keep_sequence(args, sequence);
  for (Tensor* tensor : {&args.q, &args.out}) {
    *tensor = tensor->narrow(0, sequence, 1).narrow(1, tensor->shape[1] - 1, 1);
  }
  for (Tensor* tensor : {&args.cache_seqlens, &args.cache_leftpad}) {
    if (*tensor) *tensor = tensor->narrow(0, sequence, 1);
  }
  for (Tensor* tensor : {&args.k_cache, &args.v_cache}) {
    if (!args.block_table) *tensor = tensor->narrow(0, sequence, 1);
  }
  args.return_softmax_lse = false;
  return LastRow{args, "out", args.out};
}

/// A draft attends to the new tokens before it, so a sequence's tokens stay together.
std::optional<LastRow> last_sequence_of(ops::RopeCacheAttention args) {
  const int64_t sequences = args.cache_seqlens.numel();
  if (sequences < 2) return {};
  for (Tensor* tensor : {&args.query, &args.key, &args.value, &args.positions, &args.slot_mapping, &args.cache_seqlens,
                         &args.block_table, &args.out, &args.gate}) {
    if (!*tensor) continue;
    const int64_t rows = tensor->shape[0] / sequences;
    *tensor = tensor->narrow(0, tensor->shape[0] - rows, rows);
  }
  return LastRow{args, "out", args.out};
}

}  // namespace

std::optional<LastRow> last_row_of(const Call& call, Operands& operands) {
  using Varlen = ops::FlashAttnVarlenFunc;
  using WithCache = ops::FlashAttnWithKvcache;
  if (call.name() == Varlen::kName) return last_query_of(call.args<Varlen>(), operands);
  if (call.name() == WithCache::kName) return last_query_of(call.args<WithCache>());
  if (call.name() == ops::RopeCacheAttention::kName) return last_sequence_of(call.args<ops::RopeCacheAttention>());
  const std::vector<PerRow>* tensors = per_row_tensors(call.name());
  return tensors != nullptr ? narrow_to_last(call, *tensors) : std::nullopt;
}

}  // namespace tenon::conformance
