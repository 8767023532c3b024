#pragma once

#include "ops/gemm.h"
#include "ops/linear.h"
#include "providers/cuda/device.h"
#include GPU_BLAS_HEADER

// `linear` and `gemm` on a BLAS library. A Library has `kName`, a static `refusal(product)`, a constructor from a
// product that it has not refused, `workspace_bytes()` and `run(product, launch)`.
namespace tenon::cuda {

/// out = alpha * left * right^T + beta * addend + bias, summed in float32 and never in TF32.
struct BlasProduct {
  static constexpr uint32_t kAlignmentBytes = 16;

  explicit BlasProduct(const ops::Linear& args);
  explicit BlasProduct(const ops::Gemm& args);

  /// Why no library is asked.
  static Refusal refusal(const ops::Linear& args);
  static Refusal refusal(const ops::Gemm& args);

  Tensor left;    ///< [batch, M, K], by rows or by columns.
  Tensor right;   ///< [batch, N, K], likewise.
  Tensor addend;  ///< [batch, M, N] by rows, or none.
  Tensor bias;    ///< [N], or none. Never together with an addend.
  Tensor out;     ///< [batch, M, N] by rows.
  float alpha = 1;
  float beta = 0;
};

/// The view of a stack of matrices whose rows run along memory: itself, or else its transpose.
inline Tensor as_stored(const Tensor& matrices) {
  return matrices.is_unit_last() ? matrices : matrices.move_axis(1, 2);
}

/// Of matrices as they are stored.
inline int64_t leading_dimension(const Tensor& matrices) {
  return matrices.shape[1] > 1 ? matrices.strides[1] : matrices.shape[2];
}

inline auto blas_type(DType dtype) {
  if (dtype == DType::kFloat32) return GPU_DATA_TYPE(R_32F);
  return dtype == DType::kFloat16 ? GPU_DATA_TYPE(R_16F) : GPU_DATA_TYPE(R_16BF);
}

template <class Op, class Library>
class BlasKernel : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = Library::kName;
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    const Refusal refusal = BlasProduct::refusal(args);
    return refusal ? refusal : Library::refusal(BlasProduct(args));
  }

  explicit BlasKernel(const Op& args) : library_(BlasProduct(args)) {
    this->workspace_bytes = library_.workspace_bytes();
  }

  void run(const Op& args, const Launch& launch) const { library_.run(BlasProduct(args), launch); }

 private:
  Library library_;
};

}  // namespace tenon::cuda
