#include "models/blocks/projection.h"

#include "models/lora/slots.h"
#include "ops/embedding.h"
#include "ops/fused/add_norm_linear.h"

namespace tenon {

Projection::Projection(const Scope& scope, std::span<const LinearModule> modules, bool has_bias) {
  const Quantization* quantization = scope.quantization();
  std::vector<std::string> formats;
  for (const LinearModule& module : modules) {
    formats.push_back(quantization != nullptr ? quantization->format_of(module) : "");
  }
  for (size_t first = 0, end = 0; first < modules.size(); first = end) {
    Matrix& matrix = matrices_.emplace_back();
    std::vector<Weight::Part> weights;
    std::vector<Weight::Part> biases;
    for (; end < modules.size() && formats[end] == formats[first]; ++end) {
      const LinearModule& module = modules[end];
      const int64_t size = module.shape[0];
      weights.push_back(module.plain_weight());
      biases.push_back(
          {module.tensor("bias"), {size}, module.share_axis == 0 ? module.share : scope.shard().once(size)});
      matrix.outputs += module.held_shape()[0];
    }
    if (quantization == nullptr || formats[first].empty()) {
      matrix.plain = scope.weight(weights);
    } else {
      matrix.quantized = quantization->declare(scope, modules.subspan(first, end - first));
    }
    if (has_bias) matrix.bias = scope.weight(biases);
    outputs_ += matrix.outputs;
  }
}

Projection Projection::column_parallel(const Scope& scope, int64_t inputs, const std::vector<Part>& outputs,
                                       bool has_bias) {
  std::vector<LinearModule> modules;
  modules.reserve(outputs.size());
  for (const auto& [module, size, share] : outputs) modules.push_back({scope.name(module), {size, inputs}, share});
  Projection projection(scope, modules, has_bias);
  projection.lora_site_ = scope.lora_site(std::move(modules));
  return projection;
}

Projection Projection::row_parallel(const Scope& scope, const Part& inputs, int64_t outputs, bool has_bias) {
  const LinearModule module{scope.name(inputs.module), {outputs, inputs.size}, inputs.share, /*share_axis=*/1};
  Projection projection(scope, {&module, 1}, has_bias);
  projection.summed_over_ = scope.shard();
  projection.lora_site_ = scope.lora_site({module});
  return projection;
}

Projection Projection::of_vocabulary(const Scope& scope, int64_t inputs, const Part& tokens) {
  const LinearModule module{scope.name(tokens.module), {tokens.size, inputs}, tokens.share};
  return {scope, {&module, 1}, /*has_bias=*/false};
}

const AdaptedSink* Projection::adapters_in(const CallSink& sink) const {
  return lora_site_ ? dynamic_cast<const AdaptedSink*>(&sink) : nullptr;
}

const QuantizedLinear* Projection::lone_quantized(const CallSink& sink) const {
  return matrices_.size() == 1 && adapters_in(sink) == nullptr ? matrices_.front().quantized.get() : nullptr;
}

Tensor Projection::gated(CallSink& sink, BlockInput& input, Activation activation, const Projection& down,
                         const Tensor& out) const {
  const QuantizedLinear* first = lone_quantized(sink);
  const QuantizedLinear* second = down.lone_quantized(sink);
  std::optional<Call> whole;
  if (first != nullptr && second != nullptr) {
    whole = first->fused_mlp({input.awaited_norm(), activation}, input.buffer(), tensor_or_none(matrices_.front().bias),
                             *second, tensor_or_none(down.matrices_.front().bias), out);
  }
  if (!whole) return down(sink, project(sink, input, activation), out);
  input.take_norm();
  sink.call(*whole);
  if (down.summed_over_) down.summed_over_->sum(sink, out);
  return out;
}

Tensor Projection::operator()(CallSink& sink, const Tensor& input, const Tensor& out) const {
  for (int64_t first = 0; const auto& [plain, quantized, bias, outputs] : matrices_) {
    const Tensor columns = matrices_.size() == 1 ? out : out.narrow(out.rank() - 1, first, outputs);
    if (plain != nullptr) {
      sink.call(ops::Linear{input, *plain, tensor_or_none(bias), columns});
    } else {
      quantized->multiply(sink, input, tensor_or_none(bias), columns);
    }
    first += outputs;
  }
  // The delta is linear in the input, so the ranks' parts of it are summed with the rest.
  if (const AdaptedSink* adapters = adapters_in(sink)) adapters->add_delta(*lora_site_, input, out);
  if (summed_over_) summed_over_->sum(sink, out);
  return out;
}

Tensor Projection::project(CallSink& sink, BlockInput& input, std::optional<Activation> gating) const {
  const bool gated = gating.has_value();
  const Activation activation = gating.value_or(Activation::kSilu);
  const AdaptedSink* adapters = adapters_in(sink);
  const Matrix& first = matrices_.front();
  const bool is_one_product = !summed_over_ && matrices_.size() == 1;
  // With the norm a call of its own, lora_shrink can run beside the product. But a quantised product's norm has its own
  // order of summation, which a token must keep beside an adapter.
  const bool takes_norm = is_one_product && (adapters == nullptr || first.quantized);
  const std::optional<AwaitedNorm> norm = takes_norm ? input.take_norm() : std::nullopt;
  const Tensor& values = input.computed(sink);
  const auto activations = [&](int64_t width) { return sink.temporary(values.dtype, values.shape.with(-1, width)); };
  const Tensor out = activations(gated ? outputs_ / 2 : outputs_);
  const bool fuses = is_one_product && (norm || first.quantized);
  // A delta must come before the activation.
  const bool fuses_gate = gated && fuses && adapters == nullptr;
  const Tensor projected = gated && !fuses_gate ? activations(outputs_) : out;
  const Tensor bias = tensor_or_none(first.bias);
  if (!fuses) {
    (*this)(sink, values, projected);
  } else if (first.quantized) {
    first.quantized->project(sink, {norm, fuses_gate ? gating : std::nullopt}, values, bias, projected);
  } else if (norm) {
    sink.call(ops::AddNormLinear{values, norm->residual, norm->weight, norm->epsilon, *first.plain, bias, fuses_gate,
                                 projected, std::string(name_of(activation)), norm->gemma_norm});
  }
  if (fuses && adapters != nullptr) adapters->add_delta(*lora_site_, values, projected);
  if (gated && !fuses_gate) ops::call_gated(sink, activation, out, projected);
  return out;
}

void Projection::look_up(CallSink& sink, const Tensor& rows, const Tensor& out) const {
  const Matrix& matrix = matrices_.front();
  if (matrix.plain == nullptr) return matrix.quantized->look_up(sink, rows, out);
  sink.call(ops::Embedding{.input = rows, .weight = *matrix.plain, .out = out});
}

}  // namespace tenon
