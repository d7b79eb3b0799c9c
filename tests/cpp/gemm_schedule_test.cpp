// The GPU engines' tiles, walked on the host.
#include <gtest/gtest.h>

#include <memory>
#include <random>

#include "gemm/sm80/tiling.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm {
namespace {

constexpr DeviceFacts kGpu{0, 90, 132, 50 << 20};

/// A GEMM's schedule, with the tables that the device would fill.
struct Scheduled {
  Tiling tiling;
  std::vector<int> ends, tile_ends;
  std::unique_ptr<bool[]> faulty;
  Schedule schedule;

  Scheduled(const Tiling& tiling, Grouping grouping, const std::vector<int>& sizes, int rest,
            int columns, int other)
      : tiling(tiling), faulty(std::make_unique<bool[]>(sizes.size() + 1)) {
    for (const int size : sizes) ends.push_back((ends.empty() ? 0 : ends.back()) + size);
    const int total = (ends.empty() ? 0 : ends.back()) + rest;
    Program program;
    program.groups.count = grouping == Grouping::none ? 0 : static_cast<int>(sizes.size());
    Gemm gemm;
    gemm.grouping = grouping;
    gemm.rows = grouping == Grouping::k ? other : total;
    gemm.k = grouping == Grouping::k ? total : other;
    gemm.columns = columns;
    schedule = work_of(gemm, program, tiling, choose_splits(tiling, gemm)).schedule;
    schedule.ends = ends.data();
    schedule.faulty = faulty.get();
  }

  void fill_table(int height) {
    tile_ends.clear();
    int tiles = 0;
    int tallest = 0;
    for (int group = 0; group <= schedule.groups; ++group) {
      const Range rows = schedule.group(group);
      const int own = ceil_div(rows.size(), height);
      tile_ends.push_back(tiles += own);
      if (own == 0 || group == schedule.groups) continue;
      tallest = max(tallest, Schedule::tallest(rows, own, schedule.unit));
    }
    tile_ends.push_back(tallest);
    schedule.tile_ends = tile_ends.data();
  }

  /// Also checks that no number after the first unused one has a tile.
  std::vector<Tile> tiles() const {
    std::vector<Tile> all;
    for (int number = 0; number <= schedule.bound(); ++number) {
      const Tile tile = schedule.tile(number);
      if (tile.rows == 0) continue;
      EXPECT_EQ(all.size(), number);
      EXPECT_TRUE(tile.rows > 0 && (tile.steps == 0 || tile.rows <= tile.tallest));
      EXPECT_LE(tile.tallest, tiling.max_rows);
      all.push_back(tile);
    }
    return all;
  }

  /// How often each row of each column tile is taken, weighted, for each of `layers`.
  template <class Weight>
  std::vector<int> coverage(int layers, Weight weight) const {
    std::vector<int> counts(std::size_t{1} * layers * schedule.column_tiles * schedule.rows);
    for (const Tile& tile : tiles()) {
      const int line = (layers > 1 ? tile.group : 0) * schedule.column_tiles + tile.column;
      EXPECT_LE(tile.first_row + tile.rows, schedule.rows);
      for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
        counts.at(line * schedule.rows + row) += weight(tile);
      }
    }
    return counts;
  }
};

template <class Check>
void for_random_gemms(Grouping grouping, Check check) {
  std::mt19937 random(1);
  const auto size = [&] { return static_cast<int>(random() % (1U << (random() % 13))); };
  for (int i = 0; i < 300; ++i) {
    SCOPED_TRACE(i);
    std::vector<int> sizes(1 + random() % 6);
    for (int& rows : sizes) rows = size();
    const int rest = 1 + size();
    const int columns = 1 + size();
    Scheduled gemm(i % 2 == 0 ? sm90::tiling({}, kGpu) : sm80::tiling({}, kGpu), grouping, sizes,
                   rest, columns, size() + (grouping == Grouping::k ? 1 : 0));
    check(gemm);
  }
}

