#include "verify/observed_run.h"

#include "engine/stepper.h"
#include "sampling/request_checks.h"

namespace tenon::verify {

Answer run_observed(EngineOptions options, const Request& request, SequenceObserver& observer) {
  const int64_t length = std::ssize(request.prompt);
  require(request.max_tokens >= 1 && request.max_tokens <= kMostTokens - length,
          "verify takes at most {} tokens in all, but the prompt has {} and max_tokens is {}", kMostTokens, length,
          request.max_tokens);
  options.max_model_len = length + request.max_tokens;
  options.max_num_seqs = 1;
  options.max_num_batched_tokens = length - length / 3 + 1;
  options.enable_prefix_caching = false;
  options.speculative_config = {.num_speculative_tokens = 0};
  Worker worker(options, options.on_warning, /*looks_ahead=*/false);
  SamplingParams params{.max_tokens = request.max_tokens, .ignore_eos = true};
  if (request.scores_prompt) params.prompt_logprobs = 0;
  check_request(request.prompt, params, worker.model().traits().vocab_size, worker.limits().max_model_len);
  if (observer.reads_logits()) worker.model().drop_int8_head();
  worker.load(options, options.on_warning);
  worker.plans().observe_calls(observer);

  Answer answer{{}, std::string(worker.backend().device->name()), std::string(name_of(worker.model().dtype()))};
  Stepper stepper(worker, options);
  stepper.add({{request.prompt, params}});
  const auto note_step = [&](const Schedule& schedule) {
    const Chunk& chunk = schedule.chunks.at(0);
    observer.step = {observer.step.index + 1, schedule.num_decodes > 0, chunk.sequence->num_computed, chunk.num_tokens};
  };
  while (std::ssize(answer.token_ids) < request.max_tokens && !observer.has_seen_enough()) {
    for (const TokenOutput& output : stepper.step(note_step)) {
      if (output.finish_reason == FinishReason::kError) return answer;
      answer.token_ids.push_back(output.token_id);
    }
  }
  return answer;
}

}  // namespace tenon::verify
