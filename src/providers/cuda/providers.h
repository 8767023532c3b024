#pragma once

#include "ops/registry.h"
#include "providers/cuda/vendor.h"

namespace tenon::cuda {

/// Calls add_<stem>(Registry&) of each file of the portable tier that src/operators.cmake lists.
void add_listed_kernels(Registry& registry);

// Each adds the kernels of one file that only some devices can run. All but the first are in nvidia/.
void add_blas_classic(Registry& registry);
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
