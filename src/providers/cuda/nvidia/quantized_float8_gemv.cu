#include "providers/cuda/nvidia/quantized_float8_gemv_layout.cuh"

// Float8 times float8 for one token on Hopper, and for the experts of a few. A block has whole strips (strips.cuh).
//
// The sums of the steps do not depend on each other, so the warpgroups compute them in any order, and leave them in
// shared memory. A task is 8 steps of one strip: they are wgmma's 8 columns, and each warp streams the weights of two.
// At the end, a thread scales and adds up each chain, which is one row's span or expert.
namespace tenon::cuda::quantized::gemv::float8 {
namespace {

using T = GPU_BFLOAT16;

constexpr int kUsualWarpgroups = 3;
constexpr int kInputPacks = 4;  // With four warpgroups, a row of 16,384.

struct Params {
  Operands<T> operands;
  Layout layout;
  Division division;
  Divisor by_strips;  ///< Of a matrix.
  ops::Fp8Scaling scaling;
  NextWeights next;
};

/// Adds up the products of the pairs `term(first)` to `term(end - 1)`, in order. Several terms' loads are in flight
/// together, however few there are.
template <class Term>
__device__ float fold(int first, int end, const Term& term) {
  constexpr int kAtOnce = 8;
  float total = 0;
#pragma unroll 1
  for (; first < end; first += kAtOnce) {
    float2 terms[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) terms[i] = term(min(first + i, end - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) total = first + i < end ? fmaf(terms[i].x, terms[i].y, total) : total;
  }
  return total;
}

template <Role kRole>
class Block {
 public:
  /// It works out its first addresses, which need not wait for the routing.
  __device__ explicit Block(const Params& params)
      : p_(params),
        first_scale_(scale_source(min(static_cast<int>(threadIdx.x), num_scales() - 1))),
        first_weights_(weight_source(first_task())) {
    asm volatile(""
                 : "+r"(first_scale_.row), "+r"(first_scale_.group), "+l"(first_weights_.halves[0]),
                   "+l"(first_weights_.halves[1]));
  }

  /// Starts to load the weights, behind their first scales. `experts` are the token's, or null.
  __device__ void start(const int* experts) {
    experts_ = experts;
    const StoredScale first = stored_scale(first_scale_);
    load(first_task(), first_weights_, 0);
    if (kRole != Role::kDense) fill_ring();
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x); i < num_scales(); i += static_cast<int>(blockDim.x)) {
      const StoredScale stored = i < static_cast<int>(blockDim.x) ? first : stored_scale(scale_source(i));
      layout_.weight_scales(0)[i] = product_.decoded_scale(stored.low, stored.high);
    }
  }

  /// A dense product leaves this until it has asked for its input.
  __device__ void fill_ring() const { load(first_task() + warpgroups(), 1); }

  __device__ void multiply() const {
    int slot = 0;
#pragma unroll 1
    for (int task = first_task(); task < num_tasks(); task += warpgroups()) {
      const int strip = layout_.by_tasks.into(task);
      const int in_strip = task - strip * layout_.tasks;
      await_copy_groups<kSlots - 1>();
      __syncwarp();
      float sums[kWarpSteps * 4];
      start_products(sums, slot, in_strip);
      __syncwarp();
      load(task + kSlots * warpgroups(), slot);
      slot ^= 1;
      await_products<0>();
      settle(sums);
#pragma unroll
      for (int i = 0; i < kWarpSteps; ++i) {
        const int step = first_step(in_strip) + i;
        if (lane_index() % 4 != warp_ % kWarpgroupWarps || step >= layout_.steps) continue;
        layout_.sums(strip, step)[lane_index() / 4] = sums[4 * i + i];
        layout_.sums(strip, step)[lane_index() / 4 + 8] = sums[4 * i + i + 2];
      }
    }
  }

