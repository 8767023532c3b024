#include "providers/cuda/nvidia/linear_consumer.cuh"
#include "providers/cuda/tickets.h"

// GEMM for a decode batch on Hopper, which is bound by reading the weights. A block streams one span of one tile, and
// under PDL it fills its ring with weights before the previous kernel ends. With few tokens, several blocks fit an SM,
// so that one kernel's loads overlap the other's tail.
//
// The blocks of a tile's spans form a cluster (split-K), and add up their sums through distributed shared memory.
// But large clusters of blocks that each need a whole SM are not all resident, so those go through global memory.
namespace tenon::cuda {
namespace {

using namespace linear_pipeline;

constexpr int kWidths[] = {16, 32, 64, 128, 192, 256};  // The tokens of a block.
constexpr int kPrefetchedBytes = 8 << 20;               // More would crowd the L2 cache.
constexpr int kMostLoneBlocks = 3;                      // In a cluster of blocks that each need a whole SM.

constexpr int most_blocks_per_sm(int tokens) { return tokens <= 16 ? 3 : (tokens <= 64 ? 2 : 1); }
/// The consumers of the widest blocks need the registers of a whole producer warpgroup.
constexpr bool moves_registers(int tokens) { return tokens > 128; }
constexpr int threads_for(int tokens) { return kConsumers + (moves_registers(tokens) ? kWarpgroupSize : kWarpSize); }

/// One token's sums of one span, which overwrite the ring. The padding avoids bank conflicts.
struct TokenSums {
  float of_panel[2][kPanelRows];
  float padding[4];
};

template <class T>
struct StreamingParams : Params<T> {
  using Params<T>::Params;

  TokenSums* exchange = nullptr;  ///< Room for each block's sums, if the blocks form no clusters.
  unsigned* arrivals = nullptr;   ///< A counter for each tile.
};

/// Writes this block's sums to global memory, and waits until the blocks of all the `spans` have done so. They
/// are all resident. `arrivals` counts to twice their number and wraps, so that it needs no reset.
[[maybe_unused]] __device__ void exchange(TokenSums* target, const TokenSums* sums, int tokens, int spans,
                                          unsigned* arrivals) {
  sync_threads(1, kConsumers);
#pragma unroll 4
  for (auto token = static_cast<int>(threadIdx.x) / kWarpSize; token < tokens; token += kConsumerWarps) {
    reinterpret_cast<float4*>(&target[token])[lane_index()] =
        reinterpret_cast<const float4*>(&sums[token])[lane_index()];
  }
  sync_threads(1, kConsumers);
  if (threadIdx.x == 0) {
    const auto count = static_cast<unsigned>(spans);
    __threadfence();
    const bool began_low = atomicInc(arrivals, 2 * count - 1) < count;
    while ((*static_cast<volatile unsigned*>(arrivals) < count) == began_low) {
    }
    __threadfence();
  }
  sync_threads(1, kConsumers);
}

/// Adds up the spans, and writes the results. A thread takes four rows of both panels, for one token at a time.
template <class T>
class Reduction {
 public:
  __device__ Reduction(const Params<T>& params, int tile) : p_(params), column_(p_.first_column(tile) + row()) {
#pragma unroll
    for (int i = 0; i < 2 * kWidth; ++i)
      biases_[i / kWidth][i % kWidth] = p_.bias_of(tile, i / kWidth, row() + i % kWidth);
  }

  /// The tokens are dealt out to the spans' blocks. `sums_of(span)` gives those of all the tokens.
  template <class Find>
  __device__ void run(const Find& sums_of, int span, int first_token, int tokens) const {
    const int stride = kConsumers / kThreadsOfToken * p_.spans.count;
    for (int token = static_cast<int>(threadIdx.x) / kThreadsOfToken * p_.spans.count + span; token < tokens;
         token += stride) {
      float totals[2][kWidth] = {};
      for (int first = 0; first < p_.spans.count; first += kSpansAtOnce) add_spans(totals, sums_of, token, first);
#pragma unroll
      for (int i = 0; i < 2 * kWidth; ++i) {
        totals[i / kWidth][i % kWidth] = round_to<T>(totals[i / kWidth][i % kWidth] + biases_[i / kWidth][i % kWidth]);
      }
      if (p_.gated) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) totals[0][i] = gated<T>(p_.activation, totals[0][i], totals[1][i]);
      }
      write(totals[0], first_token + token, column_);
      if (!p_.gated) write(totals[1], first_token + token, column_ + kPanelRows);
    }
  }

