#include "providers/cuda/nvidia/ggml_product.cuh"

// GGUF blocks times one or two rows, which is bound by reading the weights. Each SM has two blocks, which each take a
// range of tiles. A block's warps share out their splits of K, and each streams its own weights through a ring in
// shared memory, which it fills before the wait for the previous kernel. Every block normalises and rounds the whole
// input itself, which is quicker than waiting for another kernel.
namespace tenon::cuda {
namespace {

constexpr int kThreads = kNormThreads;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMostRows = 2;
constexpr int kMostBlockTiles = 64;
constexpr int kStages = 2;
/// They fill an SM. One block, with room beside it for the next kernel's, is a quarter slower.
constexpr int kBlocksPerSm = 2;

/// A block's dynamic shared memory holds the rings, the int8 input, and then the normalised input or the sums.
struct Sizes {
  int blocks;  ///< That multiply, for each tile of rows.
  int rows;
  int input_offset;
  int scratch_offset;
  int shared_bytes;
};

/// Walks the slices of one warp. Its tasks are every kWarps-th of the block's (tile, split) pairs.
struct Cursor {
  __device__ Cursor(const BlockProduct& product, int own_expert, int first, int count)
      : p(product), expert(own_expert), first_tile(first), tiles(count) {
    enter();
  }

  __device__ bool is_done() const { return tile >= tiles; }
  __device__ bool ends_task() const { return slice + 1 >= end; }

  __device__ void advance() {
    if (++slice < end) return;
    split += kWarps;
    enter();
  }

  __device__ void enter() {
    const int passed = split * inverse_splits >> 8;
    tile += passed;
    split -= passed * p.splits;
    slice = split * p.split_slices;
    end = min(slice + p.split_slices, p.slices);
    weights = WeightTile(p, expert, first_tile + tile);
  }

  const BlockProduct& p;
  int expert;
  int first_tile;
  int tiles;
  int inverse_splits = ceil_div(1 << 8, p.splits);  ///< In fixed point, which divides such small numbers exactly.
  int tile = 0;
  int split = static_cast<int>(threadIdx.x / kWarpSize);
  int slice;
  int end;
  WeightTile weights;
};

/// Leaves the block's rows in `slices`, slice by slice, as int8.
template <class T>
__device__ void prepare_input(const BlockProduct& p, const BlockRows& rows, Int8Slice* slices, T* scratch) {
  const bool has_norm = p.norm.is_applied;
  if (has_norm) {
    for (int row = 0; row < rows.count(); ++row) {
      p.norm.apply<T>(scratch + row * p.depth, nullptr, p.input.row<T>(row), row, p.depth);
    }
    __syncthreads();
  }
  const int runs = p.slices * kSliceRuns;
  for (auto i = static_cast<int>(threadIdx.x); i < rows.count() * runs; i += kThreads) {
    const int row = i / runs;
    const int run = i - row * runs;
    round_run(slices[run / kSliceRuns * rows.count() + row],
              has_norm ? scratch + row * p.depth : p.input.row<T>(rows.of_input(row)), p.input.is_wide, p.depth, run);
  }
}

/// The norm updates its input and the residual in place, yet every block reads them. So the grid has one more block,
/// which waits until the others have counted themselves done with reading, and then writes both.
template <class T>
__device__ void write_norm(const BlockProduct& p, unsigned* readers) {
  if (threadIdx.x == 0) {
    while (*static_cast<volatile unsigned*>(readers) != blockIdx.x) {
    }
    *readers = 0;
  }
  __syncthreads();
  for (int row = 0; row < p.rows; ++row) {
    p.norm.apply(p.input.row<T>(row), p.norm.residual.row<T>(row), p.input.row<T>(row), row, p.depth);
  }
}

/// A warp's pipeline, in which `ahead` copies the slices that `at` multiplies.
class WeightStream {
 public:
  __device__ WeightStream(const Cursor& first, uint8_t* ring) : at_(first), ahead_(first), ring_(ring) {}

  template <int kFormat>
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) refill<kFormat>(stage);
  }

  template <int kFormat>
  __device__ __forceinline__ void multiply(const uint8_t* inputs, int rows, const PartialSums& partials) {
    const InputFragments places(rows);
    float sums[1][1][4] = {};
#pragma unroll 1
    for (int stage = 0; !at_.is_done(); at_.advance(), stage = (stage + 1) % kStages) {
      await_copy_groups<kStages - 1>();
      __syncwarp();
      const uint8_t* const copied = ring_ + stage * 2 * kBrickBytes<kFormat>;
      multiply_slice<kFormat>(sums, copied, inputs + at_.slice * rows * kInputPitch, places);
      __syncwarp();
      refill<kFormat>(stage);
      if (!at_.ends_task()) continue;
      partials.store(sums[0][0], at_.split, at_.tile, 0, rows);
#pragma unroll
      for (float& sum : sums[0][0]) sum = 0;
    }
  }

