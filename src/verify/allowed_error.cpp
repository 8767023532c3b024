#include "verify/allowed_error.h"

#include <utility>

#include "ops/fused/conv_delta_rule_norm.h"
#include "ops/linear.h"
#include "ops/lora_shrink.h"
#include "ops/per_token_group_quant_fp8.h"
#include "selection/host_mirror.h"

namespace tenon::verify {
namespace {

constexpr double kFloat32Unit = 0x1p-24;
// Rounding errors add up as a random walk. Millions of elements are compared, so the tail matters.
constexpr double kDeviations = 16;
constexpr double kDeviationsOfRow = 4;
// So many sums do not all cancel at once.
constexpr int64_t kShortestTellingRow = 8;

/// Of the float tensors that the call reads.
int64_t longest_row(const Call& call) {
  int64_t length = 1;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (field.role != Role::kOutput && is_float(tensor.dtype)) length = std::max(length, tensor.shape[-1]);
  });
  return length;
}

/// The canonical calls up to the last that writes `output`.
std::vector<Call> calls_behind(const Call& call, const Tensor& output) {
  std::vector<Call> calls = call.is_fused() ? call.parts() : std::vector{call};
  for (; calls.size() > 1; calls.pop_back()) {
    bool writes = false;
    std::as_const(calls.back()).for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
      writes |= field.is_written() && tensor.data() == output.data();
    });
    if (writes) break;
  }
  return calls;
}

conformance::Tolerance::Scale scale_for(const Call& call, size_t num_parts) {
  using enum conformance::Tolerance::Scale;
  // A query that is nearly orthogonal to the keys cancels a whole row.
  if (call.name() == ops::GatedDeltaRule::kName || call.name() == ops::ConvDeltaRuleNorm::kName) return kTensorMean;
  // An adapter of rank 1 has one sum in a row, which may cancel.
  if (call.name() == ops::LoraShrink::kName) return kTensorMean;
  // Inside a fused call, an outlier that rounds the other way is felt by the rest of its row.
  return num_parts > 1 ? kRowMaximum : kRowRms;
}

}  // namespace

AllowedError allowed_error(const Call& call, const Tensor& output) {
  if (!is_float(output.dtype)) return {};
  const std::vector<Call> calls = calls_behind(call, output);
  int roundings = 0;
  double loss = 0;
  double bias = 0;
  double least_share = 0;
  bool has_multiplied = false;
  for (const Call& part : calls) {
    const Accuracy accuracy = part.accuracy();
    roundings += accuracy.roundings;
    const int64_t terms = accuracy.sum_length > 0 ? accuracy.sum_length : longest_row(part);
    loss = std::fmax(loss, kFloat32Unit * (std::sqrt(terms) + accuracy.float32_loss));
    // A factor near one always rounds the same way.
    if (accuracy.rounds_inside) bias += conformance::precision_of(output.dtype) / 8;
    // Tensor cores cut their sums towards zero, once in eight terms at most.
    bias += kFloat32Unit * static_cast<double>(accuracy.product_length) / 4;
    // A product's result that rounds the other way can then move by a step of float8. Half of that is enough, since the
    // share applies to an element and again to its row's maximum.
    if (has_multiplied && part.name() == ops::PerTokenGroupQuantFp8::kName) {
      least_share = conformance::precision_of(DType::kFloat8E4M3) / 2;
    }
    has_multiplied |= accuracy.product_length > 0;
  }
  if (roundings == 0) return {};
  return {{.relative = std::max(roundings * conformance::precision_of(output.dtype), least_share) + kDeviations * loss,
           .scale = scale_for(call, calls.size()),
           .absolute = output.dtype == DType::kFloat16 ? roundings * 0x1p-24 : 0},
          bias + kDeviationsOfRow * loss};
}

double size_of_short_rows(const Call& call, const Tensor& output) {
  if (output.rank() == 0 || output.shape[-1] >= kShortestTellingRow) return 0;
  const Call last = calls_behind(call, output).back();
  if (last.name() != ops::Linear::kName) return 0;
  const auto& product = last.args<ops::Linear>();
  Buffer memory;
  const std::vector<double> weights = get_all(unpacked_rows(product.weight, 0, product.weight.shape[0], memory));
  double greatest = 0;
  for (int64_t row = 0; row < product.input.num_rows(); ++row) {
    const std::vector<double> input = get_all(product.input.row(row));
    double squares = 0;
    for (size_t i = 0; i < weights.size(); ++i) squares += std::pow(input[i % input.size()] * weights[i], 2);
    if (std::isfinite(squares)) greatest = std::max(greatest, squares);
  }
  return std::sqrt(greatest / static_cast<double>(product.weight.shape[0]));
}

}  // namespace tenon::verify
