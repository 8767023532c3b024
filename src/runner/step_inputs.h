#pragma once

#include "models/batch.h"
#include "runner/pending_inputs.h"
#include "scheduler/limits.h"
#include "scheduler/schedule.h"

namespace tenon {

/// Rounds up to one of `steps` sizes between a power of two and the next, so that few plans serve all sizes.
int64_t bucket(int64_t size, int64_t steps);

/// The padded sizes of a step. Steps of one shape share a plan.
struct StepShape {
  int64_t tokens;
  int64_t decodes;
  int64_t prompts;
  int64_t max_seqlen_q;  ///< Of the prompts.
  int64_t pages;
  bool verifies = false;  ///< The prompts are decodes with drafts, as in Batch.
  bool has_adapters = false;
  bool drops_unread_tokens = false;  ///< The last layer ends with only the tokens that the head reads.

  bool is_decode() const { return prompts == 0 || verifies; }
  int64_t num_drafts() const { return verifies ? max_seqlen_q - 1 : 0; }
  auto operator<=>(const StepShape&) const = default;
};

/// What an MtpHead reads to make one draft of each chunk.
struct DraftPass {
  Batch batch;  ///< Lacks the caches.
  std::vector<PageAddresses> addresses;
  Tensor draw_positions;
  Tensor drafts;  ///< Their places among the step's tokens.
};

/// Turns a schedule into the device tensors that the model reads.
class StepInputs {
 public:
  /// What a batch's inputs depend on besides its schedule.
  struct Context {
    std::span<const CacheGroup> groups;     ///< Those that the cache was allocated with.
    std::span<const AdapterId> slots;       ///< The adapter in each slot.
    std::span<const int32_t> last_offsets;  ///< The input offsets of the batch before, if there is an MtpHead.
  };

  /// With `feeds_mtp`, an MtpHead takes in every step and makes any drafts. Only such drafts may be awaited.
  StepInputs(Device& device, const Limits& limits, bool feeds_mtp = false);

  /// No step exceeds it in any size.
  const StepShape& largest() const { return largest_; }
  StepShape shape_of(const Schedule& schedule) const;
  /// What that would be for a schedule of decodes, if `drafted` of them were given `num_drafts` each.
  StepShape shape_with_drafts(const Schedule& schedule, int64_t drafted, int64_t num_drafts) const;
  /// The padded number of chunks and drafts.
  int64_t head_rows(const StepShape& shape) const;

  /// Lacks the caches.
  Batch batch(const StepShape& shape) const { return carve(shape).batch; }
  /// Each token's adapter slot, or -1. None unless the step has adapters.
  Tensor token_slots(const StepShape& shape) const { return carve(shape).token_slots; }
  /// For each cache group.
  std::vector<PageAddresses> addresses(const StepShape& shape) const;
  /// Only for a model with recurrent states.
  StateAddresses state_addresses(const StepShape& shape) const { return carve(shape).states; }
  /// Element i + 1 is the state after the one that row i of the head reads. It is in the same place for every shape.
  Tensor input_offsets(int64_t rows) const { return carve_head(rows).input_offsets; }
  /// Likewise: the position of the token that each row picks.
  Tensor draw_positions(int64_t rows) const { return carve_head(rows).draw_positions; }
  /// Whether the step's drafts are made on the device, by an MtpHead.
  bool makes_drafts(const StepShape& shape) const { return feeds_mtp_ && shape.verifies; }
  DraftPass draft_pass(const StepShape& shape, int64_t index) const;
  /// For each chunk with drafts, the row of the last batch's hidden states that the first pass goes on from.
  Tensor hidden_rows(const StepShape& shape) const { return carve(shape).passes.hidden_rows; }

  /// Settles the inputs that depend on the drafts of the batch `before`, whose tokens are `picked`.
  void record_pending(CallSink& sink, const PendingShape& shape, const StepInputs& before, const Tensor& picked) const;
  /// Takes the decodes' tokens from `picked`, where the batch before left them.
  void record_decoded_tokens(CallSink& sink, const StepShape& shape, const Tensor& picked) const;
  /// Keeps the drafts that the device has made, for `download_drafts` and for the next batch.
  void record_drafts(CallSink& sink, const StepShape& shape) const;
  /// The token after each of the step's, which is known or is in `picked`, this step's own picks.
  Tensor record_next_tokens(CallSink& sink, const StepShape& shape, const Tensor& picked) const;

