// Times the host's share of a step, with no model: the scheduler, and the writing of the step's inputs.
#include "scheduler/scheduler.h"

#include <chrono>
#include <cstdio>
#include <random>
#include <utility>

#include "runner/step_inputs.h"

namespace tenon {
namespace {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::duration<double, std::micro>;

Limits limits() {
  return {.max_model_len = 2048,
          .max_num_seqs = 256,
          .max_num_batched_tokens = 8192,
          .least_share = 8192,
          .page_size = 16,
          .groups = {{.num_pages = 32768}},
          .max_idle_pages = 32768,
          .enable_prefix_caching = true};
}

class Workload {
 public:
  Sequence request(int64_t prompt_length, int64_t output_length) {
    std::vector<TokenId> prompt(prompt_length);
    for (TokenId& token : prompt) token = next_token();
    return {.id = next_id_++,
            .tokens = std::move(prompt),
            .prompt_length = prompt_length,
            .max_length = prompt_length + output_length};
  }

  void complete(const Schedule& schedule) {
    picks_.clear();
    outputs_.clear();
    for (const Chunk& chunk : schedule.chunks) {
      if (chunk.samples()) picks_.push_back({chunk.sequence->id, next_token()});
    }
    scheduler.advance({}, {}, outputs_);
    scheduler.receive(picks_);
    scheduler.advance(picks_, {}, outputs_);
  }

  int64_t any_length() { return std::uniform_int_distribution<int64_t>(100, 1024)(random_); }

  Scheduler scheduler{limits()};

 private:
  TokenId next_token() { return static_cast<TokenId>(random_() >> 14); }

  std::minstd_rand random_;
  RequestId next_id_ = 0;
  std::vector<Pick> picks_;
  std::vector<TokenOutput> outputs_;
};

void time_running() {
  constexpr int kSteps = 800;
  const Limits sizes = limits();
  Workload work;
  for (int i = 0; i < sizes.max_num_seqs; ++i) work.scheduler.add(work.request(work.any_length(), 1024));
  while (work.scheduler.stats().num_waiting > 0) work.complete(work.scheduler.schedule());

  StepInputs inputs(host_device(), sizes);
  const auto stream = host_device().create_stream();
  Microseconds writing{};
  const auto start = Clock::now();
  for (int step = 0; step < kSteps; ++step) {
    const Schedule& schedule = work.scheduler.schedule();
    const auto scheduled = Clock::now();
    inputs.upload(schedule, inputs.shape_of(schedule), {.groups = sizes.groups}, *stream);
    writing += Clock::now() - scheduled;
    work.complete(schedule);
  }
  const Microseconds scheduling = Clock::now() - start - writing;
  std::printf("%ld running: %.1f us a step to schedule, %.1f us to write the inputs\n",
              work.scheduler.stats().num_running, scheduling.count() / kSteps, writing.count() / kSteps);
}

void time_queued(int count) {
  Workload work;
  const auto serve = [&] {
    std::vector<Sequence> requests(count);
    for (Sequence& request : requests) request = work.request(work.any_length(), work.any_length());
    const auto start = Clock::now();
    for (Sequence& request : requests) work.scheduler.add(std::move(request));
    while (work.scheduler.has_work()) work.complete(work.scheduler.schedule());
    return Microseconds(Clock::now() - start).count() / count;
  };
  serve();  // Fills the prefix cache, so that both sizes pay for eviction throughout.
  std::printf("%d queued: %.1f us a request\n", count, std::min({serve(), serve(), serve()}));
}

}  // namespace
}  // namespace tenon

int main() try {
  tenon::time_running();
  for (const int count : {1000, 10000}) tenon::time_queued(count);
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
