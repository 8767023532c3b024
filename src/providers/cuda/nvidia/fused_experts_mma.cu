#include "providers/cuda/nvidia/experts_choose.cuh"
#include "providers/cuda/nvidia/hopper.cuh"

// Grouped GEMM for fused_experts on mma.sync. A block takes one tile of an expert's tokens and a range of its output
// columns, and gathers both through a three-stage cp.async pipeline. Every tiling adds each 16 elements of K in order
// to one accumulator, as experts_wgmma_kernel does, so all give the same bits.
namespace tenon::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 3;
constexpr int kChunkDepth = kWideBytes / 2;
constexpr int kPanelChunks = kSwizzleBytes / kWideBytes;

template <int kTileRows, int kBlockWeightRows, int kWarpsDownRows, int kPanelsInStage>
struct Tiling {
  static constexpr int kRows = kTileRows;
  static constexpr int kWeightRows = kBlockWeightRows;
  static constexpr int kWarpsDown = kWarpsDownRows;
  static constexpr int kPanels = kPanelsInStage;
  static constexpr int kStageDepth = kPanels * kPanelChunks * kChunkDepth;
  static constexpr int kRowTiles = kRows / kWarpsDown / 16;
  static constexpr int kWeightTiles = kWeightRows / (kWarps / kWarpsDown) / 8;
  /// 64 elements of K as a swizzled tile: the rows of activations, then those of weights.
  using Panel = std::byte[(kRows + kWeightRows) * kSwizzleBytes];
  static constexpr size_t kSharedBytes = sizeof(Panel) * kPanels * kStages;
};

// With few rows for an expert, many small blocks keep memory busy. With many, a large block reuses what it loads.
using Streaming = Tiling<16, 64, 1, 2>;
using Square = Tiling<128, 128, 2, 1>;
constexpr int kMostStreamedRows = 12;

/// Interleaves gate and up rows in groups of 8, so that a lane's accumulators hold a gate and its up value.
template <int kParts>
struct WeightPlace {
  __device__ WeightPlace(int first_column, int row)
      : part(row / 8 % kParts), column(first_column + row / (8 * kParts) * 8 + row % 8) {}

  int part;
  int column;
};

template <class T, class Tiles>
class StageLoader {
 public:
  template <int kParts>
  __device__ StageLoader(const ExpertProduct<T, kParts>& p, const Tile& tile, int first_column)
      : depth_(p.depth), rows_(tile.rows) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      // Rows and columns past the end repeat the last, and are not written.
      if (pass < kInputPasses) {
        sources_[pass] = p.input_row(p.sorted_choices[tile.first + min(row(pass), tile.rows - 1)]);
      } else {
        const WeightPlace<kParts> place(first_column, row(pass) - Tiles::kRows);
        sources_[pass] = p.weight_row(tile.expert, place.part, min(place.column, p.columns - 1));
      }
    }
  }

  __device__ void load(int stage, typename Tiles::Panel* panels) const {
    const int chunk = static_cast<int>(threadIdx.x) % kChunksInRow;
    const int k = stage * Tiles::kStageDepth + chunk * kChunkDepth;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool exists = k < depth_ && (pass >= kInputPasses || row(pass) < rows_);
      // The swizzle comes last, as in strips::copy_round.
      const uint32_t unswizzled =
          shared_address(panels[chunk / kPanelChunks]) + row(0) * kSwizzleBytes + chunk % kPanelChunks * kWideBytes;
      void* place =
          __cvta_shared_to_generic((unswizzled ^ row(pass) % 8 * kWideBytes) + pass * kRowsInPass * kSwizzleBytes);
      const T* source = sources_[pass] + (exists ? k : 0);
      const bool is_read_once = std::is_same_v<Tiles, Streaming> && pass >= kInputPasses;
      is_read_once ? copy_streaming(place, source, exists) : copy_async(place, source, exists);
    }
    commit_copies();
  }

 private:
  static constexpr int kChunksInRow = Tiles::kPanels * kPanelChunks;
  static constexpr int kRowsInPass = kThreads / kChunksInRow;
  static constexpr int kInputPasses = Tiles::kRows / kRowsInPass;
  static constexpr int kPasses = kInputPasses + Tiles::kWeightRows / kRowsInPass;

  __device__ static int row(int pass) { return pass * kRowsInPass + static_cast<int>(threadIdx.x) / kChunksInRow; }

  const T* sources_[kPasses];
  int depth_;
  int rows_;
};

