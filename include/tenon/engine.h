#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tenon/error.h"
#include "tenon/grammar.h"
#include "tenon/tensor_view.h"

namespace tenon {

using RequestId = int64_t;
/// Names a LoRA adapter that an engine has loaded.
using AdapterId = int64_t;
constexpr AdapterId kNoAdapter = 0;

/// How tokens are guessed ahead, to be verified several in a step. The fields mean what the keys of Python's
/// `speculative_config` mean. With none set, ngram runs wherever it can change no result.
struct SpeculativeConfig {
  std::string method;           ///< ngram, draft_model or mtp.
  std::filesystem::path model;  ///< For draft_model.
  /// The most drafts of a sequence in a step. 0 turns drafting off.
  std::optional<int64_t> num_speculative_tokens;
  std::optional<int64_t> prompt_lookup_min;
  std::optional<int64_t> prompt_lookup_max;
  /// Rows of a first batch size, a last one and a number of drafts. If there are any, the engine does not tune itself.
  std::vector<std::array<int64_t, 3>> num_speculative_tokens_per_batch_size;

  bool operator==(const SpeculativeConfig&) const = default;
};

/// The fields mean what the arguments of Python's `tenon.LLM` of the same names mean.
struct EngineOptions {
  std::filesystem::path model;  ///< A Hugging Face folder, or a GGUF file.
  std::string device = "auto";
  std::string dtype = "auto";
  std::string load_format = "auto";
  std::string quantization;
  uint64_t seed = 0;
  std::optional<int64_t> max_model_len;
  int64_t max_num_seqs = 256;
  std::optional<int64_t> max_num_batched_tokens;
  std::optional<int64_t> block_size;  ///< If unset, the least multiple of 16 that suits the selected providers.
  std::optional<int64_t> num_kv_blocks;
  double gpu_memory_utilization = 0.9;
  /// Above 1, the program must run under `mpirun` with this many ranks, and call `follow` first.
  int tensor_parallel_size = 1;
  std::filesystem::path ops;  ///< An ops.json.
  std::string ops_json;       ///< The text of one, in place of a file.
  std::filesystem::path trace;
  bool strict = false;
  std::optional<bool> deterministic;  ///< If unset, true where the providers that the model gets allow it.
  bool enable_prefix_caching = true;
  bool enforce_eager = false;
  std::string hf_overrides;  ///< A JSON object that is merged over config.json.
  /// If empty, warnings go to standard error.
  std::function<void(const std::string& message)> on_warning;
  /// An exception from it stops the load.
  std::function<void(int64_t loaded_bytes, int64_t total_bytes)> on_load_progress;
  /// Tokens that end a request as the checkpoint's own do, such as its tokenizer's.
  std::vector<TokenId> extra_eos_token_ids;
  SpeculativeConfig speculative_config;
  bool enable_lora = false;
  int64_t max_loras = 1;  ///< The adapters that one step can use.
  int64_t max_lora_rank = 16;
  std::string kv_cache_dtype = "auto";
};

/// The fields mean what vLLM's do. The defaults are greedy, whatever generation_config.json says.
struct SamplingParams {
  /// Nothing means until max_model_len, which always ends a request.
  std::optional<int64_t> max_tokens = 16;
  /// Go on past the checkpoint's end tokens. stop_token_ids still count.
  bool ignore_eos = false;
  std::vector<TokenId> stop_token_ids;
  /// Report each new token's log-probability, and that of this many likeliest tokens (0 to 20).
  std::optional<int64_t> logprobs;
  /// The same for the prompt's tokens.
  std::optional<int64_t> prompt_logprobs;
  /// No token that would end the request is picked until there are this many.
  int64_t min_tokens = 0;

  // These apply in this order.
  std::map<TokenId, float> logit_bias;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  float temperature = 0;
  float min_p = 0;
  int64_t top_k = 0;
  float top_p = 1;
  /// A draw depends on this and the token's position. If unset, it comes from the engine's seed and the request's id.
  std::optional<int64_t> seed;