  /// Leaves each chain's total in place of its first sum.
  __device__ void add_up_chains(const float* router_weights) const {
    const int row = lane_index() % kStripRows;
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x / kStripRows); i < strips_ * layout_.chains;
         i += static_cast<int>(blockDim.x / kStripRows)) {
      const int strip = layout_.by_chains.into(i);
      const int chain = i - strip * layout_.chains;
      const int first = chain * layout_.chain_steps;
      const int end = min(first + layout_.chain_steps, layout_.steps);
      const float* scales = layout_.weight_scales(strip);
      float total = fold(first, end, [&](int step) {
        const float of_weights = scales[layout_.is_scaled_by_row ? 0 : 2 * step + row / 8];
        return float2{layout_.sums(strip, step)[row],
                      (layout_.is_scaled_by_row ? 1 : of_weights) * layout_.token_scales()[step]};
      });
      if constexpr (kRole == Role::kDowns) {
        const float scale = router_weights[chain] * (layout_.is_scaled_by_row ? scales[chain * kStripRows + row] : 1);
        total = experts_[chain] >= 0 ? round_to<T>(total * scale) : 0;
      }
      layout_.sums(strip, first)[row] = total;
    }
  }

  __device__ void write_strips() const {
    const int row = lane_index() % kStripRows;
#pragma unroll 1
    for (int strip = warp_; strip < strips_; strip += static_cast<int>(blockDim.x / kWarpSize)) {
      const Share share = share_of(strip, 0);
      float total = layout_.sums(strip, 0)[row];
      if (kRole != Role::kGatesAndUps) {
        total = fold(0, layout_.chains,
                     [&](int chain) { return float2{layout_.sums(strip, chain * layout_.chain_steps)[row], 1}; });
      }
      if constexpr (kRole != Role::kDowns) {
        const float bias = product_.bias != nullptr ? product_.bias_of<T>(weights_.row(share.strip, row)) : 0;
        total = fmaf(total, layout_.is_scaled_by_row ? layout_.weight_scales(strip)[row] : 1, bias);
      }
      write(p_.operands.out(share.matrix), total, weights_, share, product_.activation);
    }
  }

 private:
  struct ScaleSource {
    int choice;
    int row;  ///< Of the scales.
    int group;
  };

  struct WeightSource {
    int choice;
    bool exists;
    const std::byte* halves[2];  ///< As for copy_round, in the first expert.
  };

  __device__ static int warpgroups() { return static_cast<int>(blockDim.x / kWarpgroupSize); }
  __device__ int first_task() const { return warp_ / kWarpgroupWarps; }
  __device__ int first_step(int in_strip) const { return in_strip * kTaskSteps + warp_ % kWarpgroupWarps * kWarpSteps; }
  __device__ std::byte* slot_at(int slot) const {
    return layout_.rings() + slot * warpgroups() * kTaskBytes + warp_ * kSlotBytes;
  }

  /// `strip` is the block's. A part is a row of the input.
  __device__ Share share_of(int strip, int step) const {
    const int matrix = kRole == Role::kGatesAndUps ? p_.by_strips.into(first_strip_ + strip) : 0;
    return {true, matrix, first_strip_ + strip - matrix * weights_.strips,
            kRole == Role::kDowns ? layout_.by_matrix.into(step) : 0};
  }

  __device__ int expert_of(int choice) const { return kRole == Role::kDense ? 0 : experts_[choice]; }
  __device__ int num_scales() const { return strips_ * layout_.strip_scales; }
  __device__ int num_tasks() const { return strips_ * layout_.tasks; }

  /// Of one of the block's weight_scales.
  __device__ ScaleSource scale_source(int index) const {
    const int strip = layout_.by_strip_scales.into(index);
    const int in_strip = index - strip * layout_.strip_scales;
    const int step = layout_.is_scaled_by_row ? in_strip / kStripRows * layout_.matrix_steps : in_strip / 2;
    const Share share = share_of(strip, step);
    const int row = weights_.row(share.strip, layout_.is_scaled_by_row ? in_strip % kStripRows : in_strip % 2 * 8);
    if (kRole == Role::kDense && product_.bias != nullptr) prefetch_to_l2(product_.bias + row * sizeof(T));
    return {share.matrix + share.part, row / product_.block_rows,
            product_.group_at((step - share.part * layout_.matrix_steps) * kStepDepth)};
  }

  __device__ StoredScale stored_scale(const ScaleSource& source) const {
    return product_.stored_scale(max(expert_of(source.choice), 0), source.row, source.group);
  }

  __device__ WeightSource weight_source(int task) const {
    const int strip = layout_.by_tasks.into(task);
    const int wanted = first_step(task - strip * layout_.tasks) + own_chunk() * kWideBytes / kStepDepth;
    const int step = min(wanted, layout_.steps - 1);
    const Share share = share_of(strip, step);
    const int offset = (step - share.part * layout_.matrix_steps) * kStepDepth + own_chunk() * kWideBytes % kStepDepth;
    const auto half = [&](int i) { return weights_.at(0, weights_.row(share.strip, 8 * i + own_row())) + offset; };
    return {share.matrix + share.part, wanted == step, {half(0), half(1)}};
  }

  __device__ void load(int task, int slot) const {
    task < num_tasks() ? load(task, weight_source(task), slot) : commit_copies();
  }

  __device__ void load(int task, const WeightSource& source, int slot) const {
    if (task < num_tasks()) {
      const int expert = expert_of(source.choice);
      const int64_t offset = max(expert, 0) * weights_.expert_stride;
      copy_round(slot_at(slot), {source.halves[0] + offset, source.halves[1] + offset}, 2 * weights_.row_stride,
                 source.exists && expert >= 0);
    }
    commit_copies();
  }

  /// The warp's step i is column 2 * (warp % 4) + i of the sums from 4 * i.
  __device__ void start_products(float* sums, int slot, int in_strip) const {
    constexpr int kSlices = kStepDepth / 32;
    uint32_t weights[kWarpSteps * kSlices][4];
#pragma unroll
    for (int i = 0; i < kWarpSteps * kSlices; ++i) {
      load_matrices<false>(weights[i], slot_at(slot) + place_in_slot(lane_index() % 16, 2 * i + lane_index() / 16));
    }
    const SharedTile input(Layout::input() + in_strip * kTileAlignment);
    begin_products();
#pragma unroll
    for (int i = 0; i < kWarpSteps * kSlices; ++i) {
      const int step = i % kWarpSteps;
      const int slice = i / kWarpSteps;
      wgmma_float8_of_8(&sums[4 * step], weights[step * kSlices + slice], input + 32 * slice, slice > 0);
    }
    commit_products();
  }

  /// As wgmma_float8, for 8 columns and with `a` in registers.
  __device__ static void wgmma_float8_of_8(float* d, const uint32_t (&a)[4], SharedTile b, bool accumulate) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, {%5, %6, %7, %8}, %9, p, 1, 1; }"
        : TENON_OPERANDS_8
        : "r"(static_cast<int>(accumulate)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));
  }

  const Params& p_;
  const Layout& layout_ = p_.layout;
  const Product& product_ = p_.operands.product;
  const Weights& weights_ = p_.operands.weights;
  int warp_ = warp_index();
  int first_strip_ = p_.division.first_strip();
  int strips_ = p_.division.block_strips();
  ScaleSource first_scale_;
  WeightSource first_weights_;
  const int* experts_ = nullptr;
};

