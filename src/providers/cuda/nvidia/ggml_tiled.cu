#include "providers/cuda/nvidia/ggml_product.cuh"

// GGUF blocks times many rows. One kernel rounds the input to int8. In the next, a block multiplies 8 tiles of weights
// by 16, 32 or 64 rows. Its warps each have weights of their own and share the rows, and cp.async brings both a slice
// at a time. If there are too few blocks to fill the GPU, each takes one split of K, and the last to finish adds them.
namespace tenon::cuda {
namespace {

constexpr int kBlockTiles = 8;
constexpr int kBlockWeights = kBlockTiles * kTileWeights;
constexpr int kSharedStride = kBlockWeights + 4;  // Of the sums. It puts a fragment's rows in different banks.
constexpr int kMostStages = 4;
constexpr int kLeastRows = 16;
constexpr int kMostRows = 64;

/// Scaling takes most of the time, and with two tiles a warp reads half as many activations for it.
constexpr int warp_tiles(int rows) { return rows == kMostRows ? 2 : 1; }
constexpr int threads_for(int rows) { return kBlockTiles / warp_tiles(rows) * kWarpSize; }
constexpr int stage_bytes(int brick_bytes, int rows) { return 2 * kBlockTiles * brick_bytes + rows * kInputPitch; }

/// The int8 input is [slices, rows], so that a block's share of a slice is contiguous and starts on a cache line.
__host__ __device__ int64_t input_stride(const BlockProduct& p) { return round_up(p.rows, kMmaRows); }

/// A row of blocks takes a row of the output, or for experts a sorted choice. With a norm, it is one block.
template <class T>
__global__ void __launch_bounds__(kNormThreads) ggml_round_rows_kernel(Int8Slice* slices, const BlockProduct p) {
  await_earlier_kernels();
  auto row = static_cast<int>(blockIdx.x);
  if (p.is_experts()) {
    const int choice = p.sorted_choices[row];
    if (choice < 0 || choice >= p.rows) return;  // The list ends early if some choices have no expert.
    row = choice / p.choices_per_input;
  }
  T* const values = p.input.row<T>(row);
  if (p.norm.is_applied) {
    p.norm.apply(values, p.norm.residual.row<T>(row), values, row, p.depth);
    __syncthreads();
  }
  for (auto run = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x); run < p.slices * kSliceRuns;
       run += static_cast<int>(gridDim.y * blockDim.x)) {
    round_run(slices[run / kSliceRuns * input_stride(p) + blockIdx.x], values, p.input.is_wide, p.depth, run);
  }
}

/// Waits for all but the latest `pending` groups of copies.
__device__ void await_copy_groups_but(int pending) {
  static_assert(kMostStages == 4);
  if (pending == 2) return await_copy_groups<2>();
  pending == 1 ? await_copy_groups<1>() : await_copy_groups<0>();
}

struct Buffers {
  const Int8Slice* input;
  float* partials;     ///< For split-K over blocks.
  unsigned* arrivals;  ///< Likewise.
  int stages;
};

/// A block's rows of activations. Those that it lacks are not copied, and their sums are not written.
template <int kRows>
class InputTile {
 public:
  __device__ InputTile(const Int8Slice* input, int64_t stride, const BlockRows& rows)
      : first_(input + rows.first()), stride_(stride), bytes_(rows.count() * kInputPitch) {}

  __device__ void copy(uint8_t* stage, int slice) const {
    const auto own = static_cast<int>(threadIdx.x) * kWideBytes;
    const uint8_t* const source = reinterpret_cast<const uint8_t*>(first_ + slice * stride_) + own;
#pragma unroll
    for (int i = 0; i < kRows * kInputPitch; i += threads_for(kRows) * kWideBytes) {
      if (i < bytes_ - own) copy_async(stage + own + i, source + i, /*valid=*/true);
    }
  }

