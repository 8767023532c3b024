#pragma once

#include <span>

#include "models/blocks/residual.h"
#include "ops/activation.h"
#include "ops/fused/routed_experts.h"

// What Projection and RoutedExperts know of quantised weights. Nothing else in a model knows of them.
namespace tenon {

/// One of the two products of a mixture of experts.
struct ExpertModules {
  int64_t num_experts;
  std::vector<LinearModule> modules;  ///< Expert by expert: its gate and its up, or its down.
  Weight::Part stacked;               ///< What a checkpoint may hold in place of their plain weights.
};

/// How to choose each token's experts, and room for the choices, [T, experts_per_token]. The experts' calls make them.
struct Routing {
  ops::SoftmaxRouting softmax;
  Tensor weights;  ///< float32
  Tensor ids;      ///< int32
};

/// The steps before and after a product, which a format may fuse with it.
struct Surroundings {
  std::optional<AwaitedNorm> norm;   ///< It writes the product's input.
  std::optional<Activation> gating;  ///< Of the first half of the outputs, times the second half.
};

/// The weights of one or more modules, with their rows concatenated, and the calls that use them.
class QuantizedLinear {
 public:
  virtual ~QuantizedLinear() = default;
  /// As `linear`. `out` may be some columns of a wider tensor.
  virtual void multiply(CallSink& sink, const Tensor& input, const Tensor& bias, const Tensor& out) const = 0;
  /// The same with its surroundings, which by default are calls of their own.
  virtual void project(CallSink& sink, const Surroundings& around, const Tensor& input, const Tensor& bias,
                       const Tensor& out) const;
  /// A gated `project` and then `down`'s product, as one call. Nothing if the two formats have no such operator.
  virtual std::optional<Call> fused_mlp(const Surroundings& /*around*/, const Tensor& /*input*/, const Tensor& /*bias*/,
                                        const QuantizedLinear& /*down*/, const Tensor& /*down_bias*/,
                                        const Tensor& /*out*/) const {
    return {};
  }
  /// As `embedding`.
  virtual void look_up(CallSink& sink, const Tensor& rows, const Tensor& out) const = 0;
};

class QuantizedMixture {
 public:
  virtual ~QuantizedMixture() = default;
  /// As `fused_experts`, in place.
  virtual void mix(CallSink& sink, const Tensor& hidden, const Routing& routing, Activation activation) const = 0;
};

/// How a checkpoint stores its modules. What it declares must not point back to it, or to the checkpoint.
class Quantization {
 public:
  virtual ~Quantization() = default;

  /// Tensor parallelism cuts an MLP at multiples of this, so that groups of scales stay whole.
  virtual int64_t granule() const = 0;
  /// Empty for a module with a plain weight. Neighbours in a Projection become one matrix if their formats are equal.
  virtual std::string format_of(const LinearModule& module) const = 0;
  /// `modules` have one format, which is not empty.
  virtual std::shared_ptr<const QuantizedLinear> declare(const Scope& scope,
                                                         std::span<const LinearModule> modules) const = 0;
  /// Null if the experts are plain.
  virtual std::shared_ptr<const QuantizedMixture> declare(const Scope& scope, const ExpertModules& gates_and_ups,
                                                          const ExpertModules& downs) const = 0;
};

}  // namespace tenon
