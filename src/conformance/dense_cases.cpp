#include "conformance/operands.h"
#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "ops/copy.h"
#include "ops/embedding.h"
#include "ops/fused/add_norm_linear.h"
#include "ops/fused/norm_add_norm.h"
#include "ops/fused/qk_norm_rope_cache.h"
#include "ops/fused/rms_norm_pair.h"
#include "ops/index_select.h"

namespace tenon::conformance {
namespace {

using Cases = std::vector<Case>;
using enum DType;
constexpr double kExact = 0;
// A fused call rounds several times, and one flipped rounding carries on.
constexpr double kFusedAllowance = 3;

void add_add(Cases& cases) {
  for (const auto& shapes : {std::pair<Dims, Dims>{{3, 5}, {3, 5}},
                             {{3, 1, 24}, {5, 24}},
                             {{4, 1, 7}, {3, 1}},
                             {{}, {}},
                             {{0, 4}, {4}},
                             {{40000}, {1}}}) {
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
  cases.push_back({name, [=](Operands& o) { return ops::GeluTanhAndMul{o.blank({3, 16}), spoilt(o)}; }, 2});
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

// With one rank, which is all that a sweep has.
void add_collectives(Cases& cases) {
  for (const int64_t rows : {0, 3}) {
    const std::string name = text("{} rows", rows);
    cases.push_back(
        {name, [=](Operands& o) { return ops::AllReduce{o.filled(o.dense_blank(o.dtype(), {rows, 77}))}; }, kExact});
    cases.push_back({name,
                     [=](Operands& o) {
                       return ops::AllGather{o.dense_blank(o.dtype(), {1, rows, 77}),
                                             o.filled(o.dense_blank(o.dtype(), {rows, 77}))};
                     },
                     kExact});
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
      cases.push_back({text("float8 heads of {}, head-major {}", size, head_major),
                       [=](Operands& o) {
                         const auto cache = [&] {
                           return head_major ? o.blank(kFloat8E4M3, {3, 2, 16, size}).move_axis(1, 2)
                                             : o.blank(kFloat8E4M3, {3, 16, 2, size});
                         };
                         // The keys' second head saturates, and the values are partly subnormal.
                         return ops::ReshapeAndCacheFlash{o.normal({6, 2, size}),
                                                          o.normal({6, 2, size}),
                                                          cache(),
                                                          cache(),
                                                          o.list(kInt64, {47, -1, 0, 16, 15}),
                                                          "fp8",
                                                          o.list(kFloat32, {0.3, 0.003}),
                                                          head_major ? Tensor() : o.list(kFloat32, {70})};
                       },
                       kExact});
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
                           {{2, 72}, 4300},
                           {{5, 0}, 9},
                           {{0, 8}, 8},
                           {{4, 8}, 0},
                           {{4, 96}, 48},
                           {{11, 72}, 2136},
                           {{16, 576}, 24},
                           {{3, 7432}, 9},
                           {{2, 13000}, 9},  // Too deep for a GPU's block to hold.
                           {{33, 16}, 2128},
                           {{70, 264}, 136},
                           {{600, 24}, 72},
                           {{129, 8}, 2305},
                           {{1281, 8}, 1290}}) {  // The last two reach a GPU's larger tiles.
    for (const bool bias : {false, true}) {
      cases.push_back({text("{} to {}, bias {}", size.input, size.columns, bias), [=](Operands& o) {
                         return ops::Linear{o.normal(size.input), o.normal({size.columns, size.input[-1]}),
                                            bias ? o.normal({size.columns}) : Tensor(),
                                            o.blank(size.input.with(-1, size.columns))};
                       }});
    }
  }
  for (const Size& size : {Size{{1, 1024}, 136},
                           {{2, 2312}, 20},
                           {{1, 64}, 9000},
                           {{1, 72}, 4300},
                           {{1, 7432}, 9},  // Too deep for a GPU's block to hold.
                           {{37, 264}, 72},
                           {{5, 1024}, 128},  // This and the next are packed on Hopper.
                           {{260, 128}, 64},
                           {{70, 3080}, 8},
                           {{258, 8}, 136},
                           {{257, 264}, 8},
                           {{2180, 8}, 136}}) {
    for (const bool gated : {false, true}) {
      if (!gated && size.input[0] > 256) continue;  // Those sizes are for Hopper's gated product.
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
  // Each of the two must reach every kernel that takes the call.
  for (const int64_t rows : {1, 37, 257}) {
    for (const bool gemma_norm : {false, true}) {
      const char* activation = gemma_norm ? "silu" : "gelu_tanh";
      cases.push_back(
          {text("{} rows, {}, gemma_norm {}", rows, activation, gemma_norm),
           [=](Operands& o) {
             return ops::AddNormLinear{
                 o.normal({rows, 64}), o.normal({rows, 64}), o.normal({64}), 1e-6,      o.normal({48, 64}, 0.1), {},
                 /*gated=*/true,       o.blank({rows, 24}),  activation,     gemma_norm};
           },
           kFusedAllowance});
    }
  }
}

void add_norm_chains(Cases& cases) {
  for (const Dims& shape : {Dims{0, 8}, {1, 8}, {5, 2816}, {2, 3, 72}, {2, 4096}, {2, 8192}}) {
    // Near one, since a chain of large weights would magnify one flipped rounding.
    const auto weight = [=](Operands& o) {
      std::vector<double> values = o.shuffled(shape[-1]);
      for (double& value : values) value = 0.6 + 0.8 * value / static_cast<double>(shape[-1]);
      return o.list(o.dtype(), values);
    };
    for (const auto& [has_other, ends_layer] : {std::pair(true, true), {false, true}, {true, false}}) {
      const auto make = [=, has_other = has_other, ends_layer = ends_layer](Operands& o) {
        ops::NormAddNorm op{o.normal(shape, 3), o.normal(shape), weight(o), 1e-6};
        if (has_other)
          std::tie(op.input_weight, op.other, op.other_weight) = std::tuple{weight(o), o.normal(shape, 0.2), weight(o)};
        if (ends_layer) std::tie(op.scale, op.next_weight) = std::tuple{o.list(o.dtype(), {0.7}), weight(o)};
        return op;
      };
      cases.push_back({text("{}, other {}, next norm {}", shape, has_other, ends_layer), make, kFusedAllowance});
    }
    cases.push_back({text("{}", shape),
                     [=](Operands& o) {
                       return ops::RmsNormPair{o.normal(shape, 3), 1e-6,      weight(o),     0.3,
                                               o.blank(shape),     weight(o), o.blank(shape)};
                     },
                     2});
  }
}

void add_rows(Cases& cases) {
  for (const Dims& shape :
       {Dims{1, 1}, {3, 37}, {0, 8}, {3, 4, 128}, {2, 2, 3, 64}, {9, 4104}, {2, 2056}, {1, 8200}, {300, 8}}) {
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
  for (const Dims& shape : {Dims{3, 37}, {0, 8}, {3, 4, 256}, {2, 2816}, {1, 8200}}) {
    for (const double deviation : {1e-3, 2.0, 200.0}) {
      const std::string name = text("{} of deviation {}", shape, deviation);
      const auto values = [=](Operands& o) { return o.normal(shape, deviation); };
      cases.push_back({name, [=](Operands& o) {
                         return ops::GemmaRmsNorm{o.blank(shape), values(o), o.normal({shape[-1]}), 1e-6};
                       }});
      cases.push_back({name, [=](Operands& o) {
                         return ops::GemmaFusedAddRmsNorm{values(o), values(o), o.normal({shape[-1]}), 1e-6};
                       }});
      cases.push_back({name,
                       [=](Operands& o) {
                         const Tensor input = o.normal(shape.with(-1, 2 * shape[-1]));
                         o.filled(input.narrow(-1, 0, shape[-1]), deviation);
                         return ops::GeluTanhAndMul{o.blank(shape), input};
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
  for (const Dims& size_and_turning : {Dims{64, 64}, {256, 64}}) {
    cases.push_back({text("gemma_norm, head and its turning part {}", size_and_turning),
                     [=](Operands& o) {
                       const int64_t size = size_and_turning[0];
                       const Tensor qkv = o.normal({3, 6, size});
                       return ops::QkNormRopeCache{qkv.narrow(1, 0, 4).unflatten(1, 2).select(2, 0),
                                                   qkv.narrow(1, 4, 1),
                                                   qkv.narrow(1, 5, 1),
                                                   o.normal({size}),
                                                   o.normal({size}),
                                                   1e-6,
                                                   o.list(kInt64, {5, 0, 2}),
                                                   o.filled(o.blank(kFloat32, {8, size_and_turning[1]}), 0.7),
                                                   o.normal({1, 16, 1, size}),
                                                   o.normal({1, 16, 1, size}),
                                                   o.list(kInt64, {15, -1, 3}),
                                                   /*gemma_norm=*/true};
                     },
                     kFusedAllowance});
  }
  for (const int64_t size : {24, 48, 128}) {
    cases.push_back({text("many tokens, heads of {}", size),
                     [=](Operands& o) {
                       const Tensor qkv = o.normal({65, 5, size});
                       std::vector<double> slots = o.shuffled(65);
                       slots[7] = -1;
                       return ops::QkNormRopeCache{qkv.narrow(1, 0, 3),
                                                   qkv.narrow(1, 3, 1),
                                                   qkv.narrow(1, 4, 1),
                                                   o.normal({size}),
                                                   o.normal({size}),
                                                   1e-6,
                                                   o.list(kInt64, o.shuffled(65)),
                                                   o.filled(o.dense_blank(kFloat32, {65, size}), 0.7),
                                                   o.normal({5, 16, 1, size}),
                                                   o.normal({5, 16, 1, size}),
                                                   o.list(kInt64, slots)};
                     },
                     kFusedAllowance});
  }
}

}  // namespace

std::vector<Case> dense_cases() {
  Cases cases;
  for (const auto add : {add_add, add_in_place, add_nans, add_other_dtypes, add_collectives, add_conversions,
                         add_copies, add_linear, add_norm_chains, add_rows, add_rotary})
    add(cases);
  return cases;
}

}  // namespace tenon::conformance