/// One warp's accumulators. Rows are interleaved among the warps in groups of 16, so that a partly filled tile keeps
/// them equally busy.
template <class T, class Tiles>
class WarpSums {
 public:
  __device__ void multiply(const typename Tiles::Panel& panel, int rows) {
    const int lane = lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kPanelChunks; chunk += 2) {
      uint32_t weights[Tiles::kWeightTiles / 2][4];
#pragma unroll
      for (int n = 0; n < Tiles::kWeightTiles; n += 2) {
        const int row = Tiles::kRows + weight_row(n + lane / 16) + lane % 8;
        load_matrices<false>(weights[n / 2], panel + swizzled(row, chunk + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < Tiles::kRowTiles; ++m) {
        if (first_row(m) >= rows) break;
        uint32_t input[4];
        load_matrices<false>(input, panel + swizzled(first_row(m) + lane % 16, chunk + lane / 16));
#pragma unroll
        for (int n = 0; n < Tiles::kWeightTiles; ++n)
          mma<T>(sums_[m][n], input, weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  template <int kParts>
  __device__ void store(const ExpertProduct<T, kParts>& p, const Tile& tile, int first_column,
                        Activation activation) const {
#pragma unroll
    for (int eighth = 0; eighth < 2 * Tiles::kRowTiles; ++eighth) {
      const int row = first_row(eighth / 2) + eighth % 2 * 8 + group();
      if (row >= tile.rows) break;
      const int choice = p.sorted_choices[tile.first + row];
      const float scale = p.scale_of(choice);
#pragma unroll
      for (int n = 0; n < Tiles::kWeightTiles; n += kParts) {
        const float* first = &sums_[eighth / 2][n][eighth % 2 * 2];
        const float* last = &sums_[eighth / 2][n + kParts - 1][eighth % 2 * 2];
        const int column = WeightPlace<kParts>(first_column, weight_row(n) + 2 * quad_lane()).column;
        if (column >= p.columns) break;
        const auto result = [&](int i) { return p.result(scale, first[i], last[i], activation); };
        *reinterpret_cast<uint32_t*>(p.out + int64_t{choice} * p.columns + column) = pack_pair<T>(result(0), result(1));
      }
    }
  }

 private:
  __device__ static int warp() { return static_cast<int>(threadIdx.x) / kWarpSize; }
  __device__ static int first_row(int m) { return 16 * (m * Tiles::kWarpsDown + warp() % Tiles::kWarpsDown); }
  __device__ static int weight_row(int n) { return 8 * (warp() / Tiles::kWarpsDown * Tiles::kWeightTiles + n); }
  __device__ static int group() { return lane_index() / 4; }
  __device__ static int quad_lane() { return static_cast<int>(threadIdx.x) % 4; }

  float sums_[Tiles::kRowTiles][Tiles::kWeightTiles][4] = {};
};

/// Memory idles while the tokens are routed, and a batch chooses most of the experts. So before they know the choices,
/// the first blocks bring the first experts' weights into L2.
struct Guess {
  static constexpr int kBlockBytes = 128 << 10;

  /// Of the gates and ups. More than a quarter of the cache gains nothing.
  explicit Guess(const ops::FusedExperts& args) : weights(args.w1.data()) {
    const int64_t bytes = std::min<int64_t>(args.w1.bytes(), traits().l2_bytes / 4);
    const bool may_pay =
        traits().has_dependent_launch && args.w1.is_contiguous() && 2 * args.topk_ids.numel() >= args.w1.shape[0];
    blocks = may_pay ? static_cast<unsigned>(bytes / kBlockBytes) : 0;
  }

  __device__ void prefetch() const {
    constexpr int kWarpBytes = kBlockBytes / kWarps;
    const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
    if (block >= blocks || lane_index() != 0) return;
    const std::byte* own = weights + (block * kWarps + threadIdx.x / kWarpSize) * size_t{kWarpBytes};
    prefetch_to_l2(own, kWarpBytes);
  }

  const std::byte* weights;
  unsigned blocks;
};

template <class T, class Tiles, int kParts>
__global__ void __launch_bounds__(kThreads, 2)
    experts_mma_kernel(const __grid_constant__ ExpertProduct<T, kParts> p, Activation activation, Guess guess) {
  const auto slot_of = [](int stage) {
    return &shared_storage<typename Tiles::Panel>() + stage % kStages * Tiles::kPanels;
  };
  if (kParts == 2) guess.prefetch();
  // The first kernel waits before it lets the second start, so there only the activations need a wait.
  if (kParts == 2) await_earlier_kernels_alone();
  // A tile's blocks are neighbours, and so are an expert's tiles, so the L2 cache holds what they share.
  const Tile tile = p.tiles[blockIdx.y];
  if (tile.rows == 0) return await_earlier_kernels();
  const int first_column = static_cast<int>(blockIdx.x) * Tiles::kWeightRows / kParts;

  const StageLoader<T, Tiles> loader(p, tile, first_column);
  if (kParts == 1) await_earlier_kernels();
  for (int stage = 0; stage < kStages - 1; ++stage) loader.load(stage, slot_of(stage));
  WarpSums<T, Tiles> sums;
  for (int stage = 0; stage * Tiles::kStageDepth < p.depth; ++stage) {
    await_copy_groups<kStages - 2>();
    __syncthreads();  // This stage has arrived, and every warp is done with the one before it.
    loader.load(stage + kStages - 1, slot_of(stage + kStages - 1));
#pragma unroll
    for (int panel = 0; panel < Tiles::kPanels; ++panel) sums.multiply(slot_of(stage)[panel], tile.rows);
  }
  await_copies();
  sums.store(p, tile, first_column, activation);
}

template <class T, class Tiles>
void reserve_for_products() {
  reserve_shared_memory(experts_mma_kernel<T, Tiles, 1>, Tiles::kSharedBytes);
  reserve_shared_memory(experts_mma_kernel<T, Tiles, 2>, Tiles::kSharedBytes);
}

template <class Tiles, class T, int kParts>
void multiply(const ExpertProduct<T, kParts>& product, const ops::FusedExperts& args, const Launch& launch) {
  const dim3 blocks(ceil_div(product.columns * kParts, Tiles::kWeightRows), product.num_tiles);
  launch_kernel(experts_mma_kernel<T, Tiles, kParts>, {blocks, kThreads, Tiles::kSharedBytes}, launch, product,
                activation_named(args.activation), Guess(args));
}

bool has_few_rows(const ops::FusedExperts& args) {
  return args.topk_ids.numel() <= kMostStreamedRows * args.w1.shape[0];
}

struct MmaExperts : Kernel<ops::FusedExperts> {
  static constexpr std::string_view kName = "experts_mma_kernel";

  static Refusal supports(const Op& args) {
    if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (args.w1.numel() == 0) return "needs weights";
    const int64_t most_tiles = args.topk_ids.numel() / Square::kRows + 2 * args.w1.shape[0];
    if (most_tiles > kMaxGridHeight) return "has too many tokens";
    if (!have_wide_rows(args.hidden_states, args.w1, args.w2)) return "needs rows aligned to 16 bytes";
    Refusal refusal;
    visit_tiling(args, [&](auto element, auto tiles) {
      using Tiles = decltype(tiles);
      refusal = refusal_for_shared_memory(experts_mma_kernel<decltype(element), Tiles, 2>, Tiles::kSharedBytes);
    });
    return refusal;
  }

  explicit MmaExperts(const Op& args) {
    visit_tiling(args, [&](auto element, auto tiles) {
      using T = decltype(element);
      using Tiles = decltype(tiles);
      workspace_bytes = ExpertSteps(args, Tiles::kRows).workspace_bytes();
      reserve_for_products<T, Tiles>();
    });
  }

  static void run(const Op& args, const Launch& launch) {
    visit_tiling(args, [&](auto element, auto tiles) {
      using T = decltype(element);
      using Tiles = decltype(tiles);
      ExpertSteps(args, Tiles::kRows).run<T>(launch, [&](auto product) { multiply<Tiles>(product, args, launch); });
    });
  }

  template <class Visitor>
  static void visit_tiling(const Op& args, const Visitor& visitor) {
    visit_half_type(args.out.dtype, [&](auto element) {
      has_few_rows(args) ? visitor(element, Streaming()) : visitor(element, Square());
    });
  }
};

struct RoutedMmaExperts : Kernel<ops::Routed<ops::FusedExperts>> {
  static constexpr std::string_view kName = "experts_choose_kernel+experts_mma_kernel";

  static Refusal supports(const Op& args) {
    if (!has_few_rows(args) || args.topk_ids.numel() > kChooseThreads || args.out.shape[0] > kMostChoosingTokens) {
      return "is for fewer tokens";
    }
    if (Refusal refused = MmaExperts::supports(args)) return refused;
    return FewChoices<__half>::refusal(args, args);
  }

  explicit RoutedMmaExperts(const Op& args) {
    workspace_bytes = ExpertSteps::unsorted(args).workspace_bytes();
    visit_half_type(args.out.dtype, [&](auto element) { reserve_for_products<decltype(element), Streaming>(); });
  }

  /// Unsorted steps have room for a tile of each choice, and leave the sort to us.
  static void run(const Op& args, const Launch& launch) {
    const Router router = router_of(args, Streaming::kRows);
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      ExpertSteps::unsorted(args).run<T>(launch, [&](auto product) {
        if (decltype(product)::kParts == 2) {
          prefer(experts_choose_kernel<T>, Carveout::kAll);
          launch_kernel(experts_choose_kernel<T>, grid_to_choose(router), launch, const_cast<Tile*>(product.tiles),
                        const_cast<int*>(product.sorted_choices), router, FewChoices<T>(args, args));
        }
        product.num_tiles = router.num_tiles();
        multiply<Streaming>(product, args, launch);
      });
    });
  }
};

}  // namespace

void add_fused_experts_mma(Registry& registry) { registry.add_native<MmaExperts, RoutedMmaExperts>(kDevice); }

}  // namespace tenon::cuda
