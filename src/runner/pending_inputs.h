#pragma once

#include <optional>
#include <span>

#include "ops/select_by_accepted.h"
#include "plan/exchange.h"

namespace tenon {

struct PendingShape {
  int64_t entries;     ///< Padded.
  int64_t num_drafts;  ///< Of each sequence, in the batch before.

  auto operator<=>(const PendingShape&) const = default;
};

/// The inputs of a batch that depend on how many drafts of the batch before are right, such as positions and cache
/// slots. The host lists each one's value for every count, and the device selects.
class PendingInputs {
 public:
  PendingInputs(Device& device, int64_t max_entries, int64_t max_drafts);

  void clear() { num_entries_ = 0; }
  /// `row` is the sequence's first in the head of the batch before. All entries have the same `num_drafts`. The caller
  /// fills the result with the value of `place` for each count.
  std::span<int32_t> add(int64_t row, int64_t num_drafts, int64_t place);
  /// Nothing if there are no entries.
  std::optional<PendingShape> upload(Stream& stream);

  ops::SelectByAccepted select(const PendingShape& shape, const Tensor& picks, const Tensor& drafts,
                               const Tensor& inputs) const;
  const Exchange& exchange() const { return exchange_; }
  static int64_t bytes_of(const PendingShape& shape);

 private:
  Exchange exchange_;
  int64_t num_entries_ = 0;
  int64_t num_drafts_ = 0;
};

}  // namespace tenon
