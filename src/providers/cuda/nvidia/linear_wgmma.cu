#include "providers/cuda/nvidia/linear_consumer.cuh"
#include "providers/cuda/nvidia/linear_relay.cuh"
#include "providers/cuda/nvidia/linear_results.cuh"
#include "providers/cuda/nvidia/linear_schedule.h"
#include "providers/cuda/tickets.h"

// GEMM for prefill on Hopper: persistent and warp-specialised. Each SM has one block, which works through tiles of 128
// rows of weights by up to 176 tokens, or up to 256 if K is one span.
//
// A cluster of two blocks takes adjacent tiles of weights and the same tokens. Each block loads half of those tokens
// and multicasts them to both by TMA. The saved L2 reads matter in a long prefill, which runs at the card's power
// limit.
namespace tenon::cuda {
namespace {

using namespace linear_pipeline;

constexpr int kClusterBlocks = 2;
constexpr int kThreads = kConsumers + kWarpgroupSize;
constexpr int kWidths[] = {64, 96, 128, 160, 176, 192, 224, 256};  // The tokens of a tile.

/// Shared memory has room for the results of only half of a wider tile.
constexpr int parts_of(int tokens) { return tokens > kWidestWithTotals ? 2 : 1; }

template <class T>
struct PersistentParams : Params<T> {
  TensorMap out_map;
  TileSchedule schedule;
  Relay relay;
};

template <class T, int kTokens>
class Block {
 public:
  __device__ explicit Block(const PersistentParams<T>& params) : p_(params) {}

  __device__ void load() const {
    Producer<T, kTokens, kClusterBlocks> producer(p_);
    for (int turn = 0; turn < turns_; ++turn) {
      const Piece piece = piece_at(turn);
      producer.load(tile_of(piece), warp_uniform(piece.down * kTokens), warp_uniform(piece.first_step),
                    warp_uniform(piece.end_step));
    }
  }

  /// The consumers help to write the last tile, since nothing is left to hide it.
  __device__ void multiply() const {
    Multiplier consumer(p_.flow);
    Results results(header_, header_.stage<kTokens>(p_.flow.stages));
    if constexpr (kParts == 1) {
      multiply_with_totals(consumer, results);
    } else {
      multiply_in_halves(consumer, results);
    }
    results.help(p_);
  }

  __device__ void write() const {
    Results results(header_, header_.stage<kTokens>(p_.flow.stages));
    for (int turn = 0; turn < turns_; ++turn) {
      const Piece piece = piece_at(turn);
      if (piece.end_step < p_.spans.total_steps) continue;
#pragma unroll 1
      for (int part = 0; part < kParts; ++part) {
        results.drain(p_, p_.out_map, p_.first_column(tile_of(piece)), piece.down * kTokens + part * kPartTokens,
                      /*has_help=*/turn == turns_ - 1);
      }
    }
  }

 private:
  static constexpr int kSums = kTokens / 2;
  static constexpr int kParts = parts_of(kTokens);
  static constexpr int kPartTokens = kTokens / kParts;
  using Results = ResultBuffer<T, kPartTokens>;

  using Multiplier = Consumer<T, kTokens, kClusterBlocks>;
  using Sums = TileSums<kTokens>;

  /// For any number of spans. A relayed tile brings the total of its first ones, or else the sums of its only one.
  __device__ void multiply_with_totals(Multiplier& consumer, Results& results) const {
    for (int turn = 0; turn < turns_; ++turn) {
      const auto [steps, is_relayed, ends_tile] = work_at(turn);
      Sums totals = {};
      Sums sums = {};
      if (is_relayed) {
        take_relayed(totals);
        if (p_.spans.count == 1) {
          sums.add(totals);
          totals.clear();
        }
      }
      int left_in_span = p_.spans.steps;
      consumer.multiply(sums, steps, [&] {
        if (__builtin_expect(--left_in_span >= 0, 1)) return true;
        sums.settle();
        totals.add(sums);
        left_in_span = p_.spans.steps - 1;
        return false;
      });
      totals.add(sums);
      end_piece(totals, turn, ends_tile, consumer, results);
    }
  }

