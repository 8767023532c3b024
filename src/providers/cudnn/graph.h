#pragma once

#include <array>

#include "ops/provider.h"

// Paged attention as a cuDNN graph. The frontend's header is heavy, so only graph.cpp includes it.
namespace tenon::cudnn {

/// Between sequences or blocks, heads and rows, in elements.
using Strides = std::array<int64_t, 3>;

/// All that a graph depends on.
struct Shape {
  DType dtype;
  bool is_packed;  ///< The sequences' queries lie end to end.
  int64_t batch;
  int64_t max_queries;
  int64_t num_heads;
  int64_t num_kv_heads;
  int64_t head_dim;
  int64_t num_blocks;
  int64_t page_size;
  int64_t pages;
  Strides q;
  Strides k;
  Strides v;
  Strides out;
  float scale;
  std::optional<int> window_left;
  std::optional<int> window_right;

  bool operator==(const Shape&) const = default;
};

enum Operand : uint8_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kQueryCounts,
  kKeyCounts,
  kQueryOffsets,
  kOutOffsets,
  kKeyPages,
  kValuePages
};

class AttentionGraph {
 public:
  using Addresses = std::array<void*, kValuePages + 1>;

  /// The layers of a model, and the plans of one shape, share a graph.
  static std::shared_ptr<AttentionGraph> of(const Shape& shape);

  virtual ~AttentionGraph() = default;
  virtual Refusal refusal() const = 0;
  /// Compiles the kernel, the first time. Returns the bytes of workspace that `run` needs.
  virtual int64_t compile() = 0;
  virtual void run(const Addresses& addresses, const Launch& launch) const = 0;
};

}  // namespace tenon::cudnn
