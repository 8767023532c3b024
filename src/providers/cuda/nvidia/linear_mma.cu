#include "ops/fused/add_norm_linear.h"
#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/linear_mma.cuh"
#include "providers/cuda/nvidia/linear_spans.h"
#include "providers/cuda/tickets.h"

// Skinny GEMM for decode, which is bound by reading the weights, or with small ones by latency. A warp multiplies one
// span (linear_spans.h) of 16 rows of weights, which it streams through its own shared memory with cp.async. A *team*
// is the warps of all the spans, and its first adds them up. Under PDL the copies start before the wait for the
// previous kernel, and small weights have all arrived by its end.
//
// add_norm_linear_kernel also fuses the residual add and RMSNorm before the GEMM, and the gated activation after it.
namespace tenon::cuda {
namespace {

constexpr int kWarps = kMostSpans;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTeamRows = 16;  // If gated, 8 gate rows and their 8 up rows.
constexpr int kTileTokens = 8;
constexpr int kMostTokenTiles = 2;
constexpr int kLineChunks = kLineBytes / kWideBytes;
constexpr int kChunkDepth = kSpanStepDepth / kLineChunks;
static_assert(kThreads == kNormThreads, "fused and separate norms must sum in the same order");

/// One step of one row in shared memory. Its chunks are swizzled by the row, against bank conflicts.
struct alignas(kLineBytes) Line {
  __device__ uint4* chunk(int row, int index) { return &chunks[index ^ row % kLineChunks]; }

  uint4 chunks[kLineChunks];
};

/// How the host has divided a product. A warp's buffer has two halves, and it refills one while it multiplies the
/// other.
struct Layout {
  int lines() const { return teams * spans.count * std::min(2 * half_steps, spans.steps) * step_lines; }

  Spans spans;
  int teams;       ///< In a block.
  int step_lines;  ///< The weights' rows, and then the input's unless the block makes it.
  int half_steps;
  bool prefetches;  ///< What the buffer does not hold goes to L2.
  int buffer_lines;
};

template <class T>
struct Params : ProductParams<T> {
  Params(const ops::Linear& args, bool is_gated, Activation of_gates, const Layout& its_layout)
      : ProductParams<T>(args, is_gated, of_gates), layout(its_layout) {}

  Layout layout;
};

/// The shuffle keeps the address in a register, where ptxas would compute it again from a slow special register.
__device__ Line* shared_line(int index) {
  extern __shared__ Line lines[];
  return static_cast<Line*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(&lines[index]), 0)));
}

