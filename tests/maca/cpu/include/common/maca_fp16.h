#pragma once

#include <mcr/mc_runtime.h>

struct __half {
  __half() = default;
  __host__ __device__ explicit __half(float wide) : value(static_cast<_Float16>(wide)) {}
  __host__ __device__ explicit operator float() const { return value; }

  _Float16 value;
};