  /// For one span. The second half of a tile's results waits in registers until the middle of the next.
  __device__ void multiply_in_halves(Multiplier& consumer, Results& results) const {
    typename Results::Pairs second_half = {};
    bool holds_half = false;
    for (int turn = 0; turn < turns_; ++turn) {
      const auto [steps, is_relayed, ends_tile] = work_at(turn);
      Sums sums = {};
      if (is_relayed) take_relayed(sums);
      int until_half = holds_half ? steps / 2 : -1;
      consumer.multiply(sums, steps, [&] {
        if (__builtin_expect(until_half-- == 0, 0)) results.fill(second_half, consumer.warp());
        return true;
      });
      sums.add({});  // As a total of spans would, this turns -0 into 0.
      end_piece(sums, turn, ends_tile, consumer, results);
      round_part<1>(second_half, sums);
      holds_half = ends_tile;
    }
    results.help(p_);
    results.fill(second_half, consumer.warp());
  }

  __device__ void end_piece(Sums& totals, int turn, bool ends_tile, const Multiplier& consumer,
                            Results& results) const {
    if (!ends_tile) return p_.relay.pass(relay_slot(), totals.values);
    if (p_.bias != nullptr) add_biases(totals, tile_of(piece_at(turn)), consumer.row());
    typename Results::Pairs pairs;
    round_part<0>(pairs, totals);
    results.fill(pairs, consumer.warp());
  }

  struct Work {
    int steps;
    bool is_relayed;
    bool ends_tile;
  };

  __device__ Work work_at(int turn) const {
    const Piece piece = piece_at(turn);
    const int first = warp_uniform(piece.first_step);
    const int end = warp_uniform(piece.end_step);
    return {end - first, first > 0, end == p_.spans.total_steps};
  }

  __device__ static int relay_slot() { return static_cast<int>(blockIdx.x * kConsumerWarps + threadIdx.x / kWarpSize); }
  __device__ void take_relayed(Sums& sums) const {
    p_.relay.take(relay_slot() - kClusterBlocks * kConsumerWarps, sums.values);
  }

  template <int kPart>
  __device__ static void round_part(typename Results::Pairs& pairs, const Sums& sums) {
    const float* const first = &sums.values[kPart * kSums / kParts];
#pragma unroll
    for (int i = 0; i < kPartTokens / 4; ++i) pairs[i] = pack_pair<T>(first[2 * i], first[2 * i + 1]);
  }

  __device__ static int cluster() { return static_cast<int>(blockIdx.x / kClusterBlocks); }
  __device__ static int tile_of(const Piece& piece) {
    return piece.across * kClusterBlocks + static_cast<int>(blockIdx.x % kClusterBlocks);
  }
  __device__ Piece piece_at(int turn) const { return p_.schedule.piece(cluster(), turn); }

  __device__ void add_biases(Sums& totals, int tile, int row) const {
    const float biases[] = {p_.bias_of(tile, 0, row), p_.bias_of(tile, 1, row)};
#pragma unroll
    for (int i = 0; i < kSums; ++i) totals.values[i] += biases[i / 2 % 2];
  }

