#include "ops/fused_experts.h"
#include "providers/cuda/kernel.cuh"

// A choice is a token and one of its k experts. Choices are sorted by expert and cut into tiles, which share one read
// of the weights. As in linear_simt_kernel, a warp takes one column and its lanes share out the depth, so a result does
// not depend on the tile that it falls in. out is written last, which is what lets it be hidden_states.
namespace tenon::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileRows = 8;

/// A place in the sorted order.
struct Slot {
  int choice;
  int expert;
  int rows;  ///< Of the tile that starts here, or 0.
};

struct Router {
  /// `experts` stands for none, and so sorts last.
  __device__ int expert_of(int64_t choice) const {
    int64_t id = ids[choice];
    if (map_size >= 0) id = id >= 0 && id < map_size ? map[id] : -1;
    return id >= 0 && id < experts ? static_cast<int>(id) : experts;
  }

  Index ids;
  const int32_t* map;
  int64_t map_size;  ///< -1 without a map.
  int experts;
  int choices;
  int count;
};

/// A block fills the slots of one expert.
__global__ void __launch_bounds__(kThreads) experts_route_kernel(Slot* slots, Router router) {
  __shared__ int filled;
  await_earlier_kernels();
  const auto expert = static_cast<int>(blockIdx.x);
  if (threadIdx.x == 0) filled = 0;
  int first = 0;
  int rows = 0;
  for (auto choice = static_cast<int>(threadIdx.x); choice < router.choices; choice += kThreads) {
    const int other = router.expert_of(choice);
    first += other < expert ? 1 : 0;
    rows += other == expert ? 1 : 0;
  }
  first = block_reduce(first, Sum());
  rows = block_reduce(rows, Sum());
  for (auto choice = static_cast<int>(threadIdx.x); choice < router.choices; choice += kThreads) {
    if (router.expert_of(choice) != expert) continue;
    const int row = atomicAdd(&filled, 1);
    const bool starts_tile = row % kTileRows == 0 && expert < router.experts;
    slots[first + row] = {choice, expert, starts_tile ? min(kTileRows, rows - row) : 0};
  }
}

/// out[choice] = scale * weights[expert] * input[choice / choices_per_input]
template <class T>
struct Product {
  T* out;
  const T* input;
  const T* weights;
  int64_t input_stride;
  int64_t expert_stride;
  int64_t weight_stride;
  int choices_per_input;
  int columns;
  int depth;
  bool scaled;
};

