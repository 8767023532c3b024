#pragma once

#include "runner/followers.h"

namespace tenon {

/// Queues what the scheduler picks on a loaded worker. A batch is queued by `start` and `finish`. `collect` must read
/// its tokens before the next one starts, or when looking ahead, before that one finishes. An empty batch is passed
/// over.
class Runner {
 public:
  /// With a team, its other ranks repeat every plan.
  explicit Runner(Worker& worker, Team* team = nullptr);

  /// Whether a batch may start before the last one's tokens have been collected.
  bool looks_ahead() const { return worker_->plans().num_buffers() > 1; }

  /// Whether a batch has yet to be collected.
  bool holds_batch() const { return finished_.has_value(); }
  int64_t num_plans_built() const { return worker_->plans().num_built(); }

  /// About how long a schedule of decodes would wait for its plan, if `drafted` of them were given `num_drafts` each.
  double seconds_to_plan(const Schedule& schedule, int64_t drafted, int64_t num_drafts) const {
    return worker_->plans().seconds_to_build(
        worker_->plans().inputs().shape_with_drafts(schedule, drafted, num_drafts));
  }
  /// What the device spent on making the drafts of the batch that was last collected.
  double drafting_seconds() const { return drafting_seconds_; }

  /// Queues all that needs no awaited token on the host. If the model has an MtpHead, that makes the drafts. Otherwise
  /// they must have been written, and every token of their batch be known.
  void start(const Schedule& schedule);
  /// Waits for the last finished batch, and appends the picks of its chunks.
  void collect(std::vector<Pick>& picks);
  /// Queues the rest, and appends the scores of the prompts that want them.
  void finish(const Schedule& schedule, std::vector<Scores>& scores);
  /// After a failure: forgets what has been queued.
  void abandon();

 private:
  struct SampledChunk {
    RequestId request_id;
    int64_t first_row;
    int64_t num_drafts;
    std::optional<int64_t> num_logprobs;
    std::string grammar_error;
  };

  void make_drafts(const Schedule& schedule);
  void await_drafts(const Schedule& schedule);
  void place_adapters(const Schedule& schedule);
  HeadShape upload_settings(const Schedule& schedule);
  void collect_chunk(const SampledChunk& chunk, const PlanKey& batch, std::vector<Pick>& picks) const;
  void run(const PlanKey& key);
  Scores score(const Chunk& chunk, int64_t first_row);

  Worker* worker_;
  Followers followers_;
  std::vector<AdapterId> slots_;     ///< The adapter in each slot of the device.
  std::vector<int64_t> slots_used_;  ///< The batch that last used each.
  int64_t num_batches_ = 0;
  PlanKey started_;
  std::optional<PlanKey> finished_;  ///< Until it is collected.
  std::vector<SampledChunk> sampled_;
  std::vector<int32_t> last_offsets_;  ///< The input offsets of the last batch, if the model has an MtpHead.
  double drafting_seconds_ = 0;
  HeadRows head_rows_;  ///< Scratch, kept for its capacity.
};

}  // namespace tenon
