#include "providers/cuda/experts.cuh"
#include "providers/cuda/nvidia/linear_mma.cuh"

// fused_experts as GEMVs, for so few (token, expert) choices that sorting them would cost more than it saves. A warp
// computes 8 output columns of one choice, loading weights from global memory straight into mma fragments, and sums K
// in the order of experts_mma_kernel. In the down projection, a block has a warp for each of a token's experts and adds
// up their results. Under PDL, it starts to load its weights while the gate and up projection still runs.
namespace tenon::cuda {
namespace {

constexpr int kColumns = 8;
constexpr int kGatedWarps = 2;
constexpr int kMostChoices = 8;
// The kernels ask for more shared memory than they use, to limit occupancy and so spread their blocks over the SMs:
// three and two to an SM, under a carve-out of 100 KiB.
constexpr int kGatedSpreadingBytes = 25 << 10;
constexpr int kDownSpreadingBytes = 34 << 10;
constexpr int kMostSharedBytes = 47 << 10;

template <class T>
struct Weights {
  explicit Weights(const Tensor& tensor)
      : data(tensor.data<T>()),
        expert_stride(tensor.strides[0]),
        row_stride(tensor.strides[1]),
        rows(static_cast<int>(tensor.shape[1])),
        depth(static_cast<int>(tensor.shape[2])) {}

  const T* data;
  int64_t expert_stride;
  int64_t row_stride;
  int rows;
  int depth;
};

template <class T>
struct Params {
  Router router;
  Elements<float> scales;
  Matrix<T> hidden;
  Matrix<T> out;
  T* activations;  ///< [choice, inner]
  Weights<T> gate_up;
  Weights<T> down;
  Activation activation;
  bool scales_input;
};

/// One row of activations times 8 columns of each part of an expert (gate and up, or down alone). Loads for kTurns
/// slices of K are kept in flight.
template <class T, int kParts, int kTurns>
class ColumnStream {
 public:
  __device__ ColumnStream(const Weights<T>& weights, int expert, int first_column) : depth_(weights.depth) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int row = part * (weights.rows / kParts) + first_column + lane_index() / kLanesInRow;
      rows_[part] = weights.data + expert * weights.expert_stride + row * weights.row_stride;
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) load(turn, first_k() + turn * kTurnDepth);
  }

  /// The first four lanes get two columns each, in sums[part][0] and [1].
  __device__ void multiply(const T* input, float (&sums)[kParts][4]) {
    for (int round = 0; round < depth_; round += kTurns * kTurnDepth) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int k = round + turn * kTurnDepth + first_k();
        const uint4 row = k < depth_ ? *reinterpret_cast<const uint4*>(input + k) : uint4{};
#pragma unroll
        for (int part = 0; part < kParts; ++part) multiply_turn<T>(sums[part], row, {}, weights_[turn][part]);
        load(turn, k + kTurns * kTurnDepth);
      }
    }
  }

 private:
  __device__ static int first_k() { return lane_index() % kLanesInRow * kLaneDepth; }

  __device__ void load(int turn, int k) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      weights_[turn][part] = k < depth_ ? load_streaming(rows_[part] + k) : uint4{};
    }
  }

  int depth_;
  const T* rows_[kParts];
  uint4 weights_[kTurns][kParts];
};

template <class T>
__device__ void copy_row(T* shared, const T* row, int size, int thread, int threads) {
  for (int i = thread * kLaneDepth; i < size; i += threads * kLaneDepth) copy_async(shared + i, row + i, true);
}

/// The blocks of a choice ask the L2 cache for the first `rows` of its next weights, so that memory does not stand idle
/// between the kernels.
template <class T>
__device__ void prefetch_rows(const Weights<T>& weights, int expert, int rows) {
  constexpr int kLineDepth = kLineBytes / sizeof(T);
  const int lines_in_row = ceil_div(weights.depth, kLineDepth);
  const T* first = weights.data + expert * weights.expert_stride;
  for (auto line = static_cast<int>(thread_in_grid()); line < rows * lines_in_row;
       line += static_cast<int>(gridDim.x * blockDim.x)) {
    prefetch_to_l2(first + line / lines_in_row * weights.row_stride + line % lines_in_row * kLineDepth);
  }
}

template <class T>
__global__ void __launch_bounds__(kGatedWarps* kWarpSize)
    experts_few_gated_kernel(const __grid_constant__ Params<T> p) {
  extern __shared__ uint4 shared_rows[];
  await_earlier_kernels_alone();
  const auto choice = static_cast<int>(blockIdx.y);
  const int expert = p.router.expert_of(choice);
  if (expert == p.router.experts) return;
  const int inner = p.down.depth;
  const auto first_column = static_cast<int>(thread_in_grid() / kWarpSize) * kColumns;
  T* input = reinterpret_cast<T*>(shared_rows);
  copy_row(input, p.hidden[choice / p.router.count], p.gate_up.depth, threadIdx.x, kGatedWarps * kWarpSize);
  ColumnStream<T, 2, 16> stream(p.gate_up, expert, min(first_column, inner - kColumns));
  const float scale = p.scales_input ? p.scales[choice] : 1;
  await_copies();
  __syncthreads();

  float sums[2][4] = {};
  stream.multiply(input, sums);
  prefetch_rows(p.down, expert, p.down.rows / 5);
  const int lane = lane_index();
  if (lane >= kLanesInRow || first_column >= inner) return;
  const auto result = [&](int i) { return ExpertProduct<T, 2>::result(scale, sums[0][i], sums[1][i], p.activation); };
  *reinterpret_cast<uint32_t*>(p.activations + choice * inner + first_column + 2 * lane) =
      pack_pair<T>(result(0), result(1));
}

