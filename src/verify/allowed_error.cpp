#include "verify/allowed_error.h"

#include <map>
#include <numeric>

namespace tenon::verify {
namespace {

constexpr double kFloat32Unit = 0x1p-24;
// Rounding errors add up as a random walk. Millions of elements are compared, so the tail matters.
constexpr double kDeviations = 16;

int roundings_of(const Call& call) {
  static const std::map<std::string_view, int> other_than_one = {{"copy_", 0},
                                                                 {"embedding", 0},
                                                                 {"index_select", 0},
                                                                 {"reshape_and_cache_flash", 0},
                                                                 {"silu_and_mul", 2},
                                                                 {"fused_add_rms_norm", 2},
                                                                 {"fused_experts", 4},
                                                                 {"flash_attn_varlen_func", 2},
                                                                 {"flash_attn_with_kvcache", 2}};
  int sum = 0;
  for (const Call& part : call.parts()) sum += roundings_of(part);
  const auto found = other_than_one.find(call.name());
  return call.is_fused() ? sum : (found == other_than_one.end() ? 1 : found->second);
}

double greatest_row_norm(const Tensor& tensor) {
  double greatest = 0;
  for (int64_t row = 0; row < tensor.num_rows(); ++row) {
    const std::vector<double> values = get_all(tensor.row(row));
    greatest = std::fmax(greatest, std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  }
  return std::sqrt(greatest);
}

/// How many float32 units a result may lose before it is rounded.
double float32_loss(const Call& call) {
  double of_parts = 0;
  for (const Call& part : call.parts()) of_parts = std::fmax(of_parts, float32_loss(part));
  if (call.is_fused()) return of_parts;
  int64_t length = 1;
  Tensor queries;
  Tensor keys;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (field.role != Role::kOutput && is_float(tensor.dtype)) length = std::max(length, tensor.shape[-1]);
    if (field.name == "q") queries = tensor;
    if (field.name == "k_cache" || (field.name == "k" && !keys)) keys = tensor;
  });
  if (!queries) return std::sqrt(length);
  // A softmax turns its scores' absolute errors into relative ones, and some models' scores run to thousands.
  const double greatest_score = greatest_row_norm(queries) * greatest_row_norm(keys) / std::sqrt(length);
  return std::sqrt(length + keys.num_rows() / keys.shape[-2]) + greatest_score / 2;
}

}  // namespace

conformance::Tolerance allowed_error(const Call& call, const Tensor& output) {
  const int roundings = roundings_of(call);
  if (roundings == 0 || !is_float(output.dtype)) return {};
  using Scale = conformance::Tolerance::Scale;
  // Inside a fused call, an outlier that rounds the other way is felt by the rest of its row.
  return {
      .relative = roundings * conformance::precision_of(output.dtype) + kDeviations * kFloat32Unit * float32_loss(call),
      .scale = call.is_fused() ? Scale::kRowMaximum : Scale::kRowRms,
      .absolute = output.dtype == DType::kFloat16 ? roundings * 0x1p-24 : 0};
}

}  // namespace tenon::verify
