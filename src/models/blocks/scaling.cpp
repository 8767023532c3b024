#include "models/blocks/scaling.h"

#include "ops/mul.h"

namespace tenon {

void scale(CallSink& sink, const Tensor& values, double factor) {
  const auto number = static_cast<float>(factor);
  sink.call(ops::Mul{values, sink.constant(DType::kFloat32, {1}, &number), values});
}

void scale_embeddings(CallSink& sink, const Tensor& embeddings, int64_t width) {
  scale(sink, embeddings, rounded(embeddings.dtype, std::sqrt(static_cast<double>(width))));
}

}  // namespace tenon
