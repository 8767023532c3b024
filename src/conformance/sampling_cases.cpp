#include "conformance/operands.h"
#include "ops/adjust_logits.h"
#include "ops/apply_token_bitmask_inplace.h"
#include "ops/fused/linear_pick.h"
#include "ops/select_by_accepted.h"

namespace tenon::conformance {
namespace {

using enum DType;

/// `values` over and over, with a stride of two.
Tensor cycled(Operands& o, DType dtype, int64_t size, const std::vector<double>& values) {
  const Tensor tensor = o.blank(dtype, {size, 2}).select(1, 1);
  for (int64_t i = 0; i < size; ++i) set(tensor, i, values[i % values.size()]);
  return tensor;
}

// The lists' lengths share no factor, so the rows meet many combinations.
ops::SampleTokens draws(Operands& o, const Tensor& logits, const std::vector<double>& top_k) {
  const int64_t rows = logits.shape[0];
  return {.logits = logits,
          .temperature = cycled(o, kFloat32, rows, {1, 0.6, 30, 2, 1e-4, 5, 0}),
          .min_p = cycled(o, kFloat32, rows, {0, 0, 0.05, 0, 0.6, 0, 0, 1, 0, 0, 0}),
          .top_k = cycled(o, kInt64, rows, top_k),
          .top_p = cycled(o, kFloat32, rows, {1, 0.93, 0.37, 1e-6, 0}),
          .seeds = cycled(o, kInt64, rows, {-5, 0x1p40}),
          .positions = o.list(kInt64, o.shuffled(rows)),
          .out = cycled(o, kInt64, rows, {-7})};
}

void add_token_draws(std::vector<Case>& cases) {
  for (const Dims& shape : {Dims{0, 8}, {3, 1}, {120, 13}, {60, 520}}) {
    cases.push_back({text("logits {}", shape), [=](Operands& o) { return draws(o, o.normal(shape, 2), {0, 3, 20}); }});
  }
  cases.push_back({"a top k of most of a large row",
                   [](Operands& o) { return draws(o, o.normal({4, 9000}), {1000, 50, 1500, 8999}); }});
  // A GPU spreads each of a few long rows over several blocks.
  for (const Dims& shape : {Dims{1, 70000}, {3, 20005}, {14, 8200}}) {
    cases.push_back(
        {text("long rows {}", shape), [=](Operands& o) { return draws(o, o.normal(shape, 2), {0, 0, 0, 0, 0, 9}); }});
  }
  cases.push_back({"long rows that are masked or not finite", [](Operands& o) {
                     const Tensor logits = o.normal({6, 8400});
                     set_all(logits.row(0).narrow(0, 3, 8300), std::vector<double>(8300, -INFINITY));
                     set_all(logits.row(1).narrow(0, 0, 8000), std::vector<double>(8000, -INFINITY));
                     set_all(logits.row(2), std::vector<double>(8400, -INFINITY));
                     set_all(logits.row(3).narrow(0, 8190, 3), {INFINITY, NAN, INFINITY});
                     set_all(logits.row(5), std::vector<double>(8400, 1));
                     return draws(o, logits, {0});
                   }});
  cases.push_back({"ties, infinities and NaNs", [](Operands& o) {
                     const Tensor logits = o.normal({40, 72});
                     for (int64_t i = 0; i < logits.numel(); ++i) set(logits, i, std::round(2 * get(logits, i)) / 2);
                     set_all(logits.row(0), std::vector<double>(72, NAN));
                     set_all(logits.row(1), std::vector<double>(72, -INFINITY));
                     set_all(logits.row(2).narrow(0, 1, 71), std::vector<double>(71, -INFINITY));
                     set_all(logits.row(3).narrow(0, 5, 2), {INFINITY, INFINITY});
                     set(logits.row(4), 0, NAN);
                     return draws(o, logits, {5, -1, 30});
                   }});
  cases.push_back({"more ties than a block has threads", [](Operands& o) {
                     constexpr int64_t kTied = 2990;
                     const Tensor logits = o.normal({6, kTied + 34});
                     for (int64_t row = 0; row < logits.shape[0]; ++row) {
                       const double tie = row % 3 == 0 ? -INFINITY : static_cast<double>(row % 3) * 3 - 5;
                       set_all(logits.row(row).narrow(0, 30, kTied), std::vector<double>(kTied, tie));
                     }
                     return draws(o, logits, {40, 20});
                   }});
}

ops::RoundRowsToInt8 rounding_of(Operands& o, const Tensor& input) {
  // Dense, since padding that aligns floats does not align bytes.
  return {input, o.dense_blank(kInt8, input.shape),
          o.blank(kFloat32, {input.shape[0], ops::RoundRowsToInt8::kMeasures})};
}

void add_roundings(std::vector<Case>& cases) {
  for (const Dims& shape : {Dims{0, 8}, {2, 0}, {1, 1}, {7, 45}, {3, 2400}}) {
    cases.push_back({text("{}", shape), [=](Operands& o) { return rounding_of(o, o.normal(shape)); }});
  }
  cases.push_back({"zeros, tiny values, infinities and NaNs", [](Operands& o) {
                     ops::RoundRowsToInt8 rounding = rounding_of(o, o.normal({4, 40}));
                     rounding.codes = o.blank(kInt8, rounding.input.shape);
                     set_all(rounding.input.row(0), std::vector<double>(40, 0));
                     o.filled(rounding.input.row(1), 1e-18);
                     set(rounding.input.row(2), 3, -INFINITY);
                     set(rounding.input.row(3), 39, NAN);
                     return rounding;
                   }});
}

/// Of so few bits that float32 sums their products exactly, so that every kernel must pick the reference's tokens.
Tensor sixteenths(Operands& o, const Dims& shape) {
  const Tensor tensor = o.blank(shape);
  std::vector<double> values(tensor.numel());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(mix_bits(i + shape[0]) % 41) / 16 - 1.25;
  set_all(tensor, values);
  return tensor;
}

ops::LinearPick pick(Operands& o, int64_t rows, const Tensor& weight) {
  const ops::RoundRowsToInt8 rounding = rounding_of(o, weight);
  rounding.reference();
  return {.input = sixteenths(o, {rows, weight.shape[1]}),
          .weight = weight,
          .codes = rounding.codes,
          .measures = rounding.measures,
          .num_tokens = weight.shape[0],
          .tokens = cycled(o, kInt64, rows, {-7}),
          .picked_logits = o.blank({rows})};
}

void add_picks(std::vector<Case>& cases) {
  constexpr int64_t kTokens = 8461;
  cases.push_back({"one greedy row", [](Operands& o) { return pick(o, 1, sixteenths(o, {kTokens, 48})); }, 0});
  cases.push_back({"draws",
                   [](Operands& o) {
                     ops::LinearPick args = pick(o, 8, sixteenths(o, {kTokens, 16}));
                     args.take_settings(draws(o, args.input, {0, 3, 20}));
                     return args;
                   },
                   0});
  cases.push_back({"a soft cap, and weights past the last token", [](Operands& o) {
                     const Tensor weight = sixteenths(o, {kTokens, 16});
                     set(weight.row(kTokens - 2), 0, NAN);
                     ops::LinearPick args = pick(o, 3, weight);
                     args.num_tokens = kTokens - 2;
                     args.soft_cap = 8;
                     return args;
                   }});
}

void add_adjustments(std::vector<Case>& cases) {
  for (const Dims& shape : {Dims{0, 8}, {1, 1}, {7, 45}, {3, 2400}}) {
    cases.push_back({text("logits {}", shape), [=](Operands& o) {
                       const int64_t rows = shape[0];
                       const int64_t entries = shape[1];
                       const auto half = static_cast<double>(entries >> 1);
                       return ops::AdjustLogits{
                           .logits = o.normal(shape, 3),
                           .starts = cycled(o, kInt32, rows, {0, half}),
                           .lengths = cycled(o, kInt32, rows, {static_cast<double>(entries), half, 0, 0}),
                           .token_ids = cycled(o, kInt32, entries, o.shuffled(entries)),
                           .counts = cycled(o, kInt32, entries, {3, -1, 0, 1}),
                           .biases = cycled(o, kFloat32, entries, {0, 2.5, 0, -INFINITY, -4}),
                           .repetition_penalties = cycled(o, kFloat32, rows, {1.3, 0.5, 1}),
                           .frequency_penalties = cycled(o, kFloat32, rows, {0.7, -1}),
                           .presence_penalties = cycled(o, kFloat32, rows, {-0.4, 2, 0}),
                           .out = o.blank(kFloat32, shape)};
                     }});
  }
}

/// Words that allow everything, nothing, and a mixture.
Tensor bitmask(Operands& o, const Dims& shape) {
  const Tensor words = o.blank(kInt32, shape);
  for (int64_t i = 0; i < words.numel(); ++i) {
    const std::array<int32_t, 5> kinds = {static_cast<int32_t>(mix_bits(i)), -1, 0, INT32_MIN, 0xFF00F0};
    set_int(words, i, kinds[i % kinds.size()]);
  }
  return words;
}

void add_masks(std::vector<Case>& cases) {
  using Op = ops::ApplyTokenBitmaskInplace;
  const auto add = [&](std::string name, std::function<Call(Operands&)> make) {
    cases.push_back({std::move(name), std::move(make), 0});
  };
  for (const Dims& shape : {Dims{0, 8}, {2, 0}, {1, 1}, {77}, {7, 45}, {6, 64}, {3, 2408}}) {
    add(text("logits {}", shape), [=](Operands& o) {
      return Op{o.normal(shape), bitmask(o, shape.with(shape.size() - 1, ceil_div(shape[-1], Op::kWordBits)))};
    });
  }
  add("a shorter mask", [](Operands& o) { return Op{o.normal({5, 104}), bitmask(o, {5, 2})}; });
  add("a smaller vocabulary", [](Operands& o) { return Op{o.normal({5, 104}), bitmask(o, {5, 4}), 67}; });
  for (const DType dtype : {kInt32, kInt64}) {
    add(text("{} indices", dtype), [=](Operands& o) {
      return Op{o.normal({6, 72}), bitmask(o, {5, 3}), std::nullopt, cycled(o, dtype, 4, {4, 0, 2})};
    });
  }
}

// The runs of right drafts have every length up to 6, and the longest is cut short by fewer options.
void add_selections(std::vector<Case>& cases) {
  for (const auto& [entries, drafts] : {std::pair<int64_t, int64_t>(0, 2), {1, 0}, {9, 1}, {40, 4}, {300, 7}}) {
    const auto make = [entries = entries, drafts = drafts](Operands& o) {
      const Tensor options = o.blank(kInt32, {entries, 1 + drafts});
      for (int64_t i = 0; i < options.numel(); ++i) set_int(options, i, 1000 + i);
      return ops::SelectByAccepted{.picks = cycled(o, kInt64, 20, {5, 0x1p33, 6, 7, 8, 9, 3, 4}),
                                   .drafts = cycled(o, kInt64, 20, {5, 0, 6, 7, 8, 9, 3, 4, 1, 0x1p33}),
                                   .rows = cycled(o, kInt32, entries, {2, 0, 1, -1, 7, 6, 5, 4, 3, 9, 12}),
                                   .places = cycled(o, kInt32, entries, o.shuffled(entries + 3)),
                                   .options = options,
                                   .out = cycled(o, kInt32, entries + 3, {-7})};
    };
    cases.push_back({text("{} entries after {} drafts", entries, drafts), make, 0});
  }
}

}  // namespace

std::vector<Case> sampling_cases() {
  std::vector<Case> cases;
  add_token_draws(cases);
  add_roundings(cases);
  add_picks(cases);
  add_adjustments(cases);
  add_masks(cases);
  add_selections(cases);
  return cases;
}

}  // namespace tenon::conformance
