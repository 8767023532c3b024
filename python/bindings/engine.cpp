#include "tenon/engine.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/bind_vector.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <unordered_map>

#include "bindings.h"
#include "core/host_limits.h"
#include "engine/engine_loop.h"
#include "new_weights.h"
#include "ranks/team.h"
#include "runner/explanation.h"
#include "runner/step_meter.h"
#include "sampling/request_checks.h"

// A long prompt's scores are millions of entries, which Python must be able to take a few at a time.
NB_MAKE_OPAQUE(std::vector<tenon::Logprobs>)

namespace tenon {
namespace {

// A provider written in Python takes the GIL in the middle of a step, so nothing may wait for the engine with it.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

class OwnedLoop {
 public:
  explicit OwnedLoop(const EngineOptions& options) : loop_(std::make_unique<EngineLoop>(options)) {}
  OwnedLoop(const OwnedLoop&) = delete;
  OwnedLoop& operator=(const OwnedLoop&) = delete;

  ~OwnedLoop() {
    if (getpid() != process_) {
      std::ignore = loop_.release();  // A forked child has neither the threads that wait on it nor its device.
    } else {
      const nb::gil_scoped_release unlocked;
      loop_.reset();
    }
  }

  EngineLoop* operator->() const { return loop_.get(); }

 private:
  std::unique_ptr<EngineLoop> loop_;
  pid_t process_ = getpid();
};

/// What one request has produced since the last delivery. Python then works for each request, not for each token.
struct Progress {
  RequestId request_id = 0;
  std::vector<TokenId> token_ids;
  std::vector<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;
  std::optional<std::string> finish_reason;
  int64_t num_cached_tokens = 0;
  std::optional<std::string> error;
  size_t last_output = 0;  ///< Its place among the delivery's.
};

struct Delivery {
  std::vector<Progress> progress;
  std::exception_ptr failure;
  RequestId first_spared;
};

std::optional<Delivery> collect(const OwnedLoop& loop, double patience_seconds) {
  const std::chrono::duration<double> patience(patience_seconds);
  auto collected = loop->collect(std::chrono::duration_cast<std::chrono::microseconds>(patience));
  if (!collected) return {};
  Delivery delivery{{}, collected->failure, collected->first_spared};
  std::unordered_map<RequestId, size_t> places;
  for (size_t index = 0; TokenOutput& output : collected->outputs) {
    const auto [place, is_new] = places.try_emplace(output.request_id, places.size());
    if (is_new) {
      delivery.progress.push_back({.request_id = output.request_id,
                                   .prompt_logprobs = std::move(output.prompt_logprobs),
                                   .num_cached_tokens = output.num_cached_tokens});
    }
    Progress& progress = delivery.progress[place->second];
    progress.last_output = index++;
    if (output.finish_reason == FinishReason::kError) {
      progress.finish_reason = "error";
      progress.error = std::move(output.error);
      continue;
    }
    progress.token_ids.push_back(output.token_id);
    if (!output.logprobs.empty()) progress.logprobs.push_back(std::move(output.logprobs));
    if (output.finish_reason == FinishReason::kStop) progress.finish_reason = "stop";
    if (output.finish_reason == FinishReason::kLength) progress.finish_reason = "length";
  }
  // So that requests are seen to end in the order in which they did, however late this is called.
  std::ranges::sort(delivery.progress, {}, &Progress::last_output);
  return delivery;
}

/// Whether all are plain ints that a TokenId holds. For a long prompt, Python would take a third of a millisecond.
bool are_token_ids(const nb::list& values) {
  TokenId id = 0;
  for (const nb::handle value : values) {
    if (!PyLong_CheckExact(value.ptr()) || !nb::try_cast(value, id)) return false;
  }
  return true;
}

// Python would read an empty path as the current folder.
template <class Owner>
void def_optional_path(nb::class_<Owner>& owner, const char* name, std::filesystem::path Owner::* member) {
  using Path = std::optional<std::filesystem::path>;
  owner.def_prop_rw(
      name, [member](const Owner& self) { return (self.*member).empty() ? Path() : self.*member; },
      [member](Owner& self, const Path& path) { self.*member = path.value_or(""); });
}

void bind_options(const nb::module_& module) {
  nb::class_<SpeculativeConfig> speculation(module, "SpeculativeConfig");
  def_optional_path(speculation, "model", &SpeculativeConfig::model);
  speculation.def(nb::init<>())
      .def_rw("method", &SpeculativeConfig::method)
      .def_rw("num_speculative_tokens", &SpeculativeConfig::num_speculative_tokens, nb::arg().none())
      .def_rw("prompt_lookup_min", &SpeculativeConfig::prompt_lookup_min, nb::arg().none())
      .def_rw("prompt_lookup_max", &SpeculativeConfig::prompt_lookup_max, nb::arg().none())
      .def_rw("num_speculative_tokens_per_batch_size", &SpeculativeConfig::num_speculative_tokens_per_batch_size)
      .def("check", [](const SpeculativeConfig& config) { SpeculationSettings::of(config); });

  nb::class_<EngineOptions> options(module, "EngineOptions");
  def_optional_path(options, "ops", &EngineOptions::ops);
  def_optional_path(options, "trace", &EngineOptions::trace);
  options.def(nb::init<>())
      .def_rw("model", &EngineOptions::model)
      .def_rw("device", &EngineOptions::device)
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("load_format", &EngineOptions::load_format)
      .def_rw("quantization", &EngineOptions::quantization)
      .def_rw("kv_cache_dtype", &EngineOptions::kv_cache_dtype)
      .def_rw("seed", &EngineOptions::seed)
      .def_rw("max_model_len", &EngineOptions::max_model_len, nb::arg().none())
      .def_rw("max_num_seqs", &EngineOptions::max_num_seqs)
      .def_rw("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens, nb::arg().none())
      .def_rw("block_size", &EngineOptions::block_size)
      .def_rw("num_kv_blocks", &EngineOptions::num_kv_blocks, nb::arg().none())
      .def_rw("gpu_memory_utilization", &EngineOptions::gpu_memory_utilization)
      .def_rw("tensor_parallel_size", &EngineOptions::tensor_parallel_size)
      .def_rw("ops_json", &EngineOptions::ops_json)
      .def_rw("strict", &EngineOptions::strict)
      .def_rw("deterministic", &EngineOptions::deterministic, nb::arg().none())
      .def_rw("enable_prefix_caching", &EngineOptions::enable_prefix_caching)
      .def_rw("enforce_eager", &EngineOptions::enforce_eager)
      .def_rw("hf_overrides", &EngineOptions::hf_overrides)
      .def_rw("extra_eos_token_ids", &EngineOptions::extra_eos_token_ids)
      .def_rw("speculative_config", &EngineOptions::speculative_config)
      .def_rw("enable_lora", &EngineOptions::enable_lora)
      .def_rw("max_loras", &EngineOptions::max_loras)
      .def_rw("max_lora_rank", &EngineOptions::max_lora_rank)
      .def_rw("on_warning", &EngineOptions::on_warning)
      .def_rw("on_load_progress", &EngineOptions::on_load_progress);

  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("max_tokens", &SamplingParams::max_tokens, nb::arg().none())
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("logprobs", &SamplingParams::logprobs, nb::arg().none())
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs, nb::arg().none())
      .def_rw("min_tokens", &SamplingParams::min_tokens)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("seed", &SamplingParams::seed, nb::arg().none())
      .def_rw("sequence_bias", &SamplingParams::sequence_bias)
      .def_rw("cache_salt", &SamplingParams::cache_salt)
      .def_rw("grammar", &SamplingParams::grammar, nb::arg().none())
      .def_rw("adapter", &SamplingParams::adapter)
      .def("check", &check_params);
}

void bind_outputs(const nb::module_& module) {
  nb::class_<Logprob>(module, "Logprob")
      .def_ro("token_id", &Logprob::token_id)
      .def_ro("logprob", &Logprob::logprob)
      .def_ro("rank", &Logprob::rank);

  nb::bind_vector<std::vector<Logprobs>>(module, "Positions");

  nb::class_<Progress>(module, "Progress")
      .def_ro("request_id", &Progress::request_id)
      .def_ro("token_ids", &Progress::token_ids)
      .def_ro("logprobs", &Progress::logprobs)
      .def_ro("prompt_logprobs", &Progress::prompt_logprobs)
      .def_ro("finish_reason", &Progress::finish_reason)
      .def_ro("num_cached_tokens", &Progress::num_cached_tokens)
      .def_ro("error", &Progress::error);

  nb::class_<Delivery>(module, "Delivery")
      .def_ro("progress", &Delivery::progress)
      .def_ro("first_spared", &Delivery::first_spared)
      .def("raise_failure", [](const Delivery& delivery) {
        if (delivery.failure) std::rethrow_exception(delivery.failure);
      });

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("num_waiting", &EngineStats::num_waiting)
      .def_ro("num_running", &EngineStats::num_running)
      .def_ro("num_paused", &EngineStats::num_paused)
      .def_ro("num_kv_blocks", &EngineStats::num_kv_blocks)
      .def_ro("num_used_kv_blocks", &EngineStats::num_used_kv_blocks)
      .def_ro("num_prompt_tokens", &EngineStats::num_prompt_tokens)
      .def_ro("num_cached_tokens", &EngineStats::num_cached_tokens)
      .def_ro("num_generated_tokens", &EngineStats::num_generated_tokens)
      .def_ro("num_preemptions", &EngineStats::num_preemptions)
      .def_ro("num_verifications", &EngineStats::num_verifications)
      .def_ro("num_draft_tokens", &EngineStats::num_draft_tokens)
      .def_ro("num_accepted_tokens", &EngineStats::num_accepted_tokens);
}

std::vector<RequestId> add(const OwnedLoop& loop, std::vector<std::pair<std::vector<TokenId>, SamplingParams>> pairs,
                           bool are_paused) {
  std::vector<EngineRequest> requests;
  requests.reserve(pairs.size());
  for (auto& [prompt, params] : pairs) requests.push_back({std::move(prompt), std::move(params), are_paused});
  return loop->add(std::move(requests));
}

void update_weights(const OwnedLoop& loop, const nb::list& pairs) {
  const NewWeights weights(pairs, loop->engine().device());
  const nb::gil_scoped_release unlocked;
  loop->engine().update_weights(weights.list());
}

template <void (EngineLoop::*kMethod)(RequestId)>
void for_each_id(const OwnedLoop& loop, const std::vector<RequestId>& ids) {
  for (const RequestId id : ids) (loop.operator->()->*kMethod)(id);
}

void bind_loop(const nb::module_& module) {
  using Loop = const OwnedLoop&;
  nb::class_<OwnedLoop>(module, "EngineLoop")
      .def(nb::init<const EngineOptions&>(), WithoutGil())
      .def("check", [](Loop loop, const std::vector<TokenId>& prompt,
                       const SamplingParams& params) { loop->engine().check_request(prompt, params); })
      .def("add", &add, nb::arg("requests"), nb::arg("are_paused") = false, WithoutGil())
      .def("abort", &for_each_id<&EngineLoop::abort>, WithoutGil())
      .def("pause", &for_each_id<&EngineLoop::pause>, WithoutGil())
      .def("resume", &for_each_id<&EngineLoop::resume>, WithoutGil())
      .def(
          "run", [](Loop loop) { loop->run(); }, WithoutGil())
      .def(
          "stop", [](Loop loop) { loop->stop(); }, WithoutGil())
      .def("collect", &collect, WithoutGil())
      .def(
          "stats", [](Loop loop) { return loop->engine().stats(); }, WithoutGil())
      .def(
          "load_adapter",
          [](Loop loop, const std::filesystem::path& folder) { return loop->engine().load_adapter(folder); },
          WithoutGil())
      .def(
          "remove_adapter", [](Loop loop, AdapterId id) { loop->engine().remove_adapter(id); }, WithoutGil())
      .def(
          "reset_prefix_cache", [](Loop loop) { loop->engine().reset_prefix_cache(); }, WithoutGil())
      .def("update_weights", &update_weights)
      .def(
          "sleep", [](Loop loop, int level) { loop->engine().sleep(level); }, WithoutGil())
      .def(
          "wake_up", [](Loop loop, bool weights, bool cache) { loop->engine().wake_up(weights, cache); }, WithoutGil())
      .def("is_sleeping", [](Loop loop) { return loop->engine().is_sleeping(); })
      .def("vocab_size", [](Loop loop) { return loop->engine().vocab_size(); })
      .def("eos_token_ids", [](Loop loop) { return loop->engine().eos_token_ids(); })
      .def_prop_ro("device", [](Loop loop) { return loop->engine().device(); })
      .def_prop_ro("dtype", [](Loop loop) { return loop->engine().dtype(); })
      .def_prop_ro("deterministic", [](Loop loop) { return loop->engine().deterministic(); })
      .def_prop_ro("has_tied_head", [](Loop loop) { return loop->engine().has_tied_head(); })
      .def_prop_ro("max_model_len", [](Loop loop) { return loop->engine().max_model_len(); });
}

void bind_explanation(nb::module_& module) {
  nb::class_<ExplainedCall>(module, "ExplainedCall")
      .def_ro("phase", &ExplainedCall::phase)
      .def_ro("layer", &ExplainedCall::layer)
      .def_ro("op", &ExplainedCall::op)
      .def_ro("parts", &ExplainedCall::parts)
      .def_ro("provider", &ExplainedCall::provider)
      .def_ro("slot", &ExplainedCall::slot)
      .def_ro("kernel", &ExplainedCall::kernel)
      .def_ro("reason", &ExplainedCall::reason);
  module.def("explain", &explain);
}

void bind_meter(const nb::module_& module) {
  nb::class_<Work>(module, "Work").def_ro("bytes", &Work::bytes).def_ro("flops", &Work::flops);
  nb::class_<StepMeter>(module, "StepMeter")
      .def(nb::init<const EngineOptions&>())
      .def("prefill", &StepMeter::prefill)
      .def("decode", &StepMeter::decode);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_grammar(module);
  bind_options(module);
  bind_outputs(module);
  bind_explanation(module);
  bind_meter(module);
  bind_loop(module);
  module.def("are_token_ids", &are_token_ids);
  module.def("choose_gpu", [] { return choose_gpu().visible_devices; });
  module.def("follow", &follow, WithoutGil());
  module.def("await_tensor", &await_tensor);
  module.def("host_copy", &host_copy);
  module.def("host_threads", [] { return host_threads(); });
  module.def("launched_rank", [] {
    const std::optional<Rank> rank = launched_rank();
    return rank ? std::optional(rank->index) : std::nullopt;
  });
}

}  // namespace tenon
