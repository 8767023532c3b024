#include "providers/cuda/nvidia/linear_pipeline.cuh"

// GEMM for prefill on Hopper: persistent and warp-specialised. Each SM has one block, which works through tiles of 128
// rows of weights by up to 176 tokens. Wider ones would leave no registers for the total of the spans, so only a gated
// product of one span can have 256.
//
// A cluster of two blocks takes adjacent tiles of weights and the same tokens. Each block loads half of those tokens
// and multicasts them to both by TMA. The saved L2 reads matter in a long prefill, which runs at the card's power
// limit.
//
// The epilogue overlaps the main loop. The consumers round a finished tile into shared memory and go on, while the
// three spare warps of the producer's warpgroup apply any activation and store it.
namespace tenon::cuda {
namespace {

using namespace linear_pipeline;

constexpr int kClusterBlocks = 2;
constexpr int kThreads = kConsumers + kWarpgroupSize;
constexpr int kWriters = kWarpgroupSize - kWarpSize;
constexpr int kWidths[] = {64, 96, 128, 176, 256};  // The tokens of a tile.
constexpr int kWidest = 256;

/// A token's results in shared memory are 8 from each consumer warp for each panel. Shared memory has no room for both
/// panels of the widest tile, so there the consumers apply the activation.
constexpr int panels_of_results(int tokens) { return tokens == kWidest ? 1 : 2; }

template <class T, int kTokens>
class Block {
 public:
  __device__ explicit Block(const Params<T>& params) : p_(params) {}

  __device__ void load() const {
    Producer<T, kTokens, kClusterBlocks> producer(p_);
    for_each_tile([&](int tile, int first_token, int /*turn*/, bool /*is_last*/) {
      producer.load(tile, first_token, 0, p_.spans.total_steps);
    });
  }

  __device__ void multiply() const {
    Consumer<T, kTokens, kClusterBlocks> consumer(p_.flow);
    for_each_tile([&](int tile, int first_token, int turn, bool is_last) {
      const float biases[] = {p_.bias_of(tile, 0, consumer.row()), p_.bias_of(tile, 1, consumer.row())};
      const auto take = [&](const float (&totals)[kSums]) { hand_over(totals, biases, consumer.warp(), turn); };
      consumer.template multiply<kTokens != kWidest>(p_.spans.total_steps, p_.spans.steps, take);
      if (is_last) write(tile, first_token, turn, static_cast<int>(threadIdx.x) + kWriters, kWriters + kConsumers);
    });
    consumer.end();
  }

  /// The consumers help with the last tile, since nothing is left to hide it.
  __device__ void write_all() const {
    for_each_tile([&](int tile, int first_token, int turn, bool is_last) {
      write(tile, first_token, turn, static_cast<int>(threadIdx.x) - (kThreads - kWriters),
            is_last ? kWriters + kConsumers : kWriters);
      header_.results_read.arrive();
    });
  }

 private:
  static constexpr int kSums = kTokens / 2;

  /// Calls `visit(tile, first token, how many came before, whether it is the last)` for this block's share. Clusters go
  /// through a band of tokens before they go on to other weights, so that the band stays in L2.
  template <class Visit>
  __device__ void for_each_tile(const Visit& visit) const {
    constexpr int kMostInBand = 2304 / kTokens;
    const auto clusters = static_cast<int>(gridDim.x / kClusterBlocks);
    const int down = ceil_div(p_.rows, kTokens);
    const int across = ceil_div(p_.columns, p_.first_column(kClusterBlocks));
    for (int turn = 0, index = static_cast<int>(blockIdx.x / kClusterBlocks); index < down * across;
         ++turn, index += clusters) {
      const int band = ceil_div(down, ceil_div(down, kMostInBand));
      const int band_start = index / (band * across) * band;
      const int height = min(band, down - band_start);
      const int in_band = index - band_start * across;
      visit(in_band / height * kClusterBlocks + static_cast<int>(blockIdx.x % kClusterBlocks),
            (band_start + in_band % height) * kTokens, turn, index + clusters >= down * across);
    }
  }

