#include "ops/linear.h"
#include "providers/cuda/blas.h"
#include "providers/cuda/providers.h"

namespace tenon::cuda {
namespace {

// Up to here a product is bound by reading its weights, which Tenon's own kernels begin earlier.
constexpr int64_t kMostSkinnyRows = 16;

/// Evenly spaced rows as a batch of one matrix.
Tensor as_matrix(const Tensor& rows) {
  Tensor matrix = rows;
  matrix.shape = {1, rows.num_rows(), rows.shape[-1]};
  matrix.strides = {0, rows.row_map().uniform_stride(), rows.strides[-1]};
  return matrix;
}

BlasProduct product_of(const ops::Linear& args) {
  return {
      .left = as_matrix(args.input), .right = as_matrix(args.weight), .bias = args.bias, .out = as_matrix(args.out)};
}

class BlasLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = "cublaslt";
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    if (args.input.num_rows() <= kMostSkinnyRows) return text("is for more than {} rows", kMostSkinnyRows);
    if (!args.input.row_map().is_uniform() || !args.out.row_map().is_uniform()) return "needs evenly spaced rows";
    return product_of(args).refusal();
  }

  explicit BlasLinear(const Op& args) : algorithm_(product_of(args).algorithm()) {
    workspace_bytes = static_cast<int64_t>(algorithm_.workspaceSize);
  }

  void run(const Op& args, const Launch& launch) const { product_of(args).run(algorithm_, launch); }

 private:
  BlasProduct::Algorithm algorithm_;
};

}  // namespace

void add_linear_cublaslt(Registry& registry) { registry.add_native<BlasLinear>(kDevice); }

}  // namespace tenon::cuda
