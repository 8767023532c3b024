#include "core/element.h"

#include <cstring>
#include <type_traits>

namespace tenon {
namespace {

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_class_v<To> || std::is_class_v<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    return static_cast<To>(static_cast<int64_t>(value));  // Wraps around, where a direct cast would be undefined.
  } else {
    return static_cast<To>(value);
  }
}

template <class Value>
Value read(const Tensor& tensor, int64_t offset) {
  return visit_dtype(tensor.dtype, [&]<class T>(T) { return convert<Value>(tensor.data<T>()[offset]); });
}

template <class Value>
void write(const Tensor& tensor, int64_t offset, Value value) {
  visit_dtype(tensor.dtype, [&]<class T>(T) { tensor.data<T>()[offset] = convert<T>(value); });
}

}  // namespace

double get(const Tensor& tensor, int64_t position) { return read<double>(tensor, tensor.element_map()(position)); }

int64_t get_int(const Tensor& tensor, int64_t position) {
  return read<int64_t>(tensor, tensor.element_map()(position));
}

void set(const Tensor& tensor, int64_t position, double value) { write(tensor, tensor.element_map()(position), value); }

void set_int(const Tensor& tensor, int64_t position, int64_t value) {
  write(tensor, tensor.element_map()(position), value);
}

std::vector<double> get_all(const Tensor& tensor) {
  const IndexMap map = tensor.element_map();
  std::vector<double> values(tensor.numel());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = read<double>(tensor, map(i));
  return values;
}

void set_all(const Tensor& tensor, const std::vector<double>& values) {
  const IndexMap map = tensor.element_map();
  for (int64_t i = 0; i < std::ssize(values); ++i) write(tensor, map(i), values[i]);
}

void copy_elements(const Tensor& target, const Tensor& source) {
  const int64_t count = target.numel();
  const int64_t size = size_of(target.dtype);
  if (count == 0) return;
  if (target.is_contiguous() && source.is_contiguous()) {
    std::memmove(target.data(), source.data(), count * size);
    return;
  }
  const IndexMap to = target.element_map();
  const IndexMap from = source.element_map();
  for (int64_t i = 0; i < count; ++i) std::memcpy(target.data() + to(i) * size, source.data() + from(i) * size, size);
}

double rounded(DType dtype, double value) {
  return visit_dtype(dtype, [&]<class T>(T) { return convert<double>(convert<T>(value)); });
}

}  // namespace tenon
