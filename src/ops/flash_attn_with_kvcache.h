#pragma once

#include "ops/attention.h"

namespace tenon::ops {

/// FlashAttention's flash_attn_with_kvcache: attention over a cache. See Scoring for the rule.
/// q, out: [B, Sq, H, D]. Caches: [Bc, Sc, Hk, D], or [blocks, page, Hk, D] with block_table [B, pages].
/// cache_seqlens: int32 [B], or none for the whole cache. softmax_lse: float32 [B, H, Sq].
/// num_splits only divides the work: 0 is automatic, and 1 keeps a sequence's keys together.
/// Appending k and v, with or without rotary, is refused.
struct FlashAttnWithKvcache {
  Tensor q;
  Tensor k_cache;
  Tensor v_cache;
  Tensor k;
  Tensor v;
  Tensor rotary_cos;
  Tensor rotary_sin;
  Tensor cache_seqlens;
  Tensor cache_batch_idx;
  Tensor cache_leftpad;
  Tensor block_table;
  std::optional<double> softmax_scale;
  bool causal = false;
  Window window_size = {-1, -1};
  double softcap = 0;
  bool rotary_interleaved = true;
  Tensor alibi_slopes;
  int64_t num_splits = 0;
  bool return_softmax_lse = false;
  Tensor out;
  Tensor softmax_lse;

  static constexpr std::string_view kName = "flash_attn_with_kvcache";
  static constexpr auto fields() {
    using Op = FlashAttnWithKvcache;
    return std::tuple(
        field::input("q", &Op::q), field::in_out("k_cache", &Op::k_cache), field::in_out("v_cache", &Op::v_cache),
        field::input.optional("k", &Op::k), field::input.optional("v", &Op::v),
        field::input.optional("rotary_cos", &Op::rotary_cos), field::input.optional("rotary_sin", &Op::rotary_sin),
        field::input.optional("cache_seqlens", &Op::cache_seqlens),
        field::input.optional("cache_batch_idx", &Op::cache_batch_idx),
        field::input.optional("cache_leftpad", &Op::cache_leftpad),
        field::input.optional("block_table", &Op::block_table), field::attribute("softmax_scale", &Op::softmax_scale),
        field::attribute("causal", &Op::causal), field::attribute("window_size", &Op::window_size),
        field::attribute("softcap", &Op::softcap), field::attribute("rotary_interleaved", &Op::rotary_interleaved),
        field::input.optional("alibi_slopes", &Op::alibi_slopes), field::attribute("num_splits", &Op::num_splits),
        field::attribute("return_softmax_lse", &Op::return_softmax_lse), field::output("out", &Op::out),
        field::output.optional("softmax_lse", &Op::softmax_lse));
  }

  Scoring scoring() const { return {q.shape[-1], softmax_scale, causal, window_size, softcap}; }

  AttentionProblem problem() const {
    AttentionProblem problem(q, k_cache, v_cache, out, block_table, alibi_slopes, scoring());
    problem.batch = static_cast<int>(q.shape[0]);
    problem.max_queries = problem.query_rows;
    problem.max_keys = problem.key_rows;
    problem.cache_seqlens = cache_seqlens.data<int32_t>();
    problem.cache_batch_idx = cache_batch_idx.data<int32_t>();
    problem.cache_leftpad = cache_leftpad.data<int32_t>();
    problem.lse = softmax_lse.data<float>();
    problem.lse_batch_stride = q.shape[2] * q.shape[1];
    problem.lse_head_stride = q.shape[1];
    return problem;
  }

  void check() const {
    Operand("q", q).has_rank(4);
    Operand("k_cache", k_cache).has_rank(4);
    const int64_t batch = q.shape[0];
    check_attention(q, {"k_cache", k_cache}, k_cache, {"v_cache", v_cache}, batch, block_table, alibi_slopes, softcap);
    for (const Operand& operand : {Operand("cache_seqlens", cache_seqlens), Operand("cache_batch_idx", cache_batch_idx),
                                   Operand("cache_leftpad", cache_leftpad)}) {
      operand.has_dtype(DType::kInt32).has_shape({batch}).is_contiguous();
    }
    require(!block_table || (!cache_batch_idx && !cache_leftpad),
            "block_table combines with neither cache_batch_idx nor cache_leftpad");
    require(block_table || k_cache.shape[0] >= (cache_batch_idx ? 1 : batch),
            "k_cache {} has too few sequences for q {}", k_cache.shape, q.shape);
    require(!k && !v && !rotary_cos && !rotary_sin, "k, v, rotary_cos and rotary_sin are not supported");
    require(num_splits >= 0, "num_splits must not be negative, got {}", num_splits);
    Operand("out", out).has_rows_like(q, q.shape);
    require(return_softmax_lse == static_cast<bool>(softmax_lse), "softmax_lse goes with return_softmax_lse");
    Operand("softmax_lse", softmax_lse)
        .has_dtype(DType::kFloat32)
        .has_shape({batch, q.shape[2], q.shape[1]})
        .is_contiguous();
  }

  void reference() const {
    const int64_t capacity = k_cache.shape[1] * (block_table ? block_table.shape[1] : 1);
    for (int64_t b = 0; b < q.shape[0]; ++b) {
      SequenceView sequence;
      sequence.q = q.select(0, b);
      sequence.out = out.select(0, b);
      if (softmax_lse) sequence.lse = softmax_lse.select(0, b);
      sequence.slopes = alibi_slopes.rank() == 2 ? alibi_slopes.row(b) : alibi_slopes;
      const int64_t length = cache_seqlens ? get_int(cache_seqlens, b) : capacity;
      for (int64_t j = cache_leftpad ? get_int(cache_leftpad, b) : 0; j < length; ++j) {
        sequence.keys.push_back(cache_row(k_cache, b, j));
        sequence.values.push_back(cache_row(v_cache, b, j));
      }
      attend_reference(sequence, scoring());
    }
  }

 private:
  Tensor cache_row(const Tensor& cache, int64_t b, int64_t row) const {
    if (block_table) return paged_row(kName, cache, block_table, b, row);
    return cache.select(0, cache_batch_idx ? get_int(cache_batch_idx, b) : b).select(0, row);
  }
};

}  // namespace tenon::ops
