#include "ops/fused/ggml_projection.h"
#include "ops/ggml_experts.h"
#include "providers/cuda/nvidia/ggml_product.cuh"

// The providers of the GGUF operators on tensor cores, which describe each product for the kernels of ggml_few_rows.cu
// or ggml_tiled.cu. All give a row the same bits.
namespace tenon::cuda {
namespace {

Refusal refusal_for_blocks(const ops::GgmlMatrix& matrix) {
  if (matrix.format == nullptr) return "is for blocks, and not for plain weights";
  if (matrix.values.numel() == 0) return "needs weights";
  if (matrix.rows() > 64 * kMaxGridHeight || matrix.depth() > (1 << 24)) return "has too large a weight";
  return {};
}

/// A model's weights are packed as it loads. Any others are packed into the workspace by each call.
class PackedWeights {
 public:
  static int64_t workspace_bytes(const Tensor& blocks) {
    return blocks.packing != nullptr ? 0 : round_up(ggml_brick_packing().bytes(blocks), Buffer::kAlignment);
  }

  explicit PackedWeights(const Launch& launch) : rest_(launch) {}

  const uint8_t* of(const Tensor& blocks) {
    if (blocks.packing != nullptr) return blocks.data<uint8_t>();
    std::byte* const target = rest_.workspace;
    pack_bricks(target, blocks, rest_);
    rest_.workspace += workspace_bytes(blocks);
    return reinterpret_cast<const uint8_t*>(target);
  }

  /// With the workspace that is left.
  const Launch& rest() const { return rest_; }

 private:
  Launch rest_;
};

/// Without its weights, its input and its output.
BlockProduct product_with(const ops::GgmlMatrix& matrix, DType dtype, int64_t rows) {
  // About as many warps as a large GPU runs at once. It must not depend on the number of rows.
  constexpr int kWantedTasks = 2048;
  BlockProduct p;
  while (kBlockFormats[p.format].id != matrix.format->id) ++p.format;
  p.loads_early = matrix.values.immutable && matrix.values.packing != nullptr;
  p.brick_bytes = BrickLayout(*matrix.format).bytes();
  p.columns = static_cast<int>(matrix.rows());
  p.depth = static_cast<int>(matrix.depth());
  p.slices = ceil_div(p.depth, kSliceDepth);
  p.split_slices = ceil_div(p.slices, std::clamp(kWantedTasks / p.tiles(), 1, kMostSplits));
  p.splits = ceil_div(p.slices, p.split_slices);
  p.dtype = dtype;
  p.rows = static_cast<int>(rows);
  return p;
}

BlockProduct product_of(const ops::GgmlMulMatA8& args) {
  BlockProduct p = product_with(args.matrix(), args.X.dtype, args.X.shape[0]);
  p.input = FloatRows(args.X);
  p.out = FloatRows(args.out);
  p.bias = args.bias.data();
  return p;
}

BlockProduct product_of(const ops::GgmlProjection& args) {
  BlockProduct p = product_of(args.product());
  if (args.residual) {
    p.norm = {true, FloatRows(args.residual), args.norm_weight.data(), static_cast<float>(args.epsilon),
              args.gemma_norm};
  }
  if (args.gated) {
    p.is_gated = true;
    p.columns /= 2;
    p.activation = activation_named(args.activation);
  }
  return p;
}

template <class Op>
BlockProduct product_of(const Op& args, PackedWeights& weights) {
  BlockProduct p = product_of(args);
  p.weights = weights.of(args.W);
  if (p.is_gated) p.ups = p.weights + int64_t{p.columns / kBrickRows} * p.slices * p.brick_bytes;
  return p;
}

Refusal refusal_for(const ops::GgmlMulMatA8& args) { return refusal_for_blocks(args.matrix()); }

Refusal refusal_for(const ops::GgmlProjection& args) {
  // A norm's last bit can move an activation by a whole step of int8, which is more than float32's tolerance.
  if (args.residual && args.out.dtype == DType::kFloat32) return "fuses a norm only in float16 and bfloat16";
  if (args.residual && !have_wide_rows(args.input, args.residual, args.norm_weight)) {
    return "needs rows aligned to 16 bytes";
  }
  if (args.gated && args.out.shape[1] % kBrickRows != 0) return "needs gates that are a multiple of 8";
  return refusal_for(args.product());
}

template <class Op>
class FewRows : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = "ggml_few_rows_kernel";
  static const Packing* packing() { return &ggml_brick_packing(); }

