#include "ops/fused/fp8_block_mlp.h"
#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/quantized_float8_results.cuh"
#include "providers/cuda/nvidia/quantized_providers.cuh"

// Float8 times float8 for many tokens on Hopper. The blocks are persistent, and have tokens as M. A tile is 128 tokens
// by one or two panels, which are the tiles of weights of quantized_tile.cuh. Two warpgroups take 64 tokens each, and
// write their totals straight from registers. The third has a warp each for TMA, for the weights' scales, and for the
// operands of the epilogue, so that the multiplying warps read only shared memory.
//
// In a cluster, two blocks take neighbouring tiles of tokens, and each multicasts half of their weights.
namespace tenon::cuda::quantized {
namespace {

using T = GPU_BFLOAT16;

constexpr int kThreads = kMultipliers + kWarpgroupSize;
constexpr int kRecordBytes = kFloat8Layout.record_bytes();

/// The staged input of a next product, which a wide, gated tile may write in place of its output.
struct NextInput {
  std::byte* records = nullptr;
  ops::Fp8Scaling scaling = {};
};

struct Params {
  TensorMap weights;
  Product product;
  float4* earlier_spans;
  NextInput next;
};

template <int kPanels>
struct Shared {
  static constexpr int kStages = kPanels == 1 ? 6 : 4;

  struct alignas(kTileAlignment) Stage {
    std::byte weights[2 * kPanels][kHalfRows * kSwizzleBytes];
    std::byte input[kValuesBytes];
    float token_scales[kWideTokens];
    float2 weight_scales[kPanels];  ///< Of each half of a panel.
  };

  Stage stages[kStages];
  EpilogueOperands<kPanels> epilogue;
  Ring<kStages> ring;
  Ring<1> epilogue_ring;
};

template <int kPanels, int kBlocks>
class Block {
 public:
  __device__ explicit Block(const Params& params) : params_(params), p_(params.product) {
    if (threadIdx.x == 0) {
      shared_.ring.init(1 + kPanels, kMultipliers + (kBlocks > 1 ? kBlocks * kMultiplierWarps : 0));
      shared_.epilogue_ring.init(kWarpSize, kMultipliers);
      prefetch_map(params.weights);
    }
    kBlocks > 1 ? sync_cluster() : __syncthreads();
  }

  /// For one thread.
  __device__ void load_operands() const {
    unsigned turn = 0;
    for_each_task([&](const Task& task) {
      for (int step = 0; step < p_.steps; ++step, ++turn) {
        Barrier& full = shared_.ring.await_empty(turn);
        Stage& stage = stage_at(turn);
        full.arrive_expecting(sizeof stage.weights + kRecordBytes);
        load_bytes(stage.input, p_.record(task, step, kRecordBytes), kRecordBytes, full);
#pragma unroll
        for (int i = 0; i < 2 * kPanels; i += kBlocks) {
          const int half = i + rank();
          const int row =
              (task.weight_tile + half / 2) * p_.tile_columns() + half % 2 * (p_.gated ? p_.columns : kHalfRows);
          if constexpr (kBlocks > 1) {
            load_box_for_cluster<kBlocks>(stage.weights[half], params_.weights, {step * kStepDepth, row}, full);
          } else {
            load_box(stage.weights[half], params_.weights, {step * kStepDepth, row, task.tile.expert}, full);
          }
        }
      }
    });
  }

  /// For a warp, of which a quad takes each panel.
  __device__ void load_scales() const {
    const int panel = lane_index() / 4;
    unsigned turn = 0;
    for_each_task([&](const Task& task) {
      GroupScales<T, Format::kFloat8> scales(p_, in_panel(task, panel % kPanels), {0, kHalfRows}, kStepDepth);
      for (int step = 0; step < p_.steps; ++step, ++turn) {
        const RowScales of_halves = scales.next();
        Barrier& full = shared_.ring.await_empty(turn);
        __syncwarp();
        if (lane_index() % 4 == 0 && panel < kPanels) {
          stage_at(turn).weight_scales[panel] = {of_halves.scales[0], of_halves.scales[1]};
          full.arrive();
        }
      }
    });
  }

