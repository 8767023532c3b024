#include "conformance/compare.h"

#include <algorithm>
#include <cmath>

#include "core/element.h"

namespace tenon::conformance {
namespace {

double typical_magnitude(const std::vector<double>& values) {
  double sum = 0;
  double count = 0;
  for (const double value : values) {
    if (!std::isfinite(value)) continue;
    sum += std::abs(value);
    ++count;
  }
  return sum / std::max(count, 1.0);
}

Dims index_of(int64_t position, const Dims& shape) {
  Dims index = shape;
  for (int axis = shape.size() - 1; axis >= 0; position /= shape[axis--]) index[axis] = position % shape[axis];
  return index;
}

bool is_unwritten(const Tensor& tensor, int64_t position) {
  const std::byte* element = tensor.data() + tensor.element_map()(position) * size_of(tensor.dtype);
  return is_float(tensor.dtype) &&
         std::all_of(element, element + size_of(tensor.dtype), [](std::byte bits) { return bits == std::byte{0xFF}; });
}

}  // namespace

double precision_of(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-7;
  if (dtype == DType::kFloat16) return 0x1p-10;
  if (dtype == DType::kFloat64) return 0x1p-52;
  return dtype == DType::kFloat32 ? 1e-5 : 0;
}

std::string Difference::describe() const {
  const std::string values = text("element {} is {:.9g}, not {:.9g}", index, got, wanted);
  if (allowed == 0 || !std::isfinite(got - wanted)) return values;
  return text("{}: off by {:.3g}, where {:.3g} is allowed", values, std::abs(got - wanted), allowed);
}

std::optional<Difference> worst_difference(const Tensor& actual, const Tensor& expected, double tolerance,
                                           bool skip_unwritten) {
  const std::vector<double> got = get_all(actual);
  const std::vector<double> wanted = get_all(expected);
  const double typical = typical_magnitude(wanted);
  std::optional<Difference> worst;
  double worst_excess = 0;
  for (int64_t i = 0; i < std::ssize(got); ++i) {
    if (got[i] == wanted[i]) continue;
    if (std::isnan(wanted[i]) && (std::isnan(got[i]) || (skip_unwritten && is_unwritten(expected, i)))) continue;
    const double error = std::abs(got[i] - wanted[i]);
    const double allowed = std::isfinite(wanted[i]) ? tolerance * (std::abs(wanted[i]) + typical) : 0;
    const double excess = std::isnan(error) ? INFINITY : error - allowed;
    if (excess <= worst_excess) continue;
    worst_excess = excess;
    worst = {index_of(i, actual.shape), got[i], wanted[i], allowed};
  }
  return worst;
}

}  // namespace tenon::conformance
