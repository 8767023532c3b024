#include "conformance/operands.h"
#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "ops/copy.h"
#include "ops/embedding.h"
#include "ops/fused/add_norm_linear.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "ops/index_select.h"
#include "ops/top_k_top_p_quantile.h"
#include "ops/top_k_top_p_sampling_from_logits.h"

namespace tenon::conformance {
namespace {

using Cases = std::vector<Case>;
using enum DType;
constexpr double kExact = 0;
// A fused call rounds several times, and one flipped rounding carries on.
constexpr double kFusedAllowance = 3;

void add_add(Cases& cases) {
  for (const auto& shapes :
       {std::pair<Dims, Dims>{{3, 5}, {3, 5}}, {{4, 1, 7}, {3, 1}}, {{}, {}}, {{0, 4}, {4}}, {{40000}, {1}}}) {
    for (const std::optional<DType> integer : {std::optional<DType>(), {kInt32}, {kInt64}}) {
      cases.push_back({text("{} + {} as {}", shapes.first, shapes.second, integer ? name_of(*integer) : "floats"),
                       [=](Operands& o) {
                         const DType dtype = integer.value_or(o.dtype());
                         ops::Add add{o.filled(o.blank(dtype, shapes.first), 100),
                                      o.filled(o.blank(dtype, shapes.second), 100), integer ? -3 : 0.3};
                         add.out = o.blank(dtype, add.out_shape());
                         return add;
                       }});
    }
  }
}

void add_in_place(Cases& cases) {
  for (const bool into_input : {true, false}) {
    cases.push_back({text("with a NaN, into {}", into_input ? "input" : "other"), [=](Operands& o) {
                       ops::Add add{o.normal({70, 5}), o.normal({70, 5}), -2};
                       set(add.input, 7, NAN);
                       add.out = into_input ? add.input : add.other;
                       return add;
                     }});
  }
}

/// A NaN must reach the results that depend on it, and no others.
void add_nans(Cases& cases) {
  const auto spoilt = [](Operands& o) {
    const Tensor rows = o.normal({3, 32});
    set(rows, 35, NAN);
    return rows;
  };
  const std::string name = "a NaN in one row";
  cases.push_back({name, [=](Operands& o) { return ops::SiluAndMul{o.blank({3, 16}), spoilt(o)}; }, 2});
  cases.push_back({name, [=](Operands& o) { return ops::RmsNorm{o.blank({3, 32}), spoilt(o), o.normal({32}), 1e-6}; }});
  cases.push_back(
      {name, [=](Operands& o) { return ops::FusedAddRmsNorm{spoilt(o), o.normal({3, 32}), o.normal({32}), 1e-6}; }});
  cases.push_back({name, [=](Operands& o) { return ops::Linear{spoilt(o), o.normal({9, 32}), {}, o.blank({3, 9})}; }});
}

void add_other_dtypes(Cases& cases) {
  for (const DType dtype : {kUInt8, kBool, kUInt32, kInt8, kInt16, kFloat64}) {
    for (const int64_t width : {5, 32}) {
      cases.push_back({text("rows of {} {}", width, dtype),
                       [=](Operands& o) {
                         const Tensor input = o.blank(dtype, {4, width});
                         std::vector<double> values = o.shuffled(input.numel());
                         for (double& value : values) value = std::fmod(value, 3) * value;
                         set_all(input, values);
                         return ops::IndexSelect{input, 0, o.list(kInt32, {3, 0, 3}),
                                                 o.filled(o.blank(dtype, {3, width}))};
                       },
                       kExact});
    }
    if (dtype == kBool) continue;
    cases.push_back({text("{}", dtype), [=](Operands& o) {
                       return ops::Add{o.filled(o.blank(dtype, {3, 5}), 100), o.filled(o.blank(dtype, {5}), 100), -3,
                                       o.blank(dtype, {3, 5})};
                     }});
  }
}

void add_conversions(Cases& cases) {
  for (const auto& shapes : {std::pair<Dims, Dims>{{3, 300}, {3, 300}}, {{4, 2, 7}, {2, 1}}, {{}, {}}, {{0, 4}, {4}}}) {
    for (const std::optional<DType> other : {std::optional<DType>(), {kFloat32}, {kBFloat16}, {kFloat64}}) {
      cases.push_back({text("{} from {} of {}", shapes.first, shapes.second, other ? name_of(*other) : "the same"),
                       [=](Operands& o) {
                         return ops::Copy{o.blank(shapes.first),
                                          o.filled(o.blank(other.value_or(o.dtype()), shapes.second), 1e3)};
                       },
                       other == kFloat64 ? 1 : kExact});
    }
  }
  for (const DType target : {kInt64, kInt32, kUInt8}) {
    for (const DType source : {kInt8, kUInt8, kInt16, kInt32, kUInt32, kInt64}) {
      cases.push_back({text("{} from {}, transposed", target, source),
                       [=](Operands& o) {
                         return ops::Copy{o.blank(target, {5, 3}),
                                          o.filled(o.blank(source, {3, 5}), 1e4).move_axis(0, 1)};
                       },
                       kExact});
    }
  }
}

void add_copies(Cases& cases) {
  for (const DType index : {kInt32, kInt64}) {
    for (const int dim : {0, 1, -1}) {
      cases.push_back({text("along {} by {}", dim, index),
                       [=](Operands& o) {
                         const Dims shape = {5, 6, 16};
                         return ops::IndexSelect{o.normal(shape), dim, o.list(index, {4, 0, 4}),
                                                 o.blank(shape.with(dim, 3))};
                       },
                       kExact});
    }
    cases.push_back({text("{} elements", index),
                     [=](Operands& o) {
                       return ops::IndexSelect{o.list(index, {5, 6, 7}), 0, o.list(index, {2, 1}), o.blank(index, {2})};
                     },
                     kExact});
    for (const int64_t width : {0, 7, 1032}) {
      cases.push_back({text("width {} by {}", width, index),
                       [=](Operands& o) {
                         return ops::Embedding{.input = o.list(index, {36, 0, 17, 17, 16, 3}).view({2, 3}),
                                               .weight = o.normal({37, width}),
                                               .padding_idx = width == 7 ? std::optional(0) : std::nullopt,
                                               .out = o.blank({2, 3, width})};
                       },
                       kExact});
    }
  }
  for (const bool head_major : {false, true}) {
    for (const int64_t size : {6, 128}) {
      cases.push_back({text("heads of {}, head-major {}", size, head_major),
                       [=](Operands& o) {
                         const auto cache = [&] {
                           return head_major ? o.normal({3, 2, 16, size}).move_axis(1, 2) : o.normal({3, 16, 2, size});
                         };
                         return ops::ReshapeAndCacheFlash{o.normal({6, 2, size}), o.normal({6, 2, size}), cache(),
                                                          cache(), o.list(kInt64, {47, -1, 0, 16, 15})};
                       },
                       kExact});
    }
  }
}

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

void add_sampling(Cases& cases) {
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

void add_linear(Cases& cases) {
  struct Size {
    Dims input;
    int64_t columns;
  };
  for (const Size& size : {Size{{33}, 1},
                           {{1, 2312}, 70},
                           {{2, 3, 7}, 17},
                           {{3, 64}, 2120},
                           {{5, 0}, 9},
                           {{0, 8}, 8},
                           {{4, 8}, 0},
                           {{4, 96}, 48},
                           {{11, 72}, 2136},
                           {{16, 576}, 24},
                           {{33, 16}, 2128},
                           {{70, 264}, 136},
                           {{600, 24}, 72},
                           {{129, 8}, 2305},
                           {{1281, 8}, 1290}}) {
    for (const bool bias : {false, true}) {
      cases.push_back({text("{} to {}, bias {}", size.input, size.columns, bias), [=](Operands& o) {
                         return ops::Linear{o.normal(size.input), o.normal({size.columns, size.input[-1]}),
                                            bias ? o.normal({size.columns}) : Tensor(),
                                            o.blank(size.input.with(-1, size.columns))};
                       }});
    }
  }
  for (const Size& size : {Size{{1, 1024}, 136}, {{2, 2312}, 20}, {{1, 64}, 9000}}) {
    for (const bool gated : {false, true}) {
      cases.push_back({text("{} to {}, gated {}", size.input, size.columns, gated),
                       [=](Operands& o) {
                         const int64_t rows = size.columns * (gated ? 2 : 1);
                         return ops::AddNormLinear{o.normal(size.input),
                                                   o.normal(size.input),
                                                   o.normal({size.input[-1]}),
                                                   1e-5,
                                                   o.normal({rows, size.input[-1]}, 0.03),
                                                   size.input[0] == 2 ? o.normal({rows}) : Tensor(),
                                                   gated,
                                                   o.blank(size.input.with(-1, size.columns))};
                       },
                       kFusedAllowance});
    }
  }
}

void add_rows(Cases& cases) {
  for (const Dims& shape : {Dims{1, 1}, {3, 37}, {0, 8}, {3, 4, 128}, {2, 2, 3, 64}, {9, 4104}, {300, 8}}) {
    for (const double deviation : {1e-3, 1.0, 5e3}) {
      const std::string name = text("{} of deviation {}", shape, deviation);
      const double epsilon = shape.size() == 2 ? 1e-6 : 1e-5;
      const auto weight = [=](Operands& o) { return deviation == 1 ? Tensor() : o.normal({shape[-1]}); };
      cases.push_back({name, [=](Operands& o) {
                         return ops::RmsNorm{o.blank(shape), o.normal(shape, deviation), weight(o), epsilon};
                       }});
      cases.push_back({name, [=](Operands& o) {
                         return ops::FusedAddRmsNorm{o.normal(shape, deviation), o.normal(shape, deviation), weight(o),
                                                     epsilon};
                       }});
      cases.push_back({name,
                       [=](Operands& o) {
                         const Tensor input = o.normal(shape.with(-1, 2 * shape[-1]));
                         o.filled(input.narrow(-1, 0, shape[-1]), std::min(deviation, 200.0));
                         return ops::SiluAndMul{o.blank(shape), input};
                       },
                       2});
    }
  }
  cases.push_back({"in place, on the query heads of a fused buffer", [](Operands& o) {
                     const Tensor heads = o.normal({3, 8 * 64}).unflatten(1, 64).narrow(1, 0, 4);
                     return ops::RmsNorm{heads, heads, o.normal({64}), 1e-6};
                   }});
}

void add_rotary(Cases& cases) {
  for (const bool is_neox : {true, false}) {
    cases.push_back({text("whole heads, neox {}", is_neox), [=](Operands& o) {
                       return ops::RotaryEmbedding{o.list(kInt64, {0, 9, 4}),
                                                   o.normal({3, 4 * 64}),
                                                   o.normal({3, 2, 64}),
                                                   64,
                                                   o.filled(o.blank(kFloat32, {10, 64})),
                                                   is_neox};
                     }});
    cases.push_back({text("part of a head, inverse, neox {}", is_neox), [=](Operands& o) {
                       return ops::RotaryEmbedding{o.list(kInt64, {1, 0, 3, 3}).view({2, 2}),
                                                   o.normal({2, 2, 3, 50}),
                                                   {},
                                                   50,
                                                   o.normal({4, 38}),
                                                   is_neox,
                                                   5,
                                                   /*inverse=*/true};
                     }});
  }
  cases.push_back({"many tokens, late positions", [](Operands& o) {
                     std::vector<double> positions = o.shuffled(4200);
                     positions.resize(70);
                     return ops::RotaryEmbedding{o.list(kInt64, positions), o.normal({70, 4}), o.normal({70, 2}), 2,
                                                 o.normal({4200, 2})};
                   }});
  for (const int64_t size : {16, 64, 128}) {
    for (const bool norm : {false, true}) {
      cases.push_back({text("heads of {}, norm {}", size, norm),
                       [=](Operands& o) {
                         const Tensor qkv = o.normal({4, 7, size});
                         const auto weight = [&] { return norm ? o.normal({size}) : Tensor(); };
                         return ops::QkNormRopeCache{qkv.narrow(1, 0, 3),
                                                     qkv.narrow(1, 3, 2),
                                                     qkv.narrow(1, 5, 2),
                                                     weight(),
                                                     weight(),
                                                     1e-6,
                                                     o.list(kInt64, {5, 0, 2, 7}),
                                                     o.filled(o.blank(kFloat32, {8, size}), 0.7),
                                                     o.normal({2, 16, 2, size}),
                                                     o.normal({2, 16, 2, size}),
                                                     o.list(kInt64, {31, -1, 16, 3})};
                       },
                       kFusedAllowance});
    }
  }
}

}  // namespace

std::vector<Case> dense_cases() {
  Cases cases;
  for (const auto add : {add_add, add_in_place, add_nans, add_other_dtypes, add_conversions, add_copies, add_sampling,
                         add_draws, add_quantiles, add_linear, add_rows, add_rotary})
    add(cases);
  return cases;
}

}  // namespace tenon::conformance
