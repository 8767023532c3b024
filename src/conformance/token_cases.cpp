#include "conformance/operands.h"
#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "ops/top_k_top_p_quantile.h"
#include "ops/top_k_top_p_sampling_from_logits.h"

// The operators that search a row of logits. Those of the engine's own sampler are in sampling_cases.cpp.
namespace tenon::conformance {
namespace {

using Cases = std::vector<Case>;
using enum DType;

/// Rows with ties, signed zeros, infinities and NaNs, then ordinary ones.
Tensor awkward_logits(Operands& o, int64_t size) {
  const Tensor logits = o.normal({8, size}, 4);
  const auto plant = [&](int64_t row, double value, std::initializer_list<int64_t> places) {
    for (const int64_t place : places) set(logits.row(row), place, value);
  };
  plant(0, 50, {size / 2, size - 1});
  set_all(logits.row(1), std::vector<double>(size, -INFINITY));
  set_all(logits.row(2), std::vector<double>(size, -0.0));
  plant(2, 0, {size - 1});
  plant(3, INFINITY, {0});
  plant(3, NAN, {size / 3, size - 1});
  plant(4, -INFINITY, {0, size / 2});
  return logits;
}

void add_searches(Cases& cases) {
  const auto argmax = [](Operands& o, ops::Argmax op) {
    op.out = o.blank(kInt64, op.out_shape());
    return op;
  };
  for (const int64_t size : {1, 13, 20000}) {
    cases.push_back({text("rows of {}", size), [=](Operands& o) { return argmax(o, {awkward_logits(o, size), -1}); }});
    cases.push_back({text("rows of {} doubles", size), [=](Operands& o) {
                       const Tensor doubles = o.blank(kFloat64, {8, size});
                       set_all(doubles, get_all(awkward_logits(o, size)));
                       set(doubles.row(0), size - 1, 50 + 1e-12);
                       return argmax(o, {doubles, -1});
                     }});
    for (const int64_t count : {int64_t{0}, std::min<int64_t>(size, 5)}) {
      cases.push_back({text("top {} of {}", count, size), [=](Operands& o) {
                         const auto last = static_cast<double>(size - 1);
                         return ops::ComputeTopkLogprobs{awkward_logits(o, size),
                                                         count,
                                                         o.list(kInt64, {last, last, last, last, 0, 0, last, 0}),
                                                         o.dense_blank(kInt64, {8, 1 + count}),
                                                         o.dense_blank(kFloat32, {8, 1 + count}),
                                                         o.dense_blank(kInt64, {8})};
                       }});
    }
  }
  for (const std::optional<int64_t> dim : {std::optional<int64_t>(), {0}, {1}}) {
    for (const bool keepdim : {false, true}) {
      cases.push_back({text("along {}, keepdim {}", dim ? text("{}", *dim) : "all", keepdim),
                       [=](Operands& o) { return argmax(o, {o.normal({5, 9, 8}), dim, keepdim}); }});
    }
  }
}

void add_draws(Cases& cases) {
  using Op = ops::TopKTopPSamplingFromLogits;
  for (const char* order : {"top_k_first", "joint"}) {
    for (const int64_t size : {1, 13, 1024, 5000}) {
      cases.push_back({text("{}, rows of {}", order, size), [=](Operands& o) {
                         return Op{.logits = awkward_logits(o, size),
                                   .top_k = o.list(kInt32, {1, 3, 4, 0, 50, -1, 1e6, 7}),
                                   .top_p = o.list(kFloat32, {1, 0.5, 0.25, 0.9, 0, 0.8, 1, 1e-6}),
                                   .filter_apply_order = order,
                                   .seed = size,
                                   .out = o.blank(kInt32, {8})};
                       }});
    }
    for (const DType index : {kInt32, kInt64}) {
      cases.push_back({text("{}, many draws among ties, by {}", order, index), [=](Operands& o) {
                         const Tensor logits = o.normal({3, 70});
                         for (int64_t i = 0; i < logits.numel(); ++i)
                           set(logits, i, std::round(2 * get(logits, i)) / 2);
                         std::vector<double> rows = o.shuffled(60);
                         for (double& row : rows) row = std::fmod(row, 3);
                         return Op{.logits = logits,
                                   .top_k = o.list(index, {20}).broadcast_to({60}),
                                   .top_p = o.list(kFloat32, {index == kInt32 ? 0.6 : 0.95}).view({}),
                                   .indices = o.list(index, rows),
                                   .filter_apply_order = order,
                                   .seed = -5,
                                   .offset = 1LL << 40,
                                   .out = o.blank(index, {60, 2}).select(1, 0)};
                       }});
    }
  }
  cases.push_back({"no rows", [](Operands& o) {
                     return Op{.logits = o.normal({0, 8}),
                               .top_k = o.list(kInt32, {2}),
                               .top_p = o.list(kFloat32, {0.5}),
                               .out = o.blank(kInt32, {0})};
                   }});
}

void add_quantiles(Cases& cases) {
  for (const int64_t size : {1, 13, 5000}) {
    for (int64_t row = 0; row < 8; ++row) {
      cases.push_back(
          {text("row {} of {}", row, size), [=](Operands& o) {
             const double top_p = row % 2 == 0 ? 1 : 0.7;
             const double temperature = row == 7 ? 1e-60 : 0.5 * static_cast<double>(row + 1);
             return ops::TopKTopPQuantile{
                 awkward_logits(o, size).row(row), 0.83, top_p, row % 3 * 9, temperature, o.blank(kInt64, {})};
           }});
    }
  }
}

}  // namespace

std::vector<Case> token_cases() {
  Cases cases;
  for (const auto add : {add_searches, add_draws, add_quantiles}) add(cases);
  return cases;
}

}  // namespace tenon::conformance
