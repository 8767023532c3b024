#pragma once

#include <variant>

#include "engine/explanation.h"
#include "engine/limits.h"
#include "engine/sampler.h"
#include "engine/step_inputs.h"
#include "models/open_model.h"
#include "plan/plan_cache.h"

namespace tenon {

/// Owns a model's device memory and plans, and runs what the scheduler picks.
class Runner {
 public:
  /// Checks everything that can be checked without reading the weights.
  Runner(const EngineOptions& options, const Warn& warn);

  /// Must come before `run`.
  void load(const EngineOptions& options, const Warn& warn);
  std::vector<ExplainedCall> explain();
  /// Must come before `run` too.
  void observe_calls(CallObserver& observer) { observer_ = &observer; }

  const Device& device() const { return *device_; }
  DType dtype() const { return dtype_; }
  const ModelConfig& config() const { return opened_.model->config(); }
  const Limits& limits() const { return limits_; }

  /// Runs the layers, adds to the sequences' prompt_logprobs, and appends the token of each chunk that samples.
  void run(const Schedule& schedule, std::vector<TokenOutput>& outputs);

 private:
  using PlanKey = std::variant<StepShape, HeadShape>;

  Tensor unplaced(DType dtype, const Dims& shape) const;
  Tensor unplaced_cache(int64_t num_blocks) const;
  void record(Recorder& recorder, const PlanKey& key) const;
  MemoryNeeds choose_layouts();
  void run_plan(const PlanKey& key);
  void score_prompt(const Chunk& chunk, int64_t first_row);
  void sample(const Schedule& schedule, int64_t rows, std::vector<TokenOutput>& outputs);

  Registry registry_;
  Device* device_;
  std::unique_ptr<Stream> stream_;
  Selector selector_;
  OpenModel opened_;
  DType dtype_;
  Limits limits_;
  bool captures_graphs_;
  StepInputs inputs_;
  Sampler sampler_;
  std::vector<Buffer> buffers_;
  Tensor hidden_;  ///< Carries the layers' result to the head, whose plans are separate.
  Tensor cos_sin_cache_;
  Tensor kv_cache_;
  Arena arena_;
  std::unique_ptr<Trace> trace_;
  CallObserver* observer_ = nullptr;
  PlanCache<PlanKey> plans_;
  WeightTable weights_;
  MemoryNeeds needs_;
};

}  // namespace tenon