/// With two parts, they are a gate and its up column, and the result is their silu_and_mul.
template <class P, int kParts, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads)
    experts_product_kernel(const Product<T> p, const Slot* slots, Elements<float> scales) {
  await_earlier_kernels();
  const Slot* tile = slots + blockIdx.x;
  const int rows = tile->rows;
  if (rows == 0) return;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const T* inputs[kTileRows];
#pragma unroll
  for (int r = 0; r < kTileRows; ++r) {
    inputs[r] = r < rows ? p.input + tile[r].choice / p.choices_per_input * p.input_stride : nullptr;
  }
  for (auto column = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize); column < p.columns;
       column += static_cast<int>(gridDim.y) * kWarps) {
    const T* weights = p.weights + tile->expert * p.expert_stride + column * p.weight_stride;
    float sums[kTileRows][kParts] = {};
#pragma unroll 2
    for (int k = lane * P::kSize; k < p.depth; k += kWarpSize * P::kSize) {
      P w[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) w[part] = P::load(weights + part * p.columns * p.weight_stride + k);
#pragma unroll
      for (int r = 0; r < kTileRows; ++r) {
        if (r >= rows) break;
        const P x = P::load(inputs[r] + k);
#pragma unroll
        for (int i = 0; i < kParts * P::kSize; ++i) {
          sums[r][i % kParts] = fmaf(x[i / kParts], w[i % kParts][i / kParts], sums[r][i % kParts]);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      if (r >= rows) break;
      const int64_t choice = tile[r].choice;
      const float scale = p.scaled ? scales[choice] : 1.0F;
      float result = scale * warp_reduce(sums[r][0], Sum());
      if constexpr (kParts == 2) {
        result = silu_times<T>(round_to<T>(result), round_to<T>(scale * warp_reduce(sums[r][1], Sum())));
      }
      if (lane == 0) p.out[choice * p.columns + column] = static_cast<T>(result);
    }
  }
}

template <class T>
__global__ void experts_sum_kernel(Rows<T> out, const T* results, Router router, int64_t tokens, int64_t size) {
  await_earlier_kernels();
  if (thread_in_grid() >= tokens * size) return;
  const int64_t token = thread_in_grid() / size;
  const int64_t column = thread_in_grid() % size;
  float sum = 0;
  for (int64_t choice = token * router.count; choice < (token + 1) * router.count; ++choice) {
    if (router.expert_of(choice) < router.experts) sum += static_cast<float>(results[choice * size + column]);
  }
  out[token][column] = static_cast<T>(sum);
}

class GroupedExperts : public Kernel<ops::FusedExperts> {
 public:
  static constexpr std::string_view kName = "experts_product_kernel";

  explicit GroupedExperts(const Op& args) {
    const int64_t choices = args.topk_ids.numel();
    const int64_t column_bytes = choices * size_of(args.out.dtype);
    activations_offset_ = round_up(choices * static_cast<int64_t>(sizeof(Slot)), Buffer::kAlignment);
    results_offset_ = activations_offset_ + round_up(column_bytes * args.w2.shape[2], Buffer::kAlignment);
    workspace_bytes = results_offset_ + column_bytes * args.w2.shape[1];
  }

  void run(const Op& args, const Launch& launch) const {
    const Router router{Index(args.topk_ids),
                        args.expert_map.data<int32_t>(),
                        args.expert_map ? args.expert_map.numel() : -1,
                        static_cast<int>(args.w1.shape[0]),
                        static_cast<int>(args.topk_ids.numel()),
                        static_cast<int>(args.topk_ids.shape[1])};
    const auto temporary = [&](int64_t offset, int64_t columns) {
      return Tensor::contiguous(*args.out.device, launch.workspace + offset, args.out.dtype, {router.choices, columns});
    };
    const Tensor activations = temporary(activations_offset_, args.w2.shape[2]);
    const Tensor results = temporary(results_offset_, args.w2.shape[1]);
    launch_kernel(experts_route_kernel, {static_cast<unsigned>(router.experts + 1), kThreads}, launch,
                  reinterpret_cast<Slot*>(launch.workspace), router);
    multiply<2>(args, activations, args.hidden_states, args.w1, launch);
    multiply<1>(args, results, activations, args.w2, launch);
    visit_float_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(experts_sum_kernel<T>, Grid::covering(args.out.numel()), launch, Rows<T>(args.out),
                    results.data<T>(), router, args.out.shape[0], args.out.shape[1]);
    });
  }

 private:
  template <int kParts>
  static void multiply(const Op& args, const Tensor& out, const Tensor& input, const Tensor& weights,
                       const Launch& launch) {
    constexpr bool kIsFirst = kParts == 2;
    const dim3 blocks(out.shape[0], std::min(ceil_div(out.shape[1], kWarps), kMaxGridHeight));
    visit_pack(out.dtype, have_wide_rows(input, weights), [&](auto pack) {
      using P = decltype(pack);
      using T = typename P::Element;
      const Product<T> product{out.data<T>(),
                               input.data<T>(),
                               weights.data<T>(),
                               input.strides[0],
                               weights.strides[0],
                               weights.strides[1],
                               kIsFirst ? static_cast<int>(args.topk_ids.shape[1]) : 1,
                               static_cast<int>(out.shape[1]),
                               static_cast<int>(input.shape[1]),
                               args.apply_router_weight_on_input == kIsFirst};
      launch_kernel(experts_product_kernel<P, kParts>, {blocks, kThreads}, launch, product,
                    reinterpret_cast<const Slot*>(launch.workspace), Elements<float>(args.topk_weights));
    });
  }

  int64_t activations_offset_;
  int64_t results_offset_;
};

}  // namespace

void add_fused_experts(Registry& registry) { registry.add_native<GroupedExperts>(kDevice); }

}  // namespace tenon::cuda