template <class T>
__global__ void __launch_bounds__(kMostChoices* kWarpSize, 4)
    experts_few_down_kernel(const __grid_constant__ Params<T> p) {
  extern __shared__ uint4 shared_rows[];
  __shared__ float terms[kMostChoices][kColumns];
  const auto warp = static_cast<int>(threadIdx.x) / kWarpSize;
  const int lane = lane_index();
  const int choice = static_cast<int>(blockIdx.y) * p.router.count + warp;
  const int first_column = static_cast<int>(blockIdx.x) * kColumns;
  const int inner = p.down.depth;
  // Only the activations need a wait: the first kernel waited for its own predecessors before it let this one launch.
  const int expert = p.router.expert_of(choice);
  const float scale = p.scales_input ? 1 : p.scales[choice];
  float sums[1][4] = {};
  if (expert < p.router.experts) {
    ColumnStream<T, 1, 8> stream(p.down, expert, first_column);
    await_earlier_kernels();
    T* input = reinterpret_cast<T*>(shared_rows) + warp * inner;
    copy_row(input, p.activations + choice * inner, inner, lane, kWarpSize);
    await_copies();
    __syncwarp();
    stream.multiply(input, sums);
    sums[0][0] = round_to<T>(scale * sums[0][0]), sums[0][1] = round_to<T>(scale * sums[0][1]);
  } else {
    await_earlier_kernels();
  }
  if (lane < kLanesInRow) terms[warp][2 * lane] = sums[0][0], terms[warp][2 * lane + 1] = sums[0][1];
  __syncthreads();
  if (threadIdx.x >= kColumns) return;
  float total = 0;
  for (int j = 0; j < p.router.count; ++j) total += terms[j][threadIdx.x];
  p.out[blockIdx.y][first_column + threadIdx.x] = static_cast<T>(total);
}

struct FewExperts : Kernel<ops::FusedExperts> {
  static constexpr std::string_view kName = "experts_few_gated_kernel+experts_few_down_kernel";

  static Refusal supports(const Op& args) {
    if (args.out.dtype == DType::kFloat32) return "is for float16 and bfloat16";
    if (args.topk_ids.numel() > kMostChoices) return text("is for at most {} choices of an expert", kMostChoices);
    if (args.w1.numel() == 0 || args.topk_ids.numel() == 0) return "needs choices and weights";
    if (std::max(input_bytes(args), activation_bytes(args)) > kMostSharedBytes) return "needs shorter rows";
    return have_wide_rows(args.hidden_states, args.w1, args.w2) ? Refusal() : "needs rows aligned to 16 bytes";
  }

  explicit FewExperts(const Op& args) { workspace_bytes = args.out.shape[0] * activation_bytes(args); }

  static void run(const Op& args, const Launch& launch) {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const Params<T> p{router_of(args, /*tile_rows=*/1),
                        Elements<float>(args.topk_weights),
                        Matrix<T>(args.hidden_states),
                        Matrix<T>(args.out),
                        reinterpret_cast<T*>(launch.workspace),
                        Weights<T>(args.w1),
                        Weights<T>(args.w2),
                        activation_named(args.activation),
                        args.apply_router_weight_on_input};
      prefer(experts_few_gated_kernel<T>, Carveout::kOneOrTwoRows);
      prefer(experts_few_down_kernel<T>, Carveout::kOneOrTwoRows);
      const dim3 gated_blocks(ceil_div(p.down.depth, kGatedWarps * kColumns), p.router.choices);
      launch_kernel(experts_few_gated_kernel<T>,
                    {gated_blocks, kGatedWarps * kWarpSize, std::max<size_t>(input_bytes(args), kGatedSpreadingBytes)},
                    launch, p);
      const dim3 down_blocks(p.down.rows / kColumns, args.out.shape[0]);
      launch_kernel(
          experts_few_down_kernel<T>,
          {down_blocks, p.router.count * kWarpSize, std::max<size_t>(activation_bytes(args), kDownSpreadingBytes)},
          launch, p);
    });
  }

  // Of one token.
  static size_t input_bytes(const Op& args) { return args.w1.shape[2] * size_of(args.out.dtype); }
  static size_t activation_bytes(const Op& args) {
    return args.topk_ids.shape[1] * args.w2.shape[2] * size_of(args.out.dtype);
  }
};

}  // namespace

void add_fused_experts_mma_few(Registry& registry) { registry.add_native<FewExperts>(kDevice); }

}  // namespace tenon::cuda
