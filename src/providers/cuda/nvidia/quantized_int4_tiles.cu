#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/gated_pair.cuh"
#include "providers/cuda/nvidia/quantized_providers.cuh"
#include "providers/cuda/nvidia/quantized_wgmma.cuh"

// 4-bit weights for many tokens on Hopper. The blocks are persistent. A tile is 128 tokens by one or two panels, which
// are the tiles of weights of quantized_tile.cuh. Two warpgroups take 64 rows of each panel, and one scales its sums
// and widens its next weights while the other multiplies.
//
// Any further instruction of theirs delays the tensor cores, and their registers are full. So a small kernel first lays
// out the scales as they are needed, and the third warpgroup has a warp for TMA, and three that apply the activation to
// a finished tile and store it during the next.
//
// A long prefill runs at the card's power limit, so reads of L2 cost time. The two blocks of a cluster therefore take
// neighbouring weights and the same tokens, and each multicasts half of those.
namespace tenon::cuda::quantized {
namespace {

constexpr int kClusterBlocks = 2;
constexpr int kThreads = kMultipliers + kWarpgroupSize;
constexpr int kWriters = kWarpgroupSize - kWarpSize;
constexpr int kQuads = kMultipliers / 4;
constexpr StagedLayout kLayout = hopper_layout(Format::kInt4, kWideTokens);
constexpr int kRecordBytes = kLayout.record_bytes();
constexpr int kPanelBytes = weight_tile_bytes(Format::kInt4);
constexpr int kWidePack = WidePack<__half>::kSize;
constexpr int kSums = kWideTokens / 2;                // Of a thread, in a panel.
constexpr int kResultChunks = kTileRows / kWidePack;  // Of a token, in a panel.
constexpr int kStepsOfScalesBlock = 8;

/// As RowScales, for one step of the two rows that a quad of multipliers has in a panel.
struct alignas(kWideBytes) QuadScales {
  float2 scales;
  uint32_t zeros;
};

using PanelScales = QuadScales[kQuads];

struct Params {
  TensorMap weights;
  Product product;
  PanelScales* scales;  ///< For each panel, step after step.
};

/// One of a quad's two rows, as a row of the matrix.
__device__ int row_of_quad(const Product& product, int panel, int quad, int half) {
  return product.weight_row({{}, 0, panel, 0, 0}, quad / 8 * 16 + half * 8 + quad % 8);
}

template <class T>
__global__ void __launch_bounds__(kQuads* kStepsOfScalesBlock)
    stage_scales_kernel(const __grid_constant__ Params params) {
  const Product& p = params.product;
  const auto panel = static_cast<int>(blockIdx.x);
  const auto quad = static_cast<int>(threadIdx.x / kStepsOfScalesBlock);
  const auto step = static_cast<int>(blockIdx.y * kStepsOfScalesBlock + threadIdx.x % kStepsOfScalesBlock);
  const int group = p.group_at(step * kStepDepth);
  if (!p.has_immutable_weights) await_earlier_kernels();
  float scales[2];
  float offsets[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_of_quad(p, panel, quad, half);
    const StoredScale stored = p.stored_scale(0, row, group);
    const auto* zero = reinterpret_cast<const int8_t*>(p.zeros.at(p.zeros.offset(0, row), group));
    offsets[half] = Pairs<T>::template offset<Format::kInt4>(p.zeros.data != nullptr ? *zero : 0);
    scales[half] = Pairs<T>::template of_widened<Format::kInt4>(p.decoded_scale(stored.low, stored.high));
  }
  await_earlier_kernels();
  if (step >= p.steps) return;
  reinterpret_cast<uint4&>(params.scales[int64_t{panel} * p.steps + step][quad]) = {
      __float_as_uint(scales[0]), __float_as_uint(scales[1]), pack_pair<T>(offsets[0], offsets[1]), 0};
}

template <int kPanels>
struct Shared {
  static constexpr int kStages = kPanels == 1 ? 4 : 3;

  struct alignas(kTileAlignment) Stage {
    std::byte input[kRecordBytes];
    std::byte weights[kPanels][kPanelBytes];
    PanelScales of_quads[kPanels];
  };

  /// The swizzle avoids bank conflicts.
  __device__ uint4& result(int panel, int token, int chunk) { return results[panel][token][chunk ^ token % 8]; }

