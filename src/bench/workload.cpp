#include "bench/workload.h"

#include <random>

#include "ops/add.h"
#include "ops/adjust_logits.h"
#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "ops/apply_token_bitmask_inplace.h"
#include "ops/argmax.h"
#include "ops/causal_conv1d_update.h"
#include "ops/compute_topk_logprobs.h"
#include "ops/copy.h"
#include "ops/embedding.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/flash_attn_with_kvcache.h"
#include "ops/fused_add_rms_norm.h"
#include "ops/fused_experts.h"
#include "ops/gated_delta_rule.h"
#include "ops/gelu_tanh_and_mul.h"
#include "ops/gemm.h"
#include "ops/gemma_rms_norm.h"
#include "ops/ggml_experts.h"
#include "ops/ggml_get_rows.h"
#include "ops/ggml_mul_mat_a8.h"
#include "ops/index_select.h"
#include "ops/linear.h"
#include "ops/lora_expand.h"
#include "ops/lora_shrink.h"
#include "ops/mul.h"
#include "ops/per_token_group_quant_fp8.h"
#include "ops/quantized_experts.h"
#include "ops/reshape_and_cache_flash.h"
#include "ops/rms_norm.h"
#include "ops/rmsnorm_fn.h"
#include "ops/rotary_embedding.h"
#include "ops/round_rows_to_int8.h"
#include "ops/sample_tokens.h"
#include "ops/scaled_fp8_quant.h"
#include "ops/scaled_linear.h"
#include "ops/select_by_accepted.h"
#include "ops/sigmoid.h"
#include "ops/silu_and_mul.h"
#include "ops/tanh.h"
#include "ops/top_k_top_p_quantile.h"
#include "ops/top_k_top_p_sampling_from_logits.h"
#include "ops/topk_softmax.h"
#include "ops/weight_only_linear.h"

namespace tenon::bench {
namespace {

using enum DType;
using Workloads = std::vector<Workload>;

constexpr int64_t kHidden = 4096;
constexpr int64_t kHeads = 32;
constexpr int64_t kKvHeads = 8;
constexpr int64_t kHeadDim = 128;
constexpr int64_t kVocabulary = 128256;
constexpr int64_t kExperts = 128;
constexpr int64_t kChosenExperts = 8;
constexpr int64_t kExpertWidth = 2048;
constexpr int64_t kExpertInner = 768;
constexpr int64_t kGroupSize = 128;

template <class Make>
void add(Workloads& list, const std::string& name, const Make& make, const Contents& contents = {}) {
  using Op = std::invoke_result_t<Make, Operands&>;
  list.push_back({Op::kName, name, make, contents});
}

/// Element i is i * step, which wraps around at `bound`. An odd step scatters a power of two without repeats.
Tensor stepping(Operands& o, DType dtype, const Dims& shape, int64_t step, int64_t bound = INT64_MAX) {
  return o.table(dtype, shape, [=](int64_t i) { return static_cast<double>(i * step % bound); });
}

Tensor repeated(Operands& o, DType dtype, int64_t count, double value) {
  return o.table(dtype, {count}, [=](int64_t) { return value; });
}

struct AttentionHeads {
  int64_t queries = kHeads;
  int64_t keys = kKvHeads;
  int64_t size = kHeadDim;
};

struct PagedCache {
  PagedCache(Operands& o, int64_t batch, int64_t length, const AttentionHeads& heads = {}) {
    const int64_t pages = ceil_div(length, o.page_size);
    keys = o.normal({batch * pages, o.page_size, heads.keys, heads.size});
    values = o.normal(keys.shape);
    table = stepping(o, kInt32, {batch, pages}, 7919, batch * pages);
  }

