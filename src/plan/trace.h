#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>

#include "plan/recorder.h"

namespace tenon {

/// A file of the calls that ran, in the JSON form that Perfetto opens. It is whole after every run of a plan.
class Trace {
 public:
  /// Throws InvalidInput if the file cannot be written.
  explicit Trace(const std::filesystem::path& path);

  /// What the events of one step say, apart from their times.
  static std::string describe(const Recorder::Step& step);

  /// Names the part of the engine's work that the following calls belong to.
  void set_phase(std::string_view phase) { phase_ = phase; }

  /// Adds a run that has just ended. Call i lies between mark i and mark i + 1.
  void add_run(const std::vector<std::string>& descriptions, const std::vector<std::unique_ptr<TimeMark>>& marks);

 private:
  void append(const std::string& events);

  std::string name_;
  std::ofstream file_;
  std::string_view phase_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double last_end_us_ = 0;
};

}  // namespace tenon