/// One warp's share of the product. If `kCopiesInput` is false, the input is in shared memory already.
template <class T, int kTokenTiles, bool kCopiesInput>
class WarpProduct {
 public:
  /// Starts loading weights, and waits for earlier kernels.
  __device__ explicit WarpProduct(const Params<T>& params) : p_(params) {
    const Spans& spans = p_.layout.spans;
    const int team = warp_ / spans.count;
    const int span = warp_ % spans.count;
    column_ = (static_cast<int>(blockIdx.x) * p_.layout.teams + team) * (p_.gated ? kTeamRows / 2 : kTeamRows);
    const bool has_work = team < p_.layout.teams && column_ < p_.columns;
    is_first_of_team_ = has_work && span == 0;
    first_k_ = span * spans.steps * kSpanStepDepth;
    steps_ = has_work ? min(spans.steps, spans.total_steps - span * spans.steps) : 0;
#pragma unroll
    for (int i = 0; i < kTeamRows / kRowsInCopy; ++i) weights_[i] = p_.weight[weight_row(copied_row(i))];
    input_ = p_.input[first_token_];
    out_ = p_.out[first_token_ + 2 * (lane_index() % 4)] + column_ + lane_index() / 4;
    asm volatile("" : "+l"(input_), "+l"(out_));  // Or they would be computed after the wait, where time counts.

    if (!p_.immutable_weight) await_earlier_kernels();
    copy_weights(0, min(2 * half_steps_, steps_), buffer_);
    commit_copies();
    if (p_.layout.prefetches && lane_index() < kTeamRows) {
      const int k = first_k_ + 2 * half_steps_ * kSpanStepDepth;
      const int depth = min(first_k_ + steps_ * kSpanStepDepth, p_.depth) - k;
      if (depth > 0) prefetch_to_l2(p_.weight[weight_row(lane_index())] + k, depth * static_cast<int>(sizeof(T)));
    }
    if (p_.bias != nullptr && lane_index() < kTeamRows) prefetch_to_l2(p_.bias + weight_row(lane_index()));
    if (p_.immutable_weight) await_earlier_kernels();
    if constexpr (kCopiesInput) copy_input(0, min(2 * half_steps_, steps_), buffer_);
    commit_copies();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      biases_[half] = p_.bias != nullptr ? p_.bias[weight_row(8 * half + lane_index() / 4)] : T();
    }
  }

  /// `input` is read only if it is in shared memory, where zeros must fill up its last step.
  __device__ void multiply(const Matrix<T>& input) {
    await_copy_groups<0>();
#pragma unroll 1
    for (int first = 0, half = 0; first < steps_; first += half_steps_, half ^= 1) {
      Line* const lines = buffer_ + half * half_steps_ * step_lines_;
      await_copy_groups<1>();
      __syncwarp();
      const int count = min(half_steps_, steps_ - first);
      Fragments fragments = read(lines, input, first);
#pragma unroll 1
      for (int i = 1; i < count; ++i) {
        const Fragments next = read(lines + i * step_lines_, input, first + i);
        multiply_step(fragments);
        fragments = next;
      }
      multiply_step(fragments);
      if (const int next = first + 2 * half_steps_; next < steps_) {
        __syncwarp();
        copy_weights(next, min(next + half_steps_, steps_), lines);
        if constexpr (kCopiesInput) copy_input(next, min(next + half_steps_, steps_), lines);
      }
      commit_copies();
    }
  }

  /// The whole block must call it, and synchronises.
  __device__ void write() const {
    __shared__ float4 of_warp[kWarps][kTokenTiles][kWarpSize];
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      of_warp[warp_][tile][lane_index()] = {sums_[tile][0], sums_[tile][1], sums_[tile][2], sums_[tile][3]};
    }
    __syncthreads();
    if (!is_first_of_team_) return;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      float4 total = {};
#pragma unroll
      for (int span = 0; span < kMostSpans; ++span) {
        const float4 part = span < p_.layout.spans.count ? of_warp[warp_ + span][tile][lane_index()] : float4{};
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      const int token = kTileTokens * tile;
      write_token(token, total.x, total.z);
      write_token(token + 1, total.y, total.w);
    }
  }

 private:
  static constexpr int kRowsInCopy = kWarpSize / kLineChunks;

  struct Fragments {
    uint32_t weights[4][4];
    uint32_t inputs[kTokenTiles][2][4];
  };

  __device__ static int copied_row(int copy) { return copy * kRowsInCopy + lane_index() / kLineChunks; }
  __device__ static int copied_chunk() { return lane_index() % kLineChunks; }

  /// Columns past the end repeat the last, and are not written.
  __device__ int weight_row(int row) const {
    return p_.gated ? min(column_ + row % 8, p_.columns - 1) + row / 8 * p_.columns
                    : min(column_ + row, p_.columns - 1);
  }

  __device__ int copied_depth(int step) const {
    return first_k_ + step * kSpanStepDepth + copied_chunk() * kChunkDepth;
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

  __device__ Fragments read(Line* lines, const Matrix<T>& input, int step) const {
    const int lane = lane_index();
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = min(i / 2 * kTileTokens + lane % 8, tokens_ - 1);
      const int chunk = i % 2 * 4 + lane / 8;
      if constexpr (kCopiesInput) {
        load_matrices<false>(fragments.inputs[i / 2][i % 2], lines[kTeamRows + token].chunk(token, chunk));
      } else {
        load_matrices<false>(fragments.inputs[i / 2][i % 2],
                             input[token] + first_k_ + step * kSpanStepDepth + chunk * kChunkDepth);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_matrices<false>(fragments.weights[i], lines[lane % 16].chunk(lane, 2 * i + lane / 16));
    return fragments;
  }

  __device__ void multiply_step(const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const uint32_t* const inputs = &fragments.inputs[tile][i / 2][i % 2 * 2];
        mma<T>(sums_[tile], fragments.weights[i], inputs[0], inputs[1]);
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
    target[0] = static_cast<T>(p_.gated ? gated<T>(p_.activation, round_to<T>(upper), round_to<T>(lower)) : upper);
    if (!p_.gated && column + 8 < p_.columns) target[8] = static_cast<T>(lower);
  }

  const Params<T>& p_;
  int warp_ = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
  int half_steps_ = p_.layout.half_steps;
  int step_lines_ = p_.layout.step_lines;
  Line* buffer_ = shared_line(warp_ * p_.layout.buffer_lines);
  int first_token_ = static_cast<int>(blockIdx.y) * kTokenTiles * kTileTokens;
  int tokens_ = min(kTokenTiles * kTileTokens, p_.rows - first_token_);
  int column_;
  int first_k_;
  int steps_;
  bool is_first_of_team_;
  const T* weights_[kTeamRows / kRowsInCopy];
  const T* input_;
  T* out_;
  T biases_[2];
  float sums_[kTokenTiles][4] = {};
};

template <class T, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, kTokenTiles == 1 ? 3 : 2)
    linear_mma_kernel(const __grid_constant__ Params<T> params) {
  WarpProduct<T, kTokenTiles, true> product(params);
  product.multiply(params.input);
  product.write();
}

