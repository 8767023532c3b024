#include "runner/explanation.h"

#include "runner/worker.h"

namespace tenon {

std::vector<ExplainedCall> explain(const EngineOptions& options) {
  using enum HeadShape::Task;
  EngineOptions without_weights = options;
  without_weights.load_format = "dummy";
  const ImaginedTeam team(options.tensor_parallel_size);
  Worker worker(without_weights, warning_handler(options.on_warning));
  const int64_t tokens = worker.limits().max_num_batched_tokens;
  const int64_t pages = worker.plans().inputs().largest().pages;
  StepShape prompt{.tokens = tokens, .prompts = 1, .max_seqlen_q = tokens, .pages = pages};
  prompt.drops_unread_tokens = worker.plans().should_drop_unread_tokens(prompt);
  const PlanKey prefill{prompt, HeadShape{.task = kPickAfterLast, .rows = 1}};
  const PlanKey decode{StepShape{.tokens = 1, .decodes = 1, .pages = pages},
                       HeadShape{.task = kPickAfterEach, .rows = 1}};

  std::vector<ExplainedCall> calls;
  for (const auto& [phase, key] : {std::pair("prefill", prefill), {"decode", decode}}) {
    Recorder recorder(*worker.backend().device, worker.backend().selector);
    worker.plans().record(recorder, key);
    for (const auto& [call, provider, layer, reason, may_run_beside_previous] : recorder.steps()) {
      calls.push_back(
          {phase, layer, std::string(call.name()), {}, provider->name, provider->slot, provider->kernel, reason});
      for (const Call& part : call.parts()) calls.back().parts.emplace_back(part.name());
    }
  }
  return calls;
}

}  // namespace tenon
