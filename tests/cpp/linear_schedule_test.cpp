#include "providers/cuda/nvidia/linear_schedule.h"

#include <gtest/gtest.h>

#include <map>

namespace tenon::cuda {
namespace {

/// Clusters come in order, so a tile's pieces must too: each goes on where the cluster before stopped.
void expect_whole_tiles(int across, int down, const Spans& spans, int most_clusters) {
  const TileSchedule schedule(across, down, /*most_in_band=*/5, spans, most_clusters, /*relay_steps=*/2);
  struct Progress {
    int steps = 0;
    int cluster = 0;
  };
  std::map<std::pair<int, int>, Progress> of_tiles;
  ASSERT_LE(schedule.clusters(), most_clusters);
  for (int cluster = 0; cluster < schedule.clusters(); ++cluster) {
    const int turns = schedule.turns(cluster);
    ASSERT_GT(turns, 0);
    int passed_on = 0;
    for (int turn = 0; turn < turns; ++turn) {
      const Piece piece = schedule.piece(cluster, turn);
      Progress& progress = of_tiles[{piece.across, piece.down}];
      ASSERT_TRUE(piece.across < across && piece.down < down && piece.first_step < piece.end_step);
      ASSERT_EQ(piece.first_step, progress.steps);
      if (piece.first_step > 0) {
        ASSERT_TRUE(schedule.relays() && progress.cluster == cluster - 1 && turn == turns - 1);
        ASSERT_TRUE(spans.count == 1 || piece.first_step % spans.steps == 0);
      }
      if (piece.end_step < spans.total_steps) {
        ASSERT_TRUE(++passed_on == 1 && turn < turns - 1);
      }
      progress = {piece.end_step, cluster};
    }
  }
  ASSERT_EQ(of_tiles.size(), across * down);
  for (const auto& [tile, progress] : of_tiles) ASSERT_EQ(progress.steps, spans.total_steps);
}

TEST(TileSchedule, CoversEachTileOnceAndInTheOrderOfItsSteps) {
  for (const Spans& spans : {Spans{1, 1, 1}, {1, 17, 17}, {2, 8, 16}, {3, 9, 25}, {8, 8, 57}}) {
    for (const int clusters : {1, 7, 66}) {
      for (const int across : {1, 3, 16, 67}) {
        for (int down = 1; down <= 13; ++down) expect_whole_tiles(across, down, spans, clusters);
      }
    }
  }
}

TEST(TileSchedule, RelaysOnlyWhereThatEndsSooner) {
  const auto schedule = [](int tiles) { return TileSchedule(tiles, 1, 1, {1, 64, 64}, 10, /*relay_steps=*/8); };
  EXPECT_EQ(schedule(15).duration(0), 96 + 8);
  for (const int tiles : {5, 10, 19, 20}) EXPECT_FALSE(schedule(tiles).relays()) << tiles;
}

}  // namespace
}  // namespace tenon::cuda