  const PersistentParams<T>& p_;
  int turns_ = warp_uniform(p_.schedule.turns(cluster()));
  Header& header_ = shared_storage<Header>();
};

template <class T, int kTokens>
__global__ void TENON_CLUSTER_OF(kClusterBlocks) __launch_bounds__(kThreads, 1)
    linear_wgmma_kernel(const __grid_constant__ PersistentParams<T> p) {
  if constexpr (kHasWgmma) {
    if (threadIdx.x == 0) {
      auto& header = shared_storage<Header>();
      ResultBuffer<T, kTokens>::init(header);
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
        block.write();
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

TileSchedule schedule_for(const ops::Linear& args, int tokens) {
  constexpr int kBandTokens = 2304;
  constexpr int kRelaySteps = 7;
  return {static_cast<int>(ceil_div(tiles_of(args), kClusterBlocks)),
          static_cast<int>(ceil_div(args.input.num_rows(), tokens)),
          kBandTokens / tokens,
          spans_for(args.weight),
          traits().multiprocessors / kClusterBlocks,
          kRelaySteps};
}

/// The width whose clusters end soonest. A step takes as long as both warpgroups' products, or if they are few, as one
/// warpgroup's and the reading of its weights. These costs are in cycles, as measured on an H200.
int width_for(const ops::Linear& args) {
  constexpr double kBetweenTiles = 2000;
  const int reading = args.weight.packing != nullptr ? 376 : 240;
  const auto cost = [&](int tokens) {
    const int of_step = 2 * tokens + std::max(2 * tokens, reading);
    return schedule_for(args, tokens).duration(kBetweenTiles / of_step) * of_step;
  };
  const bool needs_totals = spans_for(args.weight).count > 1;
  const int* const end =
      needs_totals ? std::upper_bound(std::begin(kWidths), std::end(kWidths), kWidestWithTotals) : std::end(kWidths);
  return *std::min_element(std::begin(kWidths), end, [&](int left, int right) { return cost(left) < cost(right); });
}

/// Whether linear_streaming_kernel would need several waves of blocks, each with a start and an end that nothing hides.
bool is_too_much_to_stream(const ops::Linear& args) {
  const Spans spans = spans_for(args.weight);
  const int64_t rows = args.input.num_rows();
  const int widest = widest_streaming_block(spans);
  const int64_t blocks = tiles_of(args) * spans.count * ceil_div(rows, widest);
  return rows > kWidths[std::size(kWidths) - 1] ||
         (rows > kWidths[0] && blocks > (widest > kWidths[0] ? 1 : 2) * traits().multiprocessors);
}

class Persistent {
 public:
  static constexpr std::string_view kName = "linear_wgmma_kernel";
  static constexpr std::string_view kNameAfterNorm = "rms_norm_kernel+linear_wgmma_kernel";

  static Refusal refusal(const ops::Linear& args, bool gated) {
    if (Refusal refusal = refusal_for_pipeline(args, gated)) return refusal;
    if (!is_mappable(args.out)) return "needs rows aligned to 16 bytes";
    return is_too_much_to_stream(args) ? Refusal() : "is for more rows";
  }

  Persistent(const ops::Linear& args, bool gated)
      : gated_(gated), tokens_(width_for(args)), schedule_(schedule_for(args, tokens_)) {
    const auto blocks = static_cast<unsigned>(schedule_.clusters() * kClusterBlocks);
    if (schedule_.relays()) relay_flags_.emplace(relay_slots());
    const size_t beside_ring = sizeof(Header) + 2 * part_tokens() * kSwizzleBytes;
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = kernel_for<decltype(element)>(tokens_);
      const auto room = static_cast<int>(available_shared_memory(kernel) - beside_ring);
      flow_.stages = std::min(room / stage_bytes(tokens_), kMostStages);
      grid_ = {blocks, kThreads, beside_ring + flow_.stages * stage_bytes(tokens_)};
      reserve_shared_memory(kernel, grid_.shared_bytes);
    });
    flow_.eviction = args.input.num_rows() <= tokens_ ? Eviction::kFirst : Eviction::kNormal;
  }

  int64_t workspace_bytes() const { return schedule_.relays() ? Relay::bytes(relay_slots(), tokens_ / 2) : 0; }

  void run(const ops::Linear& args, const Launch& launch, Activation activation) const {
    const Relay relay{reinterpret_cast<float4*>(launch.workspace), relay_flags_ ? relay_flags_->data() : nullptr};
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(kernel_for<T>(tokens_), grid_, launch,
                    {{args, gated_, activation, tokens_ / kClusterBlocks, flow_},
                     map_of(args.out, part_tokens()),
                     schedule_,
                     relay});
    });
  }

 private:
  int part_tokens() const { return tokens_ / parts_of(tokens_); }
  int64_t relay_slots() const { return int64_t{schedule_.clusters()} * kClusterBlocks * kConsumerWarps; }

  bool gated_;
  int tokens_;
  TileSchedule schedule_;
  std::optional<Tickets> relay_flags_;
  Flow flow_{};
  Grid grid_{};
};

}  // namespace

void add_linear_wgmma(Registry& registry) {
  registry.add_native<PipelinedLinear<Persistent>, PipelinedAddNormLinear<Persistent>>(kDevice);
}

}  // namespace tenon::cuda