 private:
  const Int8Slice* first_;
  int64_t stride_;
  int bytes_;
};

/// The main loop, which leaves the block's sums in `partials`. `earlier` holds a thread's total of the earlier splits.
template <int kFormat, int kRows>
__device__ __forceinline__ void multiply_block(const BlockProduct& p, const Buffers& buffers, const BlockRows& rows,
                                               uint8_t* memory, Pack<float, 4>* earlier, const PartialSums& partials) {
  constexpr int kTileBytes = 2 * kBrickBytes<kFormat>;
  constexpr int kTiles = warp_tiles(kRows);
  constexpr int kRowTiles = kRows / kMmaRows;
  constexpr int kStageBytes = stage_bytes(kBrickBytes<kFormat>, kRows);
  static_assert(kRows * kSharedStride * sizeof(float) <= 2 * kStageBytes);
  const auto own_tile = static_cast<int>(threadIdx.x / kWarpSize) * kTiles;
  const auto first = static_cast<int>(blockIdx.z) * p.split_slices;
  const int end = gridDim.z > 1 ? min(first + p.split_slices, p.slices) : p.slices;
  const auto weights_in = [&](int stage, int tile) {
    return memory + stage * kStageBytes + (own_tile + tile) * kTileBytes;
  };
  const auto input_in = [&](int stage) { return memory + stage * kStageBytes + kBlockTiles * kTileBytes; };

  WeightTile weights[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    weights[tile] = WeightTile(p, rows.expert(), static_cast<int>(blockIdx.y) * kBlockTiles + own_tile + tile);
  }
  const auto copy_weights = [&](int stage, int slice) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].template copy<kFormat>(weights_in(stage, tile), slice);
  };
  const int ahead = buffers.stages - 1;
#pragma unroll 1
  for (int stage = 0; stage < min(ahead, end - first); ++stage) copy_weights(stage, first + stage);
  if (p.loads_early) await_earlier_kernels();
  const InputTile<kRows> input(buffers.input, input_stride(p), rows);
#pragma unroll 1
  for (int stage = 0; stage < ahead; ++stage) {
    if (first + stage < end) input.copy(input_in(stage), first + stage);
    commit_copies();
  }

  const InputFragments places(kMmaRows);
  float sums[kTiles][kRowTiles][4] = {};
  int stage = 0;
  int free_stage = ahead;
#pragma unroll 1
  for (int slice = first;;) {
#pragma unroll 1
    for (const int split_end = min(slice + p.split_slices, end); slice < split_end; ++slice) {
      await_copy_groups_but(ahead - 1);
      __syncthreads();
      if (slice + ahead < end) {
        copy_weights(free_stage, slice + ahead);
        input.copy(input_in(free_stage), slice + ahead);
      }
      commit_copies();
      multiply_slice<kFormat>(sums, weights_in(stage, 0), input_in(stage), places);
      free_stage = stage;
      stage = stage < ahead ? stage + 1 : 0;
    }
    if (slice > first + p.split_slices) {
#pragma unroll
      for (int i = 0; i < kTiles * kRowTiles; ++i) {
        const Pack<float, 4> total = earlier[i];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i / kRowTiles][i % kRowTiles][j] += total[j];
      }
    }
    if (slice == end) break;
#pragma unroll
    for (int i = 0; i < kTiles * kRowTiles; ++i) {
      float (&sum)[4] = sums[i / kRowTiles][i % kRowTiles];
      earlier[i] = {sum[0], sum[1], sum[2], sum[3]};
      sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
  }
  __syncthreads();  // The sums may overwrite the stages.
#pragma unroll
  for (int i = 0; i < kTiles * kRowTiles; ++i) {
    partials.store(sums[i / kRowTiles][i % kRowTiles], static_cast<int>(blockIdx.z), own_tile + i / kRowTiles,
                   i % kRowTiles * kMmaRows, kRows);
  }
}

template <int kRows>
__global__ void __launch_bounds__(threads_for(kRows), 2)
    ggml_tiled_kernel(const __grid_constant__ BlockProduct p, const Buffers buffers) {
  extern __shared__ __align__(kLineBytes) uint8_t memory[];
  if (!p.loads_early) await_earlier_kernels();
  const BlockRows rows(p, static_cast<int>(blockIdx.x), kRows);
  if (rows.count() == 0) return;

  constexpr int kPartSize = kRows * kBlockWeights;
  const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
  const PartialSums partials =
      gridDim.z > 1 ? PartialSums{buffers.partials + block * p.splits * kPartSize, p.splits, kPartSize, kBlockWeights}
                    : PartialSums{reinterpret_cast<float*>(memory), 1, 0, kSharedStride};
  // Hiding its address keeps this in local memory. In registers, it would make the main loop spill.
  Pack<float, 4> totals[warp_tiles(kRows) * kRows / kMmaRows];
  Pack<float, 4>* earlier = totals;
  asm("" : "+l"(earlier));
  visit_format(p.format,
               [&](auto format) { multiply_block<format.value, kRows>(p, buffers, rows, memory, earlier, partials); });
  if (gridDim.z > 1 && !arrives_last(buffers.arrivals + block, gridDim.z)) return;
  __syncthreads();
  with_float_type(p.dtype, [&](auto t) {
    write_results<decltype(t)>(p, rows, static_cast<int>(blockIdx.y) * kBlockTiles, kBlockTiles, partials);
  });
}