/// Quantises the input into shared memory. The whole block must call it, and synchronises.
template <Role kRole>
__device__ void stage(Input<T, kRole, kInputPacks>& input, const Layout& layout, const ops::Fp8Scaling& scaling) {
  input.normalize();
  const bool is_scaled_by_token = scaling.groups == 1 && scaling.fixed == nullptr;
  if (is_scaled_by_token) {
    input.for_each_pack([&](int pack, const auto& words) {
      const float greatest = warp_reduce<kStepLanes>(magnitude(words.get()), Max());
      if (pack < input.num_packs() && pack % kStepLanes == 0) layout.magnitudes()[pack / kStepLanes] = greatest;
    });
    __syncthreads();
  }
  input.for_each_pack([&](int pack, const auto& words) {
    const int step = min(pack / kStepLanes, layout.steps - 1);
    const int lane = pack % kStepLanes;
    float greatest = magnitude(words.get());
    if (is_scaled_by_token) {
      const float* of_row = layout.magnitudes() + layout.by_matrix.into(step) * layout.matrix_steps;
#pragma unroll 1
      for (int i = lane; i < layout.matrix_steps; i += kStepLanes) greatest = fmaxf(greatest, of_row[i]);
    }
    const float scale = scaling.scale_for(warp_reduce<kStepLanes>(greatest, Max()));
    if (pack >= input.num_packs()) return;
    reinterpret_cast<uint2*>(Layout::input() + swizzled(step, lane / 2))[lane % 2] = narrowed(words.get(), scale);
    if (lane == 0) layout.token_scales()[step] = scale;
  });
  fence_async_proxy();
  __syncthreads();
}

template <Role kRole>
__global__ void __maxnreg__(80) float8_gemv_kernel(const __grid_constant__ Params p) {
  if constexpr (kHasWgmma) {
    Input<T, kRole, kInputPacks> input(p.operands);
    if (input.writes_back()) return input.write_back();
    const auto token = static_cast<int>(blockIdx.y);
    Block<kRole> block(p);
    const int* experts = nullptr;
    if constexpr (kRole == Role::kDense) {
      if (!p.operands.product.has_immutable_weights) await_earlier_kernels();
    } else {
      // The first kernel waits before it lets the second start, so there only the activations need a wait.
      if (kRole == Role::kGatesAndUps) only_await_earlier_kernels();
      if (kRole == Role::kGatesAndUps) input.start_loads();
      experts = p.operands.choices->share_experts(token);
      kRole == Role::kGatesAndUps ? stage(input, p.layout, p.scaling) : __syncthreads();
    }
    block.start(experts);
    const float* router_weights =
        kRole == Role::kDowns ? p.operands.choices->share_weights(token, /*records=*/blockIdx.x == 0) : nullptr;
    start_next_kernel();
    if constexpr (kRole != Role::kGatesAndUps) {
      only_await_earlier_kernels();
      input.start_loads();
      if (kRole == Role::kDense) block.fill_ring();
      stage(input, p.layout, p.scaling);
    }
    block.multiply();
    if (kRole == Role::kDense) p.next.prefetch();
    __syncthreads();
    block.add_up_chains(router_weights);
    __syncthreads();
    block.write_strips();
  }
}