  Stage stages[kStages];
  uint4 results[kPanels][kWideTokens][kResultChunks];
  Barrier filled[kStages];
  Barrier emptied[kStages];
  Ring<1> results_ring;
};

template <class T, int kPanels>
class Block {
 public:
  __device__ explicit Block(const Params& params) : params_(params), p_(params.product) {
    if (threadIdx.x == 0) {
      for (Barrier& filled : shared_.filled) filled.init(1);
      for (Barrier& emptied : shared_.emptied) emptied.init(kClusterBlocks * kMultiplierWarps);
      shared_.results_ring.init(kMultipliers, kWriters);
      prefetch_map(params.weights);
    }
    sync_cluster();
  }

  /// For one thread.
  __device__ void load() const {
    constexpr int kOwnBytes = kRecordBytes / kClusterBlocks;
    unsigned turn = 0;
    for (int done = 0; done < num_tasks_; ++done) {
      const Task task = task_at(done);
#pragma unroll 1
      for (int step = 0; step < p_.steps; ++step, ++turn) {
        shared_.emptied[turn % kStages].wait(static_cast<int>(turn / kStages) - 1);
        Barrier& full = shared_.filled[turn % kStages];
        Stage& stage = stage_at(turn);
        full.arrive_expecting(sizeof stage);
        load_bytes_for_cluster<kClusterBlocks>(stage.input + rank() * kOwnBytes,
                                               p_.record(task, step, kRecordBytes) + rank() * kOwnBytes, kOwnBytes,
                                               full);
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          const int panel = task.weight_tile + i;
          load_box(stage.weights[i], params_.weights,
                   {step * row_bytes(Format::kInt4), panel * p_.tile_columns(), 0, 0}, full);
          load_bytes(stage.of_quads[i], params_.scales + (int64_t{min(panel, p_.weight_tiles - 1)} * p_.steps + step),
                     sizeof(PanelScales), full);
        }
      }
    }
  }

  /// A thread keeps the totals of two panels, or else those of one and the sum of its earlier spans.
  __device__ void multiply(int warp) const {
    const unsigned end = num_tasks_ * p_.steps;
    unsigned turn = 0;
    await_full(turn);
    Weights weights(stage_at(turn), 0, warp);
#pragma unroll 1
    for (int done = 0; done < num_tasks_; ++done) {
      float totals[2][kSums] = {};
      if constexpr (kPanels == 2) {
        multiply_span(totals, weights, turn, turn + p_.steps, end, warp);
      } else {
#pragma unroll 1
        for (int left = p_.steps; left > 0; left -= p_.spans.steps) {
          multiply_span(totals + 1, weights, turn, turn + min(left, p_.spans.steps), end, warp);
#pragma unroll
          for (int i = 0; i < kSums; ++i) totals[0][i] += totals[1][i], totals[1][i] = 0;
        }
      }
      hand_over(totals, done, warp);
    }
    write(num_tasks_ - 1, kWriters + static_cast<int>(threadIdx.x));
  }

  __device__ void write_all(int writer) const {
    for (int done = 0; done < num_tasks_; ++done) {
      write(done, writer);
      shared_.results_ring.release_alone(done);
    }
  }

 private:
  using Stage = typename Shared<kPanels>::Stage;
  static constexpr int kStages = Shared<kPanels>::kStages;

  /// What a warp has read of one panel of a stage.
  struct Weights {
    __device__ Weights(const Stage& stage, int panel, int warp)
        : narrow(stage.weights[panel], warp), zeros(stage.of_quads[panel][threadIdx.x / 4].zeros) {}

    NarrowFragments<T, Format::kInt4> narrow;
    uint32_t zeros;
  };

  __device__ static int rank() { return static_cast<int>(blockIdx.x % kClusterBlocks); }
  __device__ static int cluster() { return static_cast<int>(blockIdx.x / kClusterBlocks); }
  __device__ static int clusters() { return static_cast<int>(gridDim.x / kClusterBlocks); }
  __device__ int across() const { return ceil_div(p_.weight_tiles, kClusterBlocks * kPanels); }
  __device__ Stage& stage_at(unsigned turn) const { return shared_.stages[turn % kStages]; }
  __device__ void await_full(unsigned turn) const {
    shared_.filled[turn % kStages].wait(static_cast<int>(turn / kStages));
  }

  /// As Ring::release, but with no register for the lane.
  __device__ void release(unsigned turn) const {
    __syncwarp();
    if (!is_elected()) return;
#pragma unroll
    for (int block = 0; block < kClusterBlocks; ++block) shared_.emptied[turn % kStages].arrive_in_block(block);
  }

  /// Its tile of weights is its first panel. Panels past the end are zeros, and are not written.
  __device__ Task task_at(int done) const {
    const TilePlace place = place_in_bands(cluster() + done * clusters(), p_.tiles.count, across());
    return {{}, place.down, (place.across * kClusterBlocks + rank()) * kPanels, 0, p_.steps};
  }

