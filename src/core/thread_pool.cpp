#include "core/thread_pool.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "core/host_limits.h"

namespace tenon {
namespace {

// Longer than the gaps inside a step, and short enough that an idle engine uses no CPU.
constexpr std::chrono::microseconds kSpinTime{300};
// After this, a waiting thread offers its core, since the thread that it waits for may be queued there.
constexpr std::chrono::microseconds kPoliteTime{30};
constexpr size_t kCacheLineBytes = 64;

/// Polls for a while, and says whether `ready` came true.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kSpinTime) return false;
    if (waited > kPoliteTime) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return true;
}

// Each thread has a share of a job's tasks, which are neighbours, so that it reads on through memory and contends with
// no one. When its own are done it takes from the others' shares.
//
// The caller waits for tasks, not for workers. So a worker that has lost its core, or did not survive a fork,
// holds nothing up unless it had claimed a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads), shares_(threads) {
    for (int thread = 1; thread < threads; ++thread) std::thread([this, thread] { serve(thread); }).detach();
  }

  int threads() const { return threads_; }

  void run(int64_t count, TaskFunction function, const void* context) {
    const std::scoped_lock one_job_at_a_time(job_mutex_);
    count_ = count;
    function_ = function;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int thread = 0; thread < threads_; ++thread) {
      const int64_t tasks = end_of_share(thread) - end_of_share(thread - 1);
      if (tasks > 0) shares_[thread].unclaimed.store(tasks, std::memory_order_release);
    }
    ++jobs_;
    if (sleepers_ > 0) jobs_.notify_all();
    work(0);
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  struct alignas(kCacheLineBytes) Share {
    std::atomic<int64_t> unclaimed = 0;
  };

  int64_t end_of_share(int thread) const { return ceil_div(count_ * (thread + 1), threads_); }

  // The job's fields are read only with a task claimed, when the job cannot end.
  void work(int thread) {
    int64_t done = 0;
    for (int turn = 0; turn < threads_; ++turn) {
      const int owner = (thread + turn) % threads_;
      std::atomic<int64_t>& unclaimed = shares_[owner].unclaimed;
      for (int64_t left = unclaimed; left > 0;) {
        if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
        try {
          function_(context_, end_of_share(owner) - left, thread);
        } catch (...) {
          if (!failed_.exchange(true)) failure_ = std::current_exception();
        }
        ++done;
        left = unclaimed;
      }
    }
    if (done > 0) unfinished_ -= done;
  }

  [[noreturn]] void serve(int thread) {
    for (uint32_t seen = 0;;) {
      if (!spin_until([&] { return jobs_ != seen; })) {
        ++sleepers_;
        jobs_.wait(seen);
        --sleepers_;
      }
      seen = jobs_;
      work(thread);
    }
  }

  alignas(kCacheLineBytes) std::atomic<uint32_t> jobs_ = 0;
  int threads_;
  int64_t count_ = 0;
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  std::vector<Share> shares_;
  std::atomic<int> sleepers_ = 0;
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
