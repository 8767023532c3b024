#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/quantized_providers.cuh"
#include "providers/cuda/nvidia/quantized_wgmma.cuh"

// Quantised products on Hopper: 4-bit weights as wgmma's register operand, and float8 times float8. One producer thread
// fills a pipeline by TMA, and under PDL it starts on the weights before the previous kernel ends.
//
// With few tokens, a cluster splits K, and reduces through distributed shared memory. With many, the blocks are
// persistent. They leave a tile's totals in shared memory, and three spare warps write them out during the next tile.
namespace tenon::cuda::quantized {
namespace {

[[maybe_unused]] constexpr int kWriterWarps = kWarpgroupWarps - 1;

__host__ __device__ constexpr int threads_for(int tile_tokens) {
  return kMultipliers + (tile_tokens == kWideTokens ? kWarpgroupSize : kWarpSize);
}

struct Schedule {
  int stages = 0;
  Eviction eviction = Eviction::kNormal;
  bool is_persistent = false;
};

struct Params {
  TensorMap weights;
  Product product;
  Schedule schedule;
};

template <class T, Format kFormat, int kTokens>
class Block {
 public:
  __device__ explicit Block(const Params& params) : map_(params.weights), p_(params.product), s_(params.schedule) {
    if (threadIdx.x == kMultipliers) {
      prefetch_map(map_);
      header_.totals_filled.init(kMultipliers);
      header_.totals_emptied.init(kWriterWarps * kWarpSize);
      header_.ring.init(1, Place::kReaders);
    }
    __syncthreads();
  }

  /// The producer, which is one thread.
  __device__ void load() const {
    if (!p_.has_immutable_weights) await_earlier_kernels();
    Place at(s_.stages);
    for_each_task([&](const Task& task, int done) {
      int step = task.first_step;
      if (done == 0) {
        const int end = min(step + s_.stages, task.end_step);
        Place ahead = at;
        for (int early = step; early < end; ++early, ahead.advance())
          load_weights(task, early, ahead, ahead.await_empty());
        await_earlier_kernels();
        for (; step < end; ++step, at.advance()) load_input(task, step, at, at.await_empty());
      }
      for (; step < task.end_step; ++step, at.advance()) {
        Barrier& full = at.await_empty();
        load_weights(task, step, at, full);
        load_input(task, step, at, full);
      }
    });
  }

  __device__ void multiply(int warp) const {
    if (!p_.has_immutable_weights) await_earlier_kernels();
    Place at(s_.stages);
    Turns<kTokens>::start(warp);
    for_each_task([&](const Task& task, int done) {
      WarpProduct<T, kFormat, kTokens> product(p_, task, warp);
      if (done == 0) await_earlier_kernels();
      product.run(at, task.end_step - task.first_step, p_.spans.steps, totals_at(),
                  [&] { is_persistent() ? header_.totals_emptied.wait(done - 1) : sync_threads(1, kMultipliers); });
      is_persistent() ? header_.totals_filled.arrive() : write_with_cluster(task, warp);
    });
    await_earlier_kernels();  // In case there was no task.
  }

  /// The epilogue of a persistent block.
  __device__ void write(int warp) const {
    if (!is_persistent()) return;
    await_earlier_kernels();
    for_each_task([&](const Task& task, int done) {
      const TileWriter<T, ceil_div(kTokens, kWriterWarps)> writer(p_, task, warp, kWriterWarps);
      header_.totals_filled.wait(done);
      writer.template write<3, 1>(1, [&](int /*part*/, int offset) { return totals_at() + offset; });
      header_.totals_emptied.arrive();
    });
  }

 private:
  using Place = Cursor<kFormat, kTokens>;
  static constexpr int kRecordBytes = hopper_layout(kFormat, kTokens).record_bytes();

  __device__ bool is_persistent() const { return kTokens == kWideTokens && s_.is_persistent; }

