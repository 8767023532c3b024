#pragma once

#include "ops/fused/add_norm_linear.h"
#include "providers/cuda/norm.cuh"
#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/linear_fragments.cuh"
#include "providers/cuda/nvidia/linear_mma.cuh"

// The pipeline of Hopper's dense GEMMs. The operands are swapped (swap-AB): weights are wgmma's M dimension, which is
// fixed at 64, and tokens are N, which can be as small as 16. That also lets the weights come from registers, where
// coded panels are decoded.
//
// A tile is two panels of weights: neighbours, or in a gated product gates and their up rows. One producer warp fills
// a ring of stages in shared memory by TMA. Each of 8 consumer warps, in two warpgroups, multiplies 8 rows of each
// panel (linear_consumer.cuh).
namespace tenon::cuda::linear_pipeline {

constexpr int kTileRows = 2 * kPanelRows;
constexpr int kConsumerWarps = kPanelBricks;
constexpr int kConsumers = kConsumerWarps * kWarpSize;
constexpr int kMostStages = 8;

/// A stage holds one step of both panels, and then the step before that one of the tokens, since weights are read into
/// registers a step before they are multiplied. So a tile's first stage has no tokens, and its last no weights.
__host__ __device__ constexpr int stage_bytes(int tokens) { return 2 * kPanelStageBytes + tokens * kSwizzleBytes; }

/// What the host decides about the ring.
struct Flow {
  int stages;
  int prefetched_steps;  ///< Before the previous kernel ends. Those past the ring go to the L2 cache.
  Eviction eviction = Eviction::kNormal;
};

/// A box is 64 columns of `box_rows`.
inline TensorMap map_of(const Tensor& matrix, int box_rows) {
  return swizzled_map(
      matrix.data(), matrix.dtype,
      {{matrix.shape[-1], 1, kSpanStepDepth}, {matrix.num_rows(), matrix.row_map().uniform_stride(), box_rows}},
      Fetch::kTwoLines);
}

template <class T>
struct Params : ProductParams<T> {
  /// A load of the input takes `box_tokens` rows.
  Params(const ops::Linear& args, bool is_gated, Activation of_gates, int box_tokens, const Flow& its_flow)
      : ProductParams<T>(args, is_gated, of_gates),
        weight_map(map_of(args.weight, kPanelRows)),
        input_map(map_of(args.input, box_tokens)),
        panels(args.weight),
        spans(spans_for(args.weight)),
        flow(its_flow) {}

  __device__ int first_column(int tile) const { return tile * (this->gated ? kPanelRows : kTileRows); }
  /// The first row of weights in one of a tile's two panels.
  __device__ int first_row(int tile, int half) const {
    return first_column(tile) + half * (this->gated ? this->columns : kPanelRows);
  }

  /// Of a row of a tile's panel, and zero past the end.
  __device__ float bias_of(int tile, int half, int row) const {
    const bool exists = this->bias != nullptr && first_row(tile, this->gated ? 0 : half) + row < this->columns;
    return exists ? static_cast<float>(this->bias[first_row(tile, half) + row]) : 0;
  }

  /// A bit for each of a tile's panels that is coded.
  __device__ int coded_halves(int tile) const {
    if constexpr (std::is_same_v<T, __half>) return 0;
    return int{panels.is_coded(first_row(tile, 0) / kPanelRows)} | int{panels.is_coded(first_row(tile, 1) / kPanelRows)}
                                                                       << 1;
  }

  TensorMap weight_map;
  TensorMap input_map;
  Panels panels;
  Spans spans;
  Flow flow;
};

/// The start of shared memory. The stages follow.
struct alignas(kTileAlignment) Header {
  /// One thread calls this, and then the `blocks` that load into each other's stages synchronise.
  template <class T>
  __device__ void init(const Params<T>& p, int blocks) {
    prefetch_map(p.weight_map);
    prefetch_map(p.input_map);
    for (int stage = 0; stage < p.flow.stages; ++stage) {
      filled[stage].init(1);
      emptied[stage].init(blocks * kConsumerWarps);
    }
    publish_barriers();
  }

