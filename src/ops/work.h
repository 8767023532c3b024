#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/tensor.h"

namespace tenon {

class Call;

/// The least that any kernel must do for a call.
struct Work {
  double bytes = 0;  ///< Read and written.
  double flops = 0;  ///< Of matrix products, at two for a multiply-add. The rest is bound by memory.
};

/// What a call's tensors hold that changes its work, and that its shapes do not tell.
struct Contents {
  struct Sequence {
    int64_t queries;
    int64_t keys;  ///< The whole context, with the queries' own. The call's window is applied to it.
  };

  /// For flash_attn_varlen_func. If empty, the rows are shared equally, and each sequence has max_seqlen_k keys.
  std::vector<Sequence> prompts;
  /// For flash_attn_with_kvcache, the keys of each sequence. If empty, every sequence fills its cache.
  std::vector<int64_t> decodes;
  /// How many experts any token chooses. By default, as many as uniform choices would reach.
  std::optional<int64_t> distinct_experts;
};

/// Reads no memory, so the tensors may be placeholders. A fused call moves each of its own tensors once, and no
/// temporary, unless its own measure() says what it reads. A packed weight counts for what a product reads of it.
Work least_work(const Call& call, const Contents& contents = {});

/// What an operator's measure() reports to. Of a field that it does not mention, every element is read or written, or
/// both, as its role says. Of one that it does, only what it says.
class Meter {
 public:
  explicit Meter(const Contents& contents) : contents_(&contents) {}

  const Contents& contents() const { return *contents_; }
  void reads(const Tensor& field, double elements) { traffic_[&field].read += elements; }
  void writes(const Tensor& field, double elements) { traffic_[&field].written += elements; }
  void multiply_adds(double count) { flops_ += 2 * count; }

 private:
  friend Work least_work(const Call& call, const Contents& contents);

  struct Traffic {
    double read = 0;
    double written = 0;
  };

  const Contents* contents_;
  std::map<const Tensor*, Traffic> traffic_;
  double flops_ = 0;
};

}  // namespace tenon
