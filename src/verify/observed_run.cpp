#include "verify/observed_run.h"

#include "engine/request_checks.h"
#include "engine/runner.h"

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
  Runner runner(options, options.on_warning, /*looks_ahead=*/false);
  SamplingParams params{.max_tokens = request.max_tokens, .temperature = 0, .seed = 0};
  if (request.scores_prompt) params.prompt_logprobs = 0;
  check_request(request.prompt, params, runner.config().vocab_size, runner.limits().max_model_len);
  runner.load(options, options.on_warning);
  runner.observe_calls(observer);

  Answer answer{{}, std::string(runner.device().name()), std::string(name_of(runner.dtype()))};
  Scheduler scheduler(runner.limits());
  scheduler.add(
      {.params = params, .tokens = request.prompt, .prompt_length = length, .max_length = *options.max_model_len});
  while (std::ssize(answer.token_ids) < request.max_tokens && !observer.has_seen_enough()) {
    const Schedule& schedule = scheduler.schedule();
    const Chunk& chunk = schedule.chunks.at(0);
    Sequence& sequence = *chunk.sequence;
    observer.step = {observer.step.index + 1, schedule.num_decodes > 0, sequence.num_computed, chunk.num_tokens};
    std::vector<TokenOutput> outputs;
    runner.start(schedule);
    runner.finish(schedule);
    scheduler.advance();
    runner.collect(outputs);
    for (const TokenOutput& output : outputs) {
      sequence.tokens.back() = output.token_id;
      sequence.awaits_token = false;
      answer.token_ids.push_back(output.token_id);
    }
  }
  return answer;
}

}  // namespace tenon::verify