  /// For a warp.
  __device__ void load_epilogues() const {
    unsigned done = 0;
    for_each_task([&](const Task& task) {
      Barrier& full = shared_.epilogue_ring.await_empty(done++);
      for (int i = lane_index(); i < kPanels * kTileRows; i += kWarpSize) {
        const int row = p_.weight_row(in_panel(task, i / kTileRows), i % kTileRows);
        shared_.epilogue.scales_and_biases[i / kTileRows][i % kTileRows] = {
            p_.scales_totals ? p_.scale_of_row(task.tile.expert, row) : 1, p_.bias != nullptr ? p_.bias_of<T>(row) : 0};
      }
      for (int token = lane_index(); token < kWideTokens; token += kWarpSize) {
        const int row = token < task.tile.rows ? p_.tiles.row_of(task.tile, token) : -1;
        shared_.epilogue.rows[token] = row;
        shared_.epilogue.row_scales[token] = row >= 0 && p_.row_scales.data != nullptr ? p_.row_scales[row] : 1;
      }
      full.arrive();
    });
  }

  __device__ void multiply(int warp) const {
    unsigned turn = 0;
    unsigned done = 0;
    for_each_task([&](const Task& task) {
      float totals[kPanels][kSums];
      float earlier[kSums] = {};
      for (int first = 0;; first += p_.spans.steps) {
#pragma unroll
        for (int i = 0; i < kPanels * kSums; ++i) totals[i / kSums][i % kSums] = 0;
        const int steps = min(p_.spans.steps, p_.steps - first);
        multiply_span(totals, turn, steps, warp);
        turn += steps;
        const bool is_last = first + steps == p_.steps;
        if constexpr (kPanels == 1) {
#pragma unroll
          for (int i = 0; i < kSums; ++i) totals[0][i] = earlier[i] += totals[0][i];
        } else {
          join_earlier_spans(totals, first, is_last);
        }
        if (is_last) break;
      }
      shared_.epilogue_ring.await_full(done);
      const bool is_plain = p_.bias == nullptr && !p_.scales_totals && p_.row_scales.data == nullptr &&
                            p_.activation == Activation::kSilu;
      is_plain ? finish<true>(totals, task, warp) : finish<false>(totals, task, warp);
      shared_.epilogue_ring.release_alone(done++);
    });
  }

 private:
  using Stage = typename Shared<kPanels>::Stage;

  /// Through the workspace, since a wide tile has no registers for them.
  __device__ void join_earlier_spans(float (&totals)[kPanels][kSums], int first, bool is_last) const {
    float4* kept = params_.earlier_spans + blockIdx.x * (kPanels * kSums / 4 * kMultipliers) + threadIdx.x;
    if (first > 0) {
#pragma unroll
      for (int i = 0; i < kPanels * kSums; i += 4) {
        const float4 four = __ldcg(kept + i / 4 * kMultipliers);
        float* own = &totals[i / kSums][i % kSums];
        own[0] += four.x, own[1] += four.y, own[2] += four.z, own[3] += four.w;
      }
    }
    if (!is_last) {
#pragma unroll
      for (int i = 0; i < kPanels * kSums; i += 4) {
        const float* own = &totals[i / kSums][i % kSums];
        __stcg(kept + i / 4 * kMultipliers, float4{own[0], own[1], own[2], own[3]});
      }
    }
  }

  __device__ static int rank() { return static_cast<int>(blockIdx.x % kBlocks); }
  __device__ static int first_token(int warp) { return 16 * warp + lane_index() / 4; }
  __device__ Stage& stage_at(unsigned turn) const { return shared_.stages[turn % Shared<kPanels>::kStages]; }

  __device__ static Task in_panel(Task task, int panel) {
    task.weight_tile += panel;
    return task;
  }

