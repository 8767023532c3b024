#include "providers/cuda/nvidia/decode_providers.cuh"
#include "providers/cuda/nvidia/decode_results.cuh"
#include "providers/cuda/tickets.h"

// Attention for a few queries of each sequence, which is bound by reading the KV cache, or for few sequences by
// latency. It follows attention_order.cuh, so a query gets the bits that prefill would give it.
//
// A block takes up to 16 queries of one KV head through a run of spans, a tile at a time. cp.async loads the next keys
// as soon as the scores are done, and the next values as soon as P V is. Where the spans would not fill the GPU, Hopper
// gives each to a cluster.
namespace tenon::cuda {
namespace {

using namespace decode;

constexpr int kMostBatch = 1024;  // Every block reads every length.

/// Prefetches the first tile into L2 before the PDL wait. If earlier kernels still write the lengths or the page table,
/// the wrong keys are prefetched, which is harmless.
template <class L>
__device__ void prefetch_likely_tile(const Params& params, int warp) {
  const Work<L::kTileKeys> work(params.problem, params.division);
  if (work.exists()) TileLoader<L>(params, work, warp).prefetch();
}

template <class L>
__device__ void scout_and_await_earlier_kernels(const Params& params, Scout& scout, int warp) {
  const auto block = static_cast<int>((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
  if (block >= params.scouting.blocks) return await_earlier_kernels();
  if (threadIdx.x == 0) scout.init();
  __syncthreads();
  if (warp == kWarps - 1) scout.run<typename L::Cached>(params.problem, params.scouting, block);
  await_earlier_kernels();
  if (threadIdx.x == 0) scout.recall();
}

/// A sequence's KV head has a ticket for merging the parts of each block of queries, and then one for its new keys.
__device__ unsigned* ticket_of(const Params& params, int index, int number) {
  return params.tickets + (index * gridDim.y + blockIdx.y) * (params.division.row_blocks + 1) + number;
}

template <class L>
constexpr int kMostBlocksPerSm = L::kDim <= 128 && L::kHalves == 1 ? 3 : 2;

/// In a cluster, a tile goes on from the maxima of the one before, which come as `message` unless that is negative.
template <class L>
__device__ __forceinline__ void raise_maxima(WarpAttention<L>& attention, const Relay<L::kColumns>& relay,
                                             const ScoreScale& scale, int message, bool is_last) {
  float most[L::kHalves];
  attention.find_most(most);
  if (relay.is_used() && message >= 0) relay.receive_maxima(message, attention.rows);
  attention.raise(most, scale.to_base2());
  if (relay.is_used() && !is_last) relay.send_maxima(attention.rows);
}

/// Likewise for the sums.
template <class L>
__device__ __forceinline__ void weigh_tile(WarpAttention<L>& attention, const Relay<L::kColumns>& relay, int stage,
                                           int message, bool is_last) {
  const auto operands = attention.load_operands(stage);
  if (relay.is_used() && message >= 0) relay.receive_sums(message, attention.rows);
  attention.weigh(operands);
  if (relay.is_used() && !is_last) relay.send_sums(attention.rows);
}

template <class L>
__global__ void __maxnreg__(kMostBlocksPerSm<L> == 3 ? 80 : 128)
    attention_decode_kernel(const __grid_constant__ Params params) {
  // cp.async is slower where a line of the cache does not land on a line of shared memory.
  extern __shared__ __align__(kLineBytes) uint4 decode_memory[];
  auto& shared = *reinterpret_cast<typename L::Shared*>(decode_memory);
  const Problem& p = params.problem;
  const Division& division = params.division;
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  if (!params.rotation.starts_early) {
    if (division.is_one_wave) prefetch_likely_tile<L>(params, warp);
    await_earlier_kernels();
  }
  const Work<L::kTileKeys> work(p, division);
  if (!work.exists()) return;
  const QueryRows& queries = work.queries;
  TileLoader<L> loader(params, work, warp);
#pragma unroll 1
  for (int stage = 0; stage < L::kStages; ++stage) {
    loader.start_keys(shared.keys[stage]);
    loader.start_values(shared.values[stage]);
  }
  const typename L::Tokens tokens(p, params.rotation, queries, shared.queries, shared.tokens());
  const Relay<L::kColumns> relay(reinterpret_cast<std::byte*>(shared.tokens() + tokens.count()), division, work.rank,
                                 queries.count, warp);
  const auto first_pass = tokens.prepare();
  WarpAttention<L> attention(p, work, shared, warp);
  Results<L> results(params, work, attention, warp);
  relay.open();
  scout_and_await_earlier_kernels<L>(params, shared.scout, warp);
  const ScoreScale scale{L::kIsFloat8 ? p.scale * p.k_descale.at(queries.index, queries.kv_head) : p.scale, p.softcap};
  const float value_scale = L::kIsFloat8 ? p.v_descale.at(queries.index, queries.kv_head) : 1;
  tokens.make(first_pass, tokens.load(first_pass));
  tokens.make_later_passes();
  __syncthreads();

  const bool has_sums = L::kValueWarps == kWarps || warp < L::kValueWarps;
  const unsigned readers = division.row_blocks * work.share.parts;
  unsigned reader = 0;
  int message = work.rank == 0 ? -1 : 0;
  for (int tile = work.first_own_tile(), stage = 0;; ++message, stage = (stage + 1) % L::kStages) {
    const bool is_last = tile + 1 == work.end_tile;
    loader.template finish</*kIsValues=*/false>(shared.keys[stage], tile, tokens);
    if (loader.has_keys()) attention.score(stage, tile, scale);
    __syncthreads();
    raise_maxima(attention, relay, scale, message, is_last);
    if (loader.has_keys()) attention.exponentiate(scale.to_base2());
    loader.start_keys(shared.keys[stage]);
    loader.template finish</*kIsValues=*/true>(shared.values[stage], tile, tokens);
    __syncthreads();

    // By now all of this part's blocks have used what they read of the new tokens, so the ticket needs no fence.
    if (is_last && readers == 1) {
      tokens.write_queries();
      tokens.write_keys_and_values();
    } else if (is_last && tokens.count() > 0 && threadIdx.x == 0) {
      reader = atomicInc(ticket_of(params, queries.index, division.row_blocks), readers - 1);
    }
    if (has_sums) weigh_tile(attention, relay, stage, message, is_last);
    const int span = tile >> division.log_span_tiles;
    if (is_last || (tile + 1) >> division.log_span_tiles != span) {
      results.end_span(span - work.first_span);
      attention.start_span();
    }
    if (is_last) break;
    tile += division.cluster_blocks;
    if (tile >= work.end_tile) return;
    __syncthreads();
    loader.start_values(shared.values[stage]);
  }

  const int parts = work.share.parts;
  if (parts == 1 || arrives_last(ticket_of(params, queries.index, work.row_block), parts)) {
    if (parts > 1) results.merge_parts();
    results.write(value_scale);
    if (readers > 1) tokens.write_queries();
  }
  if (readers > 1 && __syncthreads_or(reader == readers - 1 ? 1 : 0) != 0) tokens.write_keys_and_values();
}

/// What the host needs to know of one instance of the kernel.
struct Instance {
  template <class L>
  static Instance of() {
    return {attention_decode_kernel<L>, kMostBlocksPerSm<L>,
            sizeof(typename L::Shared), sizeof(typename L::Tokens::Token),
            Relay<L::kColumns>::bytes,  4 * L::kValueWarps * sizeof(SpanRow<L::kColumns>)};
  }

  template <class T, class Cached, int kDim>
  static Instance for_rows(int rows) {
    return rows <= 8 ? of<Layout<T, Cached, kDim, 1>>() : of<Layout<T, Cached, kDim, 2>>();
  }

  static Instance for_problem(const Problem& p, int rows) {
    Instance instance{};
    visit_half_type(p.dtype, [&](auto element) {
      visit_head_dim(p.head_dim, [&](auto size) {
        using T = decltype(element);
        constexpr int kDim = decltype(size)::value;
        instance = p.has_float8_cache ? for_rows<T, uint8_t, kDim>(rows) : for_rows<T, T, kDim>(rows);
      });
    });
    return instance;
  }

  void (*kernel)(Params);
  int most_blocks_per_sm;  ///< By registers.
  size_t fixed_bytes;
  size_t token_bytes;
  int (*relay_bytes)(int rows);
  size_t slot_row_bytes;
};

/// The instance and the grid for a shape.
class Sizing {
 public:
  /// `rotates` says whether the queries' tokens are new, and so not yet in the cache.
  Sizing(const Problem& p, bool rotates) : new_tokens_(rotates ? p.max_queries : 0) {
    divide_queries(p, 16);
    if (bytes_for(/*in_cluster=*/traits().has_wgmma) > available_shared_memory(instance.kernel)) divide_queries(p, 8);
    divide_keys(p);
    // Rounding gives a sequence at most one part more than its exact share.
    const int64_t shares = std::min<int64_t>(p.batch + division.wanted_shares, int64_t{p.batch} * division.most_spans);
    grid = {dim3(division.row_blocks * division.cluster_blocks, p.num_kv_heads, shares), kThreads,
            bytes_for(division.cluster_blocks > 1)};
    division.is_one_wave = all_blocks() <= instance.most_blocks_per_sm * traits().multiprocessors;
    // The blocks that have work, if the sequences are equally long.
    const int parts =
        std::clamp((2 * division.wanted_shares + p.batch) / std::max(2 * p.batch, 1), 1, division.most_spans);
    even_out_waves(int64_t{grid.blocks.x} * grid.blocks.y * p.batch * parts);
  }

  /// For a call that starts early.
  Scouting scouting_for(const Problem& p) const {
    constexpr int kMostSequences = 64;  // Later ones start so late that their pieces might have left L2.
    const int width = p.num_kv_heads * p.head_dim;
    const auto is_dense = [&](const ops::Heads& cache) {
      return cache.head_stride == p.head_dim && cache.row_stride == width;
    };
    const int skipped_keys = division.cluster_blocks * tile_keys(p.head_dim);
    if (!traits().has_dependent_launch || p.batch == 0 || p.max_keys <= skipped_keys || !is_dense(p.k) ||
        !is_dense(p.v))
      return {};
    const auto blocks = static_cast<int>(std::min<int64_t>(all_blocks(), traits().multiprocessors));
    const int sequences = std::min(p.batch, kMostSequences);
    const int piece_bytes = kPieceKeys * width * (p.has_float8_cache ? 1 : 2);
    const int pieces = std::min(static_cast<int>(traits().l2_bytes / 3 / piece_bytes), blocks * kWarpSize);
    return {blocks, sequences, pieces / (2 * sequences), piece_bytes, skipped_keys / kPieceKeys};
  }

  Division division{};
  Instance instance{};
  Grid grid{};

 private:
  int64_t all_blocks() const { return int64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z; }

  size_t bytes_for(bool in_cluster) const {
    return instance.fixed_bytes + new_tokens_ * instance.token_bytes +
           (in_cluster ? instance.relay_bytes(division.block_rows) : 0);
  }

  int blocks_per_sm(size_t bytes) const {
    int blocks = instance.most_blocks_per_sm;
    while (blocks > 1 && bytes > available_shared_memory(instance.kernel, blocks)) --blocks;
    return blocks;
  }

  void divide_queries(const Problem& p, int most_rows) {
    const int rows = p.max_queries * p.group_size();
    division.block_rows = ceil_div(rows, ceil_div(rows, most_rows));
    division.row_blocks = ceil_div(rows, division.block_rows);
    instance = Instance::for_problem(p, division.block_rows);
  }

  void divide_keys(const Problem& p) {
    constexpr int kWantedBlocksPerSm = 4;
    const int tile = tile_keys(p.head_dim);
    // The most keys that a sequence's queries see, and the most tiles or spans that those touch.
    const int reach = std::max(std::min(p.max_keys, p.window_left + p.max_queries), 1);
    const auto most_of = [&](int size) {
      return std::min(ceil_div(std::max(p.max_keys, 1), size), ceil_div(reach, size) + 1);
    };
    division.log_span_tiles = log2_of(span_keys() / tile);
    division.most_spans = most_of(span_keys());
    const int share_blocks = p.num_kv_heads * division.row_blocks;
    const int64_t spans = int64_t{p.batch} * share_blocks * std::max(reach / span_keys(), 1);
    const int largest = traits().has_wgmma ? std::min(kMostClusterBlocks, most_of(tile)) : 1;
    division.cluster_blocks = cluster_that_fits(spans, largest, blocks_per_sm(bytes_for(/*in_cluster=*/true)));
    division.wanted_shares = division.cluster_blocks > 1
                                 ? p.batch * division.most_spans
                                 : std::max(kWantedBlocksPerSm * traits().multiprocessors / share_blocks, 1);
  }

  /// The most blocks for each of `clusters` that all run at once. A cluster must lie within one GPC, so those of more
  /// than two leave gaps.
  static int cluster_that_fits(int64_t clusters, int largest, int blocks_per_sm) {
    const int places = blocks_per_sm * traits().multiprocessors;
    int blocks = largest;
    while (blocks > 1 && clusters * blocks > (blocks > 2 ? places * 4 / 5 : places)) --blocks;
    return blocks;
  }

  /// Where two blocks on each SM would fill the last wave much better than three, this asks for too much memory for
  /// three.
  void even_out_waves(int64_t blocks) {
    const int sms = traits().multiprocessors;
    // Larger clusters need the third place to fit their GPCs, and short pairs gain more by leaving room for a GEMM.
    const bool may_thin = division.cluster_blocks == 1 || (division.cluster_blocks == 2 && division.most_spans > 1);
    if (blocks <= sms || !may_thin || blocks_per_sm(grid.shared_bytes) != 3) return;
    if (5 * round_up(blocks, 2 * sms) < 4 * round_up(blocks, 3 * sms)) {
      grid.shared_bytes = available_shared_memory(instance.kernel, 3) + kLineBytes;
    }
  }

  static int log2_of(int power) { return power > 1 ? 1 + log2_of(power / 2) : 0; }

  int new_tokens_;
};

class Decoder {
 public:
  static constexpr std::string_view kName = "attention_decode_kernel";
  static constexpr bool kTakesFloat8Cache = true;

  static Refusal refusal(const ops::FlashAttnWithKvcache& args, bool rotates) {
    const Problem p = args.problem();
    if (p.batch > kMostBatch) return text("takes at most {} sequences", kMostBatch);
    if (const Refusal refusal = refusal_for_decoding(args)) return refusal;
    const Sizing sizing(p, rotates);
    return refusal_for_shared_memory(sizing.instance.kernel, sizing.grid.shared_bytes);
  }

  Decoder(const Problem& p, bool rotates)
      : sizing_(p, rotates), tickets_(int64_t{p.batch} * p.num_kv_heads * (sizing_.division.row_blocks + 1)) {
    // The most for any shape, since all share the kernel.
    reserve_shared_memory(sizing_.instance.kernel, available_shared_memory(sizing_.instance.kernel));
  }

  int64_t workspace_bytes(const Problem& p) const {
    const Division& division = sizing_.division;
    if (division.most_spans == 1) return 0;
    const int64_t slots = int64_t{std::min(p.batch, division.wanted_shares)} * division.most_spans;
    return slots * p.num_kv_heads * division.row_blocks * division.block_rows *
           static_cast<int64_t>(sizing_.instance.slot_row_bytes);
  }

  void run(const Problem& p, const Rotation& rotation, const Launch& launch) const {
    const Params params{p,
                        rotation,
                        sizing_.division,
                        rotation.starts_early ? sizing_.scouting_for(p) : Scouting{},
                        launch.workspace,
                        tickets_.data()};
    const auto kernel = sizing_.instance.kernel;
    prefer(kernel, Carveout::kAll);
    if (sizing_.division.cluster_blocks == 1) return launch_kernel(kernel, sizing_.grid, launch, params);
    if (p.batch > 0) launch_clusters(kernel, sizing_.grid, sizing_.division.cluster_blocks, launch, params);
  }

 private:
  Sizing sizing_;
  Tickets tickets_;
};

}  // namespace

void add_attention_mma_decode(Registry& registry) { add_decoder<Decoder>(registry); }

}  // namespace tenon::cuda
