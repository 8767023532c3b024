#pragma once

#include <span>

#include "models/unused_modules.h"
#include "models/weights.h"
#include "ops/call.h"
#include "ops/copy.h"

namespace tenon {

/// New values for a tensor of the checkpoint: the whole of it, on the host or a GPU, in any float dtype and strides.
struct NamedTensor {
  std::string name;
  Tensor values;
};

/// Whether a part holds the checkpoint's floats as they are, and so can be given new ones.
bool is_updatable(const Weight& weight, const Weight::Part& part);

/// A model with no head of its own has tied it to the embeddings.
bool has_tied_head(const WeightTable& table);

/// Rows for a packed weight that stay on its device. Once `copy` has run, its output is to be packed.
struct StagedWrite {
  ops::Copy copy;
  const Tensor* weight;
  int64_t first_row;
};

/// A list of new values that has been checked against a table of weights. Both must outlive it.
class WeightUpdate {
 public:
  /// Throws InvalidInput, and changes nothing, if any name, shape or dtype does not fit.
  WeightUpdate(const WeightTable& table, const UnusedModules& unused, std::span<const NamedTensor> tensors);

  /// The parts of the table that it replaces.
  std::vector<const Weight::Part*> parts() const;
  bool writes_to(const Tensor* weight) const;

  // Each part is written by one of these three, at the addresses that it has.
  /// The copies into row-major weights from tensors on their own device.
  void record_copies(CallSink& sink) const;
  /// Those into packed weights on a GPU. All go by way of `staging`, which it allocates.
  std::vector<StagedWrite> staged_writes(Buffer& staging) const;
  /// Converts and packs the others on the host, and waits for the stream.
  void write_through_host(Stream& stream) const;

 private:
  struct Write {
    const Weight* weight;
    const Weight::Part* part;
    int64_t first_row;
    Tensor values;  ///< This rank's share, without its padding.

    bool is_direct() const { return weight->tensor->packing == nullptr && values.device == weight->tensor->device; }
    bool is_staged() const;
  };

  std::vector<Write> writes_;
};

}  // namespace tenon