  /// Gives the shape of the pending inputs, if there are any.
  std::optional<PendingShape> upload(const Schedule& schedule, const StepShape& shape, const Context& context,
                                     Stream& stream);
  PlanInput uploaded(const StepShape& shape) const { return {&exchange_, bytes_of(shape)}; }
  PlanInput uploaded(const PendingShape& shape) const { return {&pending_.exchange(), PendingInputs::bytes_of(shape)}; }
  /// After `upload`: where in the batch a chunk starts.
  int64_t first_token(int64_t chunk) const { return segments_[chunk].first_token; }
  /// After `upload`: the input offsets.
  std::span<const int32_t> offsets_on_host(const StepShape& shape) const {
    return std::span(exchange_.on_host<int32_t>(), head_rows(shape) + 1);
  }
  void download_drafts(const StepShape& shape, Stream& stream) const;
  /// The draft that follows a row of the head. One that the device has made must have been downloaded.
  TokenId draft_after(int64_t row) const { return static_cast<TokenId>(drafts_.on_host<int64_t>()[row]); }

 private:
  struct HeadTensors {
    Tensor input_offsets;
    Tensor draw_positions;
    int64_t bytes = 0;
  };

  /// All but the first hold a value for each chunk with drafts, pass after pass.
  struct PassTensors {
    Tensor hidden_rows;
    Tensor positions;
    Tensor seqlens_k;
    Tensor draw_positions;
  };

  struct Tensors {
    HeadTensors head;
    Tensor source_rows;  ///< int32 [S], or [S + P] if the device makes drafts. In the last batch's picks.
    Batch batch;
    StateAddresses states;
    Tensor token_slots;
    Tensor next_tokens;  ///< int64 [T + head rows]. The picks are copied behind those that the host knows.
    Tensor next_places;  ///< int32 [T], in that.
    PassTensors passes;
    int64_t bytes = 0;  ///< The groups' tensors follow.
  };

  struct GroupTensors {
    PageAddresses step;
    Tensor pass_slots;
  };

  /// A chunk's positions with those of its drafts, and its place in the batch.
  struct Segment {
    const Chunk* chunk;
    int64_t begin;
    int64_t end;
    int64_t first_token;
    int64_t row;  ///< Among the sequences.
  };

  // step_inputs.cpp: shapes, and where each tensor lies.
  int64_t padded_sequences(int64_t count) const;
  int64_t padded_pages(int64_t num_keys) const;
  int64_t padded_drafts(const StepShape& shape) const;
  HeadTensors carve_head(int64_t rows) const;
  Tensors carve(const StepShape& shape) const;
  GroupTensors carve_group(const StepShape& shape, int64_t& bytes) const;
  int64_t bytes_of(const StepShape& shape) const;
  Tensor drafts(int64_t rows) const { return drafts_.column<int64_t>(DType::kInt64, 0, rows); }

  // step_values.cpp: what they hold.
  template <class T>
  void put(const Chunk& chunk, T& input, const auto& value_after);
  template <class T>
  void put_position(const Chunk& chunk, T& input, int64_t position);
  void put_slot(const Chunk& chunk, int64_t& input, const PageTable& table, int64_t position);
  void write_tokens(const StepShape& shape, const Tensors& tensors);
  void write_adapters(const Tensor& token_slots, std::span<const AdapterId> slots) const;
  void write_head_rows(const StepShape& shape, const Tensors& tensors);
  void write_passes(const StepShape& shape, const PassTensors& tensors, std::span<const int32_t> last_offsets);
  void write_addresses(const StepShape& shape, std::span<const CacheGroup> groups, int64_t& bytes);
  void write_states(const StepShape& shape, const StateAddresses& addresses);

  Limits limits_;
  bool feeds_mtp_;
  int64_t token_multiple_;  ///< Of a step with prompts.
  StepShape largest_;
  int64_t most_bytes_ = 0;
  Exchange exchange_;
  PendingInputs pending_;
  /// For each row of the head. It is never uploaded, so the next batch may read it while the host writes a third.
  Exchange drafts_;
  std::vector<Segment> segments_;  ///< Of the last upload.
};

}  // namespace tenon
