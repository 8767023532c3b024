#pragma once

#include <cublasLt.h>

#include "providers/cuda/device.h"

namespace tenon::cuda {

/// out = alpha * left * right^T + beta * addend + bias through cuBLASLt, summed in float32 and never in TF32.
/// Making and running one allocates nothing.
struct BlasProduct {
  Tensor left;    ///< [batch, M, K], by rows or by columns.
  Tensor right;   ///< [batch, N, K], likewise.
  Tensor addend;  ///< [batch, M, N] by rows, or none.
  Tensor bias;    ///< [N], or none.
  Tensor out;     ///< [batch, M, N] by rows.
  float alpha = 1;
  float beta = 0;

  using Algorithm = cublasLtMatmulHeuristicResult_t;

  Refusal refusal() const;
  /// Only if there is no refusal.
  Algorithm algorithm() const;
  void run(const Algorithm& algorithm, const Launch& launch) const;
};

}  // namespace tenon::cuda
