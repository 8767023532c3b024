# Every canonical operator: its name, its struct, and its header in ops/. Then the files of its kernels:
#   CPU    in providers/cpu/. Each <stem>.cpp defines add_<stem>(Registry&), which the module calls.
#   GPU    in providers/cuda/, likewise. These are the portable tier.
#   EXTRA  in providers/cuda/ too: fast paths, which module.cpp adds in an order of its own, and their helpers.
# A trimmed build compiles a file if any operator that lists it keeps slot 0. A file that none lists is always compiled.

set(attention_extras attention_passes.cu nvidia/attention_mma.cu nvidia/attention_mma_decode.cu
  nvidia/attention_resident.cu nvidia/attention_wgmma.cu)
set(blas blas_classic.cu nvidia/blas_lt.cpp)
set(experts_extras
  experts_sort.cu nvidia/fused_experts_gemv.cu nvidia/fused_experts_mma.cu nvidia/fused_experts_wgmma.cu)
set(ggml CPU ggml.cpp fused_experts.cpp GPU ggml.cu fused_experts.cu
  EXTRA experts_sort.cu nvidia/ggml_packing.cu nvidia/ggml_mma.cu nvidia/ggml_few_rows.cu nvidia/ggml_tiled.cu)
set(linear_extras nvidia/coded_panels.cu
  nvidia/linear_mma.cu nvidia/linear_mma_tiled.cu nvidia/linear_wgmma.cu nvidia/linear_wgmma_streaming.cu)
set(quantized_extras experts_sort.cu nvidia/quantized_float8_gemv.cu nvidia/quantized_float8_tiles.cu
  nvidia/quantized_int4_gemv.cu nvidia/quantized_int4_tiles.cu
  nvidia/quantized_mma.cu nvidia/quantized_staging.cu nvidia/quantized_wgmma.cu)
set(quantized_linear CPU quantized_linear.cpp GPU quantized_linear.cu fused_experts.cu EXTRA ${quantized_extras})

tenon_operator(add Add add.h CPU pointwise.cpp GPU elementwise.cu)
tenon_operator(adjust_logits AdjustLogits adjust_logits.h CPU sample_tokens.cpp GPU sample_tokens.cu)
tenon_operator(all_gather AllGather all_gather.h CPU collectives.cpp GPU collectives.cpp)
tenon_operator(all_reduce AllReduce all_reduce.h CPU collectives.cpp GPU collectives.cpp)
tenon_operator(apply_token_bitmask_inplace ApplyTokenBitmaskInplace apply_token_bitmask_inplace.h
  CPU token_bitmask.cpp GPU token_bitmask.cu)
tenon_operator(argmax Argmax argmax.h CPU sampling.cpp GPU sampling.cu)
tenon_operator(causal_conv1d_update CausalConv1dUpdate causal_conv1d_update.h
  CPU linear_attention.cpp GPU causal_conv1d.cu)
tenon_operator(compute_topk_logprobs ComputeTopkLogprobs compute_topk_logprobs.h CPU sampling.cpp GPU sampling.cu)
tenon_operator(copy_ Copy copy.h CPU copy.cpp GPU copy.cu)
tenon_operator(embedding Embedding embedding.h CPU gather.cpp GPU gather.cu)
tenon_operator(flash_attn_varlen_func FlashAttnVarlenFunc flash_attn_varlen_func.h
  CPU attention.cpp GPU attention_simt.cu EXTRA ${attention_extras})
tenon_operator(flash_attn_with_kvcache FlashAttnWithKvcache flash_attn_with_kvcache.h
  CPU attention.cpp GPU attention_simt.cu EXTRA ${attention_extras})
tenon_operator(fused_add_rms_norm FusedAddRmsNorm fused_add_rms_norm.h CPU elementwise.cpp GPU norm.cu)
tenon_operator(fused_experts FusedExperts fused_experts.h
  CPU fused_experts.cpp GPU fused_experts.cu EXTRA ${experts_extras})
tenon_operator(fused_sigmoid_gating_delta_rule_update GatedDeltaRule gated_delta_rule.h
  CPU linear_attention.cpp GPU conv_delta_rule_norm.cu gated_delta_rule.cu
  EXTRA nvidia/conv_delta_rule_norm_cluster.cu nvidia/gated_delta_rule_mma.cu)