  static Refusal supports(const Op& args) {
    if (Refusal refusal = refusal_for(args)) return refusal;
    const BlockProduct product = product_of(args);
    if (product.rows == 0) return "needs rows";
    return FewRowsProduct::takes(product, product.rows) ? Refusal() : "is for fewer or shorter rows";
  }

  explicit FewRows(const Op& args) { this->workspace_bytes = PackedWeights::workspace_bytes(args.W); }

  void run(const Op& args, const Launch& launch) const {
    PackedWeights weights(launch);
    kernel_.run(product_of(args, weights), launch);
  }

 private:
  FewRowsProduct kernel_;
};

template <class Op>
class Tiled : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = "ggml_round_rows_kernel+ggml_tiled_kernel";
  static const Packing* packing() { return &ggml_brick_packing(); }

  static Refusal supports(const Op& args) { return refusal_for(args); }

  explicit Tiled(const Op& args) : kernels_(product_of(args), TiledProduct::tile_rows_for(product_of(args))) {
    this->workspace_bytes = PackedWeights::workspace_bytes(args.W) + kernels_.workspace_bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    PackedWeights weights(launch);
    const BlockProduct product = product_of(args, weights);
    kernels_.round_input(product, weights.rest());
    kernels_.multiply(product, weights.rest());
  }

 private:
  TiledProduct kernels_;
};

/// The products of a mixture of experts, within the steps of fused_experts.
class ExpertProducts {
 public:
  static constexpr int kGates = 0;
  static constexpr int kUps = 1;
  static constexpr int kDowns = 2;

  static Refusal refusal_for(const ops::GgmlExperts& args) {
    for (const ops::GgmlMatrix& stack : {args.gates(), args.ups(), args.downs()}) {
      if (Refusal refusal = refusal_for_blocks(stack)) return refusal;
      if (stack.rows() % kBrickRows != 0) return "needs experts whose rows are a multiple of 8";
    }
    return {};
  }

  ExpertProducts(const ops::GgmlExperts& args, int tile_rows)
      : args_(args),
        outline_(args.outline()),
        tile_rows_(tile_rows),
        products_{product_with(args.gates(), args.out.dtype, args.topk_ids.numel()),
                  product_with(args.ups(), args.out.dtype, args.topk_ids.numel()),
                  product_with(args.downs(), args.out.dtype, args.topk_ids.numel())} {
    // A tile has one format. If the ups have another, a second kernel multiplies them into the gates.
    products_[kGates].is_gated = args.gate_type == args.up_type;
    products_[kUps].out_holds_gates = true;
    for (BlockProduct& product : products_) {
      product.activation = activation_named(args.activation);
      product.num_expert_tiles = router_of(outline_, tile_rows).num_tiles();
      product.loads_early = false;  // Which weights to read is not known before the wait.
    }
  }

  /// Without their weights, inputs and outputs.
  const std::array<BlockProduct, 3>& all() const { return products_; }
  int64_t workspace_bytes() const {
    return steps_bytes() + PackedWeights::workspace_bytes(args_.gate) + PackedWeights::workspace_bytes(args_.up) +
           PackedWeights::workspace_bytes(args_.down);
  }

  /// `multiply` takes the index of a product, the product, and a Launch with the workspace beyond workspace_bytes.
  template <class Multiply>
  void run(const Launch& launch, const Multiply& multiply) {
    if (args_.topk_ids.shape[0] == 0) return;
    PackedWeights weights({launch.stream, launch.workspace + steps_bytes()});
    products_[kGates].weights = weights.of(args_.gate);
    products_[kGates].ups = products_[kUps].weights = weights.of(args_.up);
    products_[kDowns].weights = weights.of(args_.down);
    visit_float_type(args_.out.dtype, [&](auto element) {
      ExpertSteps(outline_, tile_rows_).run<decltype(element)>(launch, [&](const auto& step) {
        const auto start = [&](int index) { multiply(index, routed(products_[index], step), weights.rest()); };
        if (step.kParts == 1) return start(kDowns);
        start(kGates);
        if (!products_[kGates].is_gated) start(kUps);
      });
    });
  }