 private:
  template <int kFormat>
  __device__ __forceinline__ void refill(int stage) {
    if (!ahead_.is_done()) {
      ahead_.weights.copy<kFormat>(ring_ + stage * 2 * kBrickBytes<kFormat>, ahead_.slice);
      ahead_.advance();
    }
    commit_copies();
  }

  Cursor at_;
  Cursor ahead_;
  uint8_t* ring_;
};

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ggml_few_rows_kernel(const __grid_constant__ BlockProduct p, const Sizes sizes, unsigned* readers) {
  extern __shared__ __align__(kLineBytes) uint8_t memory[];
  const auto block = static_cast<int>(blockIdx.x);
  const bool loads_early = p.loads_early && block < sizes.blocks;
  if (!loads_early) await_earlier_kernels();
  if (block == sizes.blocks) return with_float_type(p.dtype, [&](auto t) { write_norm<decltype(t)>(p, readers); });
  const BlockRows rows(p, static_cast<int>(blockIdx.y), sizes.rows);
  if (rows.count() == 0) return;

  const int share = p.tiles() / sizes.blocks;
  const int left_over = p.tiles() - share * sizes.blocks;
  const int first_tile = block * share + min(block, left_over);
  const int tiles = share + (block < left_over ? 1 : 0);
  WeightStream stream(Cursor(p, rows.expert(), first_tile, tiles),
                      memory + threadIdx.x / kWarpSize * (sizes.input_offset / kWarps));
  visit_format(p.format, [&](auto format) { stream.start<format.value>(); });
  if (p.norm.weight != nullptr && threadIdx.x * kLineBytes < 2U * p.depth) {
    prefetch_to_l2(static_cast<const uint8_t*>(p.norm.weight) + threadIdx.x * kLineBytes);
  }
  if (loads_early) await_earlier_kernels();

  uint8_t* const inputs = memory + sizes.input_offset;
  void* const scratch = memory + sizes.scratch_offset;
  with_float_type(p.dtype, [&](auto t) {
    prepare_input(p, rows, reinterpret_cast<Int8Slice*>(inputs), static_cast<decltype(t)*>(scratch));
  });
  __syncthreads();
  if (p.norm.is_applied && threadIdx.x == 0) atomicAdd(readers, 1);

  const int width = tiles * kTileWeights;
  const PartialSums partials{static_cast<float*>(scratch), p.splits, rows.count() * width, width};
  visit_format(p.format, [&](auto format) { stream.multiply<format.value>(inputs, rows.count(), partials); });
  __syncthreads();
  with_float_type(p.dtype, [&](auto t) { write_results<decltype(t)>(p, rows, first_tile, tiles, partials); });
}

Sizes sizes_for(const BlockProduct& p, int rows) {
  const int resident = kBlocksPerSm * traits().multiprocessors - (p.norm.is_applied ? 1 : 0);
  const int blocks =
      std::clamp(resident / std::max(p.num_expert_tiles, 1), ceil_div(p.tiles(), kMostBlockTiles), p.tiles());
  const int normalized_bytes = p.norm.is_applied ? p.depth * static_cast<int>(size_of(p.dtype)) : 0;
  const int sum_bytes = p.splits * ceil_div(p.tiles(), blocks) * kTileWeights * int{sizeof(float)};
  const int input_offset = kWarps * kStages * 2 * p.brick_bytes;
  const int scratch_offset = input_offset + rows * p.slices * kInputPitch;
  return {blocks, rows, input_offset, scratch_offset, scratch_offset + rows * std::max(normalized_bytes, sum_bytes)};
}

}  // namespace

bool FewRowsProduct::takes(const BlockProduct& product, int block_rows) {
  return block_rows <= kMostRows &&
         !refusal_for_shared_memory(ggml_few_rows_kernel, sizes_for(product, block_rows).shared_bytes);
}

void FewRowsProduct::run(const BlockProduct& product, const Launch& launch) const {
  const bool is_experts = product.is_experts();
  const Sizes sizes = sizes_for(product, is_experts ? kMostRows : product.rows);
  const dim3 blocks(sizes.blocks + (product.norm.is_applied ? 1 : 0), is_experts ? product.num_expert_tiles : 1);
  const auto kernel = ggml_few_rows_kernel;
  reserve_shared_memory(kernel, available_shared_memory(kernel));
  prefer(kernel, Carveout::kAll);
  launch_kernel(kernel, {blocks, kThreads, static_cast<size_t>(sizes.shared_bytes)}, launch, product, sizes,
                readers_.data());
}

}  // namespace tenon::cuda
