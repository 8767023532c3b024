#include "verify/activations.h"

#include <algorithm>
#include <utility>

#include "ops/fused/norm_add_norm.h"
#include "ops/ggml_experts.h"
#include "ops/ggml_mul_mat_a8.h"
#include "ops/quantized_experts.h"
#include "selection/host_mirror.h"

namespace tenon::verify {
namespace {

/// Whether it could normalise the residual stream for the next layer. A norm in place is of a block's output.
bool may_end_layer(const Call& call) {
  if (call.name() != ops::RmsNorm::kName) return call.name() == ops::NormAddNorm::kName;
  return call.args<ops::RmsNorm>().out.data() != call.args<ops::RmsNorm>().input.data();
}

bool quantizes_activations(const Call& call) {
  if (call.is_fused()) return std::ranges::any_of(call.parts(), quantizes_activations);
  if (call.name() == ops::QuantizedExperts::kName) return call.args<ops::QuantizedExperts>().use_fp8_w8a8;
  bool found = call.name() == ops::GgmlMulMatA8::kName || call.name() == ops::GgmlExperts::kName;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    found |= field.is_written() && tensor.dtype == DType::kFloat8E4M3;
  });
  return found;
}

}  // namespace

int64_t Activations::append_rows(std::vector<float>& values, const ObservedCall& observed, std::string_view name,
                                 int64_t most) {
  Tensor found;
  const auto find = [&](const FieldInfo& field, const Tensor& tensor) { found = field.name == name ? tensor : found; };
  Call call = *observed.call;
  std::as_const(call).for_each_tensor(find);
  if (!found) return 0;
  const HostMirror mirror(call, *observed.stream, [&](const Tensor& tensor) { return tensor.data() == found.data(); });
  std::as_const(call).for_each_tensor(find);
  const int64_t rows = std::min(most, found.shape[0]);
  for (const double value : get_all(found.narrow(0, 0, rows))) {
    values.push_back(static_cast<float>(value));
    are_finite &= std::isfinite(value);
  }
  return rows;
}

void Activations::observe(const ObservedCall& observed) {
  observed.run();
  const std::string_view op = observed.call->name();
  providers.insert({std::string(op), observed.provider->name, observed.provider->kernel});
  are_quantized = are_quantized || quantizes_activations(*observed.call);
  if (op.ends_with("topk_softmax") || op.starts_with("routed_")) {
    append_rows(experts[observed.layer.value_or(0)], observed, "topk_ids", step.num_tokens);
  }
  if (op == "argmax") logit_rows_ += append_rows(logits, observed, "input", 1);
  if (op == "compute_topk_logprobs") {
    const int64_t end = std::min(step.first_position + step.num_tokens, prompt_length_ - 1);
    logit_rows_ += append_rows(logits, observed, "logits", end - logit_rows_);
  }
  if (!layer_in_progress_) layer_in_progress_ = observed.layer;
  // A layer's output joins the residual stream in the first norm after it, unless the layer has added it already. That
  // norm may be the layer's own last call.
  const bool is_plain_norm = op == "rms_norm" || op == "gemma_rms_norm";
  const std::string_view stream = is_plain_norm ? "input" : "residual";
  std::vector<float> rows = std::exchange(last_normed_, {});
  if (observed.layer == layer_in_progress_) {
    if (observed.layer && may_end_layer(*observed.call)) append_rows(last_normed_, observed, stream, step.num_tokens);
    return;
  }
  if (rows.empty() && append_rows(rows, observed, stream, step.num_tokens) == 0) return;
  const int layer = std::exchange(layer_in_progress_, observed.layer).value_or(0);
  if (std::ssize(layers) == layer) layers.emplace_back();
  std::ranges::copy(rows, std::back_inserter(layers[layer]));
}

}  // namespace tenon::verify
