#pragma once

#include "ops/operator.h"

namespace tenon::ops {

struct SelectByAccepted {
  static constexpr std::string_view kContract = R"(
    Writes values that depend on how many drafts were right, so that the host need not know.
    The draft of row r is right if picks[r] == drafts[r] (int64 [R]). Entry i counts the right ones from row rows[i] up
    to the first wrong one, but at most K. If there are n, it sets out[places[i]] to options[i, n].
    rows [N], places [N], options [N, K + 1] and out [M] are int32. Any strides. Places are distinct, and an entry with
    a negative row writes nothing.
    Any other index out of range is an error on the CPU. A GPU passes over its entry.
  )";

  Tensor picks;
  Tensor drafts;
  Tensor rows;
  Tensor places;
  Tensor options;
  Tensor out;

  static constexpr std::string_view kName = "select_by_accepted";
  static constexpr auto fields() {
    using Op = SelectByAccepted;
    return std::tuple(field::input("picks", &Op::picks), field::input("drafts", &Op::drafts),
                      field::input("rows", &Op::rows), field::input("places", &Op::places),
                      field::input("options", &Op::options), field::in_out("out", &Op::out));
  }

  int64_t num_drafts() const { return options.shape[1] - 1; }

  void check() const {
    Operand("picks", picks).has_dtype(DType::kInt64).has_rank(1);
    Operand("drafts", drafts).has_dtype(DType::kInt64).has_shape(picks.shape);
    Operand("options", options).has_dtype(DType::kInt32).has_rank(2);
    require(num_drafts() >= 0, "options must have a column for no right draft, got shape {}", options.shape);
    Operand("rows", rows).has_dtype(DType::kInt32).has_shape({options.shape[0]});
    Operand("places", places).has_dtype(DType::kInt32).has_shape(rows.shape);
    Operand("out", out).has_dtype(DType::kInt32).has_rank(1);
  }

  void reference() const {
    for (int64_t i = 0; i < rows.numel(); ++i) {
      if (get_int(rows, i) < 0) continue;
      int64_t accepted = 0;
      for (; accepted < num_drafts(); ++accepted) {
        const int64_t row = checked_index(kName, get_int(rows, i) + accepted, picks.numel());
        if (get_int(picks, row) != get_int(drafts, row)) break;
      }
      set_int(out, checked_index(kName, get_int(places, i), out.numel()), get_int(options.row(i), accepted));
    }
  }

  static void tolerate(Accuracy& accuracy) { accuracy.roundings = 0; }

  void measure(Meter& meter) const {
    meter.reads(out, 0);
    meter.writes(out, rows.numel());
  }
};

}  // namespace tenon::ops
