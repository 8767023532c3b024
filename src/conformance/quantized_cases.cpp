#include "conformance/operands.h"
#include "ops/fused/fp8_block_mlp.h"
#include "ops/fused/routed_experts.h"

namespace tenon::conformance {
namespace {

using enum DType;

// As for fused_experts.
constexpr double kMixtureAllowance = 4;
// Where the short sums of tensor cores for float8 move some activations across a tie.
constexpr double kOneFloat8Step = 16;

/// Each element is `value_of` a number, and the numbers are 0 to numel - 1 in random order.
Tensor drawn(Operands& o, const Tensor& tensor, const std::function<double(uint32_t)>& value_of) {
  std::vector<double> values = o.shuffled(tensor.numel());
  for (double& value : values) value = value_of(static_cast<uint32_t>(value));
  set_all(tensor, values);
  return tensor;
}

/// Every finite value, and the small ones most.
Tensor float8(Operands& o, const Dims& shape) {
  return drawn(o, o.blank(kFloat8E4M3, shape), [](uint32_t i) {
    Float8E4M3 value{};
    value.bits = static_cast<uint8_t>((i % 2) << 7 | (i / 2 * 37 + 50) % 127);
    return static_cast<float>(value);
  });
}

Tensor scales(Operands& o, DType dtype, const Dims& shape, double size) {
  return drawn(o, o.blank(dtype, shape), [=](uint32_t i) { return size * (1 + i * 7 % 23 / 16.0); });
}

struct Format {
  DType type;
  int64_t group_size = 0;  ///< 0 for the whole row.
  int64_t block_rows = 1;  ///< 0 for all.
  bool has_zeros = false;
  bool has_perm = false;
  std::optional<DType> scale_type = {};