  /// In a cluster, a block with no tokens still loads its half of the weights, and multiplies the other's tokens.
  template <class Visit>
  __device__ void for_each_task(const Visit& visit) const {
    const int down = ceil_div(p_.tiles.count, kBlocks);
    const int across = ceil_div(p_.weight_tiles, kPanels);
    for (auto index = static_cast<int>(blockIdx.x / kBlocks); index < down * across;
         index += static_cast<int>(gridDim.x / kBlocks)) {
      const TilePlace place = place_in_bands(index, down, across);
      const int token_tile = place.down * kBlocks + rank();
      const Task task{p_.tiles[token_tile], min(token_tile, p_.tiles.count - 1), place.across * kPanels, 0, p_.steps};
      if (kBlocks > 1 || task.tile.rows > 0) visit(task);
    }
  }

  __device__ static void add_scaled(float (&totals)[kSums], const float (&sums)[kSums], float2 of_halves,
                                    const float (&of_tokens)[2]) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      totals[i] = fmaf(sums[i], (i < kSums / 2 ? of_halves.x : of_halves.y) * of_tokens[i / 2 % 2], totals[i]);
    }
  }

  /// Each thread has read scales by itself. The weights are the cluster's, and only wgmma reads them.
  __device__ void release(unsigned turn) const {
    shared_.ring.release_alone(turn);
    if constexpr (kBlocks > 1) shared_.ring.template release<kBlocks>(turn);
  }

  /// A warpgroup's wgmmas and its scaling alternate, so all else is done while its wgmmas run.
  __device__ void multiply_span(float (&totals)[kPanels][kSums], unsigned turn, int steps, int warp) const {
    const int input_offset = sizeof(Stage::weights) + warp / kWarpgroupWarps * kHalfRows * kSwizzleBytes;
    shared_.ring.await_full(turn);
    SharedTile start(&stage_at(turn));
#pragma unroll 1
    for (const unsigned end = turn + steps; turn != end; ++turn) {
      const Stage& stage = stage_at(turn);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        float sums[kSums];
        begin_products();
#pragma unroll
        for (int k = 0; k < kStepDepth; k += 32) {
          wgmma_float8<kTileRows>(sums, start + input_offset + k, start + panel * kTileRows * kSwizzleBytes + k, k > 0);
        }
        commit_products();
        const float of_tokens[2] = {stage.token_scales[first_token(warp)], stage.token_scales[first_token(warp) + 8]};
        const float2 of_halves = stage.weight_scales[panel];
        if (panel + 1 == kPanels) {
          start = SharedTile(&stage_at(turn + 1));
          if (turn + 1 != end) shared_.ring.await_full(turn + 1);
        }
        await_products<0>();
        settle(sums);
        if (panel + 1 == kPanels) release(turn);
        add_scaled(totals[panel], sums, of_halves, of_tokens);
      }
    }
  }

  template <bool kIsPlain>
  __device__ void finish(const float (&totals)[kPanels][kSums], const Task& task, int warp) const {
    if (!p_.gated)
      return Float8Results<kPanels, false, kIsPlain>(p_, shared_.epilogue, totals, first_token(warp)).write(task);
    const Float8Results<kPanels, true, kIsPlain> results(p_, shared_.epilogue, totals, first_token(warp));
    if constexpr (kPanels == 2) {
      const int64_t record = int64_t{task.token_tile} * (p_.weight_tiles / kPanels) + task.weight_tile / kPanels;
      const NextInput& next = params_.next;
      if (next.records != nullptr) return results.stage(next.records + record * kRecordBytes, next.scaling);
    }
    results.write(task);
  }

  const Params& params_;
  const Product& p_;
  Shared<kPanels>& shared_ = shared_storage<Shared<kPanels>>();
};

