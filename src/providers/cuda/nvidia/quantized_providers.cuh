#pragma once

#include "ops/fused/quantized_projection.h"
#include "ops/quantized_experts.h"
#include "providers/cuda/nvidia/quantized_tile.cuh"

// The operators with quantised weights, as ProductCalls for a Multiplier. That is a class with:
//   kName and refusal(call);
//   tile_tokens(tokens), the least of its tiles that holds so many, or else its largest;
//   a constructor from a call and its TokenTiles, workspace_bytes(), and run(call, tiles, workspace, launch).
namespace tenon::cuda::quantized {

inline ProductCall call_of(const ops::WeightOnlyLinear& args) { return {args.matrix(), args.a, args.out, args.b_bias}; }

inline ProductCall call_of(const ops::ScaledLinear& args) {
  ProductCall call{args.matrix(), args.a, args.out, args.bias};
  call.input_scales = args.input_scales();
  return call;
}

inline ProductCall call_of(const ops::QuantizedProjection& args) {
  const AddedNorm norm{args.residual, args.norm_weight, static_cast<float>(args.epsilon), args.gemma_norm};
  ProductCall call{args.matrix(), args.input, args.out, args.bias, norm, args.scaling()};
  if (args.gated) call.gating = activation_named(args.activation);
  return call;
}

/// Product 0 writes `activations`, and product 1 reads them and writes `results`. Both have a row for each choice.
inline ProductCall call_of(const ops::QuantizedExperts& args, int product, void* activations = nullptr,
                           void* results = nullptr) {
  const auto by_choice = [&](void* data, int64_t width) {
    return Tensor::contiguous(*args.out.device, data, args.out.dtype, {args.topk_ids.numel(), width});
  };
  const Tensor between = by_choice(activations, args.matrices(1).depth());
  ProductCall call{args.matrices(product), between, by_choice(results, args.out.shape[1])};
  call.scaling = args.scaling(product);
  if (product == 1) {
    call.row_scales = args.topk_weights;
    return call;
  }
  call.input = args.hidden_states;
  call.out = between;
  call.gating = activation_named(args.activation);
  call.rows_per_input = static_cast<int>(args.topk_ids.shape[1]);
  return call;
}

template <class Multiplier>
TokenTiles dense_tiles(int tokens) {
  const int tile_tokens = Multiplier::tile_tokens(tokens);
  return {tokens, tile_tokens, ceil_div(tokens, tile_tokens)};
}

template <class Op, class Multiplier>
class DenseProduct : public Kernel<Op> {
 public:
  static constexpr std::string_view kName = Multiplier::kName;

  static Refusal supports(const Op& args) { return Multiplier::refusal(call_of(args)); }

  explicit DenseProduct(const Op& args)
      : tiles_(dense_tiles<Multiplier>(static_cast<int>(args.out.shape[0]))), multiplier_(call_of(args), tiles_) {
    this->workspace_bytes = multiplier_.workspace_bytes();
  }

  void run(const Op& args, const Launch& launch) const {
    multiplier_.run(call_of(args), tiles_, launch.workspace, launch);
  }

 private:
  TokenTiles tiles_;
  Multiplier multiplier_;
};

/// So few are not worth sorting, and get a tile each.
inline bool has_few_choices(const ops::QuantizedExperts& args) {
  return args.topk_ids.dtype == DType::kInt32 &&
         args.topk_ids.numel() <= std::max(args.topk_ids.shape[1], args.w1.shape[0] / 4);
}

template <class Multiplier>
class ExpertProducts : public Kernel<ops::QuantizedExperts> {
 public:
  static constexpr std::string_view kName = Multiplier::kName;

  static Refusal supports(const Op& args) {
    const Refusal refusal = Multiplier::refusal(call_of(args, 0));
    return refusal ? refusal : Multiplier::refusal(call_of(args, 1));
  }

  explicit ExpertProducts(const Op& args)
      : multipliers_{{call_of(args, 0), tiles_for(args)}, {call_of(args, 1), tiles_for(args)}},
        own_offset_(round_up(steps_for(args, args.outline()).workspace_bytes(), kTileAlignment)) {
    workspace_bytes = own_offset_ + std::max(multipliers_[0].workspace_bytes(), multipliers_[1].workspace_bytes());
  }

  void run(const Op& args, const Launch& launch) const {
    const ops::FusedExperts outline = args.outline();
    // Only the size of the element matters to these steps, until the last adds up the experts.
    steps_for(args, outline).template run<__half>(launch, [&](const auto& product) {
      constexpr int kIndex = std::decay_t<decltype(product)>::kParts == 2 ? 0 : 1;
      TokenTiles tiles = tiles_for(args);
      if (!has_few_choices(args)) tiles.sorted = product.tiles, tiles.sorted_choices = product.sorted_choices;
      __half* activations = kIndex == 0 ? product.out : const_cast<__half*>(product.input);
      multipliers_[kIndex].run(call_of(args, kIndex, activations, product.out), tiles, launch.workspace + own_offset_,
                               launch);
    });
  }

 private:
  static int tile_rows(const Op& args) {
    return has_few_choices(args) ? 1 : Multiplier::tile_tokens(call_of(args, 0).usual_tile_tokens());
  }

  static ExpertSteps steps_for(const Op& args, const ops::FusedExperts& outline) {
    return has_few_choices(args) ? ExpertSteps::unsorted(outline) : ExpertSteps(outline, tile_rows(args));
  }

  static TokenTiles tiles_for(const Op& args) {
    const Router router = router_of(args.outline(), tile_rows(args));
    const int tile_tokens = Multiplier::tile_tokens(router.tile_rows);
    return {router.choices,     tile_tokens,    router.num_tiles(),
            /*is_routed=*/true, router.experts, ByChoice<int32_t>(args.topk_ids)};
  }

  Multiplier multipliers_[2];
  int64_t own_offset_;
};

template <class Multiplier>
void add_providers(Registry& registry) {
  registry.add_native<DenseProduct<ops::QuantizedProjection, Multiplier>, DenseProduct<ops::ScaledLinear, Multiplier>,
                      DenseProduct<ops::WeightOnlyLinear, Multiplier>, ExpertProducts<Multiplier>>(kDevice);
}

}  // namespace tenon::cuda::quantized
