#include "providers/cuda/device.h"
#include "providers/cuda/providers.h"

namespace tenon::cuda {

// Each adds the kernels of one file that only some devices can run. All but the first are in nvidia/. They are declared
// here because every kernel includes providers.h, and would be compiled again for each new one.
void add_blas_classic(Registry& registry);
void add_attention_mma(Registry& registry);
void add_attention_mma_decode(Registry& registry);
void add_attention_resident(Registry& registry);
void add_attention_wgmma(Registry& registry);
void add_blas_lt(Registry& registry);
void add_conv_delta_rule_norm_cluster(Registry& registry);
void add_fused_experts_gemv(Registry& registry);
void add_fused_experts_mma(Registry& registry);
void add_fused_experts_wgmma(Registry& registry);
void add_gated_delta_rule_mma(Registry& registry);
void add_ggml_mma(Registry& registry);
void add_ggml_packing(Registry& registry);
void add_linear_mma(Registry& registry);
void add_linear_mma_tiled(Registry& registry);
void add_linear_pick(Registry& registry);
void add_linear_wgmma(Registry& registry);
void add_linear_wgmma_streaming(Registry& registry);
void add_quantized_float8_gemv(Registry& registry);
void add_quantized_float8_tiles(Registry& registry);
void add_quantized_int4_gemv(Registry& registry);
void add_quantized_int4_tiles(Registry& registry);
void add_quantized_mma(Registry& registry);
void add_quantized_wgmma(Registry& registry);

}  // namespace tenon::cuda

void tenon_register(tenon::Registry& registry) {
  using namespace tenon::cuda;
  const bool tensor_cores = traits().has_tensor_cores;
  registry.add(gpu_device());
  // The first kernel that supports a call runs it, so the general ones come last.
  if (!tensor_cores) {
    add_blas_classic(registry);
  } else if constexpr (kIsNvidia) {
    add_quantized_int4_gemv(registry);
    if (traits().has_wgmma) {
      add_attention_resident(registry);
      add_attention_wgmma(registry);
      add_conv_delta_rule_norm_cluster(registry);
      add_fused_experts_wgmma(registry);
      add_linear_wgmma(registry);
      add_linear_wgmma_streaming(registry);
      add_quantized_float8_gemv(registry);
      add_quantized_float8_tiles(registry);
      add_quantized_int4_tiles(registry);
      add_quantized_wgmma(registry);
    }
    add_quantized_mma(registry);
    add_blas_lt(registry);
    if (!traits().has_wgmma) add_linear_mma_tiled(registry);
    add_linear_mma(registry);
    add_attention_mma_decode(registry);
    add_attention_mma(registry);
    add_fused_experts_gemv(registry);
    add_fused_experts_mma(registry);
    add_gated_delta_rule_mma(registry);
    add_ggml_mma(registry);
    add_ggml_packing(registry);
    add_linear_pick(registry);
  }
  add_listed_kernels(registry);
}
