#pragma once

#include "providers/cuda/nvidia/attention_order.cuh"
#include "providers/cuda/nvidia/hopper.cuh"
#include "providers/cuda/nvidia/widen_float8.cuh"

// The producers of attention_wgmma_kernel, and the tasks and shared memory through which they feed its consumers.
namespace tenon::cuda::wgmma_attention {

constexpr int kPanelDim = kSwizzleBytes / 2;
constexpr int kMostOwnDim = 256;
constexpr int kWarpgroupRows = 64;
constexpr int kStages = 2;
constexpr int kConsumerThreads = 2 * kWarpgroupSize;
constexpr int kConsumerWarps = kConsumerThreads / kWarpSize;
constexpr int kThreads = kWarpgroupSize + kConsumerThreads;

/// The rows of a task and the keys of a tile.
struct Tiling {
  constexpr explicit Tiling(int head_dim)
      : rows(head_dim <= kMostOwnDim ? 2 * kWarpgroupRows : kWarpgroupRows), keys(tile_keys(head_dim)) {}

  int rows;
  int keys;
};

struct alignas(kWideBytes) Task {
  Problem::Sequence sequence;
  int index;  ///< Of the sequence.
  int first_token;
  int first_tile;
  int end_tile;  ///< 0 marks the end of the queue.
  /// The tiles that need no mask.
  int first_clear;
  int end_clear;
  int kv_head;
  float scale;  ///< Of the scores, with that of float8 keys.
  float value_scale;
};

/// In the workspace. Each entry stands for one task for each KV head.
struct alignas(kWideBytes) Queue {
  __device__ Task* entries() { return reinterpret_cast<Task*>(this + 1); }

  int size;
  int taken;  ///< Besides each block's first.
};

struct Params {
  TensorMap queries;
  TensorMap keys;
  TensorMap values;
  Problem problem;
  Queue* queue;
  float4* set_aside;  ///< [block, Shared::kQuadsInWorkspace, consumer thread]
  int task_tokens;
  int group_size;
  int group_reciprocal;  ///< 2^16 / group_size, rounded up, which divides any row of a task exactly.
  int piece_keys;        ///< The keys in one TMA load, which lie in one page.
};

template <int kDim>
struct Shared {
  static constexpr int kRows = Tiling(kDim).rows;
  static constexpr int kKeys = Tiling(kDim).keys;
  static constexpr int kPanels = kDim / kPanelDim;
  // A consumer thread sets aside its sums at the end of a span, in quads of floats. They go where the results are later
  // staged, as far as there is room, and the rest to the workspace.
  static constexpr int kResultPanels = kDim == 128 ? 4 : 2;
  static constexpr int kQuadsInPanel = kSwizzleBytes / 2 / sizeof(float4);
  static constexpr int kQuadsInShared = kResultPanels * kQuadsInPanel;
  static constexpr int kQuadsInWorkspace = std::min(kDim, kMostOwnDim) / 8 - kQuadsInShared;
  using Tile = std::byte[kPanels][kKeys * kSwizzleBytes];

