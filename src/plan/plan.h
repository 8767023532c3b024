#pragma once

#include "plan/arena.h"
#include "plan/recorder.h"
#include "plan/trace.h"

namespace tenon {

struct ObservedCall {
  const Call* call;
  const Provider* provider;
  std::optional<int> layer;
  Stream* stream;
  /// Queues the call.
  std::function<void()> run;
};

/// Stands around every call of a plan, and may wait for the device.
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  /// Must run the call once.
  virtual void observe(const ObservedCall& observed) = 0;
};

/// A recording made ready to run: its providers are prepared, its temporaries are offsets into the arena, and its
/// constants are on the device.
class Plan {
 public:
  enum class Replay : uint8_t {
    kDirect,
    kGraph,                ///< Where the device has graphs. They are split around providers that cannot be captured.
    kGraphAfterSecondRun,  ///< The capture follows that run's launches, so that the device works meanwhile.
  };

  /// With a trace, every call is timed, and a run waits for the device. With an observer, nothing is captured.
  Plan(const Recorder& recording, Stream& stream, Replay replay, Trace* trace = nullptr,
       CallObserver* observer = nullptr);

  int64_t arena_bytes() const { return temporary_bytes_ + workspace_bytes_; }

  /// Places the temporaries and captures the graphs. It does nothing again unless the arena has moved.
  void set_up(Arena& arena);
  /// Sets up, and queues the calls on the stream.
  void run(Arena& arena);

 private:
  struct Step {
    Call call;
    const Provider* provider;
    std::optional<int> layer;
    std::unique_ptr<Prepared> prepared;
    bool runs_beside_previous;  ///< In a graph.
    ByteRange next_weights = {};
  };

  /// Steps [first, last), replayed by `graph` if there is one.
  struct Segment {
    size_t first;
    size_t last;
    Graph graph;
  };

  std::vector<int64_t> upload_constants(const Recorder& recording);
  void bind(std::byte* arena);
  void enqueue_step(size_t index, Stream& stream) const;
  void enqueue(const Segment& segment) const;
  Graph capture(const Segment& segment) const;

  Stream* stream_;
  Replay replay_;
  Trace* trace_;
  CallObserver* observer_;
  std::vector<std::string> descriptions_;
  std::vector<std::unique_ptr<TimeMark>> marks_;
  std::vector<Step> steps_;
  std::vector<Segment> segments_;
  Buffer constants_;
  int64_t temporary_bytes_ = 0;
  int64_t workspace_bytes_ = 0;
  std::byte* bound_arena_ = nullptr;
  bool has_run_ = false;
};

}  // namespace tenon
