// A provider in CUDA, which Tenon captures in its decode graphs. From this folder:
//   nvcc -O2 -shared -Xcompiler=-fPIC -I../../include silu_and_mul.cu -o silu_and_mul.so
//   tenon conform silu_and_mul --device cuda --plugin silu_and_mul.so
#include <cuda_bf16.h>
#include <tenon/plugin.h>

namespace {

using BFloat16 = __nv_bfloat16;

// A block makes one row.
__global__ void silu_and_mul(BFloat16* out, int64_t out_stride, const BFloat16* input, int64_t stride, int64_t size) {
  const BFloat16* row = input + blockIdx.x * stride;
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) {
    const float gate = row[i];
    const float silu = BFloat16(gate / (1 + expf(-gate)));  // vLLM rounds here too.
    out[blockIdx.x * out_stride + i] = silu * static_cast<float>(row[size + i]);
  }
}

const char* supports(const TenonCall* call) {
  const TenonTensor* out = tenon_tensor(call, "out");
  return out->dtype == TENON_BFLOAT16 && out->rank == 2 ? nullptr : "takes only bfloat16 matrices";
}

const char* run(const TenonCall* call) {
  const TenonTensor* out = tenon_tensor(call, "out");
  const TenonTensor* input = tenon_tensor(call, "input");
  if (out->shape[0] == 0) return nullptr;
  silu_and_mul<<<out->shape[0], 256, 0, static_cast<cudaStream_t>(call->stream)>>>(
      static_cast<BFloat16*>(out->data), out->strides[0], static_cast<BFloat16*>(input->data), input->strides[0],
      out->shape[1]);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

const TenonPlugin* tenon_plugin() {
  static const TenonProvider provider = {.op = "silu_and_mul",
                                         .device = "cuda",
                                         .name = "example_cuda",
                                         .supports = supports,
                                         .run = run,
                                         .flags = TENON_CAPTURABLE | TENON_BATCH_INVARIANT};
  static const TenonPlugin plugin = {TENON_PLUGIN_ABI, 1, &provider};
  return &plugin;
}
