#include "providers/cuda/blas.h"

namespace tenon::cuda {
namespace {

constexpr uint32_t kAlignmentBytes = 16;
constexpr size_t kMostWorkspaceBytes = 32 << 20;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error(text("cuBLASLt failed: {}", cublasLtGetStatusString(status)));
}

cublasLtHandle_t blas_handle() {
  static auto* const handle = [] {
    cublasLtHandle_t created = nullptr;
    check_blas(cublasLtCreate(&created));
    return created;
  }();
  return handle;
}

cudaDataType blas_type(DType dtype) {
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

/// The view of a stack of matrices whose rows run along memory: itself, or else its transpose.
Tensor as_stored(const Tensor& matrices) { return matrices.is_unit_last() ? matrices : matrices.move_axis(1, 2); }

bool has_blas_rows(const Tensor& matrices) {
  return matrices.has_aligned_rows(kAlignmentBytes) &&
         (matrices.shape[1] == 1 || matrices.strides[1] >= matrices.shape[2]);
}

/// cuBLAS is column-major, so it sees a tensor's rows as columns.
cublasLtMatrixLayoutOpaque_t layout_of(const Tensor& matrices) {
  cublasLtMatrixLayoutOpaque_t layout;
  check_blas(cublasLtMatrixLayoutInit(&layout, blas_type(matrices.dtype), matrices.shape[2], matrices.shape[1],
                                      matrices.shape[1] > 1 ? matrices.strides[1] : matrices.shape[2]));
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check_blas(cublasLtMatrixLayoutSetAttribute(&layout, attribute, &value, sizeof value));
  };
  if (matrices.shape[0] > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(matrices.shape[0]));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices.strides[0]);
  }
  return layout;
}

/// The descriptions of out^T = right * left^T + ... They live on the stack, so making them allocates nothing.
struct Description {
  explicit Description(const BlasProduct& args)
      : right(layout_of(as_stored(args.right))),
        left(layout_of(as_stored(args.left))),
        addend(layout_of(args.addend ? args.addend : args.out)),
        out(layout_of(args.out)) {
    // Pedantic keeps float32 off the tensor cores, whatever NVIDIA_TF32_OVERRIDE says.
    const bool is_float32 = args.out.dtype == DType::kFloat32;
    check_blas(
        cublasLtMatmulDescInit(&product, is_float32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, args.right.is_unit_last() ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, args.left.is_unit_last() ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (args.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, reinterpret_cast<uintptr_t>(args.bias.data()));
    }
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check_blas(cublasLtMatmulDescSetAttribute(&product, attribute, &value, sizeof value));
  }

  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t right;
  cublasLtMatrixLayoutOpaque_t left;
  cublasLtMatrixLayoutOpaque_t addend;
  cublasLtMatrixLayoutOpaque_t out;
};

std::optional<cublasLtMatmulHeuristicResult_t> best_algorithm(const BlasProduct& args) {
  cublasLtMatmulPreferenceOpaque_t preference;
  check_blas(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspaceBytes);
  // The other schemes round the parts of a split sum to the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                             CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, kAlignmentBytes);
  }
  Description d(args);
  cublasLtMatmulHeuristicResult_t result{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(blas_handle(), &d.product, &d.right, &d.left, &d.addend,
                                                               &d.out, &preference, 1, &result, &found);
  return status == CUBLAS_STATUS_SUCCESS && found > 0 ? std::optional(result) : std::nullopt;
}

}  // namespace

Refusal BlasProduct::refusal() const {
  if (out.numel() == 0 || left.numel() == 0) return "is not for empty matrices";
  if (!has_blas_rows(as_stored(left)) || !has_blas_rows(as_stored(right)) || !has_blas_rows(out) ||
      (addend && !has_blas_rows(addend))) {
    return "needs evenly spaced rows, aligned to 16 bytes";
  }
  if (!bias.has_aligned_rows(kAlignmentBytes)) return "needs a bias aligned to 16 bytes";
  return best_algorithm(*this) ? Refusal() : "has no algorithm for these shapes";
}

BlasProduct::Algorithm BlasProduct::algorithm() const { return best_algorithm(*this).value(); }

void BlasProduct::run(const Algorithm& algorithm, const Launch& launch) const {
  const float used_beta = addend ? beta : 0;
  Description d(*this);
  check_blas(cublasLtMatmul(blas_handle(), &d.product, &alpha, right.data(), &d.right, left.data(), &d.left, &used_beta,
                            (addend ? addend : out).data(), &d.addend, out.data(), &d.out, &algorithm.algo,
                            launch.workspace, algorithm.workspaceSize, stream_of(launch)));
}

}  // namespace tenon::cuda