  /// A persistent block's totals come after the stages. Those of others overwrite them.
  __device__ float* totals_at() const {
    return reinterpret_cast<float*>(Place::stage_at(is_persistent() ? s_.stages : 0));
  }

  /// Calls `visit(task, tasks done)` for those of this block's tasks that have tokens.
  template <class Visit>
  __device__ void for_each_task(const Visit& visit) const {
    int done = 0;
    auto index = static_cast<int>(blockIdx.x);
    do {
      const Task task = p_.task(index);
      if (task.tile.rows > 0) visit(task, done++);
      index += static_cast<int>(gridDim.x);
    } while (kTokens == kWideTokens && index < p_.num_tasks());
  }

  __device__ void load_weights(const Task& task, int step, const Place& at, Barrier& full) const {
    full.arrive_expecting(weight_tile_bytes(kFormat) + kRecordBytes);
    load_box(at.weights(), map_, {step * row_bytes(kFormat), task.weight_tile * p_.tile_columns(), 0, task.tile.expert},
             full, s_.eviction);
  }

  __device__ void load_input(const Task& task, int step, const Place& at, Barrier& full) const {
    load_bytes(at.record(), p_.record(task, step, kRecordBytes), kRecordBytes, full);
  }

  __device__ void write_with_cluster(const Task& task, int warp) const {
    const int parts = p_.blocks_per_tile();
    const int rank = static_cast<int>(blockIdx.x) % parts;
    const TileWriter<T> writer(p_, task, rank * kMultiplierWarps + warp, parts * kMultiplierWarps);
    parts > 1 ? meet_cluster() : sync_threads(1, kMultipliers);
    writer.template write<kTokens <= 16 ? 1 : 2, kMostSpans>(
        parts, [&](int part, int offset) { return in_block(part, totals_at() + offset); });
    if (parts > 1) meet_cluster();  // No block may end while another reads it.
  }

  const TensorMap& map_;
  const Product& p_;
  const Schedule& s_;
  Header& header_ = shared_storage<Header>();
};

/// Whether the accumulators leave registers for a second block on the SM.
__host__ __device__ constexpr bool shares_sm(Format format, int tile_tokens) {
  return tile_tokens <= (format == Format::kFloat8 ? 64 : 32);
}

template <class T, Format kFormat, int kTokens>
__global__ void __launch_bounds__(threads_for(kTokens), shares_sm(kFormat, kTokens) ? 2 : 1)
    quantized_wgmma_kernel(const __grid_constant__ Params params) {
  if constexpr (kHasWgmma) {
    constexpr int kMultiplierRegisters = 224;
    constexpr int kOtherRegisters = 56;
    const Block<T, kFormat, kTokens> block(params);
    const int warp = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
    if (warp < kMultiplierWarps) {
      if constexpr (kTokens == kWideTokens) claim_registers<kMultiplierRegisters>();
      block.multiply(warp);
    } else {
      if constexpr (kTokens == kWideTokens) {
        release_registers<kOtherRegisters>();
        if (warp > kMultiplierWarps) return block.write(warp - kMultiplierWarps - 1);
      }
      if (is_elected()) block.load();
    }
  }
}

template <class T, Format kFormat>
auto kernel_for(int tile_tokens) {
  if (tile_tokens == kLeastTileTokens) return quantized_wgmma_kernel<T, kFormat, kLeastTileTokens>;
  if (tile_tokens == 16) return quantized_wgmma_kernel<T, kFormat, 16>;
  if (tile_tokens == 32) return quantized_wgmma_kernel<T, kFormat, 32>;
  if (tile_tokens == 64) return quantized_wgmma_kernel<T, kFormat, 64>;
  return quantized_wgmma_kernel<T, kFormat, kWideTokens>;
}

class WgmmaMultiplier {
 public:
  static constexpr std::string_view kName = "stage_input_kernel+quantized_wgmma_kernel";

