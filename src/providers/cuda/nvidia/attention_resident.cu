#include "providers/cuda/nvidia/decode_providers.cuh"
#include "providers/cuda/nvidia/resident_warps.cuh"

// Decode attention on Hopper for a few sequences of one span, which is bound by latency. It follows
// attention_order.cuh, so a query gets the bits that prefill would give it.
//
// A cluster loads all of a KV head's keys and values before the PDL wait. After it, each block makes the queries and
// scores its own keys. The blocks exchange their maxima and then their weights, and each multiplies its own dimensions
// of the values.
namespace tenon::cuda {
namespace {

using namespace resident;

/// A bit for each new token that has a slot. The whole block must call it, and synchronises.
template <class B>
__device__ unsigned find_cached_tokens(const B& block) {
  __syncthreads();
  const int token = lane_index();
  return __ballot_sync(kAllLanes, token < block.tokens.count() && block.tokens[token].slot.block >= 0 ? 1 : 0);
}

template <class B>
__device__ void attend(const Params& params) {
  const B block(params);
  const typename B::Tokens& tokens = block.tokens;
  const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  block.start_copies(warp);
  const auto first_pass = tokens.prepare();
  const bool has_later_passes = pinned(tokens.has_later_passes() ? 1 : 0) != 0;
  // The last warps weigh, since they have the least else to do.
  const int weighers = block.layout.weighing_warps();
  const bool weighs = kWarps - 1 - warp < weighers;
  Weigher<B> weigher(block, params.rotation.gate, kWarps - 1 - warp);
  if (warp == kWarps / 2) block.expect_messages();
  const unsigned cached_tokens = find_cached_tokens(block);
  const Scorer<B> scorer(block, warp, cached_tokens);
  const ScoreScale scale{block.p.scale, block.p.softcap};
  await_copies();
  meet_cluster();
  only_await_earlier_kernels();

  tokens.make(first_pass, tokens.load(first_pass));
  if (has_later_passes) tokens.make_later_passes();
  __syncthreads();
  scorer.score(scale);
  if (weighs) {
    weigher.put_in_new_values(cached_tokens);
    weigher.open_gates();
    sync_threads(1, weighers * kWarpSize);
  }
  block.arrivals().maxima.wait(0);
  scorer.exponentiate(scale.to_base2());
  signal_cluster();
  if (weighs) {
    block.arrivals().weights.wait(0);
    weigher.run();
  }
  await_cluster();  // The operator works in place, and now every block has read.
  if (B::rank() == 0) tokens.write_keys_and_values();
  if (B::rank() == 1) tokens.write_queries();
}

// The registers leave room for two blocks of the GEMVs around it.
template <class B>
__global__ void __maxnreg__(96) attention_resident_kernel(const __grid_constant__ Params params) {
  if constexpr (kHasWgmma) {
    start_next_kernel();  // This one is too short for the next to load its weights later.
    if (!params.rotation.starts_early) only_await_earlier_kernels();
    attend<B>(params);
  }
}

/// The instance and the grid for a shape.
class Sizing {
 public:
  /// `rotates` says whether the queries' tokens are new, and so not yet in the cache.
  Sizing(const Problem& p, bool rotates) : new_tokens_(rotates ? p.max_queries : 0) {
    visit_half_type(p.dtype, [&](auto element) {
      visit_head_dim(p.head_dim, [&](auto size) { divide<Block<decltype(element), decltype(size)::value>>(p); });
    });
  }

  /// A block must have an SM to itself, and leave room there for a GEMM, or it would not start early.
  bool fits() const {
    return int64_t{grid.blocks.x} * grid.blocks.y * grid.blocks.z <= traits().multiprocessors &&
           layout.weighing_warps() <= kWarps && grid.shared_bytes <= available_shared_memory(kernel, 2);
  }

  Layout layout{};
  void (*kernel)(Params) = nullptr;
  Grid grid{};

 private:
  template <class B>
  void divide(const Problem& p) {
    constexpr int kColumns = B::kDim / kColumnDim;
    const int reach = std::min(p.max_keys, p.window_left + p.max_queries);
    const int tiles = std::min(ceil_div(std::max(p.max_keys, 1), B::kTileKeys), ceil_div(reach, B::kTileKeys) + 1);
    kernel = attention_resident_kernel<B>;
    layout.blocks = std::min(cluster_blocks(int64_t{p.batch} * p.num_kv_heads), kColumns);
    layout.most_pieces = tiles * B::kTilePieces;
    layout.group_size = p.group_size();
    layout.rows = p.max_queries * layout.group_size;
    layout.row_groups = ceil_div(layout.rows, kGroupRows);
    layout.group_scorers = kWarps / layout.row_groups;
    layout.log_distinct_rows = layout.rows > 4 ? 3 : layout.rows > 2 ? 2 : layout.rows - 1;
    layout.columns = kColumns / layout.blocks;
    grid = {dim3(layout.blocks, p.num_kv_heads, p.batch), kThreads, B::arrange(layout, new_tokens_)};
  }

  /// A cluster must lie within one GPC, so the largest ones cannot fill the GPU.
  static int cluster_blocks(int64_t clusters) {
    const int sms = traits().multiprocessors;
    if (2 * clusters * kMostClusterBlocks <= sms) return kMostClusterBlocks;
    return 4 * clusters <= sms ? 4 : 2;
  }

  int new_tokens_;
};

class Decoder {
 public:
  static constexpr std::string_view kName = "attention_resident_kernel";
  static constexpr bool kTakesFloat8Cache = false;

  static Refusal refusal(const ops::FlashAttnWithKvcache& args, bool rotates) {
    if (const Refusal refusal = refusal_for_decoding(args)) return refusal;
    const Problem p = args.problem();
    if (p.max_keys > kSpanKeysWithClusters) return text("takes at most {} keys", kSpanKeysWithClusters);
    if (p.key_rows == 0) return "needs a cache";
    const Sizing sizing(p, rotates);
    if (!sizing.fits()) return "is for a few short sequences";
    // Every block receives every query's weights of every piece. More than these cost what the kernel gains.
    constexpr int kMostReceived = 512;
    if (sizing.layout.rows * sizing.layout.most_pieces > kMostReceived) return "has too many queries for its keys";
    return {};
  }

  Decoder(const Problem& p, bool rotates) : sizing_(p, rotates) {
    // The most for any shape, since all share the kernel.
    reserve_shared_memory(sizing_.kernel, available_shared_memory(sizing_.kernel));
    prefer(sizing_.kernel, Carveout::kAll);
  }

  static int64_t workspace_bytes(const Problem& /*p*/) { return 0; }

  void run(const Problem& p, const Rotation& rotation, const Launch& launch) const {
    if (p.batch == 0) return;
    launch_clusters(sizing_.kernel, sizing_.grid, sizing_.layout.blocks, launch, Params{p, rotation, sizing_.layout});
  }

 private:
  Sizing sizing_;
};

}  // namespace

void add_attention_resident(Registry& registry) { add_decoder<Decoder>(registry); }

}  // namespace tenon::cuda
