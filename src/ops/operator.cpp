#include "ops/operator.h"

namespace tenon {

const Operand& Operand::has_float_dtype() const {
  require(!*tensor_ || is_float(tensor_->dtype), "{} must be float32, float16 or bfloat16, got {}", name_,
          tensor_->dtype);
  return *this;
}

const Operand& Operand::has_index_dtype() const {
  require(!*tensor_ || is_index(tensor_->dtype), "{} must be int32 or int64, got {}", name_, tensor_->dtype);
  return *this;
}

const Operand& Operand::has_dtype(DType dtype) const {
  require(!*tensor_ || tensor_->dtype == dtype, "{} must be {}, got {}", name_, dtype, tensor_->dtype);
  return *this;
}

const Operand& Operand::has_rank(int least, int most) const {
  if (!*tensor_ || (tensor_->rank() >= least && tensor_->rank() <= most)) return *this;
  refuse("{} must have {} dimensions, got shape {}", name_,
         least == most ? text("{}", least) : text("{} to {}", least, most), tensor_->shape);
}

const Operand& Operand::has_shape(const Dims& shape) const {
  require(!*tensor_ || tensor_->shape == shape, "{} must have shape {}, got {}", name_, shape, tensor_->shape);
  return *this;
}

const Operand& Operand::is_unit_last() const {
  require(tensor_->is_unit_last(), "{} must have a last stride of 1, got strides {}", name_, tensor_->strides);
  return *this;
}

const Operand& Operand::is_contiguous() const {
  require(tensor_->is_contiguous(), "{} must be contiguous, got shape {} with strides {}", name_, tensor_->shape,
          tensor_->strides);
  return *this;
}

}  // namespace tenon