  std::byte queries[kPanels][kRows * kSwizzleBytes];
  std::byte results[kResultPanels][2 * kWarpgroupRows * kSwizzleBytes];
  Tile keys[kStages];
  Tile values[kStages];
  RowStatistics earlier_spans[2 * kWarpgroupRows];
  Task tasks[kStages];
  Ring<kStages> task_ring;
  Ring<1> query_ring;
  Ring<kStages> key_ring;
  Ring<kStages> value_ring;
};

template <class Tile>
constexpr int kKeysIn = std::extent_v<Tile, 1> / kSwizzleBytes;

/// Copies the piece that holds a sequence's last keys, and zeros to the end of the tile, because 0 * NaN would be NaN.
/// It uses cp.async, since TMA zero-fills only at the end of an axis.
template <class Tile>
__device__ void load_tail(const Params& params, const Task& task, const ops::Heads& cache, Tile& tile, int first_key,
                          int first_row) {
  constexpr int kChunks = std::extent_v<Tile> * kSwizzleBytes / kWideBytes;
  constexpr int kChunkDim = kWideBytes / sizeof(__half);
  const Problem& p = params.problem;
  const int rows = task.sequence.num_keys - first_key;
  const auto place = rows > 0 ? p.locate(task.index, task.sequence.first_key + first_key) : Problem::Place{};
  const __half* first = cache.at<__half>(place.block, place.row, task.kv_head);
#pragma unroll 1
  for (int i = lane_index(); i < (kKeysIn<Tile> - first_row) * kChunks; i += kWarpSize) {
    const int row = i / kChunks;
    const int chunk = i % kChunks;
    const bool exists = row < rows && chunk * kChunkDim < p.head_dim;
    copy_async(&tile[chunk / 8][swizzled(first_row + row, chunk % 8)],
               first + (exists ? row * cache.row_stride + chunk * kChunkDim : 0), exists);
  }
  await_copies();
  fence_async_proxy();
  __syncwarp();
}

/// One warp copies a task's keys or values. A lane looks up the page of one piece of each tile.
template <class Tile>
__device__ void load_tiles(const Params& params, const Task& task, const TensorMap& map, const ops::Heads& cache,
                           Tile* tiles, Ring<kStages>& ring, int& step) {
  constexpr int kKeys = kKeysIn<Tile>;
  const int piece_keys = params.piece_keys;
  for (int tile = task.first_tile; tile < task.end_tile; ++tile, ++step) {
    // Pieces are a power of two long.
    const int whole_rows = Problem::clamp(task.sequence.num_keys - tile * kKeys, kKeys) & -piece_keys;
    const int row = lane_index() * piece_keys;
    const auto place = row < whole_rows
                           ? params.problem.locate(task.index, task.sequence.first_key + tile * kKeys + row)
                           : Problem::Place{};
    Barrier& full = ring.await_empty(step);
    for (int piece = 0; piece * piece_keys < whole_rows; ++piece) {
      const int first_row = __shfl_sync(kAllLanes, place.row, piece);
      const int block = __shfl_sync(kAllLanes, place.block, piece);
      if (!is_elected()) continue;
#pragma unroll
      for (int panel = 0; panel < static_cast<int>(std::extent_v<Tile>); ++panel) {
        load_box(&tiles[step % kStages][panel][piece * piece_keys * kSwizzleBytes], map,
                 {panel * kPanelDim, first_row, task.kv_head, block}, full);
      }
    }
    if (whole_rows < kKeys)
      load_tail(params, task, cache, tiles[step % kStages], tile * kKeys + whole_rows, whole_rows);
    if (is_elected()) full.arrive_expecting(whole_rows * static_cast<int>(sizeof(Tile) / kKeys));
  }
}

/// One of two warps, `member`, fills its half of the rows of a task's tiles from a float8 cache. A lane copies 16 bytes
/// to the first of the two chunks that they will fill, and widens them there, so it waits for no other lane.
template <class T, class Tile>
__device__ void widen_tiles(const Problem& p, const Task& task, const ops::Heads& cache, Tile* tiles,
                            Ring<kStages>& ring, int& step, int member) {
  constexpr int kPanels = std::extent_v<Tile>;
  constexpr int kOwnKeys = kKeysIn<Tile> / 2;
  constexpr int kPieces = kOwnKeys / kPieceKeys;
  constexpr int kRowsAtOnce = 8;
  const int lane_row = lane_index() / 4;
  const int lane_dim = lane_index() % 4 * kWideBytes;
  const int early = swizzled(member * kOwnKeys + lane_row, lane_index() % 4 * 2);
  const int late = early ^ kWideBytes;
  for (int tile = task.first_tile; tile < task.end_tile; ++tile, ++step) {
    const int first_key = tile * kKeysIn<Tile> + member * kOwnKeys;
    const int rows = min(task.sequence.num_keys - first_key, kOwnKeys);
    const auto place = lane_index() * kPieceKeys < rows
                           ? p.locate(task.index, task.sequence.first_key + first_key + lane_index() * kPieceKeys)
                           : Problem::Place{};
    const auto* first = static_cast<const uint8_t*>(cache.data);
    const int64_t own_piece = cache.at<uint8_t>(place.block, place.row, task.kv_head) - first;
    Barrier& full = ring.await_empty(step);
    Tile& target = tiles[step % kStages];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint8_t* source = first + __shfl_sync(kAllLanes, own_piece, piece) + lane_row * cache.row_stride + lane_dim;
#pragma unroll
      for (int row = piece * kPieceKeys; row < (piece + 1) * kPieceKeys; row += kRowsAtOnce) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_async(&target[panel][early + row * kSwizzleBytes], source + panel * kPanelDim,
                     row + lane_row < rows && panel * kPanelDim + lane_dim < p.head_dim);
        }
        source += kRowsAtOnce * cache.row_stride;
      }
    }
    await_copies();
