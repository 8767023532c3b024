#pragma once

#include "ops/registry.h"

namespace tenon::cpu {

constexpr std::string_view kDevice = "cpu";

// Each adds the kernels of one file, built for the best instruction set that the machine and TENON_KERNELS allow.
void add_attention(Registry& registry);
void add_collectives(Registry& registry);
void add_copy(Registry& registry);
void add_elementwise(Registry& registry);
void add_fused_experts(Registry& registry);
void add_gather(Registry& registry);
void add_gemm(Registry& registry);
void add_linear(Registry& registry);
void add_sample_tokens(Registry& registry);
void add_sampling(Registry& registry);
void add_top_k_top_p(Registry& registry);
void add_topk_softmax(Registry& registry);

}  // namespace tenon::cpu
