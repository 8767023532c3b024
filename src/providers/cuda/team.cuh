#pragma once

#include "providers/cuda/order.cuh"

namespace tenon::cuda {

/// The blocks along a grid's first dimension, which reduce together as often as they like within one launch. They spin
/// for each other, so all of them must be resident at once.
class Team {
 public:
  static constexpr int kThreads = kMaxBlockThreads;
  static constexpr int kCounters = 2;

  struct Tally {
    Key greatest;
    Key sum;
  };

  /// A member may post its next tally while another still reads the last, so there are two sets.
  using Board = Tally[2][kWarpSize];

  /// Each team has a board in the workspace, and kCounters from Tickets. A team of one block needs neither.
  struct Places {
    int64_t teams;
    Board* boards;
    unsigned* counters;
  };

  /// The most members. NVIDIA starts a grid's blocks in order, so only a launch's last team to start can be incomplete,
  /// and the launches of several streams leave each other room. Nothing is known of other vendors' order.
  static int most() { return kIsNvidia ? std::clamp(traits().multiprocessors / 4, 1, kWarpSize) : 1; }

  /// This block alone.
  Team() = default;
  __device__ Team(const Places& places, unsigned team)
      : size_(static_cast<int>(gridDim.x)),
        member_(static_cast<int>(blockIdx.x)),
        board_(places.boards + team),
        counters_(places.counters + team * kCounters) {}

  __device__ int size() const { return size_; }
  __device__ int member() const { return member_; }

  /// Every thread of the team gives a tally, and gets the whole.
  __device__ Tally reduce(Tally own) {
    __shared__ Tally of_warp[kThreads / kWarpSize];
    __shared__ Tally whole;
    own = over_warp(own);
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      own = over_warp(threadIdx.x < kThreads / kWarpSize ? of_warp[threadIdx.x] : Tally{});
      if (size_ > 1) own = over_members(own);
      if (threadIdx.x == 0) whole = own;
    }
    __syncthreads();
    return whole;
  }

  /// After the last reduction. It leaves the counters at zero.
  __device__ void leave() const {
    const auto last = static_cast<unsigned>(size_ - 1);
    if (size_ > 1 && threadIdx.x == 0 && atomicInc(counters_ + 1, last) == last) counters_[0] = 0;
  }

 private:
  __device__ static Tally over_warp(Tally own) { return {warp_max(own.greatest), warp_reduce(own.sum, Sum())}; }

  __device__ Tally over_members(Tally own) {
    volatile Tally* const posted = (*board_)[rounds_++ % 2];
    if (threadIdx.x == 0) {
      posted[member_].greatest = own.greatest;
      posted[member_].sum = own.sum;
      __threadfence();
      atomicAdd(counters_, 1U);
    }
    const volatile unsigned* const arrivals = counters_;
    while (*arrivals < rounds_ * size_) {
    }
    __threadfence();
    const auto other = static_cast<int>(threadIdx.x);
    return over_warp(other < size_ ? Tally{posted[other].greatest, posted[other].sum} : Tally{});
  }

  int size_ = 1;
  int member_ = 0;
  Board* board_ = nullptr;
  unsigned* counters_ = nullptr;
  unsigned rounds_ = 0;
};

}  // namespace tenon::cuda
