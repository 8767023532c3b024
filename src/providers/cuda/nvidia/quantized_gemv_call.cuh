#pragma once

#include "providers/cuda/nvidia/few_choices.cuh"
#include "providers/cuda/nvidia/next_weights.cuh"
#include "providers/cuda/nvidia/quantized_input.cuh"
#include "providers/cuda/nvidia/quantized_providers.cuh"
#include "providers/cuda/nvidia/quantized_wgmma.cuh"
#include "providers/cuda/nvidia/strips.cuh"
#include "providers/cuda/tickets.h"

// What the 4-bit and the float8 GEMV share. They take products of one token, and the experts of a few. These are bound
// by latency, so there is no staging kernel: every block reads and normalises the input itself. The order of summation
// is that of quantized_tile.cuh. A down projection of experts also adds up the token's experts.
namespace tenon::cuda::quantized::gemv {

using namespace strips;

enum class Role : uint8_t { kDense, kGatesAndUps, kDowns };

/// The kernels' view of a call. For kDowns, a token's input is the rows of all its experts, one after another.
template <class T>
struct Operands {
  Operands(const ProductCall& call, Role role, const std::optional<Tickets>& tickets, const ops::FusedExperts* experts,
           const ops::SoftmaxRouting& routing)
      : product(call, {}, nullptr, /*splits=*/false),
        weights(call.matrix.values, call.gating.has_value()),
        input(call.input.data<T>()),
        input_stride(call.input.strides[0]),
        input_steps(call.steps()),
        norm(call.norm),
        readers(tickets ? tickets->data() : nullptr) {
    if (role == Role::kDense) return;
    choices.emplace(*experts, routing);
    // The activations have a row for each choice.
    (role == Role::kDowns ? input_stride : product.out_stride) *= choices->count();
    if (role == Role::kDowns) input_steps *= choices->count();
  }

  /// The row of the block's token, and of one of its matrices.
  __device__ T* out(int matrix) const {
    return reinterpret_cast<T*>(product.out) + blockIdx.y * product.out_stride + matrix * product.columns;
  }

  Product product;
  Weights weights;
  T* input;
  int64_t input_stride;
  int input_steps;
  NormParams<T> norm;
  unsigned* readers;  ///< Of a normed input. Zero between launches.
  std::optional<FewChoices<T>> choices;
};

/// The block's input, in packs that are spread over its threads. A thread loads kPacks of them together.
template <class T, Role kRole, int kDensePacks>
class Input {
 public:
  using Words = Held<WidePack<T>>;

  /// Loads the norm's weight.
  __device__ explicit Input(const Operands<T>& operands) : p_(operands) {
    if (!has_norm()) return;
    if (!p_.norm.is_immutable) await_earlier_kernels();
    load<kNormedPacks>(norm_weights_, p_.norm.weight, 0);
  }

  __device__ int num_packs() const { return p_.input_steps * kStepLanes; }

  /// An SM's loads come back in order, so these should start before most of the weights'.
  __device__ void start_loads() {
    if (!has_norm()) return load<kPacks>(packs_, row(), 0);
    load<kNormedPacks>(packs_, row(), 0);
    load<kNormedPacks>(packs_ + kNormedPacks, p_.norm.residual, 0);
  }

  /// The whole block must call it, after start_loads and before for_each_pack.
  __device__ void normalize() {
    if (!has_norm()) return;
    WidePack<T> sums[kNormedPacks];
    add_and_normalize(sums);
    if (threadIdx.x == 0) atomicAdd(p_.readers, 1);
  }

  /// Visits whole warps, so a pack may be past the end.
  template <class Visit>
  __device__ void for_each_pack(const Visit& visit) {
#pragma unroll 1
    for (int first = 0; first < num_packs(); first += kPacks * static_cast<int>(blockDim.x)) {
      if (first != first_held_) load<kPacks>(packs_, row(), first);
      first_held_ = first;
#pragma unroll
      for (int n = 0; n < kPacks; ++n) {
        if (warp_has(first, n)) visit(own_pack(first, n), packs_[n]);
      }
    }
  }

  /// The operator updates the input and the residual in place, yet every block reads them. So the grid has one more
  /// block, the last, which writes them once the others have counted themselves done.
  __device__ bool writes_back() const { return has_norm() && blockIdx.x + 1 == gridDim.x; }

  __device__ void write_back() {
    await_earlier_kernels();
    start_loads();
    WidePack<T> sums[kNormedPacks];
    add_and_normalize(sums);
    if (threadIdx.x == 0) {
      volatile unsigned* readers = p_.readers;
      while (*readers != blockIdx.x) {
      }
      *readers = 0;
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) {
      const int pack = own_pack(0, n);
      if (pack >= num_packs()) continue;
      sums[n].store(p_.norm.residual + pack * kPackSize);
      packs_[n].get().store(p_.input + pack * kPackSize);
    }
  }

