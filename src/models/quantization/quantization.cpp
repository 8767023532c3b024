#include "models/quantization/quantization.h"

#include "ops/gelu_tanh_and_mul.h"

namespace tenon {

void QuantizedLinear::project(CallSink& sink, const Surroundings& around, const Tensor& input, const Tensor& bias,
                              const Tensor& out) const {
  if (around.norm) around.norm->run(sink);
  const Tensor projected = around.gating ? sink.temporary(out.dtype, out.shape.with(-1, 2 * out.shape[-1])) : out;
  multiply(sink, input, bias, projected);
  if (around.gating) ops::call_gated(sink, *around.gating, out, projected);
}

}  // namespace tenon
