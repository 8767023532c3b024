#include "models/blocks/mlp.h"

namespace tenon {
namespace {

Projection::Part intermediate(const Scope& scope, const MlpConfig& config, std::string_view module) {
  return {module, config.intermediate_size, scope.shard().cut(config.intermediate_size)};
}

}  // namespace

MlpConfig read_mlp(const Settings& settings) {
  const std::string activation = settings.word("hidden_act", "silu");
  settings.refuse_if(activation != "silu" && activation != "swish", "hidden_act", "silu");
  return {.hidden_size = settings.size("hidden_size"), .intermediate_size = settings.size("intermediate_size")};
}

MlpConfig read_gelu_mlp(const Settings& settings) {
  const std::string activation = settings.word("hidden_activation", "gelu_pytorch_tanh");
  settings.refuse_if(activation != "gelu_pytorch_tanh" && activation != "gelu_new", "hidden_activation",
                     "gelu_pytorch_tanh in this family");
  return {.hidden_size = settings.size("hidden_size"),
          .intermediate_size = settings.size("intermediate_size"),
          .activation = Activation::kGeluTanh};
}

Mlp::Mlp(const Scope& scope, const MlpConfig& config)
    : activation_(config.activation),
      gate_up_(Projection::column_parallel(
          scope, config.hidden_size, {intermediate(scope, config, "gate_proj"), intermediate(scope, config, "up_proj")},
          config.has_bias)),
      down_(Projection::row_parallel(scope, intermediate(scope, config, "down_proj"), config.hidden_size,
                                     config.has_bias)) {}

Tensor Mlp::operator()(CallSink& sink, BlockInput&& x) const { return (*this)(sink, x, /*out=*/x.buffer()); }

Tensor Mlp::operator()(CallSink& sink, BlockInput& x, const Tensor& out) const {
  return gate_up_.gated(sink, x, activation_, down_, out);
}

}  // namespace tenon
