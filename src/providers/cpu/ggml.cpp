#include "core/thread_pool.h"
#include "ops/ggml_experts.h"
#include "ops/ggml_get_rows.h"
#include "ops/ggml_mul_mat_a8.h"
#include "providers/cpu/expert_products.h"
#include "providers/cpu/ggml_product.h"
#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

/// Number 0 is the fastest.
template <int kIndex>
const GgmlMultiplier& ggml_multiplier() {
  static const GgmlMultiplier* const multiplier = ggml_multipliers().at(kIndex);
  return *multiplier;
}

struct GetRows : Kernel<ops::GgmlGetRows> {
  static constexpr std::string_view kName = "by_block";
  static const Packing* packing() { return &ggml_packing(); }

  static void run(const Op& args, const Launch& /*launch*/) {
    const BlockFormat& format = *args.matrix().format;
    parallel_rows(args.out.shape[0], args.out.shape[1], [&](int64_t i) {
      const int64_t row = checked_index(Op::kName, get_int(args.indices, i), args.W.shape[0]);
      std::array<uint8_t, BlockFormat::kLongBlock> bytes;
      std::array<float, BlockFormat::kLongBlock> weights;
      for (int64_t block = 0; block < args.W.shape[1]; ++block) {
        copy_ggml_block(args.W, row, block, bytes.data());
        format.dequantize(bytes.data(), weights.data());
        visit_float(args.out.dtype, [&]<class T>(T) {
          T* const target = args.out.data<T>() + i * args.out.strides[0] + block * format.weights;
          for (int k = 0; k < format.weights; ++k) target[k] = T(weights[k]);
        });
      }
    });
  }
};

template <int kIndex>
struct MulMat : Kernel<ops::GgmlMulMatA8> {
  static constexpr std::string_view kName = {};
  static const Packing* packing() { return &ggml_packing(); }

  explicit MulMat(const Op& args) {
    workspace_bytes = scratch_bytes(1) + Int8Slice::left_bytes(args.X.shape[0], args.X.shape[1]);
  }

  static void run(const Op& args, const Launch& launch) {
    const GgmlMultiplier& multiplier = ggml_multiplier<kIndex>();
    const ops::GgmlMatrix matrix = args.matrix();
    const Left left{launch.workspace + scratch_bytes(1), args.X.shape[0], args.X.shape[1]};
    parallel_rows(left.rows, left.depth, [&](int64_t row) {
      multiplier.set_row(left, row, args.X.data() + row * args.X.strides[0] * size_of(args.X.dtype), args.X.dtype);
    });
    const Blocks blocks(multiplier.tile_rows(), left.rows, args.out.shape[1]);
    parallel_for(blocks.count(), [&](int64_t task, int thread) {
      const Block block = blocks[task];
      const Sums sums = multiplier.multiply(left, matrix, block, reinterpret_cast<Scratch*>(launch.workspace)[thread]);
      write_block(sums, block, args.bias, args.out);
    });
  }
};

/// One of the gates and the ups may be plain floats. Then the first product has a Left for each.
class BlockProducts final : public ExpertProducts {
 public:
  BlockProducts(const ops::GgmlExperts& args, const GgmlMultiplier& multiplier)
      : stacks_{args.gates(), args.ups(), args.downs()},
        dtype_(args.out.dtype),
        of_blocks_(&multiplier),
        of_floats_(&multiplier_for(Unit::kVector, dtype_)),
        shares_input_((stacks_[kGates].format == nullptr) == (stacks_[kUps].format == nullptr)) {}

  int64_t left_bytes(int product, int64_t rows) const override {
    return product == 1 ? bytes_for(kDowns, rows)
                        : bytes_for(kGates, rows) + (shares_input_ ? 0 : bytes_for(kUps, rows));
  }
  int64_t staging_bytes() const override { return 0; }

  void set_row(int product, int64_t /*expert*/, const Left& left, int64_t row, const void* values) const override {
    set_row_for(product == 1 ? kDowns : kGates, left, row, values);
    if (product == 0 && !shares_input_) set_row_for(kUps, left, row, values);
  }

  Sums multiply(int product, int64_t expert, const Left& left, const Block& block, Scratch& scratch,
                std::byte* /*staging*/) const override {
    const int64_t rows = stacks_[product == 1 ? kDowns : kGates].rows();
    const int index = product == 1 ? kDowns : block.columns.first < rows ? kGates : kUps;
    const ops::GgmlMatrix& stack = stacks_[index];
    const int64_t first = block.columns.first % rows;
    if (stack.format == nullptr) {
      return of_floats_->multiply(left_of(index, left), Right(stack.values, expert),
                                  {block.rows, {first, block.columns.count}}, scratch);
    }
    return of_blocks_->multiply(left_of(index, left), stack, {block.rows, {expert * rows + first, block.columns.count}},
                                scratch);
  }

 private:
  static constexpr int kGates = 0;
  static constexpr int kUps = 1;
  static constexpr int kDowns = 2;

  int64_t bytes_for(int index, int64_t rows) const {
    const int64_t depth = stacks_[index].depth();
    return stacks_[index].format != nullptr ? Int8Slice::left_bytes(rows, depth)
                                            : round_up(of_floats_->left_bytes(rows, depth), kCacheLineBytes);
  }

  Left left_of(int index, const Left& left) const {
    return {left.data + (index == kUps && !shares_input_ ? bytes_for(kGates, left.rows) : 0), left.rows, left.depth};
  }

  void set_row_for(int index, const Left& left, int64_t row, const void* values) const {
    if (stacks_[index].format == nullptr) return of_floats_->set_row(left_of(index, left), row, values, 1);
    of_blocks_->set_row(left_of(index, left), row, values, dtype_);
  }

  std::array<ops::GgmlMatrix, 3> stacks_;
  DType dtype_;
  const GgmlMultiplier* of_blocks_;
  const Multiplier* of_floats_;
  bool shares_input_;
};

template <int kIndex>
struct Experts : Kernel<ops::GgmlExperts> {
  static constexpr std::string_view kName = {};
  static const Packing* packing() { return &ggml_packing(); }

  explicit Experts(const Op& args) {
    workspace_bytes = experts_workspace_bytes(args.outline(), BlockProducts(args, ggml_multiplier<kIndex>()));
  }

  static void run(const Op& args, const Launch& launch) {
    run_experts(args.outline(), BlockProducts(args, ggml_multiplier<kIndex>()), Unit::kVector, launch.workspace);
  }
};

/// The kernels are named after their instructions, which are known only at run time.
template <int kIndex>
void add_products(Registry& registry) {
  for (Provider provider : {native_provider<MulMat<kIndex>>(kDevice), native_provider<Experts<kIndex>>(kDevice)}) {
    provider.kernel = ggml_multiplier<kIndex>().name();
    registry.add(std::move(provider));
  }
}

}  // namespace

void add_ggml(Registry& registry) {
  registry.add_native<GetRows>(kDevice);
  add_products<0>(registry);
  if (ggml_multipliers().size() > 1) add_products<1>(registry);
  if (ggml_multipliers().size() > 2) add_products<2>(registry);
}

}  // namespace tenon::cpu