TEST(GemmSchedule, TakesEachStepOfADenseGemmOnce) {
  int cut = 0;
  for_random_gemms(Grouping::none, [&](const Scheduled& gemm) {
    const Schedule& schedule = gemm.schedule;
    const int steps = max(ceil_div(schedule.k, kStepK), 1);
    cut += schedule.splits > 1 ? 1 : 0;
    const auto first_step = [](const Tile& tile) { return max(tile.first_k, 0) / kStepK; };
    // Squares tell a step taken twice from one left out.
    const auto counts = gemm.coverage(1, [&](const Tile& tile) {
      const int begin = first_step(tile);
      return (begin + tile.steps) * (begin + tile.steps) - begin * begin;
    });
    EXPECT_EQ(counts, std::vector<int>(counts.size(), steps * steps));
  });
  EXPECT_GT(cut, 0);
}

TEST(GemmSchedule, GivesEachRowToOneTileOfItsGroup) {
  for_random_gemms(Grouping::m, [](Scheduled& gemm) {
    for (int height = 0; height < Heights::kCount; ++height) {
      gemm.fill_table(Heights::at(gemm.tiling, height));
      const auto counts = gemm.coverage(1, [&](const Tile& tile) {
        const Range own = gemm.schedule.group(tile.steps > 0 ? tile.group : gemm.schedule.groups);
        return own.begin <= tile.first_row && tile.first_row + tile.rows <= own.end ? 1 : 0;
      });
      EXPECT_EQ(counts, std::vector<int>(counts.size(), 1));
    }
  });
}

TEST(GemmSchedule, EndsAGroupsStepsAtItsLastRow) {
  for_random_gemms(Grouping::k, [](const Scheduled& gemm) {
    const auto counts = gemm.coverage(gemm.schedule.groups, [&](const Tile& tile) {
      const Range own = gemm.schedule.group(tile.group);
      const bool flush = tile.first_k + tile.steps * kStepK == own.size();
      return tile.k_origin == own.begin && flush && tile.first_k <= 0 && tile.steps > 0 ? 1 : 0;
    });
    EXPECT_EQ(counts, std::vector<int>(counts.size(), 1));
  });
}

TEST(GemmSchedule, GivesNoStepsToWhatABadOffsetGoverns) {
  for (const Grouping grouping : {Grouping::m, Grouping::k}) {
    Scheduled gemm(sm90::tiling({}, kGpu), grouping, {0, 300, 0}, 500, 600, 64);
    gemm.faulty[2] = gemm.faulty[3] = true;
    gemm.fill_table(256);
    for (const Tile& tile : gemm.tiles()) {
      const bool governed = grouping == Grouping::m ? tile.first_row >= 300 : tile.group == 2;
      EXPECT_EQ(tile.steps == 0 && tile.is_faulty(), governed);
    }
  }
}

TEST(GemmSchedule, FillsOneWaveRatherThanLeaveSlotsIdle) {
  const Scheduled gemm(sm90::tiling({}, kGpu), Grouping::none, {1199}, 0, 2560, 6144);
  EXPECT_EQ(gemm.schedule.bound(), 60);
  EXPECT_EQ(gemm.schedule.tile(0).tallest, 200);
}

TEST(GemmSchedule, PairsEachGateWithItsUpInOneBlock) {
  for (const auto& [width, run] : {std::pair{192, 192}, {72, 72}, {384, 128}, {96, 32}, {70, 1}}) {
    EpilogueParams epilogue;
    epilogue.epilogue_kind = Epilogue::glu;
    epilogue.glu.width = width;
    epilogue.glu.run = Divisor(run);
    Gemm gemm;
    gemm.epilogue_kind = epilogue.epilogue_kind;
    ASSERT_FALSE(is_unfused(gemm, epilogue.glu));
    const int apart = epilogue.spreads() ? 64 : run;
    for (int column = 0; column < width; ++column) {
      const int gate = column % 64 + column % 64 / apart * apart;
      const auto loaded = [&](int at) { return epilogue.b_column(column / 64, at / 64) + at % 64; };
      EXPECT_EQ(loaded(gate), epilogue.glu.gate_column(column));
      EXPECT_EQ(loaded(gate + apart), epilogue.glu.gate_column(column) + run);
    }
  }
}

}  // namespace
}  // namespace instride::gemm
