#include "plan/trace.h"

#include "core/json.h"

namespace tenon {

Trace::Trace(const std::filesystem::path& path) : name_(path.string()), file_(path, std::ios::binary) {
  append(R"({"traceEvents": [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "tenon"}})");
}

void Trace::append(const std::string& events) {
  constexpr std::string_view kEnding = "\n]}\n";
  file_ << events << kEnding << std::flush;
  file_.seekp(-std::ssize(kEnding), std::ios::cur);  // The next events take its place.
  require(file_.good(), "the trace cannot be written to {}, which must be a regular file", name_);
}

std::string Trace::describe(const Recorder::Step& step) {
  Json args = {{"op", step.call.name()},
               {"provider", step.provider->name},
               {"slot", step.provider->slot},
               {"kernel", step.provider->kernel},
               {"layer", step.layer ? Json(*step.layer) : Json()}};
  for (const Call& part : step.call.parts()) args["parts"].push_back(part.name());
  return text(R"("name": {}, "args": {})", args["op"].dump(), args.dump());
}

// Durations are the device's own. The run as a whole is placed by the host's clock.
void Trace::add_run(const std::vector<std::string>& descriptions, const std::vector<std::unique_ptr<TimeMark>>& marks) {
  const std::chrono::duration<double, std::micro> now = std::chrono::steady_clock::now() - start_;
  const double run_start_us = std::max(last_end_us_, now.count() - marks.back()->microseconds_since(*marks.front()));
  last_end_us_ = run_start_us;
  std::string events;
  for (size_t i = 0; i < descriptions.size(); ++i) {
    // Whole nanoseconds, so that rounding never makes neighbours overlap.
    const double start = std::round(last_end_us_ * 1000) / 1000;
    last_end_us_ = run_start_us + marks[i + 1]->microseconds_since(*marks.front());
    events += text(
        ",\n"
        R"({{"ph": "X", "pid": 1, "tid": 1, "cat": "{}", "ts": {:.3f}, "dur": {:.3f}, {}}})",
        phase_, start, std::round(last_end_us_ * 1000) / 1000 - start, descriptions[i]);
  }
  append(events);
}

}  // namespace tenon
