#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "tenon/dtype.h"

namespace tenon {

/// IEEE binary16. Construction rounds to nearest, ties to even.
struct Float16 {
  Float16() = default;
  explicit Float16(float value);
  explicit operator float() const;
  uint16_t bits;
};

/// The upper half of a float. Construction rounds to nearest, ties to even.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const;
  uint16_t bits;
};

/// PyTorch's name, such as "bfloat16".
std::string_view name_of(DType dtype);
int64_t size_of(DType dtype);

/// The three types that models compute in.
constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}
constexpr bool is_index(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }
constexpr bool is_integer(DType dtype) { return !is_float(dtype) && dtype != DType::kFloat64 && dtype != DType::kBool; }

/// Calls `visitor` with a value of the C++ type that `dtype`, a float type, stands for.
template <class Visitor>
decltype(auto) visit_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kBFloat16) return visitor(BFloat16{});
  if (dtype == DType::kFloat16) return visitor(Float16{});
  return visitor(float{});
}

template <class Visitor>
decltype(auto) visit_dtype(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kInt32) return visitor(int32_t{});
  if (dtype == DType::kInt64) return visitor(int64_t{});
  if (dtype == DType::kUInt8) return visitor(uint8_t{});
  if (dtype == DType::kBool) return visitor(bool{});
  if (dtype == DType::kUInt32) return visitor(uint32_t{});
  if (dtype == DType::kInt8) return visitor(int8_t{});
  if (dtype == DType::kInt16) return visitor(int16_t{});
  if (dtype == DType::kFloat64) return visitor(double{});
  return visit_float(dtype, visitor);
}

/// Lets fmt print a type through its `to_string`.
template <class T>
struct FormatAsString {
  constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(const T& value, fmt::format_context& context) const {
    auto out = context.out();
    for (const char character : to_string(value)) *out++ = character;
    return out;
  }
};

inline std::string_view to_string(DType dtype) { return name_of(dtype); }

}  // namespace tenon

template <>
struct fmt::formatter<tenon::DType> : tenon::FormatAsString<tenon::DType> {};
