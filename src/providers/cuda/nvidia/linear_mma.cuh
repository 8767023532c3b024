#pragma once

#include "ops/linear.h"
#include "providers/cuda/nvidia/mma.cuh"

// What the dense 16-bit GEMMs need of a call, and the parameters that they share.
namespace tenon::cuda {

inline Refusal refusal_for_tensor_cores(const ops::Linear& args) {
  if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
  const bool even = args.input.row_map().is_uniform() && args.out.row_map().is_uniform();
  return even && args.is_unit_last() && have_wide_rows(args.input, args.weight)
             ? Refusal()
             : "needs evenly spaced rows, aligned to 16 bytes";
}

template <class T>
struct Matrix {
  explicit Matrix(const Tensor& tensor) : data(tensor.data<T>()), stride(tensor.row_map().uniform_stride()) {}
  __device__ Matrix(T* start, int64_t row_stride) : data(start), stride(row_stride) {}
  __device__ T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

template <class T>
struct ProductParams {
  ProductParams(const ops::Linear& args, bool is_gated, Activation of_gates = Activation::kSilu)
      : input(args.input),
        weight(args.weight),
        out(args.out),
        bias(args.bias.data<T>()),
        rows(static_cast<int>(args.input.num_rows())),
        columns(static_cast<int>(args.out.shape[-1])),
        depth(static_cast<int>(args.input.shape[-1])),
        gated(is_gated),
        activation(of_gates),
        immutable_weight(args.weight.immutable) {}

  Matrix<T> input;
  Matrix<T> weight;
  Matrix<T> out;
  const T* bias;
  int rows;
  int columns;
  int depth;
  bool gated;  ///< The weights then have the rows of `columns` gates, and after them as many up rows.
  Activation activation;
  bool immutable_weight;
};

}  // namespace tenon::cuda
