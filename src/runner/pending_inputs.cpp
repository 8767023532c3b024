#include "runner/pending_inputs.h"

#include <bit>

namespace tenon {
namespace {

// An entry is a row of a table, with these columns.
constexpr int64_t kRowColumn = 0;
constexpr int64_t kPlaceColumn = 1;
constexpr int64_t kFirstOptionColumn = 2;
constexpr int64_t kLeastEntries = 64;

int64_t num_columns(int64_t num_drafts) { return kFirstOptionColumn + 1 + num_drafts; }

int64_t padded_entries(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(count, kLeastEntries))));
}

}  // namespace

PendingInputs::PendingInputs(Device& device, int64_t max_entries, int64_t max_drafts)
    : exchange_(device, bytes_of({padded_entries(max_entries), max_drafts})) {}

int64_t PendingInputs::bytes_of(const PendingShape& shape) {
  return shape.entries * num_columns(shape.num_drafts) * int64_t{sizeof(int32_t)};
}

std::span<int32_t> PendingInputs::add(int64_t row, int64_t num_drafts, int64_t place) {
  num_drafts_ = num_drafts;
  int32_t* const entry = exchange_.on_host<int32_t>() + num_entries_++ * num_columns(num_drafts);
  entry[kRowColumn] = static_cast<int32_t>(row);
  entry[kPlaceColumn] = static_cast<int32_t>(place);
  return {entry + kFirstOptionColumn, entry + num_columns(num_drafts)};
}

std::optional<PendingShape> PendingInputs::upload(Stream& stream) {
  if (num_entries_ == 0) return {};
  const PendingShape shape{padded_entries(num_entries_), num_drafts_};
  while (num_entries_ < shape.entries) add(/*row=*/-1, num_drafts_, /*place=*/0);
  exchange_.upload(stream, bytes_of(shape));
  return shape;
}

ops::SelectByAccepted PendingInputs::select(const PendingShape& shape, const Tensor& picks, const Tensor& drafts,
                                            const Tensor& inputs) const {
  int64_t bytes = 0;
  const Tensor table = exchange_.carve(bytes, DType::kInt32, {shape.entries, num_columns(shape.num_drafts)});
  return {.picks = picks,
          .drafts = drafts,
          .rows = table.select(1, kRowColumn),
          .places = table.select(1, kPlaceColumn),
          .options = table.narrow(1, kFirstOptionColumn, 1 + shape.num_drafts),
          .out = inputs};
}

}  // namespace tenon
