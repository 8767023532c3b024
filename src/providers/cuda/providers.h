#pragma once

#include "ops/registry.h"
#include "providers/cuda/vendor.h"

namespace tenon::cuda {

// Each adds the kernels of one file.
void add_attention_simt(Registry& registry);
void add_blas_classic(Registry& registry);
void add_collectives(Registry& registry);
void add_copy(Registry& registry);
void add_elementwise(Registry& registry);
void add_fused_experts(Registry& registry);
void add_gather(Registry& registry);
void add_gemm_simt(Registry& registry);
void add_linear_simt(Registry& registry);
void add_norm(Registry& registry);
void add_rope_cache(Registry& registry);
void add_sample_tokens(Registry& registry);
void add_sampling(Registry& registry);
void add_top_k_top_p(Registry& registry);
void add_topk_softmax(Registry& registry);

// Likewise in nvidia/.
void add_attention_mma(Registry& registry);
void add_attention_mma_decode(Registry& registry);
void add_attention_wgmma(Registry& registry);
void add_blas_lt(Registry& registry);
void add_fused_experts_mma(Registry& registry);
void add_fused_experts_mma_few(Registry& registry);
void add_fused_experts_wgmma(Registry& registry);
void add_linear_mma(Registry& registry);
void add_linear_mma_tiled(Registry& registry);
void add_linear_wgmma(Registry& registry);
void add_linear_wgmma_invariant(Registry& registry);
void add_linear_wgmma_streaming(Registry& registry);

}  // namespace tenon::cuda