  /// The swizzle avoids bank conflicts.
  __device__ uint4& results(int token, int half, int warp) const {
    using OfToken = uint4[panels_of_results(kTokens)][kConsumerWarps];
    return reinterpret_cast<OfToken*>(header_.stage<kTokens>(p_.flow.stages))[token][half][warp ^ token % 8];
  }

  __device__ void hand_over(const float (&totals)[kSums], const float (&biases)[2], int warp, int turn) const {
    uint32_t pairs[kSums / 2];
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      pairs[i] = pack_pair<T>(totals[2 * i] + biases[i % 2], totals[2 * i + 1] + biases[i % 2]);
      asm volatile("" : "+r"(pairs[i]));  // Rounding all of them first frees the registers that the activation needs.
    }
    header_.results_read.wait(turn - 1);
    const int lane = lane_index();
    if constexpr (kTokens == kWidest) {
      const auto activate_all = [&](Activation activation) {
        const auto of = [&](int eighth) { return activate(activation, pairs[2 * eighth], pairs[2 * eighth + 1]); };
#pragma unroll
        for (int i = 0; i < kTokens / 32; ++i) {
          store_matrices<true>(&results(32 * i + lane, 0, warp),
                               {of(4 * i), of(4 * i + 1), of(4 * i + 2), of(4 * i + 3)});
        }
      };
      p_.activation == Activation::kSilu ? activate_all(Activation::kSilu) : activate_all(Activation::kGeluTanh);
    } else {
#pragma unroll
      for (int i = 0; i < kTokens / 16; ++i) {
        store_matrices<true>(&results(16 * i + lane / 16 * 8 + lane % 8, lane / 8 % 2, warp),
                             {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]});
      }
    }
    header_.results_written.arrive();
  }

  __device__ void write(int tile, int first_token, int turn, int writer, int writers) const {
    const int warp = writer % kConsumerWarps;
    const int column = p_.first_column(tile) + warp * kBrickRowsOfPanel;
    const int tokens = column < p_.columns ? min(kTokens, p_.rows - first_token) : 0;
    header_.results_written.wait(turn);
#pragma unroll 1
    for (int token = writer / kConsumerWarps; token < tokens; token += writers / kConsumerWarps) {
      uint4 first = results(token, 0, warp);
      auto* const target = reinterpret_cast<uint4*>(p_.out[first_token + token] + column);
      if constexpr (kTokens != kWidest) {
        const uint4 second = results(token, 1, warp);
        if (p_.gated) {
          first = {activate(p_.activation, first.x, second.x), activate(p_.activation, first.y, second.y),
                   activate(p_.activation, first.z, second.z), activate(p_.activation, first.w, second.w)};
        } else if (column + kPanelRows < p_.columns) {
          target[kConsumerWarps] = second;
        }
      }
      *target = first;
    }
  }

  __device__ static uint32_t activate(Activation activation, uint32_t gate_pair, uint32_t up_pair) {
    const float2 gates = unpack_pair<T>(gate_pair);
    const float2 ups = unpack_pair<T>(up_pair);
    return pack_pair<T>(gated<T>(activation, gates.x, ups.x), gated<T>(activation, gates.y, ups.y));
  }

  const Params<T>& p_;
  Header& header_ = shared_storage<Header>();
};

template <class T, int kTokens>
__global__ void TENON_CLUSTER_OF(kClusterBlocks) __launch_bounds__(kThreads, 1)
    linear_wgmma_kernel(const __grid_constant__ Params<T> p) {
  if constexpr (kHasWgmma) {
    if (threadIdx.x == 0) {
      auto& header = shared_storage<Header>();
      header.results_written.init(kConsumers);
      header.results_read.init(kWriters);
      header.init(p, kClusterBlocks);
    }
    sync_cluster();
    const Block<T, kTokens> block(p);
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp < kConsumerWarps) {
      claim_registers<kConsumerRegisters>();
      await_earlier_kernels();
      block.multiply();
      sync_cluster();
    } else {
      release_registers<kProducerRegisters>();
      if (warp > kConsumerWarps) {
        await_earlier_kernels();
        block.write_all();
      } else {
        block.load();
      }
      __syncwarp();
      sync_cluster();  // The other block may still signal this one's barriers.
    }
  }
}