  template <int kTokens>
  __device__ std::byte* stage(int index) {
    return reinterpret_cast<std::byte*>(this + 1) + index * stage_bytes(kTokens);
  }

  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
  int coded_halves[kMostStages];  ///< Of the tile that begins in a stage.
  Barrier results_written;
  Barrier results_read;
};

/// The shuffle keeps the address in a register. Otherwise ptxas computes it again in every step, from a special
/// register that is slow to read. The whole warp must call this.
__device__ inline Header& pinned_header() {
  const int address = warp_uniform(static_cast<int>(shared_address(&shared_storage<Header>())));
  return *static_cast<Header*>(__cvta_shared_to_generic(static_cast<uint32_t>(address)));
}

/// A place in the ring.
struct Cursor {
  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, lap ^= 1;
  }

  int stage = 0;
  int lap = 0;
};

/// The warp that loads. All its lanes run the loop, so that the addresses stay in uniform registers, and one of them
/// starts each copy. The `kBlocks` of a cluster have the same tokens, and each multicasts its part of them.
template <class T, int kTokens, int kBlocks>
class Producer {
 public:
  __device__ explicit Producer(const Params<T>& params) : p_(params) {
    if (!p_.immutable_weight) await_earlier_kernels();
  }

  /// Loads the steps [first, end) of a tile. The first tile's weights start before the wait for earlier kernels.
  __device__ void load(int tile, int first_token, int first, int end) {
    const Source source = source_of(tile);
    const int stages = p_.flow.stages;
    header_.emptied[at_.stage].wait(at_.lap - 1);
    if (is_elected()) header_.coded_halves[at_.stage] = source.coded;
    int step = first;  // Of the weights.
    if (!has_waited_) {
      step = min(first + stages, end + 1);
#pragma unroll 1
      for (int early = first; early < step; ++early) {
        if (is_elected()) load_weights(source, early, early > first, early < end, early - first);
      }
#pragma unroll 1
      for (int early = step; early < min(first + p_.flow.prefetched_steps, end); ++early) {
        if (is_elected()) prefetch_weights(source, early);
      }
      await_earlier_kernels();
      has_waited_ = true;
#pragma unroll 1
      for (int early = first; early < step; ++early, at_.advance(stages)) {
        if (early > first && is_elected()) load_input(first_token, early - 1);
      }
    }
#pragma unroll 1
    for (; step <= end; ++step, at_.advance(stages)) {
      header_.emptied[at_.stage].wait(at_.lap - 1);
      if (is_elected()) {
        if (step > first) load_input(first_token, step - 1);
        load_weights(source, step, step > first, step < end, at_.stage);
      }
    }
  }

 private:
  /// Where a tile's two panels are.
  struct Source {
    __device__ bool is_coded(int half) const { return (coded >> half & 1) != 0; }

    int coded;
    int bytes_of_step;
    int rows[2];
    const CodedStep* steps[2];
  };

  __device__ Source source_of(int tile) const {
    constexpr int kSavedBytes = kPanelStageBytes - sizeof(CodedStep);
    const int coded = std::is_same_v<T, __half> ? 0 : warp_uniform(p_.coded_halves(tile));
    const int rows[] = {warp_uniform(p_.first_row(tile, 0)), warp_uniform(p_.first_row(tile, 1))};
    return {coded,
            stage_bytes(0) - (coded + 1) / 2 * kSavedBytes,
            {rows[0], rows[1]},
            {p_.panels.steps(rows[0] / kPanelRows), p_.panels.steps(rows[1] / kPanelRows)}};
  }

