#pragma once

#include "plan/plan.h"
#include "tenon/engine.h"

namespace tenon::verify {

/// The most tokens in a prompt and its answer. What is kept of each would not fit in memory for many more.
constexpr int64_t kMostTokens = 2048;

/// Watches one sequence go through a model.
class SequenceObserver : public CallObserver {
 public:
  struct Step {
    int index = -1;  ///< From 0.
    bool is_decode = false;
    int64_t first_position = 0;
    int64_t num_tokens = 0;  ///< They are the first rows of each call in the layers. The rest are padding.
  };

  virtual bool has_seen_enough() const { return false; }
  /// Whether the head must write all its logits, even where only the greatest counts.
  virtual bool reads_logits() const { return false; }

  Step step;
};

struct Request {
  std::vector<TokenId> prompt;
  int64_t max_tokens;
  bool scores_prompt = false;
};

struct Answer {
  std::vector<TokenId> token_ids;
  std::string device;
  std::string dtype;
};

/// Loads a model and answers greedily, past any end token. The prompt goes in two chunks, so that the second attends to
/// a cache as it does in a busy engine. The limits in `options` are replaced by what the request needs. Logits that are
/// not finite end the answer early.
Answer run_observed(EngineOptions options, const Request& request, SequenceObserver& observer);

}  // namespace tenon::verify
