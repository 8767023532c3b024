#pragma once

#include "core/async_stream.h"
#include "models/mtp_head.h"
#include "plan/plan_cache.h"
#include "runner/kv_cache.h"
#include "runner/loaded_model.h"
#include "runner/state_pool.h"
#include "runner/step_inputs.h"
#include "sampling/sampler.h"

namespace tenon {

/// A prompt is scored this many rows at a time, which bounds the memory of its logits.
constexpr int64_t kScoredRows = 128;

/// The inputs and results of one batch. With two sets, the host fills and reads one while the device works on the
/// other.
struct StepBuffers {
  StepInputs inputs;
  Sampler sampler;
  std::unique_ptr<Fence> done;  ///< Null if the stream does its work at once.
};

/// What an MtpHead needs besides, to make one batch's drafts.
struct DraftBuffers {
  Sampler sampler;
  std::unique_ptr<TimeMark> begun;
  std::unique_ptr<TimeMark> ended;
  std::unique_ptr<Fence> done;  ///< As for StepBuffers.
};

/// Names a plan of the layers, of the head, or of both.
struct PlanKey {
  std::optional<StepShape> layers;
  std::optional<HeadShape> head;
  size_t buffers = 0;
  std::optional<StepShape> remembered;  ///< The step that an MtpHead takes in, once its tokens have been picked.
  bool drafts = false;  ///< The layers and the head are an MtpHead's, once for each of the step's drafts.
  std::optional<PendingShape> pending;  ///< Instead of all that: settles the step's pending inputs.

  auto operator<=>(const PlanKey&) const = default;
};

/// Records a model's steps, and keeps the plans of those that ran last.
class StepPlans {
 public:
  StepPlans(Backend& backend, const LoadedModel& model, const KvCache& cache, const StatePool& states,
            const Limits& limits, Rank rank, bool double_buffers);

  bool has_mtp() const { return mtp_ != nullptr; }
  /// A step that had to build a plan says little about the time of the next.
  int64_t num_built() const { return num_built_; }
  /// About how long a step of decodes would wait for its plan. 0 if it has one.
  double seconds_to_build(const StepShape& shape) const;
  size_t num_buffers() const { return buffers_.size(); }
  StepBuffers& buffers(size_t index) { return buffers_[index]; }
  /// Only with an MtpHead.
  DraftBuffers& draft_buffers(size_t index) { return draft_buffers_[index]; }
  const StepInputs& inputs() const { return buffers_[0].inputs; }

  /// Whether a step that scores no prompt should drop the tokens that the head does not read.
  bool should_drop_unread_tokens(const StepShape& shape) const;

  /// Needs no memory behind any tensor.
  void record(Recorder& recorder, const PlanKey& key) const;
  /// The smallest and the largest steps, whose providers and temporaries stand for those of all.
  void record_extremes(Recorder& recorder) const;
  int64_t hidden_bytes() const { return hidden_.bytes(); }

  /// Must come before any run. `trace` may be empty.
  void configure(bool captures_graphs, const std::filesystem::path& trace);
  /// So must this, and again after `release`.
  void allocate() { hidden_memory_ = backend_->place(hidden_); }
  /// Drops every plan, and the memory that plans work in. The device must be idle.
  void release();
  /// Before any run, if at all.
  void observe_calls(CallObserver& observer) { observer_ = &observer; }
  /// Queues the plan's calls.
  void run(const PlanKey& key);

 private:
  Batch batch_of(const StepInputs& inputs, const StepShape& shape) const;
  void record_layers(CallSink& sink, const StepShape& shape, size_t buffers) const;
  void record_drafting(CallSink& sink, const StepShape& shape, const HeadShape& head, size_t buffers) const;
  Tensor leaders_picks(CallSink& sink, const Sampler& sampler) const;
  const StepBuffers& before(size_t buffers) const { return buffers_[(buffers + 1) % num_buffers()]; }
  Plan build(const PlanKey& key);

  Backend* backend_;
  const LoadedModel* model_;
  const MtpHead* mtp_;
  const KvCache* cache_;
  const StatePool* states_;
  int num_ranks_;
  int64_t max_picks_;
  int64_t max_draft_tokens_;
  bool takes_adapters_;
  std::vector<StepBuffers> buffers_;
  std::vector<DraftBuffers> draft_buffers_;
  Tensor hidden_;  ///< Carries the layers' result to the head, whose plans may be separate.
  Buffer hidden_memory_;
  Arena arena_;
  bool captures_graphs_ = false;
  std::unique_ptr<Trace> trace_;
  CallObserver* observer_ = nullptr;
  PlanCache<PlanKey> plans_;
  int64_t num_built_ = 0;
  double last_build_seconds_ = 0;  ///< Of the model's layers, in a step of decodes.
};

}  // namespace tenon
