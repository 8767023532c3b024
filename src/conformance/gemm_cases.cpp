#include "conformance/operands.h"
#include "ops/gemm.h"

namespace tenon::conformance {
namespace {

Dims transposed(const Dims& shape) { return shape.with(-2, shape[-1]).with(-1, shape[-2]); }

ops::Gemm with_result(Operands& o, ops::Gemm gemm) {
  gemm.Y = o.blank(gemm.out_shape());
  return gemm;
}

}  // namespace

std::vector<Case> gemm_cases() {
  struct Size {
    Dims a;
    Dims b;
    std::optional<Dims> c;
  };
  std::vector<Case> cases;
  for (const Size& size : {Size{{1, 1}, {1, 1}, Dims{}},
                           {{7, 33}, {33, 70}, Dims{7, 1}},
                           {{24, 72}, {72, 40}},
                           {{24, 72}, {72, 40}, Dims{24, 40}},
                           {{1, 64}, {64, 16}},
                           {{600, 8}, {8, 8}, Dims{8}},
                           {{3, 16, 24}, {3, 24, 8}, Dims{3, 16, 8}},
                           {{3, 16, 24}, {24, 8}, Dims{16, 8}},
                           {{1, 5, 9}, {2, 9, 3}, Dims{2, 1, 3}},
                           {{4, 0}, {0, 8}, Dims{8}},
                           {{0, 8}, {8, 8}},
                           {{8, 8}, {8, 0}},
                           {{0, 8, 8}, {8, 8}}}) {
    for (const int64_t flags : {0, 1, 2, 3}) {
      const int64_t trans_a = flags % 2;
      const int64_t trans_b = flags / 2;
      cases.push_back({text("{} by {}, transA {}, transB {}", size.a, size.b, trans_a, trans_b), [=](Operands& o) {
                         return with_result(o, {o.normal(trans_a != 0 ? transposed(size.a) : size.a),
                                                o.normal(trans_b != 0 ? transposed(size.b) : size.b),
                                                size.c ? o.normal(*size.c) : Tensor(), 0.75, -1.5, trans_a, trans_b});
                       }});
    }
  }
  const auto plain = [](Operands& o) { return with_result(o, {o.normal({16, 32}), o.normal({32, 24})}); };
  const auto add = [&](const std::string& name, void (*change)(Operands&, ops::Gemm&)) {
    cases.push_back({name, [=](Operands& o) {
                       ops::Gemm gemm = plain(o);
                       change(o, gemm);
                       return gemm;
                     }});
  };
  add("C of NaNs, beta 0", [](Operands& o, ops::Gemm& gemm) {
    gemm.C = o.blank(gemm.Y.shape);
    gemm.beta = 0;
  });
  add("a bias", [](Operands& o, ops::Gemm& gemm) {
    gemm.C = o.normal({24});
    gemm.alpha = 0.5;
  });
  add("Y is C", [](Operands& o, ops::Gemm& gemm) { gemm.C = o.filled(gemm.Y); });
  add("Y by columns", [](Operands& o, ops::Gemm& gemm) { gemm.Y = o.blank({24, 16}).move_axis(0, 1); });
  add("a NaN in A", [](Operands& /*o*/, ops::Gemm& gemm) { set(gemm.A, 40, NAN); });
  add("no stride of 1", [](Operands& o, ops::Gemm& gemm) {
    for (Tensor* tensor : {&gemm.A, &gemm.B, &gemm.Y}) *tensor = o.normal(tensor->shape.appended(2)).select(2, 1);
  });
  return cases;
}

}  // namespace tenon::conformance