template <class T>
struct NormParams {
  Matrix<T> residual;
  const T* weight;
  float epsilon;
  bool adds_one;
  int first_line;  ///< Of the normalised rows in shared memory, which the sums follow.
  int row_stride;
  unsigned* readers;  ///< Zero between launches.
};

// The operator updates input and residual in place, yet every block reads them. So each block counts itself done with
// reading, and the last one writes both.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    add_norm_linear_kernel(const __grid_constant__ Params<T> p, const __grid_constant__ NormParams<T> norm) {
  using P = WidePack<T>;
  __shared__ bool is_last;
  const Matrix<T> normalized(reinterpret_cast<T*>(shared_line(norm.first_line)), norm.row_stride);
  const Matrix<T> sums(normalized[p.rows], norm.row_stride);
  const int first = static_cast<int>(threadIdx.x) * P::kSize;
  for (int row = 0; row < p.rows && p.depth + first < norm.row_stride; ++row)
    P{}.store(normalized[row] + p.depth + first);
  // These were last used a whole step ago, so they have left the L2 cache.
  for (int i = first; norm.weight != nullptr && i < p.depth; i += kThreads * P::kSize) prefetch_to_l2(norm.weight + i);
  if (threadIdx.x == 0) prefetch_to_l2(norm.readers);

  WarpProduct<T, 1, false> product(p);
#pragma unroll 1
  for (int row = 0; row < p.rows; ++row) {
    normalize_row<P, T>(normalized[row], sums[row], p.input[row], norm.residual[row], norm.weight, p.depth,
                        norm.epsilon, norm.adds_one);
  }
  __syncthreads();
  const bool counts = threadIdx.x == kThreads - 1;
  const unsigned earlier_readers = counts ? atomicInc(norm.readers, gridDim.x - 1) : 0;
  product.multiply(normalized);
  if (counts) is_last = earlier_readers == gridDim.x - 1;
  product.write();

  for (int row = 0; is_last && row < p.rows; ++row) {
    for (int i = first; i < p.depth; i += kThreads * P::kSize) {
      P::load(sums[row] + i).store(norm.residual[row] + i);
      P::load(normalized[row] + i).store(p.input[row] + i);
    }
  }
}

/// The layout and the grid of a product, whose block has `other_bytes` of shared memory after the buffers.
struct Schedule {
  Schedule(KernelAddress kernel, const ops::Linear& args, int copied_tokens, size_t other_bytes) {
    // Prefetching larger weights into L2 evicts more than it gains.
    constexpr int64_t kMostPrefetchedBytes = 24 << 20;
    const int64_t teams = std::max<int64_t>(ceil_div(args.weight.shape[0], kTeamRows), 1);
    layout.spans = spans_for(args.weight);
    layout.teams =
        static_cast<int>(std::min<int64_t>(ceil_div(teams, traits().multiprocessors), kWarps / layout.spans.count));
    layout.step_lines = kTeamRows + copied_tokens;
    layout.prefetches = traits().has_dependent_launch &&
                        args.weight.bytes() <= std::min<int64_t>(kMostPrefetchedBytes, traits().l2_bytes / 2);
    // Two blocks fit an SM, so that this kernel can load while the one before it runs.
    const size_t room = available_shared_memory(kernel, 2);
    layout.half_steps = layout.spans.steps;
    while (layout.half_steps > 1 && layout.lines() * sizeof(Line) + other_bytes > room) --layout.half_steps;
    layout.buffer_lines = layout.lines() / (layout.teams * layout.spans.count);
    grid = {dim3(ceil_div(ceil_div(args.weight.shape[0], kTeamRows), layout.teams),
                 ceil_div(args.input.num_rows(), kMostTokenTiles * kTileTokens)),
            kThreads, layout.lines() * sizeof(Line) + other_bytes};
  }

