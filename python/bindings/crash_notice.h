#pragma once

#include <unistd.h>

#include <array>
#include <csignal>
#include <string>

namespace tenon {

/// While it lives, a crash first writes the latest message to standard error, and then takes its usual course.
class CrashNotice {
 public:
  CrashNotice() {
    struct sigaction action{};
    action.sa_handler = report;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &earlier_[i]);
  }
  CrashNotice(const CrashNotice&) = delete;
  CrashNotice& operator=(const CrashNotice&) = delete;
  ~CrashNotice() { restore(); }

  static void set(const std::string& message) { length_ = message.copy(message_.data(), message_.size()); }

 private:
  static constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};

  static void restore() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &earlier_[i], nullptr);
  }

  static void report(int signal) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message_.data(), length_);
    restore();
    raise(signal);
  }

  static inline std::array<struct sigaction, kSignals.size()> earlier_{};
  static inline std::array<char, 512> message_{};
  static inline size_t length_ = 0;
};

}  // namespace tenon