  /// `weights` are always those of the next panel. After the block's last step, which is before `end`, they are stale.
  __device__ void multiply_span(float (*totals)[kSums], Weights& weights, unsigned& turn, unsigned span_end,
                                unsigned end, int warp) const {
#pragma unroll 1
    do {
      // Any sooner, the scales' load could still be in flight, and TMA would not wait for it.
      if (turn > 0) release(turn - 1);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        uint32_t fragments[kFragments][4];
#pragma unroll
        for (int i = 0; i < kFragments; ++i) weights.narrow.widen(fragments[i], i, {{}, weights.zeros});
        for (auto& four : fragments) asm volatile("" : "+r"(four[0]), "+r"(four[1]), "+r"(four[2]), "+r"(four[3]));
        const SharedTile input(stage_at(turn).input);
        float sums[kSums];
        begin_products();
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          wgmma<T, kWideTokens>(sums, fragments[i], input + (i / 4 * kLayout.panel_bytes() + i % 4 * 32), i > 0);
          if (i % 4 == 3) commit_products();
        }
        await_products<1>();  // Frees half of the fragments' registers, for loads that the other wgmmas hide.
        const float2 scales = stage_at(turn).of_quads[panel][threadIdx.x / 4].scales;
        const bool ends_step = panel + 1 == kPanels;
        if (ends_step && turn + 1 != end) await_full(turn + 1);
        weights = ends_step ? Weights(stage_at(turn + 1), 0, warp) : Weights(stage_at(turn), panel + 1, warp);
        await_products<0>();
        settle(sums);
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          totals[panel][i] = fmaf(sums[i], i / 2 % 2 == 0 ? scales.x : scales.y, totals[panel][i]);
        }
      }
    } while (++turn != span_end);
  }

  /// Rounds a tile into shared memory, as rows of the output.
  __device__ void hand_over(float (&totals)[2][kSums], int done, int warp) const {
    if (p_.bias != nullptr) {
      const Task task = task_at(done);
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        const float bias =
            p_.bias_of<T>(row_of_quad(p_, task.weight_tile + i / 2, static_cast<int>(threadIdx.x / 4), i % 2));
#pragma unroll
        for (int j = 0; j < kSums / 2; ++j) totals[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += bias;
      }
    }
    Barrier& full = shared_.results_ring.await_empty(done);
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kPanels * kSums; i += 8) {
      const float* own = &totals[i / kSums][i % kSums];
      const auto pair = [&](int j) { return pack_pair<T>(own[2 * j], own[2 * j + 1]); };
      store_matrices<true>(
          &shared_.result(i / kSums, i % kSums * 2 + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
          {pair(0), pair(1), pair(2), pair(3)});
    }
    full.arrive();
  }

  /// The multipliers help with the last tile, since nothing is left to hide it.
  __device__ void write(int done, int writer) const {
    constexpr int kHalfChunks = kResultChunks / 2;
    const Task task = task_at(done);
    const int first_token = task.token_tile * kWideTokens;
    const int tokens = min(kWideTokens, p_.tiles.tokens - first_token);
    const int tokens_at_once = (done + 1 == num_tasks_ ? kWriters + kMultipliers : kWriters) / (kPanels * kHalfChunks);
    const int panel = writer / kHalfChunks % kPanels;
    const int chunk = writer % kHalfChunks;
    const int column = (task.weight_tile + panel) * p_.tile_columns() + chunk * kWidePack;
    shared_.results_ring.await_full(done);
    if (column >= p_.columns) return;
#pragma unroll 1
    for (int token = writer / (kPanels * kHalfChunks); token < tokens; token += tokens_at_once) {
      uint4 first = shared_.result(panel, token, chunk);
      const uint4 second = shared_.result(panel, token, chunk + kHalfChunks);
      auto* out =
          reinterpret_cast<uint4*>(reinterpret_cast<T*>(p_.out) + (first_token + token) * p_.out_stride + column);
      if (p_.gated) {
        const auto gate = [&](uint32_t gates, uint32_t ups) { return gated_pair<T>(p_.activation, gates, ups); };
        first = {gate(first.x, second.x), gate(first.y, second.y), gate(first.z, second.z), gate(first.w, second.w)};
      } else if (column + kHalfRows < p_.columns) {
        out[kHalfChunks] = second;
      }
      *out = first;
    }
  }

  const Params& params_;
  const Product& p_;
  Shared<kPanels>& shared_ = shared_storage<Shared<kPanels>>();
  int num_tasks_ = ceil_div(p_.tiles.count * across() - cluster(), clusters());
};

