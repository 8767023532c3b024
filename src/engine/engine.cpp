#include "tenon/engine.h"

#include <cstdio>

#include "engine/runner.h"

namespace tenon {
namespace {

Warn warning_handler(const EngineOptions& options) {
  if (options.on_warning) return options.on_warning;
  return [](const std::string& message) { std::fputs(text("tenon: warning: {}\n", message).c_str(), stderr); };
}

Runner& loaded(Runner& runner, const EngineOptions& options) {
  runner.load(options, warning_handler(options));
  return runner;
}

template <class Tokens>
bool contains(const Tokens& tokens, TokenId token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

}  // namespace

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : runner(options, warning_handler(options)), scheduler(loaded(runner, options).limits()) {}

  RequestId add(std::vector<TokenId> prompt, SamplingParams params) {
    check(prompt, params);
    const int64_t length = std::ssize(prompt);
    const int64_t room = runner.limits().max_model_len - length;
    const int64_t max_length = length + std::min(params.max_tokens.value_or(room), room);
    scheduler.add({.id = next_id_,
                   .params = std::move(params),
                   .tokens = std::move(prompt),
                   .prompt_length = length,
                   .max_length = max_length});
    return next_id_++;
  }

  std::span<const TokenOutput> step() {
    outputs_.clear();
    if (scheduler.is_idle()) return {};
    const Schedule& schedule = scheduler.schedule();
    runner.run(schedule, outputs_);

    auto output = outputs_.begin();
    for (const Chunk& chunk : schedule.chunks) {
      const bool sampled = chunk.samples();
      chunk.sequence->num_computed = chunk.end();
      if (sampled) append(*chunk.sequence, *output++);
    }
    return outputs_;
  }

  Runner runner;
  Scheduler scheduler;

 private:
  void check(const std::vector<TokenId>& prompt, const SamplingParams& params) const {
    const int64_t vocab_size = runner.config().vocab_size;
    require(!prompt.empty(), "the prompt is empty");
    require(std::ssize(prompt) < runner.limits().max_model_len,
            "the prompt has {} tokens, but max_model_len is {} and must leave room for the answer", prompt.size(),
            runner.limits().max_model_len);
    for (const auto& [name, tokens] : {std::pair("the prompt", &prompt), {"stop_token_ids", &params.stop_token_ids}}) {
      for (const TokenId token : *tokens) {
        require(token >= 0 && token < vocab_size, "{} holds token id {}, outside the vocabulary of {}", name, token,
                vocab_size);
      }
    }
    require(params.max_tokens.value_or(1) >= 1, "max_tokens must be at least 1, got {}", params.max_tokens.value_or(1));
    const int64_t most = std::min(kMaxLogprobs, vocab_size);
    for (const auto& [name, count] :
         {std::pair("logprobs", params.logprobs), {"prompt_logprobs", params.prompt_logprobs}}) {
      require(count.value_or(0) >= 0 && count.value_or(0) <= most, "{} must be 0 to {}, got {}", name, most,
              count.value_or(0));
    }
  }

  void append(Sequence& sequence, TokenOutput& output) {
    sequence.tokens.push_back(output.token_id);
    output.prompt_logprobs.swap(sequence.prompt_logprobs);
    const bool is_eos = !sequence.params.ignore_eos && contains(runner.config().eos_token_ids, output.token_id);
    if (is_eos || contains(sequence.params.stop_token_ids, output.token_id)) {
      output.finish_reason = FinishReason::kStop;
    } else if (std::ssize(sequence.tokens) == sequence.max_length) {
      output.finish_reason = FinishReason::kLength;
    }
    if (output.finish_reason != FinishReason::kNone) scheduler.remove(sequence.id);
  }

  RequestId next_id_ = 0;
  std::vector<TokenOutput> outputs_;
};

std::vector<ExplainedCall> explain(const EngineOptions& options) {
  EngineOptions without_weights = options;
  without_weights.load_format = "dummy";
  return Runner(without_weights, warning_handler(options)).explain();
}

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

RequestId Engine::add_request(std::vector<TokenId> prompt, SamplingParams params) {
  return impl_->add(std::move(prompt), std::move(params));
}

void Engine::abort_request(RequestId request_id) { impl_->scheduler.remove(request_id); }
void Engine::abort_all_requests() { impl_->scheduler = Scheduler(impl_->runner.limits()); }
bool Engine::has_unfinished_requests() const { return !impl_->scheduler.is_idle(); }
std::span<const TokenOutput> Engine::step() { return impl_->step(); }
std::string Engine::device() const { return std::string(impl_->runner.device().name()); }
std::string Engine::dtype() const { return std::string(name_of(impl_->runner.dtype())); }
int64_t Engine::max_model_len() const { return impl_->runner.limits().max_model_len; }

}  // namespace tenon
