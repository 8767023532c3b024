#pragma once

#include "ops/operator.h"

namespace tenon::ops {

/// torch.nn.functional.embedding: out[..., :] = weight[input[...]]. Any strides.
/// max_norm is refused, and the other options only affect
/// gradients. An id outside the table is an error on the CPU. A GPU leaves that row of out unwritten.
struct Embedding {
  Tensor input;
  Tensor weight;
  std::optional<int64_t> padding_idx;
  std::optional<double> max_norm;
  double norm_type = 2;
  bool scale_grad_by_freq = false;
  bool sparse = false;
  Tensor out;

  static constexpr std::string_view kName = "embedding";
  static constexpr auto fields() {
    return std::tuple(field::input("input", &Embedding::input), field::weight("weight", &Embedding::weight),
                      field::attribute("padding_idx", &Embedding::padding_idx),
                      field::attribute("max_norm", &Embedding::max_norm),
                      field::attribute("norm_type", &Embedding::norm_type),
                      field::attribute("scale_grad_by_freq", &Embedding::scale_grad_by_freq),
                      field::attribute("sparse", &Embedding::sparse), field::output("out", &Embedding::out));
  }

  void check() const {
    Operand("input", input).has_index_dtype();
    Operand("weight", weight).has_float_dtype().has_rank(2);
    Operand("out", out).has_dtype(weight.dtype).has_shape(input.shape.appended(weight.shape[1]));
    const int64_t rows = weight.shape[0];
    require(!padding_idx || (*padding_idx >= -rows && *padding_idx < rows), "padding_idx must lie in [{}, {}), got {}",
            -rows, rows, padding_idx.value_or(0));
    require(!max_norm, "max_norm is not supported");
  }

  void reference() const {
    for (int64_t i = 0; i < input.numel(); ++i) {
      copy_elements(out.row(i), weight.row(checked_index(kName, get_int(input, i), weight.shape[0])));
    }
  }
};

}  // namespace tenon::ops
