// The blocks of a GGUF file, which the operators read as they are stored.
#include "models/quantization/methods.h"
#include "ops/copy.h"
#include "ops/fused/ggml_projection.h"
#include "ops/ggml_experts.h"
#include "ops/ggml_get_rows.h"
#include "ops/ggml_mul_mat_a8.h"

namespace tenon {
namespace {

struct BlockWeights {
  const Tensor* values;
  int64_t type;
};

/// For an out_proj of linear attention whose columns are in the order of gguf::tiled_head. A block may span two heads,
/// so the input is reordered instead.
struct TiledInput {
  int64_t num_key_heads;
  int64_t head_dim;
  Shard shard;
  Share share;

  Tensor reorder(CallSink& sink, const Tensor& own) const {
    const Tensor all = shard.num_ranks() == 1 ? own : shard.side_by_side(sink, own, own.shape[1]);
    const Tensor tiled = sink.temporary(all.dtype, all.shape);
    const int64_t per_key = all.shape[1] / head_dim / num_key_heads;
    sink.call(ops::Copy{tiled.unflatten(1, head_dim).unflatten(1, num_key_heads),
                        all.unflatten(1, head_dim).unflatten(1, per_key).move_axis(1, 2)});
    return tiled.narrow(1, share.start, share.length);
  }
};

class BlockLinear final : public QuantizedLinear {
 public:
  BlockLinear(BlockWeights weights, std::optional<TiledInput> tiled) : weights_(weights), tiled_(tiled) {}

  void multiply(CallSink& sink, const Tensor& input, const Tensor& bias, const Tensor& out) const override {
    sink.call(
        ops::GgmlMulMatA8{*weights_.values, tiled_ ? tiled_->reorder(sink, input) : input, weights_.type, bias, out});
  }

  void project(CallSink& sink, const Surroundings& around, const Tensor& input, const Tensor& bias,
               const Tensor& out) const override {
    if (tiled_ || (!around.norm && !around.gating)) return QuantizedLinear::project(sink, around, input, bias, out);
    const AwaitedNorm norm = around.norm.value_or(AwaitedNorm{});
    sink.call(ops::GgmlProjection{input, norm.residual, norm.weight, norm.epsilon, *weights_.values, weights_.type,
                                  bias, around.gating.has_value(), out,
                                  std::string(name_of(around.gating.value_or(Activation::kSilu))), norm.gemma_norm});
  }

  void look_up(CallSink& sink, const Tensor& rows, const Tensor& out) const override {
    sink.call(ops::GgmlGetRows{*weights_.values, rows, weights_.type, out});
  }

 private:
  BlockWeights weights_;
  std::optional<TiledInput> tiled_;
};

class BlockMixture final : public QuantizedMixture {
 public:
  BlockMixture(int64_t num_experts, BlockWeights gate, BlockWeights up, BlockWeights down)
      : num_experts_(num_experts), gate_(gate), up_(up), down_(down) {}

  void mix(CallSink& sink, const Tensor& hidden, const Routing& routing, Activation activation) const override {
    routing.softmax.choose(sink, routing.weights, routing.ids);
    sink.call(ops::GgmlExperts{hidden, stack(gate_), stack(up_), stack(down_), routing.weights, routing.ids, gate_.type,
                               up_.type, down_.type, std::string(name_of(activation)), hidden});
  }

 private:
  Tensor stack(BlockWeights rows) const { return rows.values->unflatten(0, rows.values->shape[0] / num_experts_); }

  int64_t num_experts_;
  BlockWeights gate_;
  BlockWeights up_;
  BlockWeights down_;
};

std::shared_ptr<const Recipe> random_blocks(const std::string& name, const BlockFormat& format) {
  const auto make = [name, &format](const WeightSource& source, const Tensor& whole) {
    source.read(name, 0, whole);
    for (int64_t at = 0; at < whole.bytes(); at += format.bytes)
      format.set_magnitude(whole.data<uint8_t>() + at, 0.02F);
  };
  return std::make_shared<const Recipe>(Recipe{{}, make});
}

class Gguf final : public Quantization {
 public:
  Gguf(Settings settings, const StoredWeights& stored, bool is_dummy)
      : settings_(std::move(settings)), stored_(&stored), is_dummy_(is_dummy) {}

