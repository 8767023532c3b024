#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <cstring>

#include "models/config.h"
#include "tenon/engine.h"

namespace nb = nanobind;

namespace tenon {
namespace {

// Messages quote paths, which need not be UTF-8.
void raise_as(PyObject* type, const char* message) {
  const nb::object decoded = nb::steal(PyUnicode_DecodeUTF8(message, std::strlen(message), "backslashreplace"));
  PyErr_SetObject(type, decoded.ptr());
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const InvalidInput& error) {
    raise_as(PyExc_ValueError, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    raise_as(PyExc_ValueError, error.what());
  } catch (const Error& error) {
    raise_as(PyExc_RuntimeError, error.what());
  }
}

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

void bind_engine(nb::module_& module) {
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

}  // namespace
}  // namespace tenon

NB_MODULE(_native, module) {     // NOLINT
  nb::set_leak_warnings(false);  // Objects that a traceback or a daemon thread holds at exit are no fault.
  nb::register_exception_translator(tenon::translate);
  tenon::bind_options(module);
  tenon::bind_outputs(module);
  tenon::bind_engine(module);
}
