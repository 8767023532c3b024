#include "ops/gemm.h"
#include "providers/cuda/blas.h"
#include "providers/cuda/providers.h"

namespace tenon::cuda {
namespace {

BlasProduct product_of(const ops::Gemm& args) {
  const auto [left, right, addend, out] = args.matrices();
  BlasProduct product{left, right, addend, {}, out, static_cast<float>(args.alpha), static_cast<float>(args.beta)};
  if (!out.is_unit_last()) {  // A result stored by columns is the transposed product, stored by rows.
    std::swap(product.left, product.right);
    product.out = out.move_axis(1, 2);
    if (addend) product.addend = addend.move_axis(1, 2);
  }
  // One row for all rows is a bias, if it is not scaled.
  const Tensor& c = product.addend;
  if (c && args.beta == 1 && c.strides[0] == 0 && c.strides[1] == 0 && c.shape[0] == 1) {
    product.bias = c.row(0);
    product.addend = {};
  }
  return product;
}

class BlasGemm : public Kernel<ops::Gemm> {
 public:
  static constexpr std::string_view kName = "cublaslt";
  static constexpr bool kBatchInvariant = false;

  static Refusal supports(const Op& args) {
    // BLAS would skip the product, and lose its NaNs.
    return static_cast<float>(args.alpha) == 0 ? "needs an alpha other than 0" : product_of(args).refusal();
  }

  explicit BlasGemm(const Op& args) : algorithm_(product_of(args).algorithm()) {
    workspace_bytes = static_cast<int64_t>(algorithm_.workspaceSize);
  }

  void run(const Op& args, const Launch& launch) const { product_of(args).run(algorithm_, launch); }

 private:
  BlasProduct::Algorithm algorithm_;
};

}  // namespace

void add_gemm_cublaslt(Registry& registry) { registry.add_native<BlasGemm>(kDevice); }

}  // namespace tenon::cuda
