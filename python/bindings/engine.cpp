#include "tenon/engine.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "bindings.h"
#include "engine/explanation.h"
#include "models/config.h"

namespace tenon {
namespace {

/// Steps without Python until the time is up or the work is done.
std::vector<TokenOutput> advance(Engine& engine, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  std::vector<TokenOutput> outputs;
  while (engine.has_unfinished_requests()) {
    const std::span<const TokenOutput> step = engine.step();
    outputs.insert(outputs.end(), step.begin(), step.end());
    if (std::chrono::steady_clock::now() >= deadline) break;
  }
  return outputs;
}

void bind_options(const nb::module_& module) {
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("model", &EngineOptions::model)
      .def_rw("device", &EngineOptions::device)
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("load_format", &EngineOptions::load_format)
      .def_rw("seed", &EngineOptions::seed)
      .def_rw("max_model_len", &EngineOptions::max_model_len, nb::arg().none())
      .def_rw("max_num_seqs", &EngineOptions::max_num_seqs)
      .def_rw("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens, nb::arg().none())
      .def_rw("block_size", &EngineOptions::block_size)
      .def_rw("num_kv_blocks", &EngineOptions::num_kv_blocks, nb::arg().none())
      .def_rw("gpu_memory_utilization", &EngineOptions::gpu_memory_utilization)
      .def_rw("ops", &EngineOptions::ops)
      .def_rw("ops_json", &EngineOptions::ops_json)
      .def_rw("trace", &EngineOptions::trace)
      .def_rw("strict", &EngineOptions::strict)
      .def_rw("deterministic", &EngineOptions::deterministic)
      .def_rw("on_warning", &EngineOptions::on_warning)
      .def_rw("on_load_progress", &EngineOptions::on_load_progress);

  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("max_tokens", &SamplingParams::max_tokens, nb::arg().none())
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("logprobs", &SamplingParams::logprobs, nb::arg().none())
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs, nb::arg().none());
}

void bind_outputs(const nb::module_& module) {
  nb::class_<Logprob>(module, "Logprob")
      .def_ro("token_id", &Logprob::token_id)
      .def_ro("logprob", &Logprob::logprob)
      .def_ro("rank", &Logprob::rank);

  nb::class_<TokenOutput>(module, "TokenOutput")
      .def_ro("request_id", &TokenOutput::request_id)
      .def_ro("token_id", &TokenOutput::token_id)
      .def_ro("logprobs", &TokenOutput::logprobs)
      .def_ro("prompt_logprobs", &TokenOutput::prompt_logprobs)
      .def_prop_ro("finish_reason", [](const TokenOutput& output) -> std::optional<std::string> {
        if (output.finish_reason == FinishReason::kNone) return {};
        return output.finish_reason == FinishReason::kStop ? "stop" : "length";
      });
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

}  // namespace

void bind_engine(nb::module_& module) {
  bind_options(module);
  bind_outputs(module);
  bind_explanation(module);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const EngineOptions&>(), nb::call_guard<nb::gil_scoped_release>())
      .def("add_request", &Engine::add_request)
      .def("abort_all_requests", &Engine::abort_all_requests)
      .def("advance", &advance, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("device", &Engine::device)
      .def_prop_ro("dtype", &Engine::dtype)
      .def_prop_ro("max_model_len", &Engine::max_model_len);
  module.def("check_config", [](const std::filesystem::path& folder) { read_config(folder); });
}

}  // namespace tenon
