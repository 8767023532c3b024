#include <cublasLt.h>

#include "ops/linear.h"
#include "providers/cuda/device.h"
#include "providers/cuda/providers.h"

namespace tenon::cuda {
namespace {

// Up to here a product is bound by reading its weights, which Tenon's own kernels begin earlier.
constexpr int64_t kMostSkinnyRows = 16;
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

/// cuBLAS is column-major, so it sees a tensor's rows as columns.
cublasLtMatrixLayoutOpaque_t layout_of(const Tensor& tensor) {
  cublasLtMatrixLayoutOpaque_t layout;
  check_blas(cublasLtMatrixLayoutInit(&layout, blas_type(tensor.dtype), tensor.shape[-1], tensor.num_rows(),
                                      std::max(tensor.row_map().uniform_stride(), tensor.shape[-1])));
  return layout;
}

/// The descriptions of out^T = weight * input^T + bias. They live on the stack, so making them allocates nothing.
struct Description {
  explicit Description(const ops::Linear& args)
      : weight(layout_of(args.weight)), input(layout_of(args.input)), out(layout_of(args.out)) {
    // Pedantic keeps float32 off the tensor cores, whatever NVIDIA_TF32_OVERRIDE says.
    const bool is_float32 = args.out.dtype == DType::kFloat32;
    check_blas(
        cublasLtMatmulDescInit(&product, is_float32 ? CUBLAS_COMPUTE_32F_PEDANTIC : CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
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
  cublasLtMatrixLayoutOpaque_t weight;
  cublasLtMatrixLayoutOpaque_t input;
  cublasLtMatrixLayoutOpaque_t out;
};

std::optional<cublasLtMatmulHeuristicResult_t> best_algorithm(const ops::Linear& args) {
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
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(blas_handle(), &d.product, &d.weight, &d.input, &d.out,
                                                               &d.out, &preference, 1, &result, &found);
  return status == CUBLAS_STATUS_SUCCESS && found > 0 ? std::optional(result) : std::nullopt;
}

class BlasLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = "cublaslt";
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    if (args.input.num_rows() <= kMostSkinnyRows || args.weight.numel() == 0) {
      return text("is for more than {} rows", kMostSkinnyRows);
    }
    for (const Tensor* tensor : {&args.input, &args.weight, &args.out}) {
      const IndexMap rows = tensor->row_map();
      if (!tensor->has_aligned_rows(kAlignmentBytes) || !rows.is_uniform() ||
          rows.uniform_stride() < tensor->shape[-1]) {
        return "needs evenly spaced rows, aligned to 16 bytes";
      }
    }
    if (!args.bias.has_aligned_rows(kAlignmentBytes)) return "needs a bias aligned to 16 bytes";
    return best_algorithm(args) ? Refusal() : "has no algorithm for these shapes";
  }

  explicit BlasLinear(const Op& args) : algorithm_(best_algorithm(args).value()) {
    workspace_bytes = static_cast<int64_t>(algorithm_.workspaceSize);
  }

  void run(const Op& args, const Launch& launch) const {
    constexpr float kAlpha = 1;
    constexpr float kBeta = 0;
    Description d(args);
    check_blas(cublasLtMatmul(blas_handle(), &d.product, &kAlpha, args.weight.data(), &d.weight, args.input.data(),
                              &d.input, &kBeta, args.out.data(), &d.out, args.out.data(), &d.out, &algorithm_.algo,
                              launch.workspace, workspace_bytes, stream_of(launch)));
  }

 private:
  cublasLtMatmulHeuristicResult_t algorithm_;
};

}  // namespace

void add_linear_cublaslt(Registry& registry) { registry.add_native<BlasLinear>(kDevice); }

}  // namespace tenon::cuda
