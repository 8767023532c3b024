#pragma once

#include "ops/operator.h"

namespace tenon::ops {

/// How activations get their float8 scales. Every kernel does this arithmetic in float32, and so gets the same bits.
struct Fp8Scaling {
  static constexpr double kEps = 1e-10;

  /// As scaled_fp8_quant: by `fixed` if that is given, and else by each row's greatest magnitude.
  static Fp8Scaling per_token(const Tensor& fixed, const Tensor& upper_bound = {}) {
    return {1, fixed.data<float>(), upper_bound.data<float>(), 0, 1 / (Float8E4M3::kMax * 512)};
  }
  /// As per_token_group_quant_fp8.
  static Fp8Scaling per_group(int64_t groups, double eps = kEps) {
    return {groups, nullptr, nullptr, static_cast<float>(eps), 0};
  }

  TENON_HOST_DEVICE float scale_for(float magnitude) const {
    if (fixed != nullptr) return *fixed;
    if (upper_bound != nullptr && *upper_bound < magnitude) magnitude = *upper_bound;
    return scale_for_magnitude(magnitude);
  }

  /// Without `fixed` and `upper_bound`.
  TENON_HOST_DEVICE float scale_for_magnitude(float magnitude) const {
    const float scale = (magnitude < least_magnitude ? least_magnitude : magnitude) / Float8E4M3::kMax;
    return scale < least_scale ? least_scale : scale;
  }

  /// For references. Rounds a row to what float8 holds of it, and returns the scale of each group.
  std::vector<double> quantize(std::vector<double>& row) const {
    const int64_t size = static_cast<int64_t>(row.size()) / groups;
    std::vector<double> scales;
    for (int64_t group = 0; group < groups; ++group) {
      double* const values = row.data() + group * size;
      double magnitude = 0;
      for (int64_t i = 0; i < size; ++i) magnitude = std::fmax(magnitude, std::abs(values[i]));
      const float scale = scale_for(static_cast<float>(magnitude));
      for (int64_t i = 0; i < size; ++i) values[i] = rounded(DType::kFloat8E4M3, static_cast<float>(values[i]) / scale);
      scales.push_back(scale);
    }
    return scales;
  }

  int64_t groups;  ///< In a row.
  const float* fixed;
  const float* upper_bound;
  float least_magnitude;
  float least_scale;
};

/// What the two quantisers have in common, and their kernels run.
struct Fp8Quantization {
  void reference() const {
    for (int64_t row = 0; row < input.shape[0]; ++row) {
      std::vector<double> values = get_all(input.row(row));
      const std::vector<double> found = scaling.quantize(values);
      set_all(out.row(row), values);
      if (scales) set_all(scales.row(row), found);
    }
  }

  Tensor input;
  Tensor out;
  Tensor scales;  ///< [rows, groups], unless the scale is fixed.
  Fp8Scaling scaling;
};

}  // namespace tenon::ops