template <int kPanels, int kBlocks>
__global__ void __launch_bounds__(kThreads, 1) float8_tiles_kernel(const __grid_constant__ Params params) {
  if constexpr (kHasWgmma) {
    const Block<kPanels, kBlocks> block(params);
    await_earlier_kernels();
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp < kMultiplierWarps) {
      claim_registers<kConsumerRegisters>();
      block.multiply(warp);
      if (kBlocks > 1) sync_cluster();  // The other block may still signal this one's barriers.
    } else {
      release_registers<kProducerRegisters>();
      if (warp == kMultiplierWarps && is_elected()) block.load_operands();
      if (warp == kMultiplierWarps + 1) block.load_scales();
      if (warp == kMultiplierWarps + 2) block.load_epilogues();
      __syncwarp();
      if (kBlocks > 1) sync_cluster();
    }
  }
}

class Float8Tiles {
 public:
  static constexpr std::string_view kName = "stage_input_kernel+float8_tiles_kernel";

  static Refusal refusal(const ProductCall& call) {
    if (!call.has_float8_input()) return "is for float8 times float8";
    if (Refusal refused = refusal_for_wgmma(call)) return refused;
    if (!have_wide_rows(call.out)) return "needs output rows aligned to 16 bytes";
    return refusal_for_persistence(call);
  }

  static int tile_tokens(int /*tokens*/) { return kWideTokens; }

  /// The time that wide tiles add, in steps of a narrow one. One takes about 12% less for its work, unless it must
  /// often put away the totals of a span.
  static double cost_of_width(const ProductCall& call, const TokenTiles& tiles) {
    constexpr int kLeastWideSpanSteps = 20;
    const Spans spans = spans_for(call);
    if (spans.count > 1 && spans.steps < kLeastWideSpanSteps) return INFINITY;
    const auto waves = [&](int panels) { return ceil_div(blocks_wanted(call, tiles, panels), most_blocks(tiles)); };
    return (0.88 * 2 * waves(2) - waves(1)) * call.steps();
  }

  Float8Tiles(const ProductCall& call, const TokenTiles& tiles)
      : Float8Tiles(call, tiles, /*is_wide=*/cost_of_width(call, tiles) < 0) {}

  Float8Tiles(const ProductCall& call, const TokenTiles& tiles, bool is_wide)
      : staged_bytes_(int64_t{tiles.count} * call.steps() * kRecordBytes), cluster_blocks_(cluster_blocks(tiles)) {
    const int blocks = std::min(blocks_wanted(call, tiles, is_wide ? 2 : 1), most_blocks(tiles));
    kernel_ = is_wide ? kernel_for<2>() : kernel_for<1>();
    grid_ = {static_cast<unsigned>(blocks), kThreads, is_wide ? sizeof(Shared<2>) : sizeof(Shared<1>)};
    reserve_shared_memory(kernel_, grid_.shared_bytes);
    if (is_wide && spans_for(call).count > 1) spans_bytes_ = int64_t{blocks} * 2 * kSums * kMultipliers * sizeof(float);
  }

  int64_t workspace_bytes() const { return staged_bytes_ + spans_bytes_; }

  void run(const ProductCall& call, const TokenTiles& tiles, std::byte* workspace, const Launch& launch,
           const NextInput& next = {}) const {
    stage_input(call, tiles, kFloat8Layout, workspace, launch);
    multiply(call, tiles, workspace, launch, next);
  }

  /// The workspace must start with the staged input.
  void multiply(const ProductCall& call, const TokenTiles& tiles, std::byte* workspace, const Launch& launch,
                const NextInput& next = {}) const {
    Params params{weight_map(call.matrix.values), Product(call, tiles, workspace, /*splits=*/false),
                  reinterpret_cast<float4*>(workspace + staged_bytes_), next};
    params.product.scales_totals = call.matrix.groups() == 1;
    launch_clusters(kernel_, grid_, cluster_blocks_, launch, params);
  }

 private:
  /// A last tile with no partner wastes its cluster's other block.
  static int cluster_blocks(const TokenTiles& tiles) {
    constexpr int kLeastOddTiles = 33;
    return !tiles.is_routed && (tiles.count % 2 == 0 || tiles.count >= kLeastOddTiles) ? 2 : 1;
  }

