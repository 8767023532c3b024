#include "conformance/operands.h"
#include "ops/fused/mul_sigmoid.h"
#include "ops/tanh.h"

namespace tenon::conformance {
namespace {

using Cases = std::vector<Case>;

void add_binary(Cases& cases) {
  for (const auto& shapes : {std::pair<Dims, Dims>{{3, 1100}, {3, 1100}},
                             {{3, 1, 24}, {5, 24}},
                             {{4, 37}, {4, 1}},
                             {{4, 40}, {4, 1}},
                             {{}, {}},
                             {{0, 4}, {4}},
                             {{4, 0}, {1}},
                             {{19000}, {}}}) {
    for (const bool by_float32 : {false, true}) {
      cases.push_back({text("{} * {}, by float32 {}", shapes.first, shapes.second, by_float32), [=](Operands& o) {
                         ops::Mul mul{o.normal(shapes.first, 20),
                                      o.filled(o.blank(by_float32 ? DType::kFloat32 : o.dtype(), shapes.second), 20)};
                         mul.out = o.blank(mul.out_shape());
                         return mul;
                       }});
    }
    cases.push_back({text("{} + {}, alpha 1", shapes.first, shapes.second), [=](Operands& o) {
                       ops::Add add{o.normal(shapes.first), o.normal(shapes.second)};
                       add.out = o.blank(add.out_shape());
                       return add;
                     }});
  }
  cases.push_back({"transposed, in place, with a NaN", [](Operands& o) {
                     const Tensor values = o.normal({21, 5}).move_axis(0, 1);
                     set(values, 7, NAN);
                     return ops::Mul{values, o.normal({5, 21}), values};
                   }});
}

void add_gates(Cases& cases) {
  for (const auto& shapes : {std::pair<Dims, Dims>{{3, 2, 256}, {3, 2, 256}}, {{4, 40}, {4, 1}}, {{0, 8}, {0, 8}}}) {
    cases.push_back({text("{} by {}", shapes.first, shapes.second),
                     [=](Operands& o) { return ops::MulSigmoid{o.normal(shapes.first), o.normal(shapes.second, 4)}; },
                     2});
  }
}

template <class Op>
void add_unary(Cases& cases) {
  for (const Dims& shape : {Dims{}, {0, 8}, {3, 37}, {2, 3, 600}}) {
    for (const double deviation : {1e-3, 2.0, 5e3}) {
      cases.push_back({text("{} of deviation {}", shape, deviation),
                       [=](Operands& o) { return Op{o.normal(shape, deviation), o.blank(shape)}; }});
    }
  }
  cases.push_back({"in place, with a NaN and infinities", [](Operands& o) {
                     const Tensor values = o.normal({3, 20});
                     set_all(values.row(1).narrow(0, 0, 3), {NAN, INFINITY, -INFINITY});
                     return Op{values, values};
                   }});
}

}  // namespace

std::vector<Case> pointwise_cases() {
  Cases cases;
  for (const auto add : {add_binary, add_gates, add_unary<ops::Sigmoid>, add_unary<ops::Tanh>}) add(cases);
  return cases;
}

}  // namespace tenon::conformance