 private:
  static constexpr int kWidth = 4;
  static constexpr int kThreadsOfToken = kPanelRows / kWidth;
  static constexpr int kSpansAtOnce = 4;  ///< Whose remote loads are in flight together.
  using Part = Pack<float, kWidth>;
  using Results = Pack<T, kWidth>;

  __device__ static int row() { return static_cast<int>(threadIdx.x) % kThreadsOfToken * kWidth; }

  template <class Find>
  __device__ void add_spans(float (&totals)[2][kWidth], const Find& sums_of, int token, int first) const {
    Part parts[kSpansAtOnce][2];
#pragma unroll
    for (int i = 0; i < kSpansAtOnce; ++i) {
      if (first + i >= p_.spans.count) break;
      const TokenSums& sums = sums_of(first + i)[token];
      for (int half = 0; half < 2; ++half) parts[i][half] = Part::load(&sums.of_panel[half][row()]);
    }
#pragma unroll
    for (int i = 0; i < kSpansAtOnce; ++i) {
      if (first + i >= p_.spans.count) break;
#pragma unroll
      for (int j = 0; j < 2 * kWidth; ++j) totals[j / kWidth][j % kWidth] += parts[i][j / kWidth][j % kWidth];
    }
  }

  __device__ void write(const float (&values)[kWidth], int token, int column) const {
    Results results;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) results.set(i, values[i]);
    T* const target = p_.out[token] + column;
    if (column + kWidth <= p_.columns && reinterpret_cast<uintptr_t>(target) % sizeof(Results) == 0) {
      return results.store(target);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (column + i < p_.columns) target[i] = results.values[i];
    }
  }

  const Params<T>& p_;
  int column_;
  float biases_[2][kWidth];
};

template <class T, int kTokens>
__global__ void __launch_bounds__(threads_for(kTokens), most_blocks_per_sm(kTokens))
    linear_streaming_kernel(const __grid_constant__ StreamingParams<T> p) {
  if constexpr (kHasWgmma) {
    auto& header = shared_storage<Header>();
    if (threadIdx.x == kConsumers) header.init(p, 1);
    __syncthreads();
    const auto tile = static_cast<int>(blockIdx.y);
    const int span = static_cast<int>(blockIdx.x) % p.spans.count;
    const int first_token = static_cast<int>(blockIdx.x) / p.spans.count * kTokens;
    const int first_step = span * p.spans.steps;
    const int steps = min(p.spans.steps, p.spans.total_steps - first_step);
    if (const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize); warp >= kConsumerWarps) {
      if constexpr (moves_registers(kTokens)) release_registers<kProducerRegisters>();
      if (warp == kConsumerWarps) Producer<T, kTokens, 1>(p).load(tile, first_token, first_step, first_step + steps);
      return;
    }

    if constexpr (moves_registers(kTokens)) claim_registers<kConsumerRegisters>();
    await_earlier_kernels();
    Consumer<T, kTokens, 1> consumer(p.flow);
    auto* const of_tokens = reinterpret_cast<TokenSums*>(header.stage<kTokens>(0));
    TileSums<kTokens> sums = {};
    consumer.multiply(sums, steps, [] { return true; });
    sync_threads(1, kConsumers);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      of_tokens[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2].of_panel[i / 2 % 2][consumer.row()] = sums.values[i];
    }

    const Reduction<T> reduction(p, tile);
    const int tokens = min(kTokens, p.rows - first_token);
    const bool is_cluster = p.spans.count > 1 && (most_blocks_per_sm(kTokens) > 1 || p.exchange == nullptr);
    TokenSums* const exchanged = p.exchange + (blockIdx.y * gridDim.x + blockIdx.x - span) * kTokens;
    if (is_cluster) {
      meet_cluster();
    } else if (p.spans.count == 1) {
      sync_threads(1, kConsumers);
    } else {
      exchange(exchanged + span * kTokens, of_tokens, tokens, p.spans.count,
               p.arrivals + (blockIdx.y * gridDim.x + blockIdx.x) / p.spans.count);
    }
    const auto sums_of = [&](int other) -> const TokenSums* {
      return other == span ? of_tokens : (is_cluster ? in_block(other, of_tokens) : exchanged + other * kTokens);
    };
    reduction.run(sums_of, span, first_token, tokens);
    if (is_cluster) meet_cluster();  // No block may end while another reads it.
  }
}

