#include <mpi.h>

#include <chrono>
#include <climits>
#include <thread>

#include "core/process_group.h"
#include "ops/registry.h"

// The process group of the ranks that mpirun started. An error in MPI ends them all, with its own message.
namespace tenon {
namespace {

// MPI polls as it waits. An idle engine should not, and a busy one seldom waits this long.
constexpr std::chrono::milliseconds kPollingTime{10};
constexpr std::chrono::milliseconds kNapTime{1};

int counted(int64_t bytes) {
  require(bytes <= INT_MAX, "MPI cannot send {} at once; lower max_num_batched_tokens",
          readable_bytes(static_cast<double>(bytes)));
  return static_cast<int>(bytes);
}

class MpiGroup final : public ProcessGroup {
 public:
  MpiGroup() {
    int is_started = 0;
    MPI_Initialized(&is_started);
    require(is_started == 0,
            "MPI has already been started in this process, so under mpirun only one engine can be made");
    int threading = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
    require(threading >= MPI_THREAD_SERIALIZED, "this MPI was built without support for threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank.index);
    MPI_Comm_size(MPI_COMM_WORLD, &rank.count);
  }

  void all_gather(void* target, const void* source, int64_t bytes) override {
    MPI_Allgather(source, counted(bytes), MPI_BYTE, target, counted(bytes), MPI_BYTE, MPI_COMM_WORLD);
  }

  void broadcast(void* data, int64_t bytes) override {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibcast(data, counted(bytes), MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    const auto start = std::chrono::steady_clock::now();
    for (int is_done = 0; MPI_Request_get_status(request, &is_done, MPI_STATUS_IGNORE), is_done == 0;) {
      if (std::chrono::steady_clock::now() - start > kPollingTime) std::this_thread::sleep_for(kNapTime);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  }

  void leave() override { MPI_Finalize(); }
};

}  // namespace
}  // namespace tenon

void tenon_register(tenon::Registry& /*registry*/) {
  tenon::set_process_group(new tenon::MpiGroup());  // Never destroyed: a rank may leave it as the process exits.
}
