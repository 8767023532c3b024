#pragma once

#include "providers/cuda/nvidia/linear_spans.h"

// Which cluster of linear_wgmma_kernel multiplies what, and in which order.
//
// Tiles are dealt out in waves. Where the last wave would leave clusters idle, the last two are cut along K into equal
// shares instead (stream-K). A tile that is cut is *relayed*: one cluster begins it and passes on its float32 sums, and
// the next goes on from them, so the order of summation is that of any other tile. A cluster takes the piece that it
// passes on first, and the piece that it finishes last, and so it does not have to wait.
namespace tenon::cuda {

/// The steps [first_step, end_step) of a cluster's tile.
struct Piece {
  int across;  ///< Counts the tiles of weights.
  int down;    ///< Counts the tiles of tokens.
  int first_step;
  int end_step;
};

class TileSchedule {
 public:
  /// Clusters go through a band of at most `most_in_band` tiles of tokens before they go on to other weights, so that
  /// the band stays in L2. A relay takes as long as `relay_steps`.
  TileSchedule(int across, int down, int most_in_band, const Spans& spans, int most_clusters, int relay_steps)
      : across_(across),
        down_(down),
        band_(ceil_div(down, ceil_div(down, most_in_band))),
        steps_(spans.total_steps),
        unit_steps_(spans.count > 1 ? spans.steps : 1),
        tile_units_(ceil_div(steps_, unit_steps_)),
        clusters_(most_clusters),
        waves_(across * down / clusters_),
        shared_units_(across * down % clusters_ * tile_units_),
        share_(tile_units_),
        relay_steps_(relay_steps) {
    const int even_share = tile_units_ + ceil_div(shared_units_, clusters_);
    if (waves_ > 0 && shared_units_ > 0 && even_share * unit_steps_ + relay_steps_ < 2 * steps_) {
      --waves_;
      shared_units_ += clusters_ * tile_units_;
      share_ = even_share;
    }
    if (waves_ == 0) clusters_ = ceil_div(shared_units_, share_);
  }

  int clusters() const { return clusters_; }
  bool relays() const { return share_ != tile_units_; }

  /// The time of the busiest cluster, in steps. Each of its tiles costs `steps_between` more.
  double duration(double steps_between) const {
    const int last_steps = relays() ? share_ * unit_steps_ + relay_steps_ : (shared_units_ > 0 ? steps_ : 0);
    return waves_ * static_cast<double>(steps_) + last_steps + ceil_div(across_ * down_, clusters_) * steps_between;
  }

  /// How many pieces a cluster has. The last one ends its tile.
  TENON_HOST_DEVICE int turns(int cluster) const {
    const int begin = cluster * share_;
    return waves_ + (begin < shared_units_ ? ceil_div(end_of(cluster), tile_units_) - begin / tile_units_ : 0);
  }

  TENON_HOST_DEVICE Piece piece(int cluster, int turn) const {
    if (turn < waves_) return piece_of(turn * clusters_ + cluster, 0, steps_);
    const int shared_tile = (end_of(cluster) - 1) / tile_units_ - (turn - waves_);
    const int first = cluster * share_ - shared_tile * tile_units_;
    const int end = end_of(cluster) - shared_tile * tile_units_;
    return piece_of(waves_ * clusters_ + shared_tile, first > 0 ? first * unit_steps_ : 0,
                    end < tile_units_ ? end * unit_steps_ : steps_);
  }

 private:
  TENON_HOST_DEVICE int end_of(int cluster) const {
    const int end = (cluster + 1) * share_;
    return end < shared_units_ ? end : shared_units_;
  }

  TENON_HOST_DEVICE Piece piece_of(int tile, int first_step, int end_step) const {
    const int band_start = tile / (band_ * across_) * band_;
    const int height = band_ < down_ - band_start ? band_ : down_ - band_start;
    const int in_band = tile - band_start * across_;
    return {in_band / height, band_start + in_band % height, first_step, end_step};
  }

  int across_;
  int down_;
  int band_;
  int steps_;
  /// Tiles are cut between units. Inside one of several spans, both the span's sums and the totals would have to pass.
  int unit_steps_;
  int tile_units_;
  int clusters_;
  int waves_;         ///< In which every cluster has a whole tile.
  int shared_units_;  ///< Of the tiles after those waves.
  int share_;         ///< The units of those that a cluster takes.
  int relay_steps_;
};

}  // namespace tenon::cuda
