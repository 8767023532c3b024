#pragma once

#include "models/blocks/residual.h"
#include "models/quantization/quantization.h"

namespace tenon {

class AdaptedSink;

/// One torch.nn.Linear, or several with the same input. It declares its stored tensors and makes its own calls, so no
/// other block depends on how its weights are stored, nor on whether a step has LoRA adapters.
class Projection {
 public:
  /// A module of the checkpoint, and this rank's share of the width that is cut.
  struct Part {
    std::string_view module;
    int64_t size;
    std::optional<Share> share = {};  ///< Nothing means all of it.
  };

  /// Each rank computes its share of each part's outputs, side by side.
  static Projection column_parallel(const Scope& scope, int64_t inputs, const std::vector<Part>& outputs,
                                    bool has_bias);
  /// Each rank has its share of the inputs, and the ranks' outputs are summed.
  static Projection row_parallel(const Scope& scope, const Part& inputs, int64_t outputs, bool has_bias);
  /// A matrix with a row for each token, of which each rank has its share. It takes no adapter.
  static Projection of_vocabulary(const Scope& scope, int64_t inputs, const Part& tokens);

  Tensor operator()(CallSink& sink, BlockInput& input) const { return project(sink, input, /*gating=*/{}); }
  /// down(activation(gate) * up), where the two parts are gate and up. It writes `out`, and returns it.
  Tensor gated(CallSink& sink, BlockInput& input, Activation activation, const Projection& down,
               const Tensor& out) const;
  /// Writes `out`, and returns it.
  Tensor operator()(CallSink& sink, const Tensor& input, const Tensor& out) const;
  /// Writes the weight's `rows` to `out`, as an embedding does.
  void look_up(CallSink& sink, const Tensor& rows, const Tensor& out) const;
  /// Null unless it is one matrix that is not quantised.
  const Tensor* plain_weight() const { return matrices_.size() == 1 ? matrices_.front().plain : nullptr; }

 private:
  /// Neighbouring modules that are stored alike, as one matrix.
  struct Matrix {
    const Tensor* plain = nullptr;
    std::shared_ptr<const QuantizedLinear> quantized;
    const Tensor* bias = nullptr;
    int64_t outputs = 0;
  };

  Projection(const Scope& scope, std::span<const LinearModule> modules, bool has_bias);

  Tensor project(CallSink& sink, BlockInput& input, std::optional<Activation> gating) const;
  /// Null unless it is one quantised matrix, which this step does not adapt.
  const QuantizedLinear* lone_quantized(const CallSink& sink) const;
  /// Null unless this step adapts this projection.
  const AdaptedSink* adapters_in(const CallSink& sink) const;

  std::vector<Matrix> matrices_;
  int64_t outputs_ = 0;
  std::optional<Shard> summed_over_;
  std::optional<size_t> lora_site_;
};

}  // namespace tenon