  static Refusal refusal(const ProductCall& call) { return refusal_for_wgmma(call); }

  static int tile_tokens(int tokens) {
    int size = kLeastTileTokens;
    while (size < std::min(tokens, kWideTokens)) size *= 2;
    return size;
  }

  WgmmaMultiplier(const ProductCall& call, const TokenTiles& tiles)
      : format_(format_of(call.matrix)),
        layout_(hopper_layout(format_, tiles.tile_tokens)),
        staged_bytes_(int64_t{tiles.count} * call.steps() * layout_.record_bytes()) {
    visit_half_type(call.out.dtype, [&](auto element) {
      using T = decltype(element);
      kernel_ = format_ == Format::kInt4 ? kernel_for<T, Format::kInt4>(tiles.tile_tokens)
                                         : kernel_for<GPU_BFLOAT16, Format::kFloat8>(tiles.tile_tokens);
    });
    // Products of other shapes share the kernel, and so its reservation.
    const auto available = static_cast<int>(available_shared_memory(kernel_));
    reserve_shared_memory(kernel_, available);

    const Spans spans = spans_for(call);
    const int num_tiles = tiles.count * weight_tiles_for(call);
    const int one_stage = stage_bytes(format_, layout_);
    const int totals = totals_bytes(tiles.tile_tokens);
    s_.is_persistent = tiles.tile_tokens == kWideTokens && prefers_persistence(num_tiles, spans);
    const int blocks = s_.is_persistent ? std::min(num_tiles, traits().multiprocessors) : num_tiles * spans.count;
    // Under PDL, blocks start wherever there is room, which may be two on one SM and none on the next. So if each can
    // have an SM, it takes just over half of the shared memory. That still leaves room for a block of most neighbours.
    const int half = static_cast<int>(available_shared_memory(kernel_, /*blocks_per_sm=*/2));
    const int least_bytes = blocks <= traits().multiprocessors ? half + 3 * kTileAlignment : 0;
    const int room =
        shares_sm(format_, tiles.tile_tokens) ? std::max(half - 2 * kTileAlignment, least_bytes) : available;
    const int ring_bytes = room - static_cast<int>(sizeof(Header)) - (s_.is_persistent ? totals : 0);
    s_.stages = std::min({ring_bytes / one_stage, kMostStages, s_.is_persistent ? kMostStages : spans.steps});
    const bool reads_weights_once = tiles.count == 1 || (tiles.is_routed && tiles.tile_tokens < kWideTokens);
    s_.eviction = reads_weights_once ? Eviction::kFirst : Eviction::kNormal;
    const int stages_bytes = s_.stages * one_stage;
    const size_t used = sizeof(Header) + (s_.is_persistent ? stages_bytes + totals : std::max(stages_bytes, totals));
    grid_ = {static_cast<unsigned>(blocks), threads_for(tiles.tile_tokens), std::max<size_t>(used, least_bytes)};
  }

  int64_t workspace_bytes() const { return staged_bytes_; }

  void run(const ProductCall& call, const TokenTiles& tiles, std::byte* workspace, const Launch& launch) const {
    stage_input(call, tiles, layout_, workspace, launch);
    Params params{map_of_tiles(call), Product(call, tiles, workspace, /*splits=*/!s_.is_persistent), s_};
    params.product.scales_totals = format_ == Format::kFloat8 && call.matrix.groups() == 1;
    launch_clusters(kernel_, grid_, params.product.blocks_per_tile(), launch, params);
  }

 private:
  Format format_;
  StagedLayout layout_;
  int64_t staged_bytes_;
  void (*kernel_)(Params) = nullptr;
  Schedule s_{};
  Grid grid_{};
};

}  // namespace
}  // namespace tenon::cuda::quantized

namespace tenon::cuda {

void add_quantized_wgmma(Registry& registry) { quantized::add_providers<quantized::WgmmaMultiplier>(registry); }

}  // namespace tenon::cuda
