#include "ops/logit_bounds.h"
#include "providers/cuda/nvidia/linear_pick.cuh"
#include "providers/cuda/round_row.cuh"
#include "providers/cuda/token_draw.cuh"

// Bounds every logit from the head's int8 copy, which is bound by reading that. The input is rounded to 16 bits, so
// that two int8 mma give the exact product of the codes. A block takes tiles of 16 tokens in turn, and its
// warps split K.
namespace tenon::cuda {
namespace {

constexpr int kRoundingThreads = 512;
constexpr int kByte = 256;
constexpr int kThreads = kBoundedTokens * kMostPickedRows;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kCodesInStep = kWarps * kLanesInRow * kWideBytes;
constexpr int kStepsInRound = 4;
constexpr int kCodesInRound = kStepsInRound * kCodesInStep;
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 900
constexpr int kBlocksAtOnce = 3;  // Four would spill registers.
#else
constexpr int kBlocksAtOnce = 4;  // On an SM.
#endif

__device__ PickRule rule_of(const DrawSettings& settings, unsigned row, int tokens) {
  if (settings.temperature.data == nullptr) return {};
  const float temperature = settings.temperature[row];
  const int k = settings.limiting_top_k(row, tokens);
  const bool is_filtered = settings.min_p[row] > 0 || (settings.top_p[row] > 0 && settings.top_p[row] < 1);
  const uint64_t stream = settings.stream(row);
  if (!(temperature > 0)) return {};
  return k > 0 ? PickRule{k} : PickRule{is_filtered ? tokens : 1, temperature, stream};
}

/// Each row has two blocks. One rounds it, while the other reads its settings and clears the workspace.
template <class T>
__global__ void __launch_bounds__(kRoundingThreads)
    round_input_kernel(Matrix<T> input, DrawSettings settings, const __grid_constant__ Screen screen) {
  await_earlier_kernels();
  const unsigned row = blockIdx.x;
  if (blockIdx.y == 1) {
    Floors& floors = screen.floors[row];
    if (threadIdx.x < Floors::kBuckets) floors.logits[threadIdx.x] = floors.scores[threadIdx.x] = 0;
    if (threadIdx.x == 0) screen.rules[row] = rule_of(settings, row, screen.tokens);
    if (threadIdx.x == 0 && row == 0) *screen.num_candidates = 0;
    return;
  }
  int8_t* const codes = screen.input_codes + 2 * row * screen.depth;
  const auto rounded =
      round_row(input[row], screen.depth, ops::RoundRowsToInt8::kMostCode * kByte, [&](int64_t i, int code) {
        const int high = (code + kByte / 2) >> 8;
        codes[i] = static_cast<int8_t>(high);
        codes[screen.depth + i] = static_cast<int8_t>(code - high * kByte);
      });
  if (threadIdx.x == 0) screen.inputs[row] = rounded;
}

/// sums (16 x 8) += a (16 x 32) * b (32 x 8)
__device__ void mma_int8(int (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

/// Adds the products of 16 tokens' codes with 8 rows', over 64 of K. Each lane gives 16 bytes of each.
__device__ void multiply_codes(int (&sums)[4], const uint4 (&tokens)[2], const uint4& input) {
  mma_int8(sums, {tokens[0].x, tokens[1].x, tokens[0].y, tokens[1].y}, input.x, input.y);
  mma_int8(sums, {tokens[0].z, tokens[1].z, tokens[0].w, tokens[1].w}, input.z, input.w);
}

__device__ unsigned grade_of(float value) { return static_cast<unsigned>(key_of(value, 0) >> (64 - kGradeBits)); }

struct HeadCopy {
  Matrix<int8_t> codes;
  Matrix<float> measures;
  bool is_immutable;
};

/// What a thread loads at once: its share of a tile's codes over kCodesInRound of K, and its own token's measures.
struct Round {
  uint4 codes[kStepsInRound][2];
  ops::RoundedVector measures;
};

/// In the product a lane has two tokens of a tile, and afterwards a thread has one token of one row.
template <class T>
class BoundingBlock {
 public:
  __device__ BoundingBlock(const HeadCopy& head, const Screen& screen) : head_(head), s_(screen) {}

  __device__ void run() {
    const int tiles = s_.padded_tokens / kBoundedTokens;
    const auto stride = static_cast<int>(gridDim.x);
    if (!head_.is_immutable) await_earlier_kernels();
    Round next = load(static_cast<int>(blockIdx.x), 0);
    if (head_.is_immutable) await_earlier_kernels();
    const PickRule rule = s_.rules[min(row_, s_.rows - 1)];
    const ops::RoundedVector input = s_.inputs[min(row_, s_.rows - 1)];
    for (int tile = static_cast<int>(blockIdx.x), turn = 0; tile < tiles; tile += stride, ++turn) {
      int high[4] = {};
      int low[4] = {};
      const ops::RoundedVector weight = next.measures;
      for (int start = 0; start < s_.depth; start += kCodesInRound) {
        const Round round = next;
        const bool is_last = start + kCodesInRound >= s_.depth;
        if (!is_last || tile + stride < tiles)
          next = is_last ? load(tile + stride, 0) : load(tile, start + kCodesInRound);
        multiply(high, low, round, start);
      }
      const float product = sum_over_warps(high, low, turn % 2);
      if (row_ < s_.rows) bound(ops::bound_product(product, input, weight, s_.depth), tile, rule);
    }
    const unsigned logit_floor = warp_reduce<kBoundedTokens>(logit_floor_, Max());
    const unsigned score_floor = warp_reduce<kBoundedTokens>(score_floor_, Max());
    if (row_ >= s_.rows || place_ != 0) return;
    atomicMax(s_.floors[row_].logits + blockIdx.x % Floors::kBuckets, logit_floor);
    atomicMax(s_.floors[row_].scores + blockIdx.x % Floors::kBuckets, score_floor);
  }

 private:
  /// Tokens past the end repeat the last.
  __device__ int token_at(int tile, int place) const { return min(tile * kBoundedTokens + place, s_.tokens - 1); }

  __device__ Round load(int tile, int start) const {
    Round round;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int8_t* const codes = head_.codes[token_at(tile, group_ + 8 * half)] + start + first_k_;
#pragma unroll
      for (int step = 0; step < kStepsInRound; ++step) {
        const bool is_inside = start + first_k_ + step * kCodesInStep < s_.depth;
        round.codes[step][half] = is_inside ? load_streaming(codes + step * kCodesInStep) : uint4{};
      }
    }
    if (start == 0)
      round.measures = *reinterpret_cast<const ops::RoundedVector*>(head_.measures[token_at(tile, place_)]);
    return round;
  }

  __device__ void multiply(int (&high)[4], int (&low)[4], const Round& round, int start) const {
    const int8_t* const codes = s_.input_codes + 2 * group_ * s_.depth + start + first_k_;
#pragma unroll
    for (int step = 0; step < kStepsInRound; ++step) {
      const bool is_inside = group_ < s_.rows && start + first_k_ + step * kCodesInStep < s_.depth;
      const auto load_input = [&](int offset) {
        return is_inside ? *reinterpret_cast<const uint4*>(codes + offset + step * kCodesInStep) : uint4{};
      };
      multiply_codes(high, round.codes[step], load_input(0));
      multiply_codes(low, round.codes[step], load_input(s_.depth));
    }
  }

  /// Neighbouring tiles use different buffers, so one barrier for each is enough.
  __device__ float sum_over_warps(const int (&high)[4], const int (&low)[4], int buffer) const {
    __shared__ float of_warp[2][kWarps][kMostPickedRows][kBoundedTokens + 4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      of_warp[buffer][threadIdx.x / kWarpSize][threadIdx.x % kLanesInRow * 2 + i % 2][group_ + i / 2 * 8] =
          static_cast<float>(high[i]) * kByte + static_cast<float>(low[i]);
    }
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const auto& partial : of_warp[buffer]) sum += partial[row_][place_];
    return sum;
  }

  __device__ void bound(ops::Interval product, int tile, const PickRule& rule) {
    constexpr float kLeewayOfTanh = 0x1p-20F;
    const ops::Interval logit{s_.cap.apply<T>(round_to<T>(product.lower), -kLeewayOfTanh),
                              s_.cap.apply<T>(round_to<T>(product.upper), kLeewayOfTanh)};
    ops::Interval score;
    if (rule.temperature > 0) {
      score = ops::bound_score(logit, rule.temperature, ops::token_uniform(rule.stream, token_at(tile, place_)));
    }
    logit_floor_ = max(logit_floor_, grade_of(logit.lower));
    score_floor_ = max(score_floor_, grade_of(score.lower));
    s_.ceilings[int64_t{row_} * s_.padded_tokens + tile * kBoundedTokens + place_] = {
        static_cast<uint16_t>(grade_of(logit.upper)), static_cast<uint16_t>(grade_of(score.upper))};
  }

  const HeadCopy& head_;
  const Screen& s_;
  int group_ = lane_index() / kLanesInRow;
  int first_k_ = static_cast<int>(threadIdx.x / kWarpSize * kLanesInRow + threadIdx.x % kLanesInRow) * kWideBytes;
  int row_ = static_cast<int>(threadIdx.x / kBoundedTokens);
  int place_ = static_cast<int>(threadIdx.x % kBoundedTokens);
  unsigned logit_floor_ = 0;
  unsigned score_floor_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    bound_logits_kernel(const __grid_constant__ HeadCopy head, const __grid_constant__ Screen screen) {
  BoundingBlock<T>(head, screen).run();
}

}  // namespace

void bound_logits(const ops::LinearPick& args, const Screen& screen, const Launch& launch) {
  visit_half_type(args.input.dtype, [&](auto element) {
    using T = decltype(element);
    prefer(round_input_kernel<T>, Carveout::kRoomForL1);
    launch_kernel(round_input_kernel<T>, {dim3(screen.rows, 2), kRoundingThreads}, launch, Matrix<T>(args.input),
                  DrawSettings(args.draw({})), screen);
    const HeadCopy head{Matrix<int8_t>(args.codes), Matrix<float>(args.measures), args.codes.immutable};
    const int tiles = screen.padded_tokens / kBoundedTokens;
    // Blocks that live longer spread less evenly over the SMs, and those that live shorter spend their time starting.
    const int wanted_turns = std::max(2, ceil_div(3 * kCodesInRound, screen.depth));
    const int turns = std::min(wanted_turns, ceil_div(tiles, kBlocksAtOnce * traits().multiprocessors));
    prefer(bound_logits_kernel<T>, Carveout::kRoomForL1);
    launch_kernel(bound_logits_kernel<T>, {static_cast<unsigned>(ceil_div(tiles, turns)), kThreads}, launch, head,
                  screen);
  });
}

}  // namespace tenon::cuda