template <class T, int kPanels>
__global__ void TENON_CLUSTER_OF(kClusterBlocks) __launch_bounds__(kThreads, 1)
    int4_tiles_kernel(const __grid_constant__ Params params) {
  if constexpr (kHasWgmma) {
    const Block<T, kPanels> block(params);
    await_earlier_kernels();
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp < kMultiplierWarps) {
      claim_registers<kConsumerRegisters>();
      block.multiply(warp);
      sync_cluster();  // The other block may still signal this one's barriers.
    } else {
      release_registers<kProducerRegisters>();
      if (warp > kMultiplierWarps) block.write_all(static_cast<int>(threadIdx.x) - (kThreads - kWriters));
      if (warp == kMultiplierWarps && is_elected()) block.load();
      __syncwarp();
      sync_cluster();
    }
  }
}

class Int4Tiles {
 public:
  static constexpr std::string_view kName = "stage_scales_kernel+stage_input_kernel+int4_tiles_kernel";

  static Refusal refusal(const ProductCall& call) {
    if (format_of(call.matrix) != Format::kInt4) return "is for 4-bit weights";
    if (Refusal refused = refusal_for_wgmma(call)) return refused;
    if (call.matrix.block_rows() != 1) return "needs scales for each row";
    if (!have_wide_rows(call.out)) return "needs output rows aligned to 16 bytes";
    // With few waves, its start and its end cost more than it gains.
    const int64_t tiles = ceil_div(call.out.shape[0], kWideTokens) * weight_tiles_for(call);
    if (spans_for(call).count > 1 && tiles <= 3 * traits().multiprocessors) return "is for more tiles";
    return refusal_for_persistence(call);
  }

  static int tile_tokens(int /*tokens*/) { return kWideTokens; }

  Int4Tiles(const ProductCall& call, const TokenTiles& tiles)
      : staged_bytes_(int64_t{tiles.count} * call.steps() * kRecordBytes),
        scales_bytes_(int64_t{weight_tiles_for(call)} * call.steps() * int64_t{sizeof(PanelScales)}) {
    const int clusters = traits().multiprocessors / kClusterBlocks;
    const auto tasks = [&](int panels) {
      return tiles.count * ceil_div(weight_tiles_for(call), kClusterBlocks * panels);
    };
    // A wide tile reads less, but has no registers for earlier spans.
    const bool is_wide =
        spans_for(call).count == 1 && 0.98 * 2 * ceil_div(tasks(2), clusters) < ceil_div(tasks(1), clusters);
    visit_half_type(call.out.dtype, [&](auto element) {
      using T = decltype(element);
      scales_kernel_ = stage_scales_kernel<T>;
      kernel_ = is_wide ? int4_tiles_kernel<T, 2> : int4_tiles_kernel<T, 1>;
    });
    const auto blocks = static_cast<unsigned>(std::min(tasks(is_wide ? 2 : 1), clusters) * kClusterBlocks);
    grid_ = {blocks, kThreads, is_wide ? sizeof(Shared<2>) : sizeof(Shared<1>)};
    reserve_shared_memory(kernel_, grid_.shared_bytes);
  }

  int64_t workspace_bytes() const { return staged_bytes_ + scales_bytes_; }

  void run(const ProductCall& call, const TokenTiles& tiles, std::byte* workspace, const Launch& launch) const {
    const Params params{map_of_tiles(call), Product(call, tiles, workspace, /*splits=*/false),
                        reinterpret_cast<PanelScales*>(workspace + staged_bytes_)};
    const dim3 blocks(weight_tiles_for(call), ceil_div(call.steps(), kStepsOfScalesBlock));
    prefer(scales_kernel_, Carveout::kAll);
    launch_kernel(scales_kernel_, {blocks, kQuads * kStepsOfScalesBlock}, launch, params);
    stage_input(call, tiles, kLayout, workspace, launch);
    launch_kernel(kernel_, grid_, launch, params);
  }

 private:
  int64_t staged_bytes_;
  int64_t scales_bytes_;
  void (*scales_kernel_)(Params) = nullptr;
  void (*kernel_)(Params) = nullptr;
  Grid grid_{};
};

}  // namespace
}  // namespace tenon::cuda::quantized

namespace tenon::cuda {

void add_quantized_int4_tiles(Registry& registry) {
  using namespace quantized;
  registry
      .add_native<DenseProduct<ops::QuantizedProjection, Int4Tiles>, DenseProduct<ops::WeightOnlyLinear, Int4Tiles>>(
          kDevice);
}

}  // namespace tenon::cuda
