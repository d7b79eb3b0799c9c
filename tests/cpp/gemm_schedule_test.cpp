// The GPU engines' tiles, walked on the host.
#include <gtest/gtest.h>

#include <memory>
#include <random>

#include "gemm/sm80/tiling.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm {
namespace {

constexpr DeviceFacts kCard{0, 90, 132, 50 << 20};

/// A product's schedule, with the tables that the device would fill.
struct Scheduled {
  Tiling tiling;
  std::vector<int> ends, tile_ends;
  std::unique_ptr<bool[]> faulty;
  Schedule schedule;

  Scheduled(const Tiling& tiling, Split split, const std::vector<int>& sizes, int rest, int columns,
            int other)
      : tiling(tiling), faulty(std::make_unique<bool[]>(sizes.size() + 1)) {
    for (const int size : sizes) ends.push_back((ends.empty() ? 0 : ends.back()) + size);
    const int total = (ends.empty() ? 0 : ends.back()) + rest;
    Program program;
    program.groups.count = split == Split::none ? 0 : static_cast<int>(sizes.size());
    Product product;
    product.split = split;
    product.rows = split == Split::depth ? other : total;
    product.depth = split == Split::depth ? total : other;
    product.columns = columns;
    schedule = work_of(product, program, tiling, choose_parts(tiling, product)).schedule;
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
      EXPECT_LE(tile.tallest, tiling.most_rows);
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
void for_random_products(Split split, Check check) {
  std::mt19937 random(1);
  const auto size = [&] { return static_cast<int>(random() % (1U << (random() % 13))); };
  for (int i = 0; i < 300; ++i) {
    SCOPED_TRACE(i);
    std::vector<int> sizes(1 + random() % 6);
    for (int& rows : sizes) rows = size();
    const int rest = 1 + size();
    const int columns = 1 + size();
    Scheduled product(i % 2 == 0 ? sm90::tiling({}, kCard) : sm80::tiling({}, kCard), split, sizes,
                      rest, columns, size() + (split == Split::depth ? 1 : 0));
    check(product);
  }
}

TEST(ProductSchedule, TakesEachStepOfADenseProductOnce) {
  int cut = 0;
  for_random_products(Split::none, [&](const Scheduled& product) {
    const Schedule& schedule = product.schedule;
    const int steps = max(ceil_div(schedule.depth, kStepDepth), 1);
    cut += schedule.parts > 1 ? 1 : 0;
    const auto first_step = [](const Tile& tile) { return max(tile.first_depth, 0) / kStepDepth; };
    // Squares tell a step taken twice from one left out.
    const auto counts = product.coverage(1, [&](const Tile& tile) {
      const int begin = first_step(tile);
      return (begin + tile.steps) * (begin + tile.steps) - begin * begin;
    });
    EXPECT_EQ(counts, std::vector<int>(counts.size(), steps * steps));
  });
  EXPECT_GT(cut, 0);
}

TEST(ProductSchedule, GivesEachRowToOneTileOfItsGroup) {
  for_random_products(Split::rows, [](Scheduled& product) {
    for (int height = 0; height < Heights::kCount; ++height) {
      product.fill_table(Heights::at(product.tiling, height));
      const auto counts = product.coverage(1, [&](const Tile& tile) {
        const Range own =
            product.schedule.group(tile.steps > 0 ? tile.group : product.schedule.groups);
        return own.begin <= tile.first_row && tile.first_row + tile.rows <= own.end ? 1 : 0;
      });
      EXPECT_EQ(counts, std::vector<int>(counts.size(), 1));
    }
  });
}

TEST(ProductSchedule, EndsAGroupsStepsAtItsLastRow) {
  for_random_products(Split::depth, [](const Scheduled& product) {
    const auto counts = product.coverage(product.schedule.groups, [&](const Tile& tile) {
      const Range own = product.schedule.group(tile.group);
      const bool flush = tile.first_depth + tile.steps * kStepDepth == own.size();
      return tile.depth_origin == own.begin && flush && tile.first_depth <= 0 && tile.steps > 0 ? 1
                                                                                                : 0;
    });
    EXPECT_EQ(counts, std::vector<int>(counts.size(), 1));
  });
}

TEST(ProductSchedule, GivesNoStepsToWhatABadOffsetGoverns) {
  for (const Split split : {Split::rows, Split::depth}) {
    Scheduled product(sm90::tiling({}, kCard), split, {0, 300, 0}, 500, 600, 64);
    product.faulty[2] = product.faulty[3] = true;
    product.fill_table(256);
    for (const Tile& tile : product.tiles()) {
      const bool governed = split == Split::rows ? tile.first_row >= 300 : tile.group == 2;
      EXPECT_EQ(tile.steps == 0 && tile.is_faulty(), governed);
    }
  }
}

TEST(ProductSchedule, FillsOneWaveRatherThanLeaveSlotsIdle) {
  const Scheduled product(sm90::tiling({}, kCard), Split::none, {1199}, 0, 2560, 6144);
  EXPECT_EQ(product.schedule.bound(), 60);
  EXPECT_EQ(product.schedule.tile(0).tallest, 200);
}

TEST(ProductSchedule, PairsEachGateWithItsUpInOneBlock) {
  for (const auto& [width, run] : {std::pair{192, 192}, {72, 72}, {384, 128}, {96, 32}, {70, 1}}) {
    Finish finish;
    finish.kind = Epilogue::glu;
    finish.glu.width = width;
    finish.glu.run = Divisor(run);
    Product product;
    product.epilogue = finish.kind;
    ASSERT_FALSE(is_unfused(product, finish.glu));
    const int apart = finish.spreads() ? 64 : run;
    for (int column = 0; column < width; ++column) {
      const int gate = column % 64 + column % 64 / apart * apart;
      const auto loaded = [&](int at) { return finish.b_column(column / 64, at / 64) + at % 64; };
      EXPECT_EQ(loaded(gate), finish.glu.gate_column(column));
      EXPECT_EQ(loaded(gate + apart), finish.glu.gate_column(column) + run);
    }
  }
}

}  // namespace
}  // namespace instride::gemm