auto kernel_for(int rows) {
  if (rows == kMostRows) return ggml_tiled_kernel<kMostRows>;
  return rows == kLeastRows ? ggml_tiled_kernel<kLeastRows> : ggml_tiled_kernel<2 * kLeastRows>;
}

int stage_bytes(const BlockProduct& p, int rows) { return stage_bytes(p.brick_bytes, rows); }

/// Two stages of the smaller tiles fit every card.
int most_rows(const BlockProduct& p) {
  return refusal_for_shared_memory(kernel_for(kMostRows), 2 * stage_bytes(p, kMostRows)) ? kMostRows / 2 : kMostRows;
}

int64_t blocks_for(const BlockProduct& p, int rows) {
  return int64_t{ceil_div(p.rows, rows)} * ceil_div(p.tiles(), kBlockTiles);
}

bool fills_gpu(int64_t blocks) { return 2 * blocks >= 3 * traits().multiprocessors; }

}  // namespace

int TiledProduct::tile_rows_for(const BlockProduct& product) {
  if (product.rows <= kLeastRows) return kLeastRows;
  if (product.rows <= kMostRows / 2) return kMostRows / 2;
  const bool has_enough = product.rows > 16 * kMostRows || fills_gpu(blocks_for(product, kMostRows) * product.splits);
  return has_enough ? most_rows(product) : kMostRows / 2;
}

int TiledProduct::tile_rows_for_experts(const BlockProduct& product, int64_t average_rows) {
  if (average_rows <= 12) return kLeastRows;
  return average_rows <= 40 ? kMostRows / 2 : most_rows(product);
}

TiledProduct::TiledProduct(const BlockProduct& product, int tile_rows)
    : tile_rows_(tile_rows),
      splits_over_blocks_(!product.is_experts() && product.splits > 1 && !fills_gpu(blocks_for(product, tile_rows))),
      input_bytes_(round_up(input_stride(product) * product.slices * int64_t{sizeof(Int8Slice)}, Buffer::kAlignment)),
      partial_bytes_(splits_over_blocks_ ? blocks_for(product, tile_rows) * product.splits * tile_rows * kBlockWeights *
                                               int64_t{sizeof(float)}
                                         : 0),
      arrivals_(splits_over_blocks_ ? blocks_for(product, tile_rows) : 0) {}

void TiledProduct::round_input(const BlockProduct& product, const Launch& launch) const {
  const bool has_norm = product.norm.is_applied;
  const int threads = has_norm ? kNormThreads : 2 * kWarpSize;
  const dim3 blocks(product.rows, has_norm ? 1 : ceil_div(product.slices * kSliceRuns, threads));
  visit_float_type(product.dtype, [&](auto element) {
    const auto kernel = ggml_round_rows_kernel<decltype(element)>;
    prefer(kernel, Carveout::kAll);
    launch_kernel(kernel, {blocks, threads}, launch, reinterpret_cast<Int8Slice*>(launch.workspace), product);
  });
}

void TiledProduct::multiply(const BlockProduct& product, const Launch& launch) const {
  const auto kernel = kernel_for(tile_rows_);
  const int bytes = stage_bytes(product, tile_rows_);
  const int slices = splits_over_blocks_ ? product.split_slices : product.slices;
  const int stages =
      std::max(2, std::min({static_cast<int>(available_shared_memory(kernel, 2)) / bytes, slices + 1, kMostStages}));
  const dim3 blocks(product.is_experts() ? product.num_expert_tiles : ceil_div(product.rows, tile_rows_),
                    ceil_div(product.tiles(), kBlockTiles), splits_over_blocks_ ? product.splits : 1);
  reserve_shared_memory(kernel, available_shared_memory(kernel));
  prefer(kernel, Carveout::kAll);
  launch_kernel(kernel, {blocks, threads_for(tile_rows_), static_cast<size_t>(stages * bytes)}, launch, product,
                {reinterpret_cast<const Int8Slice*>(launch.workspace),
                 reinterpret_cast<float*>(launch.workspace + input_bytes_), arrivals_.data(), stages});
}

}  // namespace tenon::cuda
