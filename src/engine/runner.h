#pragma once

#include "core/async_stream.h"
#include "engine/explanation.h"
#include "engine/limits.h"
#include "engine/sampler.h"
#include "engine/step_inputs.h"
#include "engine/team.h"
#include "models/open_model.h"
#include "plan/plan_cache.h"

namespace tenon {

/// Owns a model's device memory and plans, and runs what the scheduler picks. A batch is queued by `start` and
/// `finish`. `collect` must read its tokens before the next one starts, or when looking ahead, before that one
/// finishes. An empty batch is passed over.
class Runner {
 public:
  /// Checks everything that can be checked without reading the weights. By default it looks ahead on a device that runs
  /// behind the host, unless a trace makes every plan wait.
  Runner(const EngineOptions& options, const Warn& warn, std::optional<bool> looks_ahead = {});

  /// Must come before any batch. Tensor parallelism needs the team, which must have been joined before this was made.
  void load(const EngineOptions& options, const Warn& warn, Team* team = nullptr);
  std::vector<ExplainedCall> explain();
  /// Must come before any batch too.
  void observe_calls(CallObserver& observer) { observer_ = &observer; }

  const Device& device() const { return *device_; }
  DType dtype() const { return dtype_; }
  const ModelConfig& config() const { return opened_.model->config(); }
  const Limits& limits() const { return limits_; }
  /// Whether a batch may start before the last one's tokens have been collected.
  bool looks_ahead() const { return lanes_.size() > 1; }

  /// Queues all that needs no awaited token on the host.
  void start(const Schedule& schedule);
  /// Waits for the last finished batch, and appends the token of each of its chunks that samples.
  void collect(std::vector<TokenOutput>& outputs);
  /// Queues the rest, and adds to the sequences' prompt_logprobs.
  void finish(const Schedule& schedule);
  /// After a failure: forgets what has been queued.
  void abandon();

  /// On any rank but the first: repeats the leader's plans until it leaves.
  void follow();

 private:
  /// The inputs and results of one batch. With two, the host fills and reads one while the device works on the other.
  struct Lane {
    StepInputs inputs;
    Sampler sampler;
    std::unique_ptr<Fence> done;  ///< Null if the stream does its work at once.
  };

  /// The layers, the head, or both in one plan.
  struct PlanKey {
    std::optional<StepShape> layers;
    std::optional<HeadShape> head;
    size_t lane = 0;

    auto operator<=>(const PlanKey&) const = default;
  };

  struct Pick {
    RequestId request_id;
    int64_t row;
    std::optional<int64_t> num_logprobs;
  };

  std::vector<Lane> make_lanes(bool looks_ahead) const;
  Tensor unplaced(DType dtype, const Dims& shape) const;
  Tensor unplaced_cache(int64_t num_blocks) const;
  void record(Recorder& recorder, const PlanKey& key) const;
  MemoryNeeds choose_layouts();
  void join_team(const Warn& warn);
  std::optional<PlanInput> input_of(const PlanKey& key) const;
  void run_plan(const PlanKey& key);
  void run_on_all_ranks(const std::optional<StepShape>& layers, const std::optional<HeadShape>& head);
  void touch_new_blocks(const Schedule& schedule);
  void score_prompt(const Chunk& chunk, int64_t first_row);

  Rank rank_;
  Team* team_ = nullptr;
  Registry registry_;
  Device* device_;
  std::unique_ptr<Stream> stream_;
  /// Copies go beside the kernels, where they hold nothing up. The host waits for each before it queues what reads it.
  std::unique_ptr<Stream> copies_;
  Selector selector_;
  OpenModel opened_;
  DType dtype_;
  Limits limits_;
  bool captures_graphs_;
  std::vector<Lane> lanes_;
  size_t lane_ = 0;  ///< Of the batch that started last.
  PlanKey started_;
  std::optional<PlanKey> finished_;  ///< Until it is collected.
  std::vector<Pick> picks_;
  std::vector<Buffer> buffers_;
  Tensor hidden_;  ///< Carries the layers' result to the head, whose plans are separate.
  Tensor cos_sin_cache_;
  Tensor vocabulary_rows_;
  Tensor kv_cache_;
  int64_t num_touched_blocks_ = 0;
  Arena arena_;
  std::unique_ptr<Trace> trace_;
  CallObserver* observer_ = nullptr;
  PlanCache<PlanKey> plans_;
  WeightTable weights_;
  MemoryNeeds needs_;
};

}  // namespace tenon