  std::string name() const {
    return text("{} in blocks of {} by {}{}{}", type, block_rows, group_size, has_zeros ? ", zeros" : "",
                has_perm ? ", permuted" : "");
  }
};

/// `shape` is [N, K] or [E, N, K].
ops::QuantizedMatrix matrix(Operands& o, const Format& format, const Dims& shape) {
  const int64_t depth = shape[-1];
  const Dims grid = shape.with(-1, format.group_size > 0 ? depth / format.group_size : 1)
                        .with(-2, format.block_rows > 0 ? shape[-2] / format.block_rows : 1);
  ops::QuantizedMatrix result;
  if (format.type == kFloat8E4M3) {
    result.values = float8(o, shape);
  } else {
    const Dims stored = shape.with(-1, depth / ops::QuantizedMatrix::per_element(format.type));
    result.values = drawn(o, o.blank(format.type, stored), [](uint32_t i) { return (i + 1) * 2654435761U; });
  }
  const double deviation = format.type == kInt32 ? 8 : 128;
  result.scales = scales(o, format.scale_type.value_or(o.dtype()), grid, 1 / (deviation * std::sqrt(depth + 1)));
  if (format.has_zeros) result.zeros = drawn(o, o.blank(kInt8, grid), [](uint32_t i) { return i * 5 % 16 - 8.0; });
  if (format.has_perm) {
    result.perm = o.blank(kInt32, shape.without(-2));
    for (int64_t row = 0; row < result.perm.num_rows(); ++row) set_all(result.perm.row(row), o.shuffled(depth));
  }
  return result;
}

/// The first rows hold zeros, an infinity, a NaN, and every tie between two float8.
Tensor activations(Operands& o, const Dims& shape) {
  const Tensor x = o.normal(shape, 3);
  if (shape[0] < 5) return x;
  set_all(x.row(0), std::vector<double>(shape[1]));
  set(x.row(1), 3, -INFINITY);
  set(x.row(2), 1, NAN);
  for (int64_t i = 0; i < shape[1]; ++i) {
    const auto step = static_cast<int>(i / 2 % 126);
    const double tie = step < 8 ? std::ldexp(step + 0.5, -9) : std::ldexp(8.5 + step % 8, step / 8 - 10);
    set(x.row(3), i, i == 0 ? 448 : i % 2 == 0 ? tie : -tie);
  }
  return x;
}

void add_quantizers(std::vector<Case>& cases) {
  for (const Dims& shape : {Dims{0, 8}, {2, 0}, {1, 1}, {6, 37}, {5, 1160}}) {
    for (const std::string_view kind : {"fixed", "by token", "by token, bounded"}) {
      const auto make = [=](Operands& o) {
        ops::ScaledFp8Quant op{.input = activations(o, shape), .output = o.blank(kFloat8E4M3, shape)};
        op.use_per_token_if_dynamic = kind != "fixed";
        if (kind == "fixed") op.scale = o.list(kFloat32, {0.013});
        if (kind != "fixed") op.output_scale = o.blank(kFloat32, {shape[0], 1});
        if (kind.ends_with("bounded")) op.scale_ub = o.list(kFloat32, {5});
        return op;
      };
      cases.push_back({text("{}, {}", shape, kind), make, 0});
    }
  }
  for (const Dims& size : {Dims{0, 8, 4}, {6, 39, 13}, {5, 384, 128}, {5, 256, 256}, {2, 3, 1}}) {
    const auto make = [=](Operands& o) {
      const Dims shape = size.without(2);
      return ops::PerTokenGroupQuantFp8{activations(o, shape), size[2], 1e-10, o.blank(kFloat8E4M3, shape),
                                        o.blank(kFloat32, {size[1] / size[2], size[0]}).move_axis(0, 1)};
    };
    cases.push_back({text("rows, columns and group {}", size), make, 0});
  }
}

void add_weight_only(std::vector<Case>& cases, const Format& format, const Dims& size) {
  cases.push_back({text("M, N and K {}, {}", size, format.name()), [=](Operands& o) {
                     const auto [values, scales, zeros, perm] = matrix(o, format, size.without(0));
                     const Tensor bias = size[0] % 2 == 1 ? o.normal({size[1]}) : Tensor();
                     return ops::WeightOnlyLinear{o.normal(size.without(1)), values, bias, scales, zeros, perm,
                                                  o.blank(size.without(2))};
                   }});
}

void add_weight_only(std::vector<Case>& cases) {
  for (const int64_t rows : {1, 2, 3, 4, 5, 35}) {
    add_weight_only(cases, {kInt32, 128}, {rows, 70, 384});
    add_weight_only(cases, {.type = kInt32, .group_size = 32, .has_zeros = true}, {rows, 33, 160});
    add_weight_only(cases, {.type = kUInt8, .group_size = 64, .has_zeros = rows > 2}, {rows, 37, 128});
    add_weight_only(cases, {kFloat8E4M3}, {rows, 35, 75});
  }
  for (const Dims& size : {Dims{0, 8, 8}, {3, 0, 8}, {3, 8, 0}, {1, 1, 8}, {1, 1100, 40}, {300, 9, 72}}) {
    add_weight_only(cases, {.type = kInt32, .has_zeros = true}, size);
  }
  for (const DType scale_type : {kFloat16, kFloat32}) {
    add_weight_only(cases, {kInt32, 256, 1, true, true, scale_type}, {scale_type == kFloat16 ? 1 : 9, 12, 768});
  }
  // Each width of the tensor cores' tiles, and then split-K, of which the last span is short.
  for (const int64_t rows : {7, 13, 30, 61, 131}) {
    add_weight_only(cases, {.type = kInt32, .group_size = 128, .has_zeros = rows % 3 == 1}, {rows, 132, 640});
    add_weight_only(cases, {.type = kUInt8, .group_size = 32, .has_zeros = true}, {rows, 12, 160});
    add_weight_only(cases, {kFloat8E4M3}, {rows, 20, 144});
    add_weight_only(cases, {kInt32}, {rows, 8, 3104});
  }
  add_weight_only(cases, {kInt32, 256, 1, true, false, kFloat32}, {141, 264, 512});
  // One row, with one span of K and with three.
  add_weight_only(cases, {kInt32}, {1, 24, 640});
  add_weight_only(cases, {.type = kInt32, .group_size = 128, .has_zeros = true}, {1, 40, 12928});
  add_weight_only(cases, {.type = kInt32, .group_size = 32, .has_zeros = true}, {5, 16, 2080});
  add_weight_only(cases, {kUInt8, 96, 5, true, true}, {2, 40, 192});
  add_weight_only(cases, {kFloat8E4M3, 32, 64}, {2, 128, 64});
}

void add_scaled(std::vector<Case>& cases) {
  struct Scales {
    Format of_weight;
    bool by_token;
    bool by_group;
  };
  const Scales by_tensor{{kFloat8E4M3, 0, 0}, false, false};
  const Scales by_channel{{kFloat8E4M3}, true, false};
  const Scales by_block{{kFloat8E4M3, 128, 32}, true, true};
  const auto add = [&](Scales kind, const Dims& size) {
    kind.of_weight.scale_type = kFloat32;
    const auto make = [=](Operands& o) {
      const ops::QuantizedMatrix b = matrix(o, kind.of_weight, size.without(0));
      const Dims grid = {kind.by_token ? size[0] : 1, kind.by_group ? b.groups() : 1};
      const ops::ScaledLinear op{float8(o, size.without(1)),
                                 b.values,
                                 scales(o, kFloat32, grid, 0.01),
                                 b.scales,
                                 size[0] % 2 == 1 ? o.normal({size[1]}) : Tensor(),
                                 o.blank(size.without(2))};
      if (size[0] > 4) set(op.a.row(2), 1, NAN);
      return op;
    };
    cases.push_back({text("M, N and K {}, {}, by token {}", size, kind.of_weight.name(), kind.by_token), make});
  };
  for (const int64_t rows : {1, 4, 5, 34}) {
    add(by_tensor, {rows, 40, 72});
    add(by_channel, {rows, 33, 131});
    add(by_block, {rows, 64, 256});
  }
  for (const int64_t rows : {13, 30, 131}) add(by_channel, {rows, 132, 144});
  for (const int64_t rows : {5, 70}) add({{kFloat8E4M3, 128, 64}, true, true}, {rows, rows == 5 ? 192 : 64, 2176});
  add(by_channel, {251, 136, 144});
  add({{kFloat8E4M3, 64, 4}, true, false}, {3, 12, 192});
  add({{kFloat8E4M3, 64, 3}, true, false}, {2, 39, 128});
  for (const Dims& size : {Dims{0, 8, 8}, {3, 0, 8}, {3, 8, 0}}) add(by_channel, size);
}

/// `size` is the tokens, the outputs and the inputs. `steps` names what is fused with the product.
void add_projection(std::vector<Case>& cases, Format format, const Dims& size, std::string_view steps) {
  const auto has = [=](std::string_view step) { return steps.find(step) != std::string_view::npos; };
  if (has("float8")) format.scale_type = kFloat32;
  const auto make = [=](Operands& o) {
    const bool gated = has("silu") || has("gelu");
    const int64_t rows = size[1] * (gated ? 2 : 1);
    const auto [values, scales, zeros, perm] = matrix(o, format, {rows, size[2]});
    return ops::QuantizedProjection{.input = o.normal(size.without(1)),
                                    .residual = has("norm") ? o.normal(size.without(1)) : Tensor(),
                                    .norm_weight = has("norm") ? o.normal({size[2]}, 0.5) : Tensor(),
                                    .epsilon = 1e-5,
                                    .gemma_norm = has("gemma"),
                                    .use_fp8_w8a8 = has("float8"),
                                    .per_act_token_quant = has("by token"),
                                    .input_scale = has("fixed") ? o.list(kFloat32, {0.01}) : Tensor(),
                                    .weight = values,
                                    .scales = scales,
                                    .zeros = zeros,
                                    .perm = perm,
                                    .bias = has("bias") ? o.normal({rows}) : Tensor(),
                                    .gated = gated,
                                    .activation = has("gelu") ? "gelu_tanh" : "silu",
                                    .out = o.blank(size.without(2))};
  };
  cases.push_back({text("M, N and K {}, {}, {}", size, format.name(), steps), make, kMixtureAllowance});
}

void add_projections(std::vector<Case>& cases) {
  for (const int64_t rows : {1, 20, 130}) {
    add_projection(cases, {.type = kInt32, .group_size = 128, .has_zeros = true}, {rows, 68, 256}, "norm, silu, bias");
    add_projection(cases, {kFloat8E4M3, 128, 64}, {rows, 64, 256}, "float8 by group, silu");
  }
  add_projection(cases, {kInt32, 128}, {259, 136, 256}, "norm, gelu, bias");
  add_projection(cases, {kInt32, 128}, {1, 24, 2176}, "gemma norm, gelu, bias");
  add_projection(cases, {kInt32, 128}, {1, 2200, 128}, "norm");
  add_projection(cases, {kFloat8E4M3, 128, 64}, {1, 64, 3200}, "norm, float8 by group");
  add_projection(cases, {kFloat8E4M3}, {1, 24, 2176}, "norm, float8 by token, silu, bias");
  add_projection(cases, {kFloat8E4M3}, {1, 8, 12928}, "float8 by token");
  add_projection(cases, {kFloat8E4M3, 0, 0}, {1, 40, 128}, "float8, fixed");
  add_projection(cases, {kFloat8E4M3}, {200, 200, 48}, "float8 by token, gelu, bias");
  add_projection(cases, {kInt32, 32}, {3, 8, 4128}, "gemma norm, gelu");
  add_projection(cases, {kInt32, 128, 1, true, true}, {3, 8, 256}, "silu");
  add_projection(cases, {kFloat8E4M3, 128, 64}, {2, 64, 384}, "norm, float8 by group");
  add_projection(cases, {kFloat8E4M3}, {3, 12, 80}, "gemma norm, float8 by token, gelu");
  add_projection(cases, {kFloat8E4M3}, {2, 8, 4112}, "float8 by token, bias");
  add_projection(cases, {kFloat8E4M3, 0, 0}, {9, 8, 48}, "float8, fixed");
}

/// `size` is the tokens, their width, and the MLP's width.
void add_mlp(std::vector<Case>& cases, const Dims& size, std::string_view steps) {
  const auto has = [=](std::string_view step) { return steps.find(step) != std::string_view::npos; };
  const auto make = [=](Operands& o) {
    const Format format{.type = kFloat8E4M3, .group_size = 128, .block_rows = 64, .scale_type = kFloat32};
    const ops::QuantizedMatrix first = matrix(o, format, {2 * size[2], size[1]});
    const ops::QuantizedMatrix second = matrix(o, format, {size[1], size[2]});
    const Tensor input = o.normal(size.without(2));
    return ops::Fp8BlockMlp{.input = input,
                            .residual = has("norm") ? o.normal(input.shape) : Tensor(),
                            .norm_weight = has("norm") ? o.normal({size[1]}, 0.5) : Tensor(),
                            .epsilon = 1e-5,
                            .gemma_norm = has("gemma"),
                            .w1 = first.values,
                            .w1_scale = first.scales,
                            .w1_bias = has("bias") ? o.normal({2 * size[2]}) : Tensor(),
                            .activation = has("gelu") ? "gelu_tanh" : "silu",
                            .w2 = second.values,
                            .w2_scale = second.scales,
                            .w2_bias = has("bias") ? o.normal({size[1]}) : Tensor(),
                            .out = has("in place") ? input : o.blank(input.shape)};
  };
  cases.push_back({text("sizes {}, {}", size, steps), make, kOneFloat8Step});
}

/// `size` is the tokens, their width, an expert's width, the experts, and how many a token chooses.
ops::QuantizedExperts experts(Operands& o, const Format& format, const Dims& size) {
  const ops::QuantizedMatrix first = matrix(o, format, {size[3], 2 * size[2], size[1]});
  const ops::QuantizedMatrix second = matrix(o, format, {size[3], size[1], size[2]});
  const Dims choices = {size[0], size[4]};
  return {.hidden_states = o.normal({size[0], size[1]}),
          .w1 = first.values,
          .w2 = second.values,
          .topk_weights = o.filled(o.blank(kFloat32, choices), 0.7),
          .topk_ids = drawn(o, o.blank(kInt32, choices), [&](uint32_t i) { return (i + 1) % (size[3] + 1) - 1; }),
          .w1_scale = first.scales,
          .w2_scale = second.scales,
          .w1_zp = first.zeros,
          .w2_zp = second.zeros,
          .w1_perm = first.perm,
          .w2_perm = second.perm,
          .out = o.blank({size[0], size[1]})};
}

void add_mixtures(std::vector<Case>& cases) {
  const auto add = [&](const Format& format, const Dims& size, std::string_view variant,
                       double allowance = kMixtureAllowance) {
    const auto make = [=](Operands& o) {
      ops::QuantizedExperts op = experts(o, format, size);
      if (variant == "GELU, in place") {
        op.activation = "gelu_tanh";
        op.out = op.hidden_states;
      }
      op.use_fp8_w8a8 = variant.starts_with("float8");
      op.per_act_token_quant = variant == "float8 by token";
      if (variant == "float8, fixed") {
        op.a1_scale = o.list(kFloat32, {0.01});
        op.a2_scale = o.list(kFloat32, {0.03});
      }
      return op;
    };
    cases.push_back({text("sizes {}, {}, {}", size, format.name(), variant), make, allowance});
  };
  for (const int64_t tokens : {1, 19}) {
    add({kInt32, 32}, {tokens, 96, 64, 3, 2}, "SiLU");
    add({kInt32, 0, 1, true, true}, {tokens, 40, 24, 4, 3}, "GELU, in place");
    add({kUInt8, 0, 4, true}, {tokens, 36, 20, 3, 2}, "SiLU");
  }
  for (const int64_t tokens : {1, 5, 40, 150})
    add({kInt32, 128, 1, true, tokens == 5}, {tokens, 128, 128, 3, 2}, "SiLU");
  add({kInt32, 128}, {1, 640, 640, 2, 2}, "SiLU");  // Several warps of a GEMV share each sum.
  add({kInt32}, {2, 32, 32, 17, 2}, "GELU, in place");
  for (const Dims& size : {Dims{0, 8, 8, 2, 2}, {3, 8, 0, 2, 1}, {3, 0, 8, 2, 1}, {3, 8, 8, 2, 0}}) {
    add({kFloat8E4M3}, size, "float8 by token");
  }
  // These are small, since any activation that lies near a tie between two float8 may round either way.
  add({kFloat8E4M3, 32, 32}, {3, 64, 64, 2, 2}, "float8 by group");
  add({kFloat8E4M3}, {12, 35, 9, 2, 2}, "float8 by token");
  add({kFloat8E4M3, 0, 0}, {3, 40, 16, 3, 2}, "float8, fixed");
  // Tensor cores for float8 take these.
  add({kFloat8E4M3, 128, 128}, {1, 256, 128, 3, 2}, "float8 by group", kOneFloat8Step);
  add({kFloat8E4M3}, {9, 32, 16, 2, 2}, "float8 by token", kOneFloat8Step);
  add({kFloat8E4M3}, {70, 16, 16, 2, 2}, "float8, fixed", kOneFloat8Step);
  add({kFloat8E4M3}, {1, 128, 256, 3, 5}, "float8 by token", kOneFloat8Step);

  const auto add_routed = [&](const Format& format, const Dims& size) {
    const bool is_float8 = format.type == kFloat8E4M3;
    const auto make = [=](Operands& o) {
      const Tensor logits = o.filled(o.dense_blank(o.dtype(), {size[0], size[3]}), 2);
      ops::Routed<ops::QuantizedExperts> op{experts(o, format, size), {logits, /*renormalize=*/true}};
      op.use_fp8_w8a8 = is_float8;
      op.topk_weights = o.dense_blank(kFloat32, op.topk_ids.shape);
      op.topk_ids = o.dense_blank(kInt32, op.topk_ids.shape);
      return op;
    };
    cases.push_back({text("sizes {}, {}", size, format.name()), make, is_float8 ? kOneFloat8Step : kMixtureAllowance});
  };
  for (const Dims& size : {Dims{1, 128, 128, 9, 8}, {2, 128, 128, 24, 3}}) add_routed({kInt32, 128}, size);
  add_routed({kFloat8E4M3, 128, 128}, {2, 128, 384, 24, 3});
}

}  // namespace

std::vector<Case> quantized_cases() {
  std::vector<Case> cases;
  add_quantizers(cases);
  add_weight_only(cases);
  add_scaled(cases);
  add_projections(cases);
  add_mlp(cases, {131, 128, 256}, "norm, silu, in place");
  add_mlp(cases, {259, 128, 128}, "gemma norm, gelu, bias");
  add_mixtures(cases);
  return cases;
}

}  // namespace tenon::conformance
