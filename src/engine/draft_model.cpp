#include "engine/draft_model.h"

#include "core/warning.h"
#include "models/open_model.h"
#include "runner/speculation_settings.h"

namespace tenon {
namespace {

// With more sequences than this, a device has no arithmetic to spare for drafts.
constexpr int64_t kMostDraftingSequences = 64;
constexpr double kShareForDraftCache = 0.05;

EngineOptions drafter_options(const EngineOptions& target, const ModelTraits& target_traits) {
  const std::filesystem::path& model = target.speculative_config.model;
  const ModelTraits traits = check_model(model);
  require(traits.vocab_size == target_traits.vocab_size,
          "speculative_config: the drafter {} has a vocabulary of {} tokens, but the target's has {}", model.string(),
          traits.vocab_size, target_traits.vocab_size);
  const int64_t longest = target.max_model_len.value_or(target_traits.max_positions) + SpeculationSettings::kMostDrafts;
  return {.model = model,
          .device = target.device,
          .dtype = target.dtype,
          .load_format = target.load_format == "dummy" ? "dummy" : "auto",
          .seed = target.seed,
          .max_model_len = std::min(longest, traits.max_positions),
          .max_num_seqs = std::min(target.max_num_seqs, kMostDraftingSequences),
          .ops = target.ops,
          .ops_json = target.ops_json,
          .strict = target.strict,
          .enforce_eager = target.enforce_eager,
          .on_warning = [warn = warning_handler(target.on_warning)](
                            const std::string& message) { warn(text("the drafter: {}", message)); },
          .speculative_config = {.num_speculative_tokens = 0}};
}

// The request's prompt ends with the answer so far, so what tells those two apart is left out.
SamplingParams draft_params(const SamplingParams& params, int64_t count) {
  return {.max_tokens = count,
          .ignore_eos = true,
          .logit_bias = params.logit_bias,
          .repetition_penalty = params.repetition_penalty,
          .temperature = params.temperature,
          .min_p = params.min_p,
          .top_k = params.top_k,
          .top_p = params.top_p,
          .seed = params.seed,
          .cache_salt = params.cache_salt};
}

}  // namespace

/// Ends the drafter's request with the sequence.
class DraftModel::Notes : public Record {
 public:
  explicit Notes(Stepper& stepper) : stepper_(&stepper) {}
  Notes(const Notes&) = delete;
  Notes& operator=(const Notes&) = delete;
  ~Notes() override {
    if (request_) stepper_->abort(request_);
  }

  RequestId ask_for_drafts(const Sequence& sequence, int64_t count) {
    if (!request_ || !stepper_->rewrite(*request_, sequence.tokens, count)) {
      request_ = stepper_->add({{sequence.tokens, draft_params(sequence.params, count)}}, /*are_kept=*/true).front();
    }
    return *request_;
  }

 private:
  Stepper* stepper_;
  std::optional<RequestId> request_;
};

DraftModel::DraftModel(const EngineOptions& target, const ModelTraits& target_traits)
    : options_(drafter_options(target, target_traits)),
      worker_(options_, options_.on_warning),
      stepper_(loaded_worker(), options_) {}

Worker& DraftModel::loaded_worker() {
  const MemoryNeeds& needs = worker_.needs();
  const auto total = static_cast<double>(worker_.backend().device->memory().total_bytes);
  options_.gpu_memory_utilization =
      static_cast<double>(needs.weight_bytes + needs.activation_bytes) / total + kShareForDraftCache;
  options_.max_model_len.reset();    // A cache that holds less only ends the drafting sooner.
  worker_.model().drop_int8_head();  // The target loads later, and may need the memory.
  worker_.load(options_, options_.on_warning);
  return worker_;
}

std::shared_ptr<DraftNotes> DraftModel::start_notes() { return std::make_shared<Notes>(stepper_); }

void DraftModel::foresee(const Sequence& sequence, std::span<float> chances) {
  ModelDrafter::foresee(sequence, chances);
  if (std::ssize(sequence.tokens) + std::ssize(chances) > worker_.limits().max_model_len) std::ranges::fill(chances, 0);
}

void DraftModel::sleep() {
  stepper_.start_afresh();
  worker_.sleep(/*level=*/1);
}

void DraftModel::draft(std::span<const Chunk> chunks) try {
  std::map<RequestId, std::span<TokenId>> unwritten;
  for (const auto& [sequence, num_tokens, drafts] : chunks) {
    std::ranges::fill(drafts, 0);  // For a request that ends in an error.
    unwritten[static_cast<Notes&>(*sequence->draft_notes).ask_for_drafts(*sequence, std::ssize(drafts))] = drafts;
  }
  while (!unwritten.empty()) {
    for (const TokenOutput& output : stepper_.step()) {
      std::span<TokenId>& drafts = unwritten.at(output.request_id);
      if (output.finish_reason != FinishReason::kError) drafts.front() = output.token_id;
      drafts = drafts.subspan(1);
      if (output.finish_reason != FinishReason::kNone) unwritten.erase(output.request_id);
    }
  }
} catch (...) {
  stepper_.abort({});
  throw;
}

}  // namespace tenon
