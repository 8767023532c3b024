#include "models/blocks/residual.h"

#include "ops/add.h"
#include "ops/gemma_rms_norm.h"
#include "ops/index_select.h"

namespace tenon {

void AwaitedNorm::run(CallSink& sink) const {
  ops::call_norm(sink, ops::FusedAddRmsNorm{input, residual, weight, epsilon}, gemma_norm);
}

const Tensor& BlockInput::computed(CallSink& sink) {
  if (const auto norm = take_norm()) norm->run(sink);
  return values_;
}

void Residual::operator+=(const Tensor& output) {
  const bool is_workspace = output.placeholder == workspace_.placeholder && output.base == workspace_.base &&
                            output.offset_bytes == workspace_.offset_bytes;
  if (!is_workspace || awaits_addition_)
    throw Error("the residual takes one output for each norm, written over its input");
  awaits_addition_ = true;
}

BlockInput Residual::rms_normed(CallSink& sink, const Tensor& weight, double epsilon, NormWeight kind) {
  const bool gemma_norm = kind == NormWeight::kOnePlus;
  if (std::exchange(awaits_addition_, false)) {
    return BlockInput(AwaitedNorm{workspace_, sum_, weight, epsilon, gemma_norm});
  }
  ops::call_norm(sink, ops::RmsNorm{workspace_, sum(sink), weight, epsilon}, gemma_norm);
  return BlockInput(workspace_);
}

// The two terms change places, so that no call reads the workspace while it writes there.
void Residual::keep_rows(CallSink& sink, const Tensor& rows) {
  if (!rows) return;
  if (!awaits_addition_) throw Error("the residual drops rows only after a block's output");
  const Tensor output = sink.temporary(sum_.dtype, sum_.shape.with(0, rows.shape[0]));
  sink.call(ops::IndexSelect{workspace_, 0, rows, output});
  workspace_ = workspace_.narrow(0, 0, rows.shape[0]);
  sink.call(ops::IndexSelect{sum_, 0, rows, workspace_});
  sum_ = output;
}

const Tensor& Residual::sum(CallSink& sink) {
  if (std::exchange(awaits_addition_, false)) sink.call(ops::Add{sum_, workspace_, 1, sum_});
  return sum_;
}

Tensor RmsNorm::operator()(CallSink& sink, const Tensor& input, const Tensor& out) const {
  ops::call_norm(sink, ops::RmsNorm{out, input, *weight_, epsilon_}, kind_ == NormWeight::kOnePlus);
  return out;
}

}  // namespace tenon