  /// Transformers' sequence_bias: beside logit_bias, each bias goes to its sequence's last token wherever the text ends
  /// with the others.
  std::vector<std::pair<std::vector<TokenId>, float>> sequence_bias;
  /// Requests share cached prefixes only if their salts are equal.
  std::string cache_salt;
  /// Only tokens that it allows are picked. An end token may come where the answer is complete. If nothing else can, it
  /// comes in spite of ignore_eos, min_tokens and biases.
  std::shared_ptr<const Grammar> grammar;
  AdapterId adapter = kNoAdapter;
};

struct EngineRequest {
  std::vector<TokenId> prompt;
  SamplingParams params;
  bool is_paused = false;  ///< It does not start until `resume_request`.
};

/// New values for a tensor of the checkpoint: the whole of it, in any float dtype.
struct NewWeight {
  std::string name;
  TensorView values;
  bool is_on_host = true;  ///< Else it is on the engine's device, and whatever writes it has finished.
};

struct Logprob {
  TokenId token_id;
  float logprob;
  int64_t rank;  ///< From 1.
};

/// The token at one position, then the likeliest tokens there, which may include it again.
using Logprobs = std::vector<Logprob>;

enum class FinishReason : uint8_t { kNone, kStop, kLength, kError };

/// One new token of one request.
struct TokenOutput {
  RequestId request_id = 0;
  TokenId token_id = 0;
  FinishReason finish_reason = FinishReason::kNone;
  Logprobs logprobs;
  /// Comes with a request's first token, and starts at the prompt's second.
  std::vector<Logprobs> prompt_logprobs;
  int64_t num_cached_tokens = 0;  ///< Of the prompt.
  /// With kError, which ends this request alone: the cause and the remedy. There is then no token, and token_id is -1.
  std::string error;
};

struct EngineStats {
  int64_t num_waiting = 0;
  int64_t num_running = 0;
  int64_t num_kv_blocks = 0;       ///< Of the fullest pool, if the model's layers have several.
  int64_t num_used_kv_blocks = 0;  ///< By unfinished requests. The rest may hold cached prefixes.
  // Totals since the engine started.
  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;  ///< The prompt tokens that the prefix cache supplied.
  int64_t num_generated_tokens = 0;
  int64_t num_preemptions = 0;
  int64_t num_paused = 0;  ///< Now, and neither waiting nor running.
  // Totals of speculative decoding.
  int64_t num_verifications = 0;  ///< One for each sequence that had drafts in a step.
  int64_t num_draft_tokens = 0;
  int64_t num_accepted_tokens = 0;
};

/// With tensor parallelism, every rank calls this, with the same options. On rank 0 it returns false at once, and that
/// rank makes the Engine. The others do their share of its work until it is destroyed, and then return true.
bool follow(const EngineOptions& options);

/// Runs one model, from token ids to token ids. One thread at a time may call `step`. Any thread may call
/// the rest meanwhile, and does not wait for the step unless a comment says so.
class Engine {
 public:
  /// Throws InvalidInput for options, files or a device that cannot be used.
  explicit Engine(const EngineOptions& options);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Throws what add_request would.
  void check_request(std::span<const TokenId> prompt, const SamplingParams& params) const;
  /// Queues a request, or throws InvalidInput and changes nothing.
  RequestId add_request(std::vector<TokenId> prompt, SamplingParams params);
  /// Queues all or none, as the work of one client. Clients share each step, and a request added alone is its own.
  std::vector<RequestId> add_requests(std::vector<EngineRequest> requests);
  /// From the next step on, the request does not run. It keeps its cache until another needs the memory.
  void pause_request(RequestId request_id);
  void resume_request(RequestId request_id);
  /// Drops a request and frees its cache, once any step has ended. Does nothing for one that has ended.
  void abort_request(RequestId request_id);
  void abort_all_requests();
  bool has_unfinished_requests() const;
  EngineStats stats() const;

  /// Runs one batch. On a GPU it only queues that batch, and gives the tokens of the one before.
  /// The result may be empty or hold several tokens of one request, and is valid until the next step.
  /// If it throws, every request is kept, and a later step computes it again. With several ranks, no later step runs.
  std::span<const TokenOutput> step();

  /// Reads a folder as PEFT saves it. Throws InvalidInput, which names the cause, if it does not fit the model.
  AdapterId load_adapter(const std::filesystem::path& folder);
  /// Requests that have been added with it keep it to their end.
  void remove_adapter(AdapterId adapter);

  // These wait for the step under way. If one throws InvalidInput, nothing has changed.
  /// Unfinished requests keep their own pages.
  void reset_prefix_cache();
  /// Also resets the prefix cache. It is refused while any request has given only part of its answer.
  void update_weights(std::span<const NewWeight> weights);
  /// Frees the device's memory, once no request is unfinished. Level 1 keeps the weights on the host. After level 2,
  /// update_weights must give every trainable one again.
  void sleep(int level = 1);
  /// Takes back the memory of the weights, of the cache or of both. Requests are refused until it has both.
  void wake_up(bool weights = true, bool cache = true);
  bool is_sleeping() const;

  /// What "auto" came to.
  std::string device() const;
  std::string dtype() const;
  int64_t max_model_len() const;
  bool deterministic() const;
  int64_t vocab_size() const;
  /// Whether lm_head and the embeddings are one weight.
  bool has_tied_head() const;
  /// The tokens that end a request unless it sets ignore_eos.
  std::vector<TokenId> eos_token_ids() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tenon
