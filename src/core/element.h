#pragma once

#include <vector>

#include "core/tensor.h"

// Single elements of host tensors, whatever their dtype. Slow, and meant for references and tests.
// A position counts row-major through the whole shape.
namespace tenon {

double get(const Tensor& tensor, int64_t position);
int64_t get_int(const Tensor& tensor, int64_t position);
/// Rounds to the tensor's dtype.
void set(const Tensor& tensor, int64_t position, double value);
void set_int(const Tensor& tensor, int64_t position, int64_t value);

std::vector<double> get_all(const Tensor& tensor);
void set_all(const Tensor& tensor, const std::vector<double>& values);
/// Copies bit for bit between tensors of one dtype and size.
void copy_elements(const Tensor& target, const Tensor& source);

double rounded(DType dtype, double value);

}  // namespace tenon