#pragma unroll 1
    for (int i = 0; i < kPieces * kPanels; ++i) {
      std::byte* piece = &target[i % kPanels][i / kPanels * kPieceKeys * kSwizzleBytes];
      const auto chunk = [&](int offset, int half) -> uint4& {
        return *reinterpret_cast<uint4*>(piece + offset + half * kRowsAtOnce * kSwizzleBytes);
      };
      const uint4 narrow[2] = {chunk(early, 0), chunk(early, 1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        chunk(early, half) = widen_float8<T>({narrow[half].x, narrow[half].y});
        chunk(late, half) = widen_float8<T>({narrow[half].z, narrow[half].w});
      }
    }
    fence_async_proxy();
    __syncwarp();
    if (is_elected()) full.arrive();
  }
}

/// The next task is claimed only when this one's last keys are being loaded, so that the blocks finish together.
template <int kDim>
__device__ Task announce_task(const Params& params, Shared<kDim>& shared, int round) {
  const Problem& p = params.problem;
  const int queue_size = params.queue->size;
  auto number = static_cast<int>(blockIdx.x);
  if (round > 0 && lane_index() == 0) number = static_cast<int>(gridDim.x) + atomicAdd(&params.queue->taken, 1);
  number = warp_uniform(number);
  Task task{};
  if (number < queue_size) {
    task = params.queue->entries()[number / p.num_kv_heads];
    task.kv_head = number % p.num_kv_heads;
    task.scale = p.scale * p.k_descale.at(task.index, task.kv_head);
    task.value_scale = p.v_descale.at(task.index, task.kv_head);
  }
  Barrier& full = shared.task_ring.await_empty(round);
  if (is_elected()) {
    shared.tasks[round % kStages] = task;
    full.arrive();
  }
  return task;
}

template <int kDim>
__device__ Task receive_task(Shared<kDim>& shared, int round) {
  shared.task_ring.await_full(round);
  const Task task = shared.tasks[round % kStages];
  shared.task_ring.release_alone(round);
  return task;
}

template <int kDim>
__device__ void load_queries(const Params& params, Shared<kDim>& shared, const Task& task, int round) {
  constexpr int kPanels = Shared<kDim>::kPanels;
  const int group = params.group_size;
  const int head = task.kv_head * group;
  const int row = task.sequence.first_query + task.first_token;
  // Large heads keep their queries' tile until a task's last scores, so the next ones should at least be in L2.
  if (kDim > 128 && is_elected()) {
    for (int panel = 0; panel < kPanels; ++panel) prefetch_box(params.queries, {panel * kPanelDim, head, row, 0});
  }
  Barrier& full = shared.query_ring.await_empty(round);
  if (!is_elected()) return;
  full.arrive_expecting(kPanels * params.task_tokens * group * kSwizzleBytes);
  for (int panel = 0; panel < kPanels; ++panel) {
    load_box(shared.queries[panel], params.queries, {panel * kPanelDim, head, row, 0}, full, Eviction::kFirst);
  }
}

/// Large heads wait long for their queries' tile, which must not hold up the keys.
template <int kDim>
constexpr int kQueryWarp = kDim <= 128 ? 0 : 2;

template <int kDim>
__device__ int producer_warps(const Problem& p) {
  return p.has_float8_cache ? kWarpgroupWarps : std::max(kQueryWarp<kDim> + 1, 2);
}

/// One producer warp. The first announces the tasks and loads the keys, and the second loads the values. With a float8
/// cache, the other two widen half of the keys and half of the values.
template <class T, int kDim>
__device__ void produce(const Params& params, Shared<kDim>& shared, int warp) {
  const Problem& p = params.problem;
  const bool has_keys = warp % 2 == 0;
  const ops::Heads& cache = has_keys ? p.k : p.v;
  auto* tiles = has_keys ? shared.keys : shared.values;
  Ring<kStages>& ring = has_keys ? shared.key_ring : shared.value_ring;
  for (int round = 0, step = 0;; ++round) {
    const Task task = warp == 0 ? announce_task(params, shared, round) : receive_task(shared, round);
    if (task.end_tile == 0) return;
    if (warp == kQueryWarp<kDim>) load_queries(params, shared, task, round);
    __syncwarp();
    if (p.has_float8_cache) {
      widen_tiles<T>(p, task, cache, tiles, ring, step, warp / 2);
    } else if (warp < 2) {
      load_tiles(params, task, has_keys ? params.keys : params.values, cache, tiles, ring, step);
    }
  }
}

}  // namespace tenon::cuda::wgmma_attention