tenon_operator(gelu_tanh_and_mul GeluTanhAndMul gelu_tanh_and_mul.h CPU elementwise.cpp GPU elementwise.cu)
tenon_operator(gemm Gemm gemm.h CPU gemm.cpp GPU gemm_simt.cu EXTRA ${blas})
tenon_operator(gemma_fused_add_rms_norm GemmaFusedAddRmsNorm gemma_rms_norm.h CPU elementwise.cpp GPU norm.cu)
tenon_operator(gemma_rms_norm GemmaRmsNorm gemma_rms_norm.h CPU elementwise.cpp GPU norm.cu)
tenon_operator(ggml_experts GgmlExperts ggml_experts.h ${ggml})
tenon_operator(ggml_get_rows GgmlGetRows ggml_get_rows.h ${ggml})
tenon_operator(ggml_mul_mat_a8 GgmlMulMatA8 ggml_mul_mat_a8.h ${ggml})
tenon_operator(index_select IndexSelect index_select.h CPU gather.cpp GPU gather.cu)
# Its fused kernels call the norm's.
tenon_operator(linear Linear linear.h CPU linear.cpp GPU linear_simt.cu norm.cu EXTRA ${blas} ${linear_extras})
tenon_operator(lora_expand LoraExpand lora_expand.h CPU lora.cpp GPU lora.cu)
tenon_operator(lora_shrink LoraShrink lora_shrink.h CPU lora.cpp GPU lora.cu)
tenon_operator(mul Mul mul.h CPU pointwise.cpp GPU pointwise.cu)
tenon_operator(per_token_group_quant_fp8 PerTokenGroupQuantFp8 per_token_group_quant_fp8.h
  CPU quantize_fp8.cpp GPU quantize_fp8.cu)
tenon_operator(quantized_experts QuantizedExperts quantized_experts.h
  CPU fused_experts.cpp GPU quantized_experts.cu quantize_fp8.cu fused_experts.cu EXTRA ${quantized_extras})
tenon_operator(reshape_and_cache_flash ReshapeAndCacheFlash reshape_and_cache_flash.h
  CPU gather.cpp quantize_fp8.cpp GPU gather.cu quantize_fp8.cu)
tenon_operator(rms_norm RmsNorm rms_norm.h CPU elementwise.cpp GPU norm.cu norm_chains.cu)
tenon_operator(rmsnorm_fn GatedRmsNorm rmsnorm_fn.h CPU linear_attention.cpp GPU gated_norm.cu)
tenon_operator(rotary_embedding RotaryEmbedding rotary_embedding.h CPU elementwise.cpp GPU elementwise.cu rope_cache.cu)
tenon_operator(round_rows_to_int8 RoundRowsToInt8 round_rows_to_int8.h
  CPU round_rows.cpp GPU round_rows.cu EXTRA nvidia/linear_pick.cu nvidia/linear_pick_bounds.cu)
tenon_operator(sample_tokens SampleTokens sample_tokens.h CPU sample_tokens.cpp GPU sample_tokens.cu)
tenon_operator(scaled_fp8_quant ScaledFp8Quant scaled_fp8_quant.h CPU quantize_fp8.cpp GPU quantize_fp8.cu)
tenon_operator(scaled_linear ScaledLinear scaled_linear.h ${quantized_linear})
tenon_operator(select_by_accepted SelectByAccepted select_by_accepted.h
  CPU select_by_accepted.cpp GPU select_by_accepted.cu)
tenon_operator(sigmoid Sigmoid sigmoid.h CPU pointwise.cpp GPU pointwise.cu)
tenon_operator(silu_and_mul SiluAndMul silu_and_mul.h CPU elementwise.cpp GPU elementwise.cu)
tenon_operator(tanh Tanh tanh.h CPU pointwise.cpp GPU pointwise.cu)
tenon_operator(top_k_top_p_quantile TopKTopPQuantile top_k_top_p_quantile.h CPU top_k_top_p.cpp GPU top_k_top_p.cu)
tenon_operator(top_k_top_p_sampling_from_logits TopKTopPSamplingFromLogits top_k_top_p_sampling_from_logits.h
  CPU top_k_top_p.cpp GPU top_k_top_p.cu)
tenon_operator(topk_softmax TopkSoftmax topk_softmax.h CPU topk_softmax.cpp GPU topk_softmax.cu)
tenon_operator(weight_only_linear WeightOnlyLinear weight_only_linear.h ${quantized_linear})
