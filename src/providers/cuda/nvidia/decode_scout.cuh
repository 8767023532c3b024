#pragma once

#include "providers/cuda/nvidia/attention_order.cuh"

// The GEMMs before a decode's attention leave memory idle for much of their time. So under PDL, the first blocks of
// attention_decode_kernel each lend a warp to bring some of the KV cache into L2, until those GEMMs end.
//
// The pieces are spread evenly over a sequence's keys. If they were its first ones, memory would be idle again while
// they are used.
namespace tenon::cuda::decode {

struct Scouting {
  int blocks;  ///< 0 turns it off.
  int sequences;
  int pieces_each;
  int piece_bytes;     ///< Of all the KV heads, which lie together.
  int skipped_pieces;  ///< A sequence's first, which its blocks load themselves.
};

/// In shared memory.
struct Scout {
  /// One thread calls it, and the block synchronises.
  __device__ void init() { atomicExch(&is_recalled, 0); }
  /// Once the earlier kernels have ended.
  __device__ void recall() { atomicExch(&is_recalled, 1); }

  /// One warp calls it. A burst would delay the GEMMs' own loads, so it waits for each run of bytes before the next.
  template <class Cached>
  __device__ void run(const Problem& p, const Scouting& scouting, int block) {
    constexpr int kRunBytes = 16 << 10;
    const std::byte* own = find_piece<Cached>(p, scouting, block + lane_index() * scouting.blocks);
    for (unsigned left = __ballot_sync(kAllLanes, own != nullptr ? 1 : 0); left != 0; left &= left - 1) {
      const bool is_own = lane_index() + 1 == __ffs(static_cast<int>(left));
      for (int done = 0; done < scouting.piece_bytes; done += kRunBytes) {
        if (__any_sync(kAllLanes, is_own ? atomicOr(&is_recalled, 0) : 0) != 0) return;
        if (is_own) {
          const int bytes = min(kRunBytes, scouting.piece_bytes - done);
          prefetch_to_l2(own + done, bytes);
          copy_async(&last_bytes, own + done + bytes - kWideBytes, /*valid=*/true);
        }
        await_copies();
        __syncwarp();
      }
    }
  }

  uint4 last_bytes;
  int is_recalled;

 private:
  /// `number` counts keys and values, then sequences, and then a sequence's pieces. Null if there is none.
  template <class Cached>
  __device__ static const std::byte* find_piece(const Problem& p, const Scouting& scouting, int number) {
    const int index = number / 2 % scouting.sequences;
    const int turn = number / 2 / scouting.sequences;
    const Problem::Sequence sequence = p.sequence(index);
    const int first = p.visible_keys(sequence, 0).first / kPieceKeys + scouting.skipped_pieces;
    const int pieces = sequence.num_keys / kPieceKeys - first;
    const int wanted = min(scouting.pieces_each, pieces);
    if (turn >= wanted) return nullptr;
    const Problem::Place place = p.locate(index, (first + turn * pieces / wanted) * kPieceKeys);
    return reinterpret_cast<const std::byte*>((number % 2 == 0 ? p.k : p.v).at<Cached>(place.block, place.row, 0));
  }
};

}  // namespace tenon::cuda::decode