struct Named {
  static constexpr std::string_view kName = "float8_gemv_kernel";
};

template <Role kRole>
class Float8Gemv : public Named {
 public:
  static Refusal refusal(const ProductCall& call, int count) {
    constexpr int kMostStrips = 1 << 15;  // For Divisor.
    if (!call.has_float8_input()) return "is for float8 times float8";
    if (Refusal refused = refusal_for_gemv(call)) return refused;
    if (kRole == Role::kGatesAndUps && strips_of(call, count) > kMostStrips) return "is too large";
    return refusal_for_shared_memory(kKernel, layout_of(call, count).arrange(1, warpgroups_for(call)));
  }

  Float8Gemv(const ProductCall& call, int count, int tokens) : layout_(layout_of(call, count)) {
    const int spare_blocks = call.norm.residual ? 1 : 0;
    const int sms = std::max((traits().multiprocessors - spare_blocks) / tokens, 1);
    const int strips = strips_of(call, count);
    const int warpgroups = warpgroups_for(call);
    const auto available = static_cast<int>(available_shared_memory(kKernel));
    int blocks = std::min(strips, sms);
    const auto arranged_bytes = [&] { return layout_.arrange(ceil_div(strips, blocks), warpgroups); };
    while (arranged_bytes() > available) blocks = std::min(strips, blocks + sms);
    // Under PDL, blocks start wherever there is room, which may be two on one SM and none on the next. So one that has
    // much to load takes just over half of the shared memory.
    const bool has_full_rings = ceil_div(strips, blocks) * layout_.tasks >= kSlots * warpgroups;
    const size_t least_bytes =
        kRole == Role::kDense && has_full_rings ? available_shared_memory(kKernel, 2) + kTileAlignment : 0;
    division_ = {strips / blocks, strips % blocks};
    grid_ = {dim3(blocks + spare_blocks, tokens), warpgroups * kWarpgroupSize,
             std::max<size_t>(arranged_bytes(), least_bytes)};
    reserve_shared_memory(kKernel, available);  // Products of other shapes share the kernel.
    if (call.norm.residual) readers_.emplace(1);
  }

  void run(const ProductCall& call, const Launch& launch, const ops::FusedExperts* experts,
           const ops::SoftmaxRouting& routing) const {
    const Operands<T> operands(call, kRole, readers_, experts, routing);
    prefer(kKernel, Carveout::kAll);
    launch_kernel(kKernel, grid_, launch,
                  {operands, layout_, division_, Divisor(operands.weights.strips), *call.scaling,
                   next_weights(call, grid_, launch, traits().l2_bytes / 6)});
  }

 private:
  static constexpr auto kKernel = float8_gemv_kernel<kRole>;

  static Layout layout_of(const ProductCall& call, int count) { return {call, kRole == Role::kDowns ? count : 1}; }
  static int strips_of(const ProductCall& call, int count) {
    return static_cast<int>(ceil_div(call.matrix.rows(), kStripRows)) * (kRole == Role::kGatesAndUps ? count : 1);
  }
  static int warpgroups_for(const ProductCall& call) {
    // A fourth keeps more loads in flight, but leaves no room for the next kernel to start its own.
    constexpr int64_t kLeastLongBytes = 12 << 20;
    const bool is_long = kRole == Role::kDense && call.matrix.values.bytes() >= kLeastLongBytes;
    return std::max(kUsualWarpgroups + (is_long ? 1 : 0), ceil_div(threads_for_norm(call), kWarpgroupSize));
  }

  Layout layout_;
  Division division_{};
  Grid grid_{};
  std::optional<Tickets> readers_;
};

}  // namespace
}  // namespace tenon::cuda::quantized::gemv::float8

namespace tenon::cuda {

void add_quantized_float8_gemv(Registry& registry) {
  using namespace quantized::gemv;
  using float8::Float8Gemv;
  registry.add_native<DenseGemv<ops::QuantizedProjection, Float8Gemv>, ExpertGemvs<ops::QuantizedExperts, Float8Gemv>,
                      ExpertGemvs<ops::Routed<ops::QuantizedExperts>, Float8Gemv>>(kDevice);
}

}  // namespace tenon::cuda