  static int most_blocks(const TokenTiles& tiles) {
    return traits().multiprocessors / cluster_blocks(tiles) * cluster_blocks(tiles);
  }

  static int blocks_wanted(const ProductCall& call, const TokenTiles& tiles, int panels) {
    return round_up(tiles.count, cluster_blocks(tiles)) * ceil_div(weight_tiles_for(call), panels);
  }

  template <int kPanels>
  void (*kernel_for() const)(Params) {
    return cluster_blocks_ > 1 ? float8_tiles_kernel<kPanels, 2> : float8_tiles_kernel<kPanels, 1>;
  }

  TensorMap weight_map(const Tensor& weights) const {
    const MapAxis depth{weights.shape[-1], 1, kStepDepth};
    const MapAxis rows{weights.shape[-2], weights.strides[-2], kHalfRows};
    const MapAxis experts{weights.rank() == 3 ? weights.shape[0] : 1, weights.strides[0], 1};
    return cluster_blocks_ > 1 ? swizzled_map(weights.data(), DType::kUInt8, {depth, rows}, Fetch::kTwoLines)
                               : swizzled_map(weights.data(), DType::kUInt8, {depth, rows, experts}, Fetch::kTwoLines);
  }

  int64_t staged_bytes_;
  int64_t spans_bytes_ = 0;
  int cluster_blocks_;
  void (*kernel_)(Params) = nullptr;
  Grid grid_{};
};

/// The first product quantises its results as it writes them, so the second needs no staging kernel.
class Float8TilesMlp : public Kernel<ops::Fp8BlockMlp> {
 public:
  static constexpr std::string_view kName = Float8Tiles::kName;

  static Refusal supports(const Op& args) {
    constexpr int kStagingSteps = 10;  // A staging kernel takes at least as long.
    const auto [first, second] = calls_of(args);
    if (Refusal refused = Float8Tiles::refusal(first)) return refused;
    if (Refusal refused = Float8Tiles::refusal(second)) return refused;
    if (second.matrix.depth() != second.matrix.groups() * kStepDepth) return text("needs groups of {}", kStepDepth);
    const bool is_quicker = Float8Tiles::cost_of_width(first, tiles_of(args)) < kStagingSteps;
    return is_quicker ? Refusal() : "needs wide tiles, which would leave more of the GPU idle";
  }

  explicit Float8TilesMlp(const Op& args)
      : tiles_(tiles_of(args)),
        first_(calls_of(args).first, tiles_, /*is_wide=*/true),
        second_(calls_of(args).second, tiles_),
        second_offset_(round_up(first_.workspace_bytes(), kTileAlignment)) {
    workspace_bytes = second_offset_ + second_.workspace_bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    auto [first, second] = calls_of(args);
    first.norm.writes_input = args.out.data() != args.input.data();
    std::byte* between = launch.workspace + second_offset_;
    first_.run(first, tiles_, launch.workspace, launch, {between, *second.scaling});
    second_.multiply(second, tiles_, between, launch);
  }

 private:
  /// The activations between them have no memory.
  static std::pair<ProductCall, ProductCall> calls_of(const Op& args) {
    const Tensor activations = Tensor::contiguous(*args.out.device, nullptr, args.out.dtype, args.activations_shape());
    return {call_of(args.gate_and_up(activations)), call_of(args.down(activations))};
  }

  static TokenTiles tiles_of(const Op& args) { return dense_tiles<Float8Tiles>(static_cast<int>(args.out.shape[0])); }

  TokenTiles tiles_;
  Float8Tiles first_;
  Float8Tiles second_;
  int64_t second_offset_;
};

}  // namespace
}  // namespace tenon::cuda::quantized

namespace tenon::cuda {

void add_quantized_float8_tiles(Registry& registry) {
  using namespace quantized;
  registry.add_native<DenseProduct<ops::QuantizedProjection, Float8Tiles>, DenseProduct<ops::ScaledLinear, Float8Tiles>,
                      ExpertProducts<Float8Tiles>, Float8TilesMlp>(kDevice);
}

}  // namespace tenon::cuda
