#pragma once

#include "providers/cuda/nvidia/linear_mma.cuh"
#include "providers/cuda/nvidia/linear_spans.h"

// The arithmetic of linear_mma.cu. A warp multiplies one span (linear_spans.h) of a tile of weights, which it streams
// through its own shared memory with cp.async. A *team* is the warps of all the spans, and its first adds them up.
namespace tenon::cuda::skinny {

constexpr int kTileRows = 16;  // Of an mma. If gated, 8 gate rows and their 8 up rows.
constexpr int kTileTokens = 8;
constexpr int kLineChunks = kLineBytes / kWideBytes;
constexpr int kChunkDepth = kSpanStepDepth / kLineChunks;

/// One step of one row in shared memory. Its chunks are swizzled by the row, against bank conflicts.
struct alignas(kLineBytes) Line {
  __device__ uint4* chunk(int row, int index) { return &chunks[index ^ row % kLineChunks]; }

  uint4 chunks[kLineChunks];
};

/// How the host has divided a product. A warp's buffer has two halves, and it refills one while it multiplies the
/// other.
struct Layout {
  Spans spans;
  int teams;       ///< In a block.
  int step_lines;  ///< The weights' rows, and then the input's unless the block makes it.
  int half_steps;
  int buffer_lines;
  int burst_steps;  ///< The buffer is first filled in bursts of this many steps, of which few are under way at once.
  int lead_steps;   ///< The next kernel may start when no more than this many have yet to be asked for.
  bool prefetches;  ///< What the buffer does not hold goes to L2.
};

template <class T>
struct Params : ProductParams<T> {
  Params(const ops::Linear& args, bool is_gated, Activation of_gates, const Layout& its_layout)
      : ProductParams<T>(args, is_gated, of_gates), layout(its_layout) {}

  Layout layout;
};

/// The shuffle spares the reading of a slow special register.
__device__ inline Line* shared_line(int index) {
  extern __shared__ Line lines[];
  return static_cast<Line*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(&lines[index]), 0)));
}

/// One warp's share of a product, of a whole tile of weights or of half of one. If `kCopiesInput` is false, the block
/// makes the input in shared memory, and the product may be gated.
template <class T, int kTeamRows, int kTokenTiles, bool kCopiesInput>
class WarpProduct {
 public:
  /// Starts loading weights, and waits for earlier kernels. `input` is read only if it is in shared memory, where zeros
  /// must fill up its last step.
  __device__ WarpProduct(const Params<T>& params, const Matrix<T>& input) : p_(params) {
    const Spans& spans = p_.layout.spans;
    const int team = warp_ / spans.count;
    const int span = warp_ % spans.count;
    column_ = (static_cast<int>(blockIdx.x) * p_.layout.teams + team) * (is_gated() ? kTeamRows / 2 : kTeamRows);
    const bool has_work = team < p_.layout.teams && column_ < p_.columns;
    is_first_of_team_ = has_work && span == 0;
    first_k_ = span * spans.steps * kSpanStepDepth;
    steps_ = has_work ? min(spans.steps, spans.total_steps - span * spans.steps) : 0;
#pragma unroll
    for (int i = 0; i < kTeamRows / kRowsInCopy; ++i) weights_[i] = p_.weight[weight_row(copied_row(i))];
    input_ = p_.input[first_token_];
    out_ = p_.out[first_token_ + 2 * (lane_index() % 4)] + column_ + lane_index() / 4;
    asm volatile("" : "+l"(input_), "+l"(out_));  // Or they would be computed after the wait, where time counts.
    find_fragments(input);

    if (!p_.immutable_weight) await_earlier_kernels();
    start_weights();
    // One warp speaks for the block, so one that has no work must not go first.
    if (steps_ > 0) start_next_kernel();
    only_await_earlier_kernels();
    if constexpr (kCopiesInput) copy_input(0, min(2 * half_steps_, steps_), buffer_);
    commit_copies();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      biases_[half] = p_.bias != nullptr ? p_.bias[weight_row(8 * half + lane_index() / 4)] : T();
    }
  }

  __device__ void multiply() {
    await_copy_groups<0>();
#pragma unroll 1
    for (int first = 0, half = 0; first < steps_; first += half_steps_, half ^= 1) {
      await_copy_groups<1>();
      __syncwarp();
      multiply_steps(half * half_steps_, first, min(half_steps_, steps_ - first));
      if (const int next = first + 2 * half_steps_; next < steps_) {
        Line* const lines = buffer_ + half * half_steps_ * step_lines_;
        __syncwarp();
        copy_weights(next, min(next + half_steps_, steps_), lines);
        if constexpr (kCopiesInput) copy_input(next, min(next + half_steps_, steps_), lines);
      }
      commit_copies();
    }
  }

  /// The whole block must call it, and synchronises. Each warp passes on its sums in its buffer.
  __device__ void write() const {
    float4* const own = reinterpret_cast<float4*>(buffer_) + lane_index();
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (steps_ > 0) own[tile * kWarpSize] = {sums_[tile][0], sums_[tile][1], sums_[tile][2], sums_[tile][3]};
    }
    __syncthreads();
    if (!is_first_of_team_) return;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      float4 total = {};