  /// It also tells the stage's barrier of all the bytes that will come.
  __device__ void load_weights(const Source& source, int step, bool has_tokens, bool has_weights, int stage) const {
    Barrier& filled = header_.filled[stage];
    filled.arrive_expecting((has_weights ? source.bytes_of_step : 0) + (has_tokens ? kTokens * kSwizzleBytes : 0));
    if (!has_weights) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      std::byte* const target = header_.stage<kTokens>(stage) + half * kPanelStageBytes;
      if (!source.is_coded(half)) {
        load_box(target, p_.weight_map, {step * kSpanStepDepth, source.rows[half]}, filled, p_.flow.eviction);
        continue;
      }
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
          "%4;" ::"r"(shared_address(target)),
          "l"(source.steps[half] + step), "n"(sizeof(CodedStep)), "r"(filled.address()),
          "l"(static_cast<uint64_t>(p_.flow.eviction))
          : "memory");
    }
  }

  __device__ void prefetch_weights(const Source& source, int step) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (source.is_coded(half)) {
        prefetch_to_l2(source.steps[half] + step, sizeof(CodedStep));
      } else {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&p_.weight_map),
                     "r"(step * kSpanStepDepth), "r"(source.rows[half]));
      }
    }
  }

  __device__ void load_input(int first_token, int step) const {
    std::byte* const target = header_.stage<kTokens>(at_.stage) + 2 * kPanelStageBytes + own_token_ * kSwizzleBytes;
    const int corner[] = {step * kSpanStepDepth, first_token + own_token_};
    if constexpr (kBlocks == 1) {
      load_box(target, p_.input_map, corner, header_.filled[at_.stage]);
    } else {
      load_box_for_cluster<kBlocks>(target, p_.input_map, corner, header_.filled[at_.stage]);
    }
  }

  const Params<T>& p_;
  Header& header_ = pinned_header();
  int own_token_ = kBlocks == 1 ? 0 : warp_uniform(static_cast<int>(blockIdx.x % kBlocks) * (kTokens / kBlocks));
  Cursor at_;
  bool has_waited_ = false;
};

/// The most tokens for a block of linear_streaming_kernel. Above 64 it has its SM alone, which only a long span repays.
inline int widest_streaming_block(const Spans& spans) {
  constexpr int kLongSpanSteps = 11;
  return spans.steps >= kLongSpanSteps ? 256 : 64;
}

inline int64_t tiles_of(const ops::Linear& args) { return ceil_div(args.weight.shape[0], kTileRows); }

inline Refusal refusal_for_pipeline(const ops::Linear& args, bool gated) {
  if (Refusal refusal = refusal_for_tensor_cores(args)) return refusal;
  if (!is_mappable(args.input) || !is_mappable(args.weight)) return "needs weights, and rows aligned to 16 bytes";
  if (gated && codable_panels(args.weight) > 0 && args.out.shape[-1] % kPanelRows != 0) {
    return text("is for a multiple of {} gates", kPanelRows);
  }
  const bool fits = tiles_of(args) <= kMaxGridHeight && std::max(args.input.num_rows(), args.input.shape[-1]) < 1 << 30;
  return fits ? Refusal() : "is too large";
}

/// A Product has `kName`, `kNameAfterNorm`, a static `refusal(args, gated)`, a constructor from the same,
/// `workspace_bytes()` and `run(args, launch, activation)`.
template <class Product>
class PipelinedLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = Product::kName;
  static const Packing* packing() { return &coded_panel_packing(); }

  static Refusal supports(const Op& args) { return Product::refusal(args, /*gated=*/false); }
  explicit PipelinedLinear(const Op& args) : product_(args, /*gated=*/false) {
    workspace_bytes = product_.workspace_bytes();
  }
  void run(const Op& args, const Launch& launch) const { product_.run(args, launch, Activation::kSilu); }

 private:
  Product product_;
};

/// The norm stays a kernel of its own, during which the weights arrive.
template <class Product>
class PipelinedAddNormLinear : public Kernel<ops::AddNormLinear> {
 public:
  static constexpr std::string_view kName = Product::kNameAfterNorm;
  static const Packing* packing() { return &coded_panel_packing(); }

  static Refusal supports(const Op& args) { return Product::refusal(args.product(), args.gated); }
  explicit PipelinedAddNormLinear(const Op& args) : product_(args.product(), args.gated) {
    workspace_bytes = product_.workspace_bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    add_and_normalize(args.norm(), args.gemma_norm, launch);
    product_.run(args.product(), launch, activation_named(args.activation));
  }

 private:
  Product product_;
};

}  // namespace tenon::cuda::linear_pipeline
