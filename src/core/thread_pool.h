#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.h"

namespace tenon {

/// Threads of the process-wide pool, the caller's included.
int thread_count();

using TaskFunction = void (*)(const void* context, int64_t task, int thread);
void run_tasks(int64_t count, TaskFunction function, const void* context);

/// Calls `body(task, thread)` for every task in [0, count), with `thread` below thread_count(), and waits.
/// Allocates nothing. An exception from a task is rethrown here. Calls do not nest.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_tasks(
      count, [](const void* context, int64_t task, int thread) { (*static_cast<const Body*>(context))(task, thread); },
      &body);
}

/// Calls `body(row)` for every row, in tasks large enough to be worth another thread.
template <class Body>
void parallel_rows(int64_t rows, int64_t elements_per_row, const Body& body) {
  constexpr int64_t kElementsPerTask = 16384;
  const int64_t rows_per_task = ceil_div(kElementsPerTask, std::max<int64_t>(elements_per_row, 1));
  parallel_for(ceil_div(rows, rows_per_task), [&](int64_t task, int /*thread*/) {
    for (int64_t row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) body(row);
  });
}

}  // namespace tenon