  Layout layout{};
  Grid grid{};
};

/// Products of other shapes share the kernel, and so its reservation.
template <class Function>
void reserve_all_shared_memory(Function* kernel) {
  reserve_shared_memory(kernel, available_shared_memory(kernel));
  prefer(kernel, Carveout::kAll);
}

class MmaLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = "linear_mma_kernel";

  static Refusal supports(const Op& args) {
    return args.input.num_rows() > kMostTokens * kMaxGridHeight ? "has too many rows" : refusal_for_tensor_cores(args);
  }

  explicit MmaLinear(const Op& args) {
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = kernel_for<decltype(element)>(args);
      reserve_all_shared_memory(kernel);
      schedule_.emplace(kernel, args, static_cast<int>(std::min(args.input.num_rows(), kMostTokens)), 0);
    });
  }

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(kernel_for<T>(args), schedule_->grid, launch,
                    Params<T>(args, /*is_gated=*/false, Activation::kSilu, schedule_->layout));
    });
  }

 private:
  static constexpr int64_t kMostTokens = kMostTokenTiles * kTileTokens;

  template <class T>
  static auto kernel_for(const Op& args) -> void (*)(Params<T>) {
    return args.input.num_rows() <= kTileTokens ? linear_mma_kernel<T, 1> : linear_mma_kernel<T, kMostTokenTiles>;
  }

  std::optional<Schedule> schedule_;
};

class AddNormLinear : public Kernel<ops::AddNormLinear> {
 public:
  static constexpr std::string_view kName = "add_norm_linear_kernel";

  static Refusal supports(const Op& args) {
    // Every block computes the norm redundantly, which only pays for very few rows.
    constexpr int kMostRows = 2;
    constexpr int kMostRowBytes = 48 << 10;
    if (args.input.num_rows() > kMostRows || row_bytes(args) > kMostRowBytes) {
      return text("is for at most {} rows of {} bytes together", kMostRows, kMostRowBytes / 2);
    }
    if (args.weight.numel() == 0) return "needs weights";
    if (!have_wide_rows(args.residual, args.norm_weight)) return "needs rows aligned to 16 bytes";
    return MmaLinear::supports(args.product());
  }

  explicit AddNormLinear(const Op& args) : readers_(1) {
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = add_norm_linear_kernel<decltype(element)>;
      reserve_all_shared_memory(kernel);
      schedule_.emplace(kernel, args.product(), 0, row_bytes(args));
    });
  }

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(
          add_norm_linear_kernel<T>, schedule_->grid, launch,
          Params<T>(args.product(), args.gated, activation_named(args.activation), schedule_->layout),
          NormParams<T>{Matrix<T>(args.residual), args.norm_weight.data<T>(), static_cast<float>(args.epsilon),
                        args.gemma_norm, schedule_->layout.lines(), row_stride(args), readers_.data()});
    });
  }

 private:
  /// The extra chunk puts neighbouring rows in different banks.
  static int row_stride(const Op& args) {
    return static_cast<int>(round_up(args.input.shape[-1], kSpanStepDepth)) + kChunkDepth;
  }

  static size_t row_bytes(const Op& args) {
    return 2 * args.input.num_rows() * row_stride(args) * size_of(args.input.dtype);
  }

  std::optional<Schedule> schedule_;
  Tickets readers_;
};

}  // namespace

void add_linear_mma(Registry& registry) { registry.add_native<MmaLinear, AddNormLinear>(kDevice); }

}  // namespace tenon::cuda
