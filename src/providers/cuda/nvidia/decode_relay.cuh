#pragma once

#include "providers/cuda/nvidia/cluster.cuh"
#include "providers/cuda/nvidia/decode_work.cuh"

// The blocks of a cluster load and score their tiles at the same time, but the online softmax must take those in order.
// So each warp passes its running state to the same warp of the block with the next tile, through distributed shared
// memory: first the maxima, and then the sums. A mailbox is written again only when what it held has gone round the
// whole cluster, so no sender has to wait.
namespace tenon::cuda::decode {

/// What a lane holds of a row's attention within a span, with four sums in each of kColumns.
template <int kColumns>
struct RunningRow {
  RowSoftmax softmax;
  float4 sums[kColumns] = {};
};

template <int kColumns>
class Relay {
 public:
  /// For a block of so many queries.
  static constexpr int bytes(int rows) { return kWarps * (sizeof(Barriers) + 4 * rows * (kSumsBytes + sizeof(float))); }

  /// Every block of a cluster that has a tile must call this, and then `open`.
  __device__ Relay(std::byte* shared, const Division& division, int rank, int rows, int warp)
      : lanes_(4 * rows), is_used_(kHasWgmma && division.cluster_blocks > 1) {
    if constexpr (kHasWgmma) {
      if (!is_used_) return;
      // A lane's maximum and total are neighbours, and come after all of the warp's sums.
      own_ = shared + warp * (bytes(rows) / kWarps);
      asm("mapa.shared::cluster.u32 %0, %1, %2;"
          : "=r"(next_)
          : "r"(shared_address(own_)), "r"(rank + 1 == division.cluster_blocks ? 0 : rank + 1));
      if (lane_index() == 0) {
        barriers().maxima.init(1);
        barriers().sums.init(1);
        publish_barriers();
      }
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    }
  }

  __device__ void open() const {
    if constexpr (kHasWgmma) {
      __syncwarp();
      if (is_used_) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    }
  }

  __device__ bool is_used() const { return is_used_; }

  /// These two take the same `message`, which counts from 0.
  template <int kHalves>
  __device__ void receive_maxima(int message, RunningRow<kColumns> (&rows)[kHalves]) const {
    await(barriers().maxima, message, sizeof(float));
    for_each_half<kHalves>([&](int half, int lane) { rows[half].softmax.largest = read<float>(scalars_of(lane)); });
  }

  template <int kHalves>
  __device__ void receive_sums(int message, RunningRow<kColumns> (&rows)[kHalves]) const {
    await(barriers().sums, message, kSumsBytes);
    for_each_half<kHalves>([&](int half, int lane) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) rows[half].sums[column] = read<float4>(sums_of(lane, column));
      rows[half].softmax.total = read<float>(scalars_of(lane) + sizeof(float));
    });
  }

  template <int kHalves>
  __device__ void send_maxima(const RunningRow<kColumns> (&rows)[kHalves]) const {
    for_each_half<kHalves>(
        [&](int half, int lane) { send(scalars_of(lane), rows[half].softmax.largest, kMaximaBarrier); });
  }

  template <int kHalves>
  __device__ void send_sums(const RunningRow<kColumns> (&rows)[kHalves]) const {
    for_each_half<kHalves>([&](int half, int lane) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column)
        send(sums_of(lane, column), rows[half].sums[column], kSumsBarrier);
      send(scalars_of(lane) + sizeof(float), rows[half].softmax.total, kSumsBarrier);
    });
  }

 private:
  struct Barriers {
    Barrier maxima;
    Barrier sums;
  };

  static constexpr int kMaximaBarrier = 0;
  static constexpr int kSumsBarrier = sizeof(Barrier);
  static constexpr int kSumsBytes = kColumns * sizeof(float4) + sizeof(float);  ///< Of a lane, with its total.

  __device__ Barriers& barriers() const { return *reinterpret_cast<Barriers*>(own_); }
  __device__ int sums_of(int lane, int column) const {
    return sizeof(Barriers) + (column * lanes_ + lane) * sizeof(float4);
  }
  __device__ int scalars_of(int lane) const { return sums_of(0, kColumns) + lane * 2 * sizeof(float); }

  /// Calls `visit(half, lane)` for this lane's rows that exist, where the lanes of the second half count from 32.
  template <int kHalves, class Visit>
  __device__ void for_each_half(const Visit& visit) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (const int lane = half * kWarpSize + lane_index(); lane < lanes_) visit(half, lane);
    }
  }

  __device__ void await([[maybe_unused]] Barrier& barrier, [[maybe_unused]] int message,
                        [[maybe_unused]] int lane_bytes) const {
    if constexpr (kHasWgmma) {
      if (lane_index() == 0) barrier.arrive_expecting(lanes_ * lane_bytes);
      barrier.wait(message);
    }
  }

  template <class V>
  __device__ V read(int offset) const {
    return *reinterpret_cast<const V*>(own_ + offset);
  }

  __device__ void send([[maybe_unused]] int offset, [[maybe_unused]] float value, [[maybe_unused]] int barrier) const {
    if constexpr (kHasWgmma) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(next_ + offset),
          "f"(value), "r"(next_ + barrier)
          : "memory");
    }
  }

  __device__ void send([[maybe_unused]] int offset, [[maybe_unused]] const float4& value,
                       [[maybe_unused]] int barrier) const {
    if constexpr (kHasWgmma) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
              next_ + offset),
          "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(next_ + barrier)
          : "memory");
    }
  }

  int lanes_;
  bool is_used_;
  std::byte* own_ = nullptr;  ///< This warp's mailbox.
  uint32_t next_ = 0;         ///< Its twin in the next block.
};

}  // namespace tenon::cuda::decode