#pragma unroll
      for (int span = 0; span < kMostSpans; ++span) {
        const int place = span * p_.layout.buffer_lines * kLineChunks + tile * kWarpSize;
        const float4 part = span < p_.layout.spans.count ? own[place] : float4{};
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      const int token = kTileTokens * tile;
      write_token(token, total.x, total.z);
      write_token(token + 1, total.y, total.w);
    }
  }

 private:
  static constexpr int kRowsInCopy = kWarpSize / kLineChunks;
  static constexpr bool kIsHalfTile = kTeamRows < kTileRows;
  static constexpr int kWeightLoads = kTeamRows / 4;  // Of ldmatrix, in a step.
  static constexpr int kBurstsUnderWay = 3;

  struct Fragments {
    uint32_t weights[kWeightLoads][4];
    uint32_t inputs[kTokenTiles][2][4];
  };

  __device__ static int copied_row(int copy) { return copy * kRowsInCopy + lane_index() / kLineChunks; }
  __device__ static int copied_chunk() { return lane_index() % kLineChunks; }

  __device__ bool is_gated() const { return !kCopiesInput && p_.gated; }

  /// Columns past the end repeat the last, and are not written.
  __device__ int weight_row(int row) const {
    return is_gated() ? min(column_ + row % 8, p_.columns - 1) + row / 8 * p_.columns
                      : min(column_ + row, p_.columns - 1);
  }

  __device__ int copied_depth(int step) const {
    return first_k_ + step * kSpanStepDepth + copied_chunk() * kChunkDepth;
  }

  /// Copies that queue up in the memory system would hold up the short loads of the kernel that is running. The next
  /// kernel starts when this one is well under way, so that weights arrive in the order of their use.
  __device__ void start_weights() const {
    const Layout& layout = p_.layout;
    const int end = min(2 * half_steps_, steps_);
#pragma unroll 1
    for (int step = 0; step < end; step += layout.burst_steps) {
      await_copy_groups<kBurstsUnderWay - 1>();
      if (end - step <= layout.lead_steps) start_next_kernel();
      copy_weights(step, min(step + layout.burst_steps, end), buffer_ + step * step_lines_);
      commit_copies();
    }
    if (lane_index() >= kTeamRows || steps_ == 0) return;
    const int k = first_k_ + end * kSpanStepDepth;
    const int bytes = (min(first_k_ + steps_ * kSpanStepDepth, p_.depth) - k) * static_cast<int>(sizeof(T));
    if (layout.prefetches && bytes > 0) prefetch_to_l2(p_.weight[weight_row(lane_index())] + k, bytes);
    if (p_.bias != nullptr) prefetch_to_l2(p_.bias + weight_row(lane_index()));
  }

  __device__ void copy_weights(int first, int end, Line* lines) const {
#pragma unroll 1
    for (int k = copied_depth(first); first < end; ++first, k += kSpanStepDepth, lines += step_lines_) {
#pragma unroll
      for (int i = 0; i < kTeamRows / kRowsInCopy; ++i) {
        copy_streaming(lines[copied_row(i)].chunk(copied_row(i), copied_chunk()), weights_[i] + (k < p_.depth ? k : 0),
                       k < p_.depth);
      }
    }
  }

  /// A copy moves four lines: of four tokens, or with fewer of four steps.
  __device__ void copy_input(int first, int end, Line* lines) const {
    const bool by_tokens = tokens_ >= kRowsInCopy;
#pragma unroll 1
    for (int token = by_tokens ? copied_row(0) : 0; token < tokens_; token += by_tokens ? kRowsInCopy : 1) {
#pragma unroll 1
      for (int i = by_tokens ? 0 : copied_row(0); first + i < end; i += by_tokens ? 1 : kRowsInCopy) {
        const int k = copied_depth(first + i);
        copy_async(lines[i * step_lines_ + kTeamRows + token].chunk(token, copied_chunk()),
                   input_ + token * p_.input.stride + (k < p_.depth ? k : 0), k < p_.depth);
      }
    }
  }

  /// Where the lane reads the first step's matrices.
  __device__ void find_fragments(const Matrix<T>& input) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = min(i / 2 * kTileTokens + lane % 8, tokens_ - 1);
      const int chunk = i % 2 * 4 + lane / 8;
      input_rows_[i] = pinned(kCopiesInput ? shared_address(buffer_[kTeamRows + token].chunk(token, chunk))
                                           : shared_address(input[token] + first_k_ + chunk * kChunkDepth));
    }