  Tensor keys;
  Tensor values;
  Tensor table;
};

std::string name_of_attention(std::string_view phase, int64_t batch, int64_t length, const AttentionHeads& heads) {
  return text("{} {}x{}{}", phase, batch, length, heads.size == kHeadDim ? "" : text(", heads of {}", heads.size));
}

void add_prefill(Workloads& list, int64_t batch, int64_t length, const AttentionHeads& heads = {}) {
  add(list, name_of_attention("causal prefill", batch, length, heads), [=](Operands& o) {
    const PagedCache cache(o, batch, length, heads);
    const Tensor starts = stepping(o, kInt32, {batch + 1}, length);
    const Dims shape = {batch * length, heads.queries, heads.size};
    return ops::FlashAttnVarlenFunc{.q = o.normal(shape),
                                    .k = cache.keys,
                                    .v = cache.values,
                                    .cu_seqlens_q = starts,
                                    .cu_seqlens_k = starts,
                                    .max_seqlen_q = length,
                                    .max_seqlen_k = length,
                                    .causal = true,
                                    .block_table = cache.table,
                                    .out = o.zeros(shape)};
  });
}

void add_decode(Workloads& list, int64_t batch, int64_t length, const AttentionHeads& heads = {}) {
  add(list, name_of_attention("decode", batch, length, heads), [=](Operands& o) {
    const PagedCache cache(o, batch, length, heads);
    const Dims shape = {batch, 1, heads.queries, heads.size};
    return ops::FlashAttnWithKvcache{.q = o.normal(shape),
                                     .k_cache = cache.keys,
                                     .v_cache = cache.values,
                                     .cache_seqlens = repeated(o, kInt32, batch, static_cast<double>(length)),
                                     .block_table = cache.table,
                                     .causal = true,
                                     .out = o.zeros(shape)};
  });
}

void add_attention(Workloads& list, bool for_gpu) {
  using Sizes = std::vector<Dims>;
  for (const Dims& size : for_gpu ? Sizes{{16, 1024}, {4, 4096}, {1, 16384}, {1, 4096}} : Sizes{{1, 512}}) {
    add_prefill(list, size[0], size[1]);
  }
  for (const Dims& size : for_gpu ? Sizes{{1, 32768}, {32, 1024}, {64, 4096}} : Sizes{{1, 4096}, {16, 256}}) {
    add_decode(list, size[0], size[1]);
  }
  if (!for_gpu) return;
  for (const AttentionHeads& heads : {AttentionHeads{16, 4, 256}, AttentionHeads{16, 2, 512}}) {
    add_prefill(list, 1, 4096, heads);
    add_decode(list, 32, 1024, heads);
  }
}

void add_products(Workloads& list, int64_t tokens) {
  for (const int64_t rows : {int64_t{1}, int64_t{16}, int64_t{128}, tokens}) {
    const auto make = [=](Operands& o) {
      return ops::Linear{o.normal({rows, kHidden}), o.normal({kHidden, kHidden}), {}, o.zeros({rows, kHidden})};
    };
    add(list, text("{} rows of {} to {}", rows, kHidden, kHidden), make);
  }
  const Dims square = {tokens, tokens};
  add(list, text("{} cubed", tokens),
      [=](Operands& o) { return ops::Gemm{.A = o.normal(square), .B = o.normal(square), .Y = o.zeros(square)}; });

  for (const int64_t rows : {int64_t{1}, int64_t{32}, tokens}) {
    const int64_t experts = std::min(rows * kChosenExperts, kExperts);  // Only those that are read are made.
    const Dims choices = {rows, kChosenExperts};
    const auto make = [=](Operands& o) {
      return ops::FusedExperts{.hidden_states = o.normal({rows, kExpertWidth}),
                               .w1 = o.normal({experts, 2 * kExpertInner, kExpertWidth}),
                               .w2 = o.normal({experts, kExpertWidth, kExpertInner}),
                               .topk_weights = o.normal(kFloat32, choices),
                               .topk_ids = stepping(o, kInt32, choices, 37, experts),
                               .out = o.zeros({rows, kExpertWidth})};
    };
    add(list, text("{} tokens over {} experts", rows, experts), make, {.distinct_experts = experts});
  }
}

/// The delta of the queries, keys and values. Each adapter has one stretch of the tokens.
void add_lora(Workloads& list, int64_t tokens) {
  constexpr int64_t kRank = 16;
  constexpr int64_t kSlices = 3;
  constexpr int64_t kKeys = kKvHeads * kHeadDim;
  for (const int64_t rows : {int64_t{1}, int64_t{32}, tokens}) {
    const int64_t adapters = std::min<int64_t>(rows, 8);
    const auto mapping = [=](Operands& o) {
      return o.table(kInt32, {rows}, [=](int64_t i) { return std::floor(static_cast<double>(i * adapters) / rows); });
    };
    const auto each_slice = [=](Operands& o, DType dtype, double value) {
      return repeated(o, dtype, adapters * kSlices, value).view({adapters, kSlices});
    };
    const std::string name = text("{} tokens over {} adapters of rank {}", rows, adapters, kRank);
    add(list, name, [=](Operands& o) {
      return ops::LoraShrink{o.normal({rows, kHidden}),
                             o.normal({adapters, kSlices, kRank, kHidden}),
                             o.zeros(kFloat32, {kSlices, rows, kRank}),
                             mapping(o),
                             each_slice(o, kInt32, kRank),
                             each_slice(o, kFloat32, 2)};
    });
    add(list, name, [=](Operands& o) {
      const auto start = [](int64_t slice) {
        return slice == 0 ? 0 : static_cast<double>(kHidden + (slice - 1) * kKeys);
      };
      return ops::LoraExpand{o.normal(kFloat32, {kSlices, rows, kRank}),
                             o.normal({adapters, kRank, kHidden + 2 * kKeys}),
                             o.zeros({rows, kHidden + 2 * kKeys}),
                             mapping(o),
                             each_slice(o, kInt32, kRank),
                             o.table(kInt32, {kSlices + 1}, start)};
    });
  }
}

/// 4-bit weights with a scale for each 128, or float8 ones with a scale for each 128 by 128.
ops::QuantizedMatrix quantized(Operands& o, DType type, const Dims& shape) {
  const Dims groups = shape.with(-1, shape[-1] / kGroupSize);
  if (type == kFloat8E4M3) return {o.normal(type, shape), o.normal(kFloat32, groups.with(-2, shape[-2] / kGroupSize))};
  Tensor nibbles = o.normal(kFloat32, shape.with(-1, shape[-1] / 8));
  nibbles.dtype = kInt32;
  return {nibbles, o.normal(groups)};
}

void add_gguf(Workloads& list, int64_t tokens) {
  const auto blocks = [](Operands& o, int type, const Dims& shape) {
    return o.zeros(kUInt8, find_block_format(type)->stored_shape(shape));
  };
  constexpr int kQ4K = 12;
  for (const int64_t rows : {int64_t{1}, int64_t{16}, tokens}) {
    for (const int type : {2, 8, kQ4K, 14}) {
      add(list, text("{} rows of {} to {}, {}", rows, kHidden, kHidden, find_block_format(type)->name),
          [=](Operands& o) {
            return ops::GgmlMulMatA8{
                blocks(o, type, {kHidden, kHidden}), o.normal({rows, kHidden}), type, {}, o.zeros({rows, kHidden})};
          });
    }
    const int64_t experts = std::min(rows * kChosenExperts, kExperts);
    const Dims choices = {rows, kChosenExperts};
    const auto make = [=](Operands& o) {
      return ops::GgmlExperts{o.normal({rows, kExpertWidth}),
                              blocks(o, kQ4K, {experts, kExpertInner, kExpertWidth}),
                              blocks(o, kQ4K, {experts, kExpertInner, kExpertWidth}),
                              blocks(o, kQ4K, {experts, kExpertWidth, kExpertInner}),
                              o.normal(kFloat32, choices),
                              stepping(o, kInt32, choices, 37, experts),
                              kQ4K,
                              kQ4K,
                              kQ4K,
                              "silu",
                              o.zeros({rows, kExpertWidth})};
    };
    add(list, text("{} tokens over {} experts, Q4_K", rows, experts), make, {.distinct_experts = experts});
  }
  add(list, text("{} tokens, Q4_K", tokens), [=](Operands& o) {
    return ops::GgmlGetRows{blocks(o, kQ4K, {tokens, kHidden}), stepping(o, kInt32, {tokens}, 37, tokens), kQ4K,
                            o.zeros({tokens, kHidden})};
  });
}

void add_quantized(Workloads& list, int64_t tokens) {
  for (const int64_t rows : {int64_t{1}, int64_t{16}, int64_t{128}, tokens}) {
    const std::string name = text("{} rows of {} to {}", rows, kHidden, kHidden);
    const Dims shape = {rows, kHidden};
    add(list, name + ", 4 bits", [=](Operands& o) {
      const ops::QuantizedMatrix b = quantized(o, kInt32, {kHidden, kHidden});
      return ops::WeightOnlyLinear{o.normal(shape), b.values, {}, b.scales, {}, {}, o.zeros(shape)};
    });
    add(list, name + ", float8 blocks", [=](Operands& o) {
      const ops::QuantizedMatrix b = quantized(o, kFloat8E4M3, {kHidden, kHidden});
      return ops::ScaledLinear{
          o.normal(kFloat8E4M3, shape), b.values, o.normal(kFloat32, {rows, b.groups()}), b.scales, {}, o.zeros(shape)};
    });
  }
  for (const int64_t rows : {int64_t{1}, int64_t{32}, tokens}) {
    const int64_t experts = std::min(rows * kChosenExperts, kExperts);
    const Dims choices = {rows, kChosenExperts};
    for (const DType type : {kInt32, kFloat8E4M3}) {
      const auto make = [=](Operands& o) {
        const ops::QuantizedMatrix first = quantized(o, type, {experts, 2 * kExpertInner, kExpertWidth});
        const ops::QuantizedMatrix second = quantized(o, type, {experts, kExpertWidth, kExpertInner});
        return ops::QuantizedExperts{.hidden_states = o.normal({rows, kExpertWidth}),
                                     .w1 = first.values,
                                     .w2 = second.values,
                                     .topk_weights = o.normal(kFloat32, choices),
                                     .topk_ids = stepping(o, kInt32, choices, 37, experts),
                                     .use_fp8_w8a8 = type == kFloat8E4M3,
                                     .w1_scale = first.scales,
                                     .w2_scale = second.scales,
                                     .out = o.zeros({rows, kExpertWidth})};
      };
      add(list, text("{} tokens over {} experts, {}", rows, experts, type == kInt32 ? "4 bits" : "float8 blocks"), make,
          {.distinct_experts = experts});
    }
  }
  const Dims rows = {tokens, kHidden};
  add(list, text("{} tokens", tokens), [=](Operands& o) {
    return ops::ScaledFp8Quant{
        o.normal(rows), {}, {}, true, o.zeros(kFloat8E4M3, rows), o.zeros(kFloat32, {tokens, 1})};
  });
  add(list, text("{} tokens", tokens), [=](Operands& o) {
    return ops::PerTokenGroupQuantFp8{o.normal(rows), kGroupSize, ops::Fp8Scaling::kEps, o.zeros(kFloat8E4M3, rows),
                                      o.zeros(kFloat32, {tokens, kHidden / kGroupSize})};
  });
}

void add_rows(Workloads& list, int64_t tokens) {
  const std::string name = text("{} tokens", tokens);
  const Dims rows = {tokens, kHidden};
  const Dims keys = {tokens, kKvHeads, kHeadDim};
  add(list, name, [=](Operands& o) { return ops::Add{o.normal(rows), o.normal(rows), 1, o.zeros(rows)}; });
  add(list, name, [=](Operands& o) { return ops::AllGather{o.zeros({1, tokens, kHidden}), o.normal(rows)}; });
  add(list, name, [=](Operands& o) { return ops::AllReduce{o.normal(rows)}; });
  add(list, name, [=](Operands& o) { return ops::Copy{o.zeros(rows), o.normal(rows)}; });
  add(list, name, [=](Operands& o) { return ops::RmsNorm{o.zeros(rows), o.normal(rows), o.normal({kHidden}), 1e-6}; });
  add(list, name,
      [=](Operands& o) { return ops::FusedAddRmsNorm{o.normal(rows), o.normal(rows), o.normal({kHidden}), 1e-6}; });
  add(list, name, [=](Operands& o) { return ops::SiluAndMul{o.zeros(rows), o.normal({tokens, 2 * kHidden})}; });
  add(list, name, [=](Operands& o) { return ops::GeluTanhAndMul{o.zeros(rows), o.normal({tokens, 2 * kHidden})}; });
  add(list, name,
      [=](Operands& o) { return ops::GemmaRmsNorm{o.zeros(rows), o.normal(rows), o.normal({kHidden}), 1e-6}; });
  add(list, name, [=](Operands& o) {
    return ops::GemmaFusedAddRmsNorm{o.normal(rows), o.normal(rows), o.normal({kHidden}), 1e-6};
  });
  add(list, name, [=](Operands& o) { return ops::Mul{o.normal(rows), o.normal(rows), o.zeros(rows)}; });
  add(list, name, [=](Operands& o) { return ops::Sigmoid{o.normal(rows), o.zeros(rows)}; });
  add(list, name, [=](Operands& o) { return ops::Tanh{o.normal(rows), o.zeros(rows)}; });
  add(list, name, [=](Operands& o) {
    return ops::Embedding{
        .input = stepping(o, kInt64, {tokens}, 37, tokens), .weight = o.normal(rows), .out = o.zeros(rows)};
  });
  add(list, name, [=](Operands& o) {
    return ops::IndexSelect{o.normal(rows), 0, stepping(o, kInt64, {tokens}, 37, tokens), o.zeros(rows)};
  });
  add(list, name, [=](Operands& o) {
    const Tensor angles =
        o.table(kFloat32, {tokens, kHeadDim}, [](int64_t i) { return i % kHeadDim < 64 ? 0.6 : 0.8; });
    return ops::RotaryEmbedding{stepping(o, kInt64, {tokens}, 1), o.normal(rows), o.normal(keys), kHeadDim, angles};
  });
  add(list, name, [=](Operands& o) {
    const PagedCache paged(o, 1, tokens);
    return ops::ReshapeAndCacheFlash{o.normal(keys), o.normal(keys), paged.keys, paged.values,
                                     stepping(o, kInt64, {tokens}, 1)};
  });
  add(list, name, [=](Operands& o) {
    const Dims choices = {tokens, kChosenExperts};
    return ops::TopkSoftmax{o.zeros(kFloat32, choices), o.zeros(kInt32, choices), o.zeros(kInt32, choices),
                            o.normal({tokens, kExperts}), true};
  });
}

// The widths are those of Qwen3.5-35B-A3B.
void add_linear_attention(Workloads& list, int64_t batch, int64_t length) {
  constexpr int64_t kKeyHeads = 16;
  constexpr int64_t kChannels = (2 * kKeyHeads + kHeads) * kHeadDim;
  const std::string name = text("{} {}x{}", length == 1 ? "decode" : "prefill", batch, length);
  const int64_t tokens = batch * length;
  const Dims keys = {1, tokens, kKeyHeads, kHeadDim};
  const Dims values = {1, tokens, kHeads, kHeadDim};
  add(list, name, [=](Operands& o) {
    return ops::CausalConv1dUpdate{.x = o.normal({tokens, kChannels}),
                                   .conv_state = o.normal({batch, 3, kChannels}).move_axis(1, 2),
                                   .weight = o.normal({kChannels, 4}),
                                   .activation = "silu",
                                   .conv_state_indices = stepping(o, kInt32, {batch}, 1),
                                   .query_start_loc = stepping(o, kInt32, {batch + 1}, length),
                                   .out = o.zeros({tokens, kChannels})};
  });
  add(list, name, [=](Operands& o) {
    const Tensor states = o.normal(kFloat32, {batch, kHeads, kHeadDim, kHeadDim});
    return ops::GatedDeltaRule{.a_log = o.normal(kFloat32, {kHeads}),
                               .a = o.normal({tokens, kHeads}),
                               .b = o.normal({tokens, kHeads}),
                               .dt_bias = o.normal(kFloat32, {kHeads}),
                               .q = o.normal(keys),
                               .k = o.normal(keys),
                               .v = o.normal(values),
                               .initial_state = states.device == &host_device() ? states.move_axis(2, 3) : states,
                               .cu_seqlens = stepping(o, kInt32, {batch + 1}, length),
                               .ssm_state_indices = stepping(o, kInt32, {batch}, 1),
                               .use_qk_l2norm_in_kernel = true,
                               .out = o.zeros(values)};
  });
  add(list, name, [=](Operands& o) {
    return ops::GatedRmsNorm{
        .x = o.normal(values), .weight = o.normal(kFloat32, {kHeadDim}), .z = o.normal(values), .out = o.zeros(values)};
  });
}

void add_sampling(Workloads& list, int64_t rows) {
  const std::string name = text("{} rows of {}", rows, kVocabulary);
  const Dims logits = {rows, kVocabulary};
  const auto each = [=](Operands& o, double value) { return repeated(o, kFloat32, rows, value); };
  add(list, name, [=](Operands& o) { return ops::Argmax{o.normal(logits), 1, false, o.zeros(kInt64, {rows})}; });
  add(list, name + ", top 5", [=](Operands& o) {
    return ops::ComputeTopkLogprobs{
        o.normal(logits),       5, o.zeros(kInt64, {rows}), o.zeros(kInt64, {rows, 6}), o.zeros(kFloat32, {rows, 6}),
        o.zeros(kInt64, {rows})};
  });
  add(list, name + ", all masked", [=](Operands& o) {
    return ops::ApplyTokenBitmaskInplace{o.normal(logits), o.zeros(kInt32, {rows, ceil_div(kVocabulary, 32)})};
  });
  add(list, text("{} sequences, 4 right drafts", rows), [=](Operands& o) {
    const int64_t entries = 32 * rows;
    return ops::SelectByAccepted{o.zeros(kInt64, {5 * rows}),   o.zeros(kInt64, {5 * rows}),
                                 o.zeros(kInt32, {entries}),    stepping(o, kInt32, {entries}, 1),
                                 o.zeros(kInt32, {entries, 5}), o.zeros(kInt32, {entries})};
  });
  add(list, name + ", 64 changed", [=](Operands& o) {
    return ops::AdjustLogits{o.normal(logits),
                             o.zeros(kInt32, {rows}),
                             repeated(o, kInt32, rows, 64),
                             stepping(o, kInt32, {64}, 1000),
                             repeated(o, kInt32, 64, 1),
                             o.normal(kFloat32, {64}),
                             each(o, 1.1),
                             each(o, 0.1),
                             each(o, 0.1),
                             o.zeros(kFloat32, logits)};
  });
  for (const auto& [top_k, top_p] : {std::pair(20, 0.95), {0, 0.9}, {0, 1}}) {
    add(list, text("{}, k {}, p {}", name, top_k, top_p), [=, k = top_k, p = top_p](Operands& o) {
      return ops::SampleTokens{o.normal(logits),
                               each(o, 0.6),
                               each(o, 0),
                               repeated(o, kInt64, rows, k),
                               each(o, p),
                               stepping(o, kInt64, {rows}, 1),
                               o.zeros(kInt64, {rows}),
                               o.zeros(kInt64, {rows})};
    });
  }
  add(list, name + ", k 20, p 0.95", [=](Operands& o) {
    return ops::TopKTopPSamplingFromLogits{.logits = o.normal(logits),
                                           .top_k = repeated(o, kInt32, rows, 20),
                                           .top_p = each(o, 0.95),
                                           .out = o.zeros(kInt32, {rows})};
  });
  if (rows > 1) return;
  add(list, name + ", k 20, p 0.95", [=](Operands& o) {
    return ops::TopKTopPQuantile{o.normal({kVocabulary}), 0.5, 0.95, 20, 1, o.zeros(kInt64, {})};
  });
  add(list, text("{} rows of {}", kHidden, kHidden), [](Operands& o) {
    return ops::RoundRowsToInt8{o.normal({kHidden, kHidden}), o.zeros(kInt8, {kHidden, kHidden}),
                                o.zeros(kFloat32, {kHidden, ops::RoundRowsToInt8::kMeasures})};
  });
}

}  // namespace

Tensor Operands::zeros(DType type, const Dims& shape) {
  const Buffer& memory = buffers_.emplace_back(device_->allocate(shape.product() * size_of(type)));
  return Tensor::contiguous(*device_, memory.data(), type, shape);
}

Tensor Operands::normal(DType type, const Dims& shape) {
  constexpr int64_t kPeriod = 524287;  // A prime, so that no two rows are alike.
  static const std::vector<double> values = [] {
    std::mt19937 random;
    std::vector<double> drawn(kPeriod);
    std::ranges::generate(drawn, [&, normal = std::normal_distribution<double>()]() mutable { return normal(random); });
    return drawn;
  }();
  const int64_t count = std::min(kPeriod, shape.product());
  const Buffer pattern = host_device().allocate(count * size_of(type));
  set_all(Tensor::contiguous(host_device(), pattern.data(), type, {count}), {values.begin(), values.begin() + count});
  const Tensor tensor = zeros(type, shape);
  for (int64_t done = 0; done < tensor.bytes(); done += pattern.bytes()) {
    stream_->upload(tensor.data() + done, pattern.data(), std::min(pattern.bytes(), tensor.bytes() - done));
  }
  stream_->synchronize();
  return tensor;
}

Tensor Operands::table(DType type, const Dims& shape, const std::function<double(int64_t)>& value_at) {
  std::vector<double> values(shape.product());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = value_at(i);
  const Tensor tensor = zeros(type, shape);
  const Buffer image = host_device().allocate(tensor.bytes());
  set_all(Tensor::contiguous(host_device(), image.data(), type, shape), values);
  stream_->upload(tensor.data(), image.data(), image.bytes());
  stream_->synchronize();
  return tensor;
}

std::vector<Workload> workloads(bool for_gpu) {
  const int64_t tokens = for_gpu ? 4096 : 512;
  Workloads list;
  add_attention(list, for_gpu);
  add_linear_attention(list, 1, tokens);
  add_linear_attention(list, for_gpu ? 32 : 1, 1);
  add_products(list, tokens);
  add_lora(list, tokens);
  add_quantized(list, tokens);
  add_gguf(list, tokens);
  add_rows(list, tokens);
  for (const int64_t rows : {1, for_gpu ? 128 : 16}) add_sampling(list, rows);
  std::ranges::stable_sort(list, {}, &Workload::op);
  return list;
}

}  // namespace tenon::bench
