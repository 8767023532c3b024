#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tenon/error.h"

namespace tenon {

using TokenId = int32_t;
using RequestId = int64_t;

/// The fields mean what the arguments of Python's `tenon.LLM` of the same names mean.
struct EngineOptions {
  std::filesystem::path model;  ///< A Hugging Face folder.
  std::string device = "auto";
  std::string dtype = "auto";
  std::string load_format = "auto";
  uint64_t seed = 0;
  std::optional<int64_t> max_model_len;
  int64_t max_num_seqs = 256;
  std::optional<int64_t> max_num_batched_tokens;
  int64_t block_size = 16;
  std::optional<int64_t> num_kv_blocks;
  double gpu_memory_utilization = 0.9;
  std::filesystem::path ops;  ///< An ops.json.
  std::string ops_json;       ///< The text of one, in place of a file.
  std::filesystem::path trace;
  bool strict = false;
  bool deterministic = false;
  /// If empty, warnings go to standard error.
  std::function<void(const std::string& message)> on_warning;
  /// An exception from it stops the load.
  std::function<void(int64_t loaded_bytes, int64_t total_bytes)> on_load_progress;
};

/// Decoding is greedy.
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
};

struct Logprob {
  TokenId token_id;
  float logprob;
  int64_t rank;  ///< From 1.
};

/// The token at one position, then the likeliest tokens there, which may include it again.
using Logprobs = std::vector<Logprob>;

enum class FinishReason : uint8_t { kNone, kStop, kLength };

/// One new token of one request.
struct TokenOutput {
  RequestId request_id = 0;
  TokenId token_id = 0;
  FinishReason finish_reason = FinishReason::kNone;
  Logprobs logprobs;
  /// Comes with a request's first token, and starts at the prompt's second.
  std::vector<Logprobs> prompt_logprobs;
};

/// Runs one model on one device, from token ids to token ids. Use it from one thread at a time.
class Engine {
 public:
  /// Throws InvalidInput for options, files or a device that cannot be used.
  explicit Engine(const EngineOptions& options);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Queues a request, or throws InvalidInput and changes nothing.
  RequestId add_request(std::vector<TokenId> prompt, SamplingParams params);
  /// Drops a request and frees its cache. Does nothing for one that has ended.
  void abort_request(RequestId request_id);
  void abort_all_requests();
  bool has_unfinished_requests() const;

  /// Runs one batch. The result, which may be empty, is valid until the next step.
  std::span<const TokenOutput> step();

  /// What "auto" came to.
  std::string device() const;
  std::string dtype() const;
  int64_t max_model_len() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tenon
