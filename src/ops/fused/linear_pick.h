#pragma once

#include "ops/add.h"
#include "ops/argmax.h"
#include "ops/call.h"
#include "ops/index_select.h"
#include "ops/linear.h"
#include "ops/mul.h"
#include "ops/round_rows_to_int8.h"
#include "ops/sample_tokens.h"
#include "ops/tanh.h"

namespace tenon::ops {

/// cap * tanh(logits / cap) in place, rounded where Transformers rounds. A cap of 0 means none.
inline void call_soft_cap(CallSink& sink, const Tensor& logits, double cap) {
  if (cap == 0) return;
  const auto scale = [&](float factor) {
    sink.call(Mul{logits, sink.constant(DType::kFloat32, {1}, &factor), logits});
  };
  scale(static_cast<float>(1 / cap));
  sink.call(Tanh{logits, logits});
  scale(static_cast<float>(cap));
}

/// out[i] = matrix[i][columns[i]]. The columns are int64, and no stride is negative.
inline void call_take_along_rows(CallSink& sink, const Tensor& matrix, const Tensor& columns, const Tensor& out) {
  const int64_t rows = matrix.shape[0];
  Tensor places = columns;
  if (rows > 1 || matrix.strides[1] != 1) {
    std::vector<int64_t> row_starts(rows);
    for (int64_t row = 0; row < rows; ++row) row_starts[row] = row * matrix.strides[0];
    places = sink.temporary(DType::kInt64, {rows});
    const auto step = static_cast<double>(matrix.strides[1]);
    sink.call(Add{sink.constant(DType::kInt64, {rows}, row_starts.data()), columns, step, places});
  }
  Tensor flat = matrix;
  flat.shape = {matrix.span_bytes() / size_of(matrix.dtype)};
  flat.strides = {1};
  sink.call(IndexSelect{flat, 0, places, out});
}

/// The LM head and the pick: linear, a soft cap, and argmax over the first `num_tokens` logits of each row of `input`.
/// With `temperature` and the other settings, then sample_tokens. `picked_logits` gets the logit of each token.
///
/// `codes` and `measures`, if given, must be what round_rows_to_int8 makes of `weight`. They change no result, but let
/// a kernel rule out most tokens without reading their weights.
struct LinearPick {
  /// With more rows, the tokens that any of them could pick are too many to repay the bounds.
  static constexpr int64_t kMostScreenedRows = 8;

  Tensor input;
  Tensor weight;
  Tensor codes;
  Tensor measures;
  int64_t num_tokens = 0;
  double soft_cap = 0;
  Tensor temperature;
  Tensor min_p;
  Tensor top_k;
  Tensor top_p;
  Tensor seeds;
  Tensor positions;
  Tensor tokens;
  Tensor picked_logits;

  static constexpr std::string_view kName = "linear_pick";
  static constexpr auto fields() {
    using Op = LinearPick;
    return std::tuple(field::input("input", &Op::input), field::weight("weight", &Op::weight),
                      field::input.optional("codes", &Op::codes), field::input.optional("measures", &Op::measures),
                      field::attribute("num_tokens", &Op::num_tokens), field::attribute("soft_cap", &Op::soft_cap),
                      field::input.optional("temperature", &Op::temperature),
                      field::input.optional("min_p", &Op::min_p), field::input.optional("top_k", &Op::top_k),
                      field::input.optional("top_p", &Op::top_p), field::input.optional("seeds", &Op::seeds),
                      field::input.optional("positions", &Op::positions), field::output("tokens", &Op::tokens),
                      field::output("picked_logits", &Op::picked_logits));
  }

  SampleTokens draw(const Tensor& logits) const {
    return {logits, temperature, min_p, top_k, top_p, seeds, positions, tokens};
  }

  void take_settings(const SampleTokens& draw) {
    std::tie(temperature, min_p, top_k, top_p, seeds, positions) =
        std::tie(draw.temperature, draw.min_p, draw.top_k, draw.top_p, draw.seeds, draw.positions);
  }

  void decompose(CallSink& sink) const {
    Operand("input", input).has_rank(2);
    Operand("weight", weight).has_rank(2);
    RoundRowsToInt8::check_results(weight.shape, codes, measures);
    require(num_tokens >= 1 && num_tokens <= weight.shape[0], "num_tokens must be 1 to {}, got {}", weight.shape[0],
            num_tokens);
    const Tensor product = sink.temporary(input.dtype, {input.shape[0], weight.shape[0]});
    sink.call(Linear{.input = input, .weight = weight, .out = product});
    const Tensor logits = product.narrow(1, 0, num_tokens);
    call_soft_cap(sink, logits, soft_cap);
    sink.call(Argmax{.input = logits, .dim = -1, .out = tokens});
    if (temperature) sink.call(draw(logits));
    call_take_along_rows(sink, logits, tokens, picked_logits);
  }

  void measure(Meter& meter) const {
    if (!codes) return;
    meter.reads(weight, static_cast<double>(input.numel()));
    meter.reads(codes, static_cast<double>(codes.numel()));
    meter.reads(measures, static_cast<double>(measures.numel()));
  }
};

}  // namespace tenon::ops