  int64_t granule() const override { return BlockFormat::kLongBlock; }

  std::string format_of(const LinearModule& module) const override {
    const BlockFormat* format = blocks_of(module);
    return format != nullptr ? format->name : "";
  }

  std::shared_ptr<const QuantizedLinear> declare(const Scope& scope,
                                                 std::span<const LinearModule> modules) const override {
    const LinearModule& first = modules.front();
    std::optional<TiledInput> tiled;
    if (first.name.ends_with("linear_attn.out_proj") &&
        settings_.size("linear_num_key_heads") != settings_.size("linear_num_value_heads")) {
      tiled = {settings_.size("linear_num_key_heads"), settings_.size("linear_value_head_dim"), scope.shard(),
               first.share.value()};
    }
    return std::make_shared<const BlockLinear>(declare_rows(scope, modules, 0, 1), tiled);
  }

  std::shared_ptr<const QuantizedMixture> declare(const Scope& scope, const ExpertModules& gates_and_ups,
                                                  const ExpertModules& downs) const override {
    const std::vector<LinearModule>& firsts = gates_and_ups.modules;
    if (format_of(firsts[0]).empty() && format_of(firsts[1]).empty() && format_of(downs.modules[0]).empty()) return {};
    const BlockWeights gate = declare_rows(scope, firsts, 0, 2);
    const BlockWeights up = declare_rows(scope, firsts, 1, 2);
    return std::make_shared<const BlockMixture>(downs.num_experts, gate, up, declare_rows(scope, downs.modules, 0, 1));
  }

 private:
  const BlockFormat* blocks_of(const LinearModule& module) const {
    const std::string name = module.tensor("weight");
    return stored_->contains(name) ? stored_->at(name).blocks : nullptr;
  }

  /// Of every `step`-th module from `first` on. They have one type.
  BlockWeights declare_rows(const Scope& scope, std::span<const LinearModule> modules, size_t first,
                            size_t step) const {
    const BlockFormat* format = blocks_of(modules[first]);
    std::vector<Weight::Part> parts;
    for (size_t i = first; i < modules.size(); i += step) {
      require(blocks_of(modules[i]) == format, "{} must have the type of {}", modules[i].name, modules[first].name);
      parts.push_back(format != nullptr ? in_blocks(modules[i], *format) : modules[i].plain_weight());
    }
    if (format == nullptr) return {scope.weight(std::move(parts)), ops::GgmlMatrix::kFloats};
    return {scope.weight(DType::kUInt8, std::move(parts)), format->id};
  }

  Weight::Part in_blocks(const LinearModule& module, const BlockFormat& format) const {
    Weight::Part part = module.plain_weight();
    require(module.shape[1] % format.weights == 0, "{} has {} inputs, which are not whole blocks of {}", module.name,
            module.shape[1], format.name);
    part.shape = format.stored_shape(module.shape);
    if (part.share && part.share_axis == 1) {
      const auto [start, length, padded_length] = *part.share;
      require(padded_length % format.weights == 0,
              "tensor_parallel_size gives each rank {} inputs of {}, which cuts its blocks of {}; use fewer ranks",
              padded_length, module.name, format.weights);
      part.share = {start / format.weights, length / format.weights, padded_length / format.weights};
    }
    if (is_dummy_) part.recipe = random_blocks(part.name, format);
    return part;
  }

  Settings settings_;
  const StoredWeights* stored_;
  bool is_dummy_;
};

}  // namespace

std::unique_ptr<Quantization> open_gguf(const Settings& settings, const StoredWeights& stored, bool is_dummy) {
  return std::make_unique<Gguf>(settings, stored, is_dummy);
}

}  // namespace tenon
