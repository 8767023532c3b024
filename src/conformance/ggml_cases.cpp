#include "conformance/operands.h"
#include "ops/fused/ggml_projection.h"
#include "ops/ggml_experts.h"
#include "ops/ggml_get_rows.h"
#include "ops/ggml_mul_mat_a8.h"

namespace tenon::conformance {
namespace {

/// Random in every bit but those of d and m. A null format gives floats.
Tensor ggml_weight(Operands& o, const BlockFormat* format, const Dims& shape) {
  const double deviation = 1 / std::sqrt(static_cast<double>(std::max<int64_t>(shape[-1], 1)));
  if (format == nullptr) return o.filled(o.dense_blank(o.dtype(), shape), deviation);
  const Tensor blocks = o.dense_blank(DType::kUInt8, format->stored_shape(shape));
  std::ranges::transform(o.shuffled(blocks.numel()), blocks.data<uint8_t>(),
                         [](double i) { return static_cast<uint8_t>(static_cast<int64_t>(i)); });
  for (int64_t at = 0; at < blocks.numel(); at += format->bytes) {
    format->set_magnitude(blocks.data<uint8_t>() + at,
                          static_cast<float>(deviation * static_cast<double>(at % 5 + 2) / 4));
  }
  return blocks;
}

/// An activation that lies near a tie between two int8 may round either way, if it was itself computed. Few different
/// rows make that unlikely.
Tensor repeating_rows(Operands& o, int64_t rows, int64_t size) {
  constexpr int64_t kDifferent = 5;
  const Tensor values = o.normal({rows, size});
  for (int64_t row = kDifferent; row < rows; ++row) set_all(values.row(row), get_all(values.row(row - kDifferent)));
  return values;
}

void add_block_products(std::vector<Case>& cases, const BlockFormat& format) {
  const auto add = [&](int64_t rows, int64_t columns, int64_t depth) {
    const auto make = [=, &format](Operands& o) {
      const ops::GgmlMulMatA8 op{ggml_weight(o, &format, {columns, depth}), o.normal({rows, depth}), format.id,
                                 rows % 2 == 1 ? o.normal({columns}) : Tensor(), o.blank({rows, columns})};
      if (rows > 4) set(op.X.row(2), 1, INFINITY);
      if (rows > 4) set_all(op.X.row(3), std::vector<double>(depth));
      return op;
    };
    cases.push_back({text("{} rows of {} to {}, {}", rows, depth, columns, format.name), make});
  };
  add(1, 19, 256 + format.weights);
  add(10, 17, 512 + format.weights);
  add(48, 5, 256 + format.weights);
  add(1027, 9, format.is_long() ? 256 : 96);
  if (format.name == std::string_view("Q6_K")) {
    // On a GPU: pipelines that wrap around, and several tiles for a block.
    add(2, 19, 49 * 256);
    add(7, 19, 49 * 256);
    add(2, 4250, 5 * 256);
  }
  if (format.name != std::string_view("Q4_K") && format.name != std::string_view("Q8_0")) return;
  add(2, 70, 256);
  add(67, 33, 768);
  for (const Dims& size : {Dims{0, 8, 256}, {3, 0, 256}, {3, 8, 0}}) add(size[0], size[1], size[2]);
}

void add_block_projections(std::vector<Case>& cases) {
  const auto add = [&](int64_t rows, int64_t columns, int64_t depth, int64_t type, bool has_norm, bool gated) {
    const auto make = [=](Operands& o) {
      const int64_t outputs = gated ? 2 * columns : columns;
      const bool is_gemma = rows % 2 == 0;
      return ops::GgmlProjection{repeating_rows(o, rows, depth),
                                 has_norm ? repeating_rows(o, rows, depth) : Tensor(),
                                 has_norm ? o.normal({depth}, 0.5) : Tensor(),
                                 1e-5,
                                 ggml_weight(o, find_block_format(type), {outputs, depth}),
                                 type,
                                 depth == 288 ? o.normal({outputs}) : Tensor(),
                                 gated,
                                 o.blank({rows, columns}),
                                 is_gemma ? "gelu_tanh" : "silu",
                                 is_gemma};
    };
    cases.push_back(
        {text("{} rows of {} to {}, type {}, norm {}, gated {}", rows, depth, columns, type, has_norm, gated), make,
         3});
  };
  add(1, 1104, 256, 12, /*has_norm=*/true, /*gated=*/true);
  add(1, 24, 2304, 14, /*has_norm=*/true, /*gated=*/false);
  add(2, 24, 288, 8, /*has_norm=*/true, /*gated=*/true);
  add(2, 40, 512, 12, /*has_norm=*/false, /*gated=*/true);
  add(37, 72, 288, 2, /*has_norm=*/true, /*gated=*/true);
  add(1026, 8, 64, 3, /*has_norm=*/true, /*gated=*/true);
}

void add_block_experts(std::vector<Case>& cases) {
  const auto add = [&](int64_t tokens, int64_t size, int64_t inner, std::array<int64_t, 3> types,
                       const char* activation) {
    const auto make = [=](Operands& o) {
      constexpr int64_t kCount = 3;
      const Tensor hidden = repeating_rows(o, tokens, size);
      const Tensor ids = o.blank(DType::kInt32, {tokens, 2});
      for (int64_t i = 0; i < ids.numel(); ++i) set_int(ids, i, (i + 2) % (kCount + 1) - 1);
      return ops::GgmlExperts{hidden,
                              ggml_weight(o, find_block_format(types[0]), {kCount, inner, size}),
                              ggml_weight(o, find_block_format(types[1]), {kCount, inner, size}),
                              ggml_weight(o, find_block_format(types[2]), {kCount, size, inner}),
                              o.filled(o.blank(DType::kFloat32, ids.shape), 0.7),
                              ids,
                              types[0],
                              types[1],
                              types[2],
                              activation,
                              tokens % 2 == 1 ? hidden : o.blank(hidden.shape)};
    };
    cases.push_back({text("{} tokens of {} through {}, types {}", tokens, size, inner, joined(types)), make, 4});
  };
  add(1, 256, 256, {12, 12, 14}, "silu");
  add(2, 256, 32, {12, 8, 6}, "gelu_tanh");
  add(21, 64, 24, {2, 20, 0}, "silu");
  add(3, 40, 32, {0, 0, 8}, "silu");
  add(4, 32, 32, {0, 3, 7}, "silu");
  add(9, 768, 32, {12, 13, 8}, "silu");
  add(30, 288, 32, {8, 8, 2}, "gelu_tanh");
  add(201, 288, 32, {3, 3, 20}, "silu");
  add(0, 32, 32, {8, 8, 8}, "silu");
}

}  // namespace

std::vector<Case> ggml_cases() {
  std::vector<Case> cases;
  for (const BlockFormat& format : kBlockFormats) {
    add_block_products(cases, format);
    const auto look_up = [&format](Operands& o) {
      const int64_t depth = 256 + format.weights;
      return ops::GgmlGetRows{ggml_weight(o, &format, {18, depth}), o.list(DType::kInt64, {17, 0, 5}), format.id,
                              o.blank({3, depth})};
    };
    cases.push_back({format.name, look_up, 0});
  }
  add_block_projections(cases);
  add_block_experts(cases);
  return cases;
}

}  // namespace tenon::conformance