#pragma unroll
    for (int i = 0; i < kWeightLoads; ++i) {
      const int chunk = i * kLineChunks / kWeightLoads + lane / kTeamRows;
      weight_rows_[i] = pinned(shared_address(buffer_[lane % kTeamRows].chunk(lane, chunk)));
    }
  }

  __device__ static void load_at(uint32_t (&fragments)[4], uint32_t address) {
    load_matrices<false>(fragments, __cvta_shared_to_generic(address));
  }

  /// Step `step` of the span, which has place `place` in the buffer.
  __device__ Fragments read(int place, int step) const {
    const int offset = place * step_lines_ * kLineBytes;
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i % 2 == 0) {
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          load_at(fragments.inputs[tile][i / 2],
                  input_rows_[2 * tile + i / 2] + (kCopiesInput ? offset : step * kLineBytes));
        }
      }
      if (i < kWeightLoads) load_at(fragments.weights[i], weight_rows_[i] + offset);
    }
    return fragments;
  }

  /// Two sets of fragments take turns, so that the chain of mma waits neither for a load nor for a move.
  __device__ void multiply_steps(int place, int step, int count) {
    Fragments even = read(place, step);
    int i = 1;
#pragma unroll 1
    for (; i + 1 < count; i += 2) {
      const Fragments odd = read(place + i, step + i);
      multiply_step(even);
      even = read(place + i + 1, step + i + 1);
      multiply_step(odd);
    }
    const Fragments last = read(place + count - 1, step + count - 1);
    multiply_step(even);
    if (i < count) multiply_step(last);
  }

  __device__ void multiply_step(const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const uint32_t* const inputs = &fragments.inputs[tile][i / 2][i % 2 * 2];
        if constexpr (kIsHalfTile) {
          const uint32_t* const weights = &fragments.weights[i / 2][i % 2 * 2];
          mma<T>(sums_[tile], {weights[0], 0, weights[1], 0}, inputs[0], inputs[1]);
        } else {
          mma<T>(sums_[tile], fragments.weights[i], inputs[0], inputs[1]);
        }
      }
    }
  }

  /// `token` is counted from this lane's first.
  __device__ void write_token(int token, float upper, float lower) const {
    const int column = column_ + lane_index() / 4;
    if (2 * (lane_index() % 4) + token >= tokens_ || column >= p_.columns) return;
    upper += static_cast<float>(biases_[0]);
    lower += static_cast<float>(biases_[1]);
    T* const target = out_ + token * p_.out.stride;
    target[0] = static_cast<T>(is_gated() ? gated<T>(p_.activation, round_to<T>(upper), round_to<T>(lower)) : upper);
    if (!kIsHalfTile && !is_gated() && column + 8 < p_.columns) target[8] = static_cast<T>(lower);
  }

  const Params<T>& p_;
  int warp_ = warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);
  int half_steps_ = p_.layout.half_steps;
  int step_lines_ = p_.layout.step_lines;
  Line* buffer_ = shared_line(warp_ * p_.layout.buffer_lines);
  int first_token_ = static_cast<int>(blockIdx.y) * kTokenTiles * kTileTokens;
  int tokens_ = min(kTokenTiles * kTileTokens, p_.rows - first_token_);
  int column_;
  int first_k_;
  int steps_;
  bool is_first_of_team_;
  uint32_t weight_rows_[kWeightLoads];
  uint32_t input_rows_[2 * kTokenTiles];
  const T* weights_[kTeamRows / kRowsInCopy];
  const T* input_;
  T* out_;
  T biases_[2];
  float sums_[kTokenTiles][4] = {};
};

}  // namespace tenon::cuda::skinny
