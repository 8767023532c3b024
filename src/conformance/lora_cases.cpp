#include "conformance/operands.h"
#include "ops/lora_expand.h"
#include "ops/lora_shrink.h"

namespace tenon::conformance {
namespace {

struct LoraSetup {
  int64_t tokens;
  int64_t adapters;
  int64_t max_rank;
  Dims widths;  ///< Of the slices. The first is also the depth of lora_shrink.

  int64_t slices() const { return widths.size(); }
  std::string name() const {
    return text("{} tokens, {} adapters of rank up to {}, slices {}", tokens, adapters, max_rank, widths);
  }

  /// As in a model, where kernels may read it early.
  Tensor settled(Tensor tensor) const {
    tensor.immutable = tokens > 7;
    return tensor;
  }

  /// Runs of 1, 2, 3 and so on tokens, which go through the adapters and none.
  Tensor mapping(Operands& o) const {
    std::vector<double> values;
    for (int64_t run = 1; std::ssize(values) < tokens; ++run) {
      values.insert(values.end(), run, static_cast<double>(run % (adapters + 1) - 1));
    }
    values.resize(tokens);
    // In a batch of a round size, an adapter's tokens lie apart instead.
    for (int64_t i = 0; i < tokens && tokens % 16 == 0; ++i) values[i] = static_cast<double>(i * i % 7 % adapters);
    return settled(o.list(DType::kInt32, values));
  }

  int64_t rank(int64_t adapter, int64_t slice) const {
    return std::array{max_rank, (max_rank + 1) / 2, int64_t{0}, int64_t{1}, max_rank - 1}[(adapter + 2 * slice) % 5];
  }

  Tensor ranks(Operands& o) const {
    const Tensor table = o.blank(DType::kInt32, {adapters, slices()});
    for (int64_t i = 0; i < table.numel(); ++i) set_int(table, i, rank(i / slices(), i % slices()));
    return settled(table);
  }
};

// The weights past a rank stay poisoned, since they must not be read.
ops::LoraShrink lora_shrink_call(Operands& o, const LoraSetup& s) {
  const Tensor inputs = o.normal({s.tokens, s.widths[0]});
  const Tensor weights = o.blank({s.adapters, s.slices(), s.max_rank, s.widths[0]});
  for (int64_t adapter = 0; adapter < s.adapters; ++adapter) {
    for (int64_t slice = 0; slice < s.slices(); ++slice) {
      o.filled(weights.select(0, adapter).select(0, slice).narrow(0, 0, s.rank(adapter, slice)));
    }
  }
  return {inputs,       s.settled(weights), o.blank(DType::kFloat32, {s.slices(), s.tokens, s.max_rank}),
          s.mapping(o), s.ranks(o),         s.settled(o.filled(o.blank(DType::kFloat32, {s.adapters, s.slices()})))};
}

ops::LoraExpand lora_expand_call(Operands& o, const LoraSetup& s) {
  std::vector<double> starts = {0};
  for (const int64_t width : s.widths) starts.push_back(starts.back() + static_cast<double>(width));
  const auto columns = static_cast<int64_t>(starts.back());
  const Tensor weights = o.blank({s.adapters, s.max_rank, columns});
  for (int64_t adapter = 0; adapter < s.adapters; ++adapter) {
    for (int slice = 0; slice < s.slices(); ++slice) {
      const Tensor rows = weights.select(0, adapter).narrow(0, 0, s.rank(adapter, slice));
      o.filled(rows.narrow(1, static_cast<int64_t>(starts[slice]), s.widths[slice]), 0.3);
    }
  }
  return {o.filled(o.blank(DType::kFloat32, {s.slices(), s.tokens, s.max_rank})),
          s.settled(weights),
          o.normal({s.tokens, columns}),
          s.mapping(o),
          s.ranks(o),
          s.settled(o.list(DType::kInt32, starts))};
}

}  // namespace

std::vector<Case> lora_cases() {
  std::vector<Case> cases;
  for (const LoraSetup& s : {LoraSetup{0, 1, 8, {16}},
                             {1, 1, 1, {1}},
                             {3, 2, 3, {8304, 8}},
                             {7, 3, 5, {37, 0, 3, 70}},
                             {21, 4, 37, {24, 5, 3}},
                             {32, 8, 16, {2312, 136, 136}},
                             {131, 2, 6, {19, 21}},
                             {150, 5, 20, {1040, 64}}}) {
    cases.push_back({s.name(), [=](Operands& o) { return lora_shrink_call(o, s); }});
    cases.push_back({s.name(), [=](Operands& o) { return lora_expand_call(o, s); }});
  }
  return cases;
}

}  // namespace tenon::conformance