template <class T, size_t kIndex = 0>
auto kernel_for(int tokens) {
  if constexpr (kIndex + 1 < std::size(kWidths)) {
    if (tokens > kWidths[kIndex]) return kernel_for<T, kIndex + 1>(tokens);
  }
  return linear_streaming_kernel<T, kWidths[kIndex]>;
}

/// The tokens of a block, for `blocks` of each batch of tokens.
int width_for(int64_t rows, int64_t blocks, const Spans& spans) {
  constexpr int kLeastHalvedWidth = 32;
  const int64_t wanted = ceil_div(rows, ceil_div(rows, widest_streaming_block(spans)));
  const int* width = std::lower_bound(std::begin(kWidths), std::end(kWidths), wanted);
  while (*width > kLeastHalvedWidth && blocks * ceil_div(rows, width[-1]) <= traits().multiprocessors) --width;
  return *width;
}

class Streaming {
 public:
  static constexpr std::string_view kName = "linear_streaming_kernel";
  static constexpr std::string_view kNameAfterNorm = "rms_norm_kernel+linear_streaming_kernel";

  static Refusal refusal(const ops::Linear& args, bool gated) {
    // Declining them here also keeps such weights row-major, as linear_mma_kernel needs them.
    constexpr int kLeastRows = 3;
    constexpr int64_t kLeastBytes = 24 << 20;
    const bool is_worth_coding = codable_panels(args.weight) > 0 && args.weight.bytes() >= kLeastBytes;
    if (args.input.num_rows() < kLeastRows && !is_worth_coding && args.weight.packing == nullptr) {
      return text("is for at least {} rows, unless the weights are large and can be coded", kLeastRows);
    }
    return refusal_for_pipeline(args, gated);
  }

  Streaming(const ops::Linear& args, bool gated) : gated_(gated), spans_(spans_for(args.weight)) {
    const int64_t rows = args.input.num_rows();
    const int64_t tiles = tiles_of(args);
    tokens_ = width_for(rows, tiles * spans_.count, spans_);
    const dim3 blocks(spans_.count * ceil_div(rows, tokens_), tiles);
    // A third block on each SM spares a short second wave.
    const int64_t count = int64_t{blocks.x} * blocks.y;
    const bool takes_three = ceil_div(count, traits().multiprocessors) == 3;
    const int per_sm = std::min(most_blocks_per_sm(tokens_), takes_three ? 3 : 2);
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = kernel_for<decltype(element)>(tokens_);
      // Products of other shapes share the kernel, and so its reservation.
      reserve_shared_memory(kernel, available_shared_memory(kernel));
      const auto room = static_cast<int>(available_shared_memory(kernel, per_sm) - sizeof(Header));
      flow_.stages = std::min({room / stage_bytes(tokens_), kMostStages, spans_.steps + 1});
    });
    flow_.prefetched_steps = static_cast<int>(kPrefetchedBytes / stage_bytes(0) / count);
    flow_.eviction = rows <= tokens_ ? Eviction::kFirst : Eviction::kNormal;
    grid_ = {blocks, threads_for(tokens_),
             sizeof(Header) + std::max<size_t>(flow_.stages * stage_bytes(tokens_), tokens_ * sizeof(TokenSums))};
    if (most_blocks_per_sm(tokens_) == 1 && spans_.count > kMostLoneBlocks && count <= traits().multiprocessors) {
      arrivals_.emplace(count / spans_.count);
    }
  }

  int64_t workspace_bytes() const {
    return arrivals_ ? int64_t{grid_.blocks.x} * grid_.blocks.y * tokens_ * int64_t{sizeof(TokenSums)} : 0;
  }

  void run(const ops::Linear& args, const Launch& launch, Activation activation) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      StreamingParams<T> params(args, gated_, activation, tokens_, flow_);
      if (arrivals_) {
        params.exchange = reinterpret_cast<TokenSums*>(launch.workspace);
        params.arrivals = arrivals_->data();
      }
      launch_clusters(kernel_for<T>(tokens_), grid_, arrivals_ ? 1 : spans_.count, launch, params);
    });
  }

 private:
  bool gated_;
  Spans spans_;
  int tokens_ = 0;
  Flow flow_{};
  Grid grid_{};
  std::optional<Tickets> arrivals_;
};

}  // namespace

void add_linear_wgmma_streaming(Registry& registry) {
  registry.add_native<PipelinedLinear<Streaming>, PipelinedAddNormLinear<Streaming>>(kDevice);
}

}  // namespace tenon::cuda
