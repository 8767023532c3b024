#pragma once

#include "ops/linear.h"
#include "providers/cuda/nvidia/mma.cuh"

// Shared by the mma.sync GEMMs, above all the order of summation that makes them batch-invariant. K ("depth") is cut
// into slices of 32 ("turns"), and slice i is added to accumulator i % 8 (a "chain"). At the end the 8 accumulators are
// added to the bias in order. The kernel for few rows gives each chain a warp, which is an interleaved split-K within
// the block. The kernel for many rows computes the chains one after another.
//
// An mma fragment wants scattered elements of K in each lane, but a lane loads 8 consecutive ones with one 16-byte
// load. That permutes K within a slice, equally for weights and activations, so their product is unchanged and no
// ldmatrix is needed.
namespace tenon::cuda {

constexpr int kChains = 8;
constexpr int kLaneDepth = 8;
constexpr int kLanesInRow = 4;
constexpr int kTurnDepth = kLanesInRow * kLaneDepth;
constexpr int kStepDepth = kChains * kTurnDepth;

/// Adds one 32-wide slice of K to a 16 x 8 accumulator. `upper` is this lane's 16 bytes of activations from rows 0 to
/// 7, and `lower` from rows 8 to 15.
template <class T>
__device__ void multiply_turn(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& weights) {
  mma<T>(sums, {upper.x, lower.x, upper.y, lower.y}, weights.x, weights.y);
  mma<T>(sums, {upper.z, lower.z, upper.w, lower.w}, weights.z, weights.w);
}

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
  bool gated;  ///< The block's two tiles are then the gate and the up rows of the same 8 columns.
  Activation activation;
  bool immutable_weight;
};

}  // namespace tenon::cuda
