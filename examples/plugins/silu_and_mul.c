// A provider in C. From this folder:
//   cc -O2 -shared -fPIC -I../../include silu_and_mul.c -lm -o silu_and_mul.so
//   tenon conform silu_and_mul --device cpu --plugin silu_and_mul.so
#include <math.h>
#include <tenon/plugin.h>

static const char* supports(const TenonCall* call) {
  const TenonTensor* out = tenon_tensor(call, "out");
  return out->dtype == TENON_FLOAT32 && out->rank == 2 ? NULL : "takes only float32 matrices";
}

static const char* run(const TenonCall* call) {
  const TenonTensor* out = tenon_tensor(call, "out");
  const TenonTensor* input = tenon_tensor(call, "input");
  const int64_t size = out->shape[1];
  for (int64_t row = 0; row < out->shape[0]; ++row) {
    const float* gate = (const float*)input->data + row * input->strides[0];
    float* result = (float*)out->data + row * out->strides[0];
    for (int64_t i = 0; i < size; ++i) result[i] = gate[i] / (1 + expf(-gate[i])) * gate[size + i];
  }
  return NULL;
}

const TenonPlugin* tenon_plugin(void) {
  static const TenonProvider provider = {.op = "silu_and_mul",
                                         .device = "cpu",
                                         .name = "example_c",
                                         .supports = supports,
                                         .run = run,
                                         .flags = TENON_CAPTURABLE | TENON_BATCH_INVARIANT};
  static const TenonPlugin plugin = {TENON_PLUGIN_ABI, 1, &provider};
  return &plugin;
}