template <class T, size_t kIndex = 0>
auto kernel_for(int tokens) {
  if constexpr (kIndex + 1 < std::size(kWidths)) {
    if (tokens > kWidths[kIndex]) return kernel_for<T, kIndex + 1>(tokens);
  }
  return linear_wgmma_kernel<T, kWidths[kIndex]>;
}

int64_t cluster_tiles(const ops::Linear& args, int tokens) {
  return ceil_div(tiles_of(args), kClusterBlocks) * ceil_div(args.input.num_rows(), tokens);
}

int most_clusters() { return traits().multiprocessors / kClusterBlocks; }

/// The width whose waves end soonest. A step takes as long as its products, or if they are few, as loading and decoding
/// its weights. These costs are in tokens, as measured on an H200.
int width_for(const ops::Linear& args, bool gated) {
  const auto cost = [&](int tokens) {
    return ceil_div(cluster_tiles(args, tokens), most_clusters()) * std::max(tokens + 12, 96 + tokens / 2);
  };
  const bool allows_widest = gated && spans_for(args.weight).count == 1;
  return *std::min_element(std::begin(kWidths), std::end(kWidths) - (allows_widest ? 0 : 1),
                           [&](int left, int right) { return cost(left) < cost(right); });
}

/// Whether linear_streaming_kernel would need several waves of blocks, each with a start and an end that nothing hides.
bool is_too_much_to_stream(const ops::Linear& args) {
  const Spans spans = spans_for(args.weight);
  const int64_t rows = args.input.num_rows();
  const int widest = widest_streaming_block(spans);
  const int64_t blocks = tiles_of(args) * spans.count * ceil_div(rows, widest);
  return rows > kWidest || (rows > kWidths[0] && blocks > (widest > kWidths[0] ? 1 : 2) * traits().multiprocessors);
}

class Persistent {
 public:
  static constexpr std::string_view kName = "linear_wgmma_kernel";
  static constexpr std::string_view kNameAfterNorm = "rms_norm_kernel+linear_wgmma_kernel";

  static Refusal refusal(const ops::Linear& args, bool gated) {
    if (Refusal refusal = refusal_for_pipeline(args, gated)) return refusal;
    if (!have_wide_rows(args.out)) return "needs rows aligned to 16 bytes";
    return is_too_much_to_stream(args) ? Refusal() : "is for more rows";
  }

  Persistent(const ops::Linear& args, bool gated) : gated_(gated), tokens_(width_for(args, gated)) {
    const auto blocks =
        static_cast<unsigned>(std::min<int64_t>(cluster_tiles(args, tokens_), most_clusters()) * kClusterBlocks);
    const size_t beside_ring = sizeof(Header) + tokens_ * panels_of_results(tokens_) * kConsumerWarps * sizeof(uint4);
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = kernel_for<decltype(element)>(tokens_);
      const auto room = static_cast<int>(available_shared_memory(kernel) - beside_ring);
      flow_.stages = std::min(room / stage_bytes(tokens_), kMostStages);
      grid_ = {blocks, kThreads, beside_ring + flow_.stages * stage_bytes(tokens_)};
      reserve_shared_memory(kernel, grid_.shared_bytes);
    });
    flow_.eviction = args.input.num_rows() <= tokens_ ? Eviction::kFirst : Eviction::kNormal;
  }

  static int64_t workspace_bytes() { return 0; }

  void run(const ops::Linear& args, const Launch& launch, Activation activation) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(kernel_for<T>(tokens_), grid_, launch,
                    Params<T>(args, gated_, activation, tokens_ / kClusterBlocks, flow_));
    });
  }

 private:
  bool gated_;
  int tokens_;
  Flow flow_{};
  Grid grid_{};
};

}  // namespace

void add_linear_wgmma(Registry& registry) {
  registry.add_native<PipelinedLinear<Persistent>, PipelinedAddNormLinear<Persistent>>(kDevice);
}

}  // namespace tenon::cuda
