#pragma once

#include <utility>

#include "models/config.h"
#include "models/scope.h"

// The residual stream and its norms. An addition waits for the next norm, and that norm for the next projection, so
// that one kernel can do all three.
namespace tenon {

/// What a norm multiplies by.
enum class NormWeight : uint8_t {
  kPlain,
  kOnePlus,  ///< 1 + weight, in float32.
};

/// The arguments of a fused_add_rms_norm, or of Gemma's form of it, that has not been called yet.
struct AwaitedNorm {
  Tensor input;
  Tensor residual;
  Tensor weight;
  double epsilon = 0;
  bool gemma_norm = false;

  void run(CallSink& sink) const;
};

/// The input of a block, [T, hidden_size], which may still await its norm. The block writes its output over it.
class BlockInput {
 public:
  explicit BlockInput(const Tensor& values) : values_(values) {}
  explicit BlockInput(const AwaitedNorm& norm) : values_(norm.input), awaited_(norm) {}
  BlockInput(const BlockInput&) = delete;  // The norm would run twice.
  BlockInput& operator=(const BlockInput&) = delete;

  /// Where the values are, or will be once the norm has run.
  const Tensor& buffer() const { return values_; }
  const std::optional<AwaitedNorm>& awaited_norm() const { return awaited_; }

  /// Runs the norm, if it is still awaited.
  const Tensor& computed(CallSink& sink);
  /// Hands the norm, if it is still awaited, to a caller that will run it.
  std::optional<AwaitedNorm> take_norm() { return std::exchange(awaited_, {}); }

 private:
  Tensor values_;
  std::optional<AwaitedNorm> awaited_;
};

/// The sum of the embeddings and of every block's output so far.
class Residual {
 public:
  /// Each block's input and output is written to `workspace`, which has the shape of `embeddings`.
  Residual(const Tensor& embeddings, const Tensor& workspace) : sum_(embeddings), workspace_(workspace) {}

  /// `output` must be the workspace. The addition waits for `rms_normed` or `sum`, and only one may wait.
  void operator+=(const Tensor& output);
  /// The result is in the workspace. It takes over the addition that waits, so use it before the next `sum`.
  BlockInput rms_normed(CallSink& sink, const Tensor& weight, double epsilon, NormWeight kind = NormWeight::kPlain);

  /// Goes on with only these rows, in the first rows of the workspace. An addition must be waiting. None keeps all.
  void keep_rows(CallSink& sink, const Tensor& rows);

  /// Makes the addition that waits, in a call of its own. The caller may change the sum in place.
  const Tensor& sum(CallSink& sink);
  /// Where a norm of another kind writes its result, after `sum`.
  const Tensor& workspace() const { return workspace_; }

 private:
  Tensor sum_;
  Tensor workspace_;
  bool awaits_addition_ = false;
};

class RmsNorm {
 public:
  RmsNorm(const Scope& scope, int64_t size, double epsilon, NormWeight kind = NormWeight::kPlain)
      : weight_(scope.weight("weight", {size})), epsilon_(epsilon), kind_(kind) {}
  /// A norm of the residual stream. Reads hidden_size and rms_norm_eps (default: 1e-6).
  RmsNorm(const Scope& scope, const Settings& settings, NormWeight kind = NormWeight::kPlain)
      : RmsNorm(scope, settings.size("hidden_size"), read_rms_norm_eps(settings), kind) {}

  /// The result is in the workspace of `x`.
  BlockInput operator()(CallSink& sink, Residual& x) const { return x.rms_normed(sink, *weight_, epsilon_, kind_); }
  /// Writes `out`, which may be `input`, and returns it.
  Tensor operator()(CallSink& sink, const Tensor& input, const Tensor& out) const;
  Tensor in_place(CallSink& sink, const Tensor& values) const { return (*this)(sink, values, values); }

  /// For a fused call.
  const Tensor& weight() const { return *weight_; }
  double epsilon() const { return epsilon_; }

 private:
  const Tensor* weight_;
  double epsilon_;
  NormWeight kind_;
};

}  // namespace tenon
