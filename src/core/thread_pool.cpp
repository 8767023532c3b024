#include "core/thread_pool.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "core/host_limits.h"

namespace tenon {
namespace {

// Longer than the gaps inside a step, and short enough that an idle engine uses no CPU.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr size_t kCacheLineBytes = 64;

/// Polls for a while, and says whether `ready` came true.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  return true;
}

// The caller waits for tasks, not for workers. So a worker that has lost its core, or did not survive a fork,
// holds nothing up unless it had claimed a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {
    for (int thread = 1; thread < threads; ++thread) std::thread([this, thread] { serve(thread); }).detach();
  }

  int threads() const { return threads_; }

  void run(int64_t count, TaskFunction function, const void* context) {
    const std::scoped_lock one_job_at_a_time(job_mutex_);
    count_ = count;
    function_ = function;
    context_ = context;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      ++wake_signal_;
      wake_signal_.notify_all();
    }
    work(0);
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  // The job's fields are read only with a task claimed, when the job cannot end.
  void work(int thread) {
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        function_(context_, count_ - left, thread);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      --unfinished_;
      left = unclaimed_;
    }
  }

  [[noreturn]] void serve(int thread) {
    while (true) {
      if (!spin_until([&] { return unclaimed_ > 0; })) {
        const int signal = wake_signal_;
        ++sleepers_;
        if (unclaimed_ == 0) wake_signal_.wait(signal);
        --sleepers_;
      }
      work(thread);
    }
  }

  alignas(kCacheLineBytes) std::atomic<int64_t> unclaimed_ = 0;
  int64_t count_ = 0;
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  int threads_;
  std::atomic<int> sleepers_ = 0;
  std::atomic<int> wake_signal_ = 0;
  std::atomic<bool> failed_ = false;
  alignas(kCacheLineBytes) std::atomic<int64_t> unfinished_ = 0;
  std::exception_ptr failure_;
  std::mutex job_mutex_;
};

ThreadPool& pool() {
  // Never destroyed: its threads outlive main.
  static auto* const instance = new ThreadPool(host_threads());
  return *instance;
}

}  // namespace

int thread_count() { return pool().threads(); }

void run_tasks(int64_t count, TaskFunction function, const void* context) {
  if (count == 1) function(context, 0, 0);
  if (count > 1) pool().run(count, function, context);
}

}  // namespace tenon