 private:
  static constexpr int kPacks = kRole == Role::kDense ? kDensePacks : kRole == Role::kDowns ? 3 : 2;

  __device__ bool has_norm() const { return kRole == Role::kDense && p_.norm.residual != nullptr; }
  __device__ const T* row() const { return p_.input + blockIdx.y * p_.input_stride; }
  __device__ static int own_pack(int first, int n) { return first + static_cast<int>(n * blockDim.x + threadIdx.x); }
  __device__ bool warp_has(int first, int n) const { return own_pack(first, n) - lane_index() < num_packs(); }

  template <int kCount>
  __device__ void load(Words* packs, const T* source, int first) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      packs[n] = {};
      if (own_pack(first, n) < num_packs()) packs[n].load(source + own_pack(first, n) * kPackSize);
    }
  }

  __device__ void add_and_normalize(WidePack<T> (&sums)[kNormedPacks]) {
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) sums[n] = add_packs(packs_[n].get(), packs_[kNormedPacks + n].get());
    const float scale = p_.norm.scale_for(sums, num_packs() * kPackSize);
#pragma unroll
    for (int n = 0; n < kNormedPacks; ++n) {
      if (warp_has(0, n)) packs_[n].set(p_.norm.normalized(sums[n], scale, norm_weights_[n].get()));
    }
  }

  const Operands<T>& p_;
  Words norm_weights_[kNormedPacks];
  Words packs_[std::max(kPacks, 2 * kNormedPacks)];  // Before a norm, the input and then the residual.
  int first_held_ = 0;
};

inline Refusal refusal_for_gemv(const ProductCall& call) {
  if (Refusal refused = refusal_for_wgmma(call)) return refused;
  if (call.matrix.perm) return "needs columns that are not permuted";
  if (call.matrix.depth() % kStepDepth != 0 || call.out.shape[1] % 8 != 0) {
    return text("needs multiples of {} inputs and 8 outputs", kStepDepth);
  }
  const bool is_too_long =
      call.norm.residual && call.matrix.depth() > kMostWarps * kWarpSize * kNormedPacks * kPackSize;
  return is_too_long ? "normalises only shorter rows" : Refusal();
}

/// The threads that hold the input of a norm.
inline int threads_for_norm(const ProductCall& call) {
  return call.norm.residual ? call.steps() * kStepLanes / kNormedPacks : 0;
}

/// A block that only writes back a norm does not ask.
inline NextWeights next_weights(const ProductCall& call, const Grid& grid, const Launch& launch, int64_t most_bytes) {
  return {launch.next_weights, static_cast<int>(grid.blocks.x) - (call.norm.residual ? 1 : 0), most_bytes};
}

/// A Gemv<role> is one launch. It has kName, refusal(call, count), a constructor from those and the tokens, and
/// run(call, launch, experts, routing). `count` is the experts of a token.
template <class Op, template <Role> class Gemv>
class DenseGemv : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = Gemv<Role::kDense>::kName;

  static Refusal supports(const Op& args) {
    return args.out.shape[0] == 1 ? Gemv<Role::kDense>::refusal(call_of(args), 1) : "is for one row";
  }

  explicit DenseGemv(const Op& args) : gemv_(call_of(args), 1, 1) {}

  void run(const Op& args, const Launch& launch) const { gemv_.run(call_of(args), launch, nullptr, {}); }

 private:
  Gemv<Role::kDense> gemv_;
};

template <class Op, template <Role> class Gemv>
class ExpertGemvs : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = Gemv<Role::kDense>::kName;

  static Refusal supports(const Op& args) {
    if (!has_few_choices(args) || args.out.shape[0] > kMaxGridHeight) return "is for a few tokens";
    if (Refusal refused = FewChoices<__half>::refusal(args.outline(), routing_of(args))) return refused;
    const Refusal refused = Gemv<Role::kGatesAndUps>::refusal(call_of(args, 0), count_of(args));
    return refused ? refused : Gemv<Role::kDowns>::refusal(call_of(args, 1), count_of(args));
  }

  explicit ExpertGemvs(const Op& args)
      : gates_and_ups_(call_of(args, 0), count_of(args), static_cast<int>(args.out.shape[0])),
        downs_(call_of(args, 1), count_of(args), static_cast<int>(args.out.shape[0])) {
    this->workspace_bytes = call_of(args, 0).out.bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    const ops::FusedExperts outline = args.outline();
    gates_and_ups_.run(call_of(args, 0, launch.workspace), launch, &outline, routing_of(args));
    ProductCall downs = call_of(args, 1, launch.workspace);
    downs.out = args.out;
    downs_.run(downs, launch, &outline, routing_of(args));
  }

 private:
  static int count_of(const Op& args) { return static_cast<int>(args.topk_ids.shape[1]); }

  Gemv<Role::kGatesAndUps> gates_and_ups_;
  Gemv<Role::kDowns> downs_;
};

}  // namespace tenon::cuda::quantized::gemv
