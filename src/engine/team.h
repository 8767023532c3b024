#pragma once

#include <optional>
#include <string>

#include "core/process_group.h"

namespace tenon {

/// This process's place among those that mpirun started, or nothing if it was started alone.
std::optional<Rank> launched_rank();

/// Membership of the ranks that run one model. Rank 0 leads: it sends the others what they need to repeat its plans.
///
/// The ranks part in order only after `start`, and unless one has failed. Otherwise this process's exit makes mpirun
/// end the rest, which may be waiting for it in a collective.
class Team {
 public:
  /// Gives the process its GPU and joins the others. Throws InvalidInput unless mpirun started `size` of them.
  explicit Team(int64_t size);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() { disband(); }

  /// How many ranks take their memory from this one's machine or GPU.
  int num_sharing(bool is_gpu) const { return is_gpu ? ranks_on_gpu_ : ranks_on_machine_; }

  // Every rank must call these three.
  /// Throws InvalidInput unless all give the same text.
  void require_same(const std::string& settings) const;
  int64_t least(int64_t value) const;
  /// Waits until all are ready to work.
  void start();

  /// From the leader. Throws Error after `fail`.
  void send(void* data, int64_t bytes) const;
  /// False once the leader has left.
  bool receive(void* data);
  void fail() { is_working_ = false; }

 private:
  void choose_gpu();
  void disband();

  ProcessGroup* group_ = nullptr;
  int ranks_on_machine_ = 1;
  int ranks_on_gpu_ = 1;
  bool is_working_ = false;
};

}  // namespace tenon