 private:
  int64_t steps_bytes() const {
    return round_up(ExpertSteps(outline_, tile_rows_).workspace_bytes(), Buffer::kAlignment);
  }

  template <class T, int kParts>
  BlockProduct routed(BlockProduct p, const ExpertProduct<T, kParts>& step) const {
    const auto rows_at = [&](const T* data, int64_t width, int64_t stride) {
      const Dims shape = {outline_.topk_ids.numel(), width};
      Tensor rows = Tensor::contiguous(*outline_.out.device, const_cast<T*>(data), p.dtype, shape);
      rows.strides[0] = stride;
      return FloatRows(rows);
    };
    p.input = rows_at(step.input, step.depth, step.input_stride);
    p.out = rows_at(step.out, step.columns, step.columns);
    p.expert_tiles = step.tiles;
    p.sorted_choices = step.sorted_choices;
    p.choices_per_input = step.choices_per_input;
    p.choice_scales = step.scales;
    p.scaled = step.scaled;
    return p;
  }

  const ops::GgmlExperts& args_;
  ops::FusedExperts outline_;
  int tile_rows_;
  std::array<BlockProduct, 3> products_;
};

class FewExperts : public Kernel<ops::GgmlExperts> {
 public:
  static constexpr std::string_view kName = "ggml_few_rows_kernel";
  static const Packing* packing() { return &ggml_brick_packing(); }

  static Refusal supports(const Op& args) {
    constexpr int kMostChoices = 16;
    if (Refusal refusal = ExpertProducts::refusal_for(args)) return refusal;
    if (args.topk_ids.numel() == 0) return "needs rows";
    if (args.topk_ids.numel() > kMostChoices) return text("is for at most {} (token, expert) pairs", kMostChoices);
    const ExpertProducts products(args, kTileRows);
    for (const BlockProduct& product : products.all()) {
      if (!FewRowsProduct::takes(product, kTileRows)) return "is for shorter rows";
    }
    return {};
  }

  explicit FewExperts(const Op& args) { workspace_bytes = ExpertProducts(args, kTileRows).workspace_bytes(); }

  void run(const Op& args, const Launch& launch) const {
    ExpertProducts(args, kTileRows).run(launch, [&](int /*index*/, const BlockProduct& product, const Launch& own) {
      kernel_.run(product, own);
    });
  }

 private:
  static constexpr int kTileRows = 2;  ///< Two tokens that share an expert read its weights once.

  FewRowsProduct kernel_;
};

class TiledExperts : public Kernel<ops::GgmlExperts> {
 public:
  static constexpr std::string_view kName = "ggml_round_rows_kernel+ggml_tiled_kernel";
  static const Packing* packing() { return &ggml_brick_packing(); }

  static Refusal supports(const Op& args) { return ExpertProducts::refusal_for(args); }

  explicit TiledExperts(const Op& args) : tile_rows_(tile_rows_for(args)) {
    const ExpertProducts products(args, tile_rows_);
    for (const BlockProduct& product : products.all()) {
      const int64_t bytes = kernels_.emplace_back(product, tile_rows_).workspace_bytes();
      workspace_bytes = std::max(workspace_bytes, products.workspace_bytes() + bytes);
    }
  }

  void run(const Op& args, const Launch& launch) const {
    ExpertProducts(args, tile_rows_).run(launch, [&](int index, const BlockProduct& product, const Launch& own) {
      if (index != ExpertProducts::kUps) kernels_[index].round_input(product, own);
      kernels_[index].multiply(product, own);
    });
  }

 private:
  static int tile_rows_for(const Op& args) {
    const ExpertProducts products(args, /*tile_rows=*/1);
    const int64_t average_rows = args.topk_ids.numel() / args.gate.shape[0];
    int rows = INT_MAX;
    for (const BlockProduct& product : products.all()) {
      rows = std::min(rows, TiledProduct::tile_rows_for_experts(product, average_rows));
    }
    return rows;
  }

  int tile_rows_;
  std::vector<TiledProduct> kernels_;
};

}  // namespace

void add_ggml_mma(Registry& registry) {
  registry.add_native<FewRows<ops::GgmlMulMatA8>, Tiled<ops::GgmlMulMatA8>, FewRows<ops::GgmlProjection>,
                      Tiled<ops::GgmlProjection>, FewExperts, TiledExperts>(kDevice);
}

}  // namespace tenon::cuda
