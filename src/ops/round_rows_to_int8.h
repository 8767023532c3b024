#pragma once

#include "core/integer.h"
#include "ops/operator.h"

namespace tenon::ops {

/// A vector as whole numbers times a scale, and how much that loses.
struct RoundedVector {
  /// The least that keeps every code within `most_code`. The floor keeps the scale and its products normal.
  TENON_HOST_DEVICE static float scale_for(float greatest_magnitude, float most_code) {
    return fmaxf(greatest_magnitude / most_code, 0x1p-60F);
  }

  /// Of an element that has been divided by the scale. Only a vector that is not finite gives a NaN.
  TENON_HOST_DEVICE static float code_of(float units) { return fabsf(units) < INFINITY ? rintf(units) : 0; }

  float scale;
  float error;   ///< The Euclidean distance from the vector to its rounded form.
  float length;  ///< The vector's Euclidean norm.
};

struct RoundRowsToInt8 {
  static constexpr std::string_view kContract = R"(
    Rounds each row of input [N, K] to whole multiples of a scale, and measures what that loses.
    The scale is the row's greatest magnitude over 127, and at least 2^-60. codes (int8 [N, K]) is input / scale, in
    float32, rounded to the nearest. A row of measures (float32 [N, 3]) holds the scale, the Euclidean distance from the
    row to scale * codes, and the row's Euclidean norm. Those two are NaN if the row is not finite. Last strides are 1.
  )";
  static constexpr float kMostCode = 127;
  static constexpr int64_t kMeasures = sizeof(RoundedVector) / sizeof(float);

  Tensor input;
  Tensor codes;
  Tensor measures;

  static constexpr std::string_view kName = "round_rows_to_int8";
  static constexpr auto fields() {
    using Op = RoundRowsToInt8;
    return std::tuple(field::input("input", &Op::input), field::output("codes", &Op::codes),
                      field::output("measures", &Op::measures));
  }

  void check() const {
    Operand("input", input).has_float_dtype().has_rank(2).is_unit_last();
    check_results(input.shape, codes, measures);
  }

  static void check_results(const Dims& shape, const Tensor& codes, const Tensor& measures) {
    Operand("codes", codes).has_dtype(DType::kInt8).has_shape(shape).is_unit_last();
    Operand("measures", measures).has_dtype(DType::kFloat32).has_shape({shape[0], kMeasures}).is_unit_last();
  }

  void reference() const {
    for (int64_t row = 0; row < input.shape[0]; ++row) {
      std::vector<double> values = get_all(input.row(row));
      double greatest = 0;
      for (const double value : values) greatest = std::fmax(greatest, std::abs(value));
      const float scale = RoundedVector::scale_for(static_cast<float>(greatest), kMostCode);
      double errors = 0;
      double squares = 0;
      for (double& value : values) {
        const double units = static_cast<float>(value) / scale;
        value = RoundedVector::code_of(static_cast<float>(units));
        errors += (units - value) * (units - value);
        squares += units * units;
      }
      set_all(codes.row(row), values);
      set_all(measures.row(row), {scale, scale * std::sqrt(errors), scale * std::sqrt(squares)});
    }
  }

  void complete(Completion& make) {
    Operand("input", input).has_rank(2);
    make.result(codes, DType::kInt8, input.shape);
    make.result(measures, DType::kFloat32, {input.shape[0], kMeasures});
  }
};

}  // namespace tenon::ops
