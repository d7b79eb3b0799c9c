// The GPU engines' tile schedule, walked on the host.
#include "attention/common/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "attention/common/key_blocks.hpp"
#include "attention/sm90/backward/pre_post_tasks.hpp"

namespace instride::attention {
namespace {

/// A random problem that owns its offsets and lengths.
class Case {
 public:
  Case(unsigned seed, bool corrupt, int splits = 1) : random_(seed), corrupt_(corrupt) {
    const bool varlen = pick(0, 1) == 1;
    problem.batch = pick(varlen ? 0 : 1, 6);
    problem.kv_heads = pick(1, 3);
    problem.heads = problem.kv_heads * std::array{1, 2, 3, 4, 7, 8, 71}[pick(0, 6)];
    problem.head_size = problem.value_size = 64;
    problem.queries = side(varlen, 1, values_[0], values_[1]);
    problem.keys = side(varlen, 0, values_[2], values_[3]);
    problem.window = {pick(0, 1) == 1 ? kMaxRows : pick(0, 90),
                      pick(0, 1) == 1 ? kMaxRows : pick(0, 1) * pick(0, 90), pick(0, 1) == 1};
    tile_rows = std::array{32, 64, 128, 192}[pick(0, 3)];
    Tiling tiling{tile_rows, 16 * pick(1, 8), pick(0, 3) > 0, pick(0, 1) == 1, pick(0, 1) == 1};
    if (!tiling.common_grid) tiling.key_unit = 1 << 4 * pick(0, 1);
    tiling.splits = splits;
    schedule = Schedule::make(problem, tiling, {0, 90, pick(1, 132), 1 << pick(14, 22)});
  }

  Problem problem;
  Schedule schedule{};
  int tile_rows = 0;

 private:
  int pick(int low, int high) { return std::uniform_int_distribution<int>(low, high)(random_); }

  Side side(bool varlen, int least_rows, std::vector<int>& offsets, std::vector<int>& lengths) {
    Side result;
    result.rows = pick(least_rows, 200);
    if (varlen) {
      offsets.push_back(pick(0, 1) * pick(0, 70));
      for (int b = 0; b < problem.batch; ++b) {
        offsets.push_back(offsets.back() + pick(0, 1) * pick(0, 150));
      }
      result.rows = max(offsets.back() + pick(0, 1) * pick(0, 70), least_rows);
      result.offsets = {offsets.data(), 1, false};
    }
    if (pick(0, 1) == 1 && problem.batch > 0) {
      for (int b = 0; b < problem.batch; ++b) lengths.push_back(pick(0, 200));
      result.lengths = {lengths.data(), 1, false};
    }
    if (corrupt_) {
      const std::array wild{std::numeric_limits<int>::min(), -1, 0, 77, 300,
                            std::numeric_limits<int>::max()};
      for (int& value : offsets) value = pick(0, 1) == 1 ? value : wild[pick(0, 5)];
      for (int& value : lengths) value = pick(0, 1) == 1 ? value : wild[pick(0, 5)];
    }
    return result;
  }

  std::mt19937 random_;
  bool corrupt_;
  std::array<std::vector<int>, 4> values_;
};

/// The row of the whole tensor, for dense and varlen batches alike.
int flat_row(const Side& side, int outer, int row) {
  return (side.varlen() ? outer : outer * side.rows) + row;
}

void expect_keys_covered(const Case& c, const Tile& tile, int query) {
  const Range seen = tile.mask.seen_by(c.problem.window, query);
  if (seen.size() > 0) {
    EXPECT_LE(seen.end, tile.key_end);
    EXPECT_EQ(tile.key_end % c.schedule.key_unit, 0);
    if (c.schedule.common_grid) {
      EXPECT_EQ((tile.mask.keys - tile.key_end) % c.schedule.block_n.value(), 0);
    }
    EXPECT_GE(seen.begin, tile.key_end - tile.steps * c.schedule.block_n.value());
  }
  if (tile.unmasked.size() > 0) {
    EXPECT_LE(seen.begin, tile.unmasked.begin);
    EXPECT_GE(seen.end, tile.unmasked.end);
  }
}

TEST(Schedule, TilesAndGapsWriteEveryRowOnceAndCoverItsKeys) {
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    const Case c(seed, false);
    const Problem& p = c.problem;
    std::vector<int> writes(static_cast<std::size_t>(p.queries.total_rows(p.batch)) * p.heads);
    const auto write = [&](int outer, int row, int head) {
      ++writes.at(static_cast<std::size_t>(flat_row(p.queries, outer, row)) * p.heads + head);
    };
    for (int number = 0; number < c.schedule.tiles; ++number) {
      const Tile tile = c.schedule.tile(p, number);
      for (int index = 0; tile.steps > 0 && index < c.tile_rows; ++index) {
        const QueryRow row = c.schedule.row(tile, index);
        if (!row.used) continue;
        write(tile.query_outer, row.query, row.head);
        const Range numbers = c.schedule.numbers_of(p, {tile.batch, tile.batch + 1});
        ASSERT_TRUE(number >= numbers.begin && number < numbers.end);
        ASSERT_EQ(tile.kv_head, row.head / (p.heads / p.kv_heads));
        ASSERT_EQ(tile.mask.keys, p.keys.sequence(tile.batch).length);
        expect_keys_covered(c, tile, row.query);
      }
    }
    for (int index = Gap::possible(p.queries, p.batch).begin;
         index < Gap::possible(p.queries, p.batch).end; ++index) {
      const Gap gap = Gap::of(p.queries, p.batch, index);
      for (int row = gap.rows.begin; row < gap.rows.end; ++row) {
        for (int head = 0; head < p.heads; ++head) write(gap.outer, row, head);
      }
    }
    ASSERT_EQ(writes, std::vector<int>(writes.size(), 1));
  }
}

/// Where each step ends, but for those that lie wholly before the keys.
std::vector<int> step_ends(const Schedule& schedule, const Tile& tile) {
  std::vector<int> ends;
  for (int step = 0; step < tile.steps; ++step) {
    const int end = tile.key_end - step * schedule.block_n.value();
    if (end > 0) ends.push_back(end);
  }
  return ends;
}

TEST(Schedule, SplitsHaveTheirTilesRowsAndTakeEachOfItsStepsOnce) {
  const auto rows_of = [](const Tile& tile) {
    return std::array{tile.batch, tile.query_outer, tile.first_query, tile.first_used,
                      tile.first_head};
  };
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    const int splits = 1 + static_cast<int>(seed % 9);
    const Case whole(seed, seed % 4 == 0), shared(seed, seed % 4 == 0, splits);
    ASSERT_EQ(shared.schedule.tiles, splits * whole.schedule.tiles);
    for (int number = 0; number < whole.schedule.tiles; ++number) {
      const Tile tile = whole.schedule.tile(whole.problem, number);
      std::vector<int> ends;
      for (int index = 0; index < splits; ++index) {
        const Tile split = shared.schedule.split(shared.problem, number * splits + index);
        // A split with nothing to add still writes its zeros.
        ASSERT_EQ(split.steps > 0, tile.steps > 0);
        if (split.steps == 0) continue;
        ASSERT_EQ(split.split, index);
        ASSERT_EQ(rows_of(split), rows_of(tile));
        ASSERT_LE(split.steps, ceil_div(tile.steps, splits));
        std::ranges::copy(step_ends(shared.schedule, split), std::back_inserter(ends));
      }
      ASSERT_EQ(ends, step_ends(whole.schedule, tile));
    }
  }
}

TEST(Schedule, CorruptOffsetsAndLengthsStayInsideTheTensors) {
  for (unsigned seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    const Case c(seed, true);
    const Problem& p = c.problem;
    for (int number = 0; number < c.schedule.tiles; ++number) {
      const Tile tile = c.schedule.tile(p, number);
      if (tile.steps == 0) continue;
      ASSERT_GE(min(tile.query_outer, tile.key_outer), 0);
      const int query_end = tile.first_query + c.schedule.tile_queries.value();
      ASSERT_LE(flat_row(p.queries, tile.query_outer, query_end), p.queries.total_rows(p.batch));
      // The producer drops what rounding up to the unit adds.
      ASSERT_LT(tile.key_end, tile.mask.keys + c.schedule.key_unit);
      ASSERT_LE(flat_row(p.keys, tile.key_outer, tile.mask.keys), p.keys.total_rows(p.batch));
      ASSERT_LE(tile.steps, p.keys.rows / c.schedule.block_n.value() + 1);
    }
  }
}

/// Every preprocess task of a KV head's queries lies in what its tiles wait for, and no other does.
void expect_needed_by_its_own_keys(const sm90::PrePostTasks& tasks, int number) {
  const Tile tile = tasks.schedule.tile(tasks.problem, number);
  if (tile.steps == 0) return;
  for (int job = 0; job < tasks.problem.batch * tasks.problem.kv_heads; ++job) {
    const int batch = job / tasks.problem.kv_heads, kv_head = job % tasks.problem.kv_heads;
    const Range needed = tasks.needed_by(batch, kv_head);
    EXPECT_EQ(number >= needed.begin && number < needed.end,
              batch == tile.batch && kv_head == tile.kv_head);
  }
}

TEST(PrePostTasks, ATileWaitsForItsOwnTasksAndOnlyForOnesThatExist) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const bool corrupt = seed % 2 == 1;
    const Case c(seed, corrupt);
    const Problem& p = c.problem;
    const DeviceFacts device{0, 90, 7, 1 << 20};
    std::vector<int> counters(sm90::PrePostTasks::counter_count(p, device));
    const auto tasks = sm90::PrePostTasks::of(p, device, counters.data());
    ASSERT_GE((tasks.finished - tasks.preprocessed) * tasks.kRun, tasks.schedule.tiles);
    ASSERT_EQ(tasks.finished_of(p.batch, 0), tasks.postprocessed);
    ASSERT_EQ(tasks.postprocessed + tasks.warps, counters.data() + counters.size());
    for (int batch = 0; batch < p.batch; ++batch) {
      ASSERT_GE(tasks.needed_by(batch, 0).begin, 0);
      ASSERT_LE(tasks.needed_by(batch, p.kv_heads - 1).end, tasks.schedule.tiles);
    }
    for (int number = 0; number < tasks.schedule.tiles && !corrupt; ++number) {
      expect_needed_by_its_own_keys(tasks, number);
    }
  }
}

TEST(Schedule, CausalTilesComeLongestFirst) {
  Problem p;
  p.batch = 2;
  p.heads = 8;
  p.kv_heads = 2;
  p.head_size = p.value_size = 128;
  p.queries.rows = p.keys.rows = 1000;
  p.window.right = 0;
  const Schedule schedule = Schedule::make(p, {128, 64}, {0, 90, 132, 50 << 20});
  ASSERT_EQ(schedule.tile_queries.value(), 32);
  for (int number = 1; number < schedule.tiles; ++number) {
    EXPECT_LE(schedule.tile(p, number).steps, schedule.tile(p, number - 1).steps);
  }
  EXPECT_EQ(schedule.tile(p, schedule.tiles - 1).first_query, -24);
}

template <class Blocks>
std::vector<int> first_keys(Blocks blocks) {
  std::vector<int> keys;
  for (; blocks.more(); blocks.advance()) keys.push_back(blocks.current().first_key);
  return keys;
}

TEST(KeyBlocks, EitherWayTheyAreTheTilesOwn) {
  Tile tile{};
  tile.steps = 3;
  tile.key_end = 150;
  EXPECT_EQ(first_keys(KeyBlocks<64>(tile)), (std::vector{86, 22, -42}));
  EXPECT_EQ(first_keys(KeyBlocks<64, true>(tile, true)), (std::vector{-42, 22, 86}));
  EXPECT_EQ(first_keys(KeyBlocks<64, true>(Range{5, 134})), (std::vector{5, 69, 133}));
  EXPECT_EQ(KeyBlocks<64>::before(tile).ahead(1).first_key, 86);
  EXPECT_TRUE(KeyBlock<64>{22}.is_unmasked({22, 86}));
  EXPECT_FALSE(KeyBlock<64>{22}.is_unmasked({23, 86}) || KeyBlock<64>{22}.is_unmasked({22, 85}));
}

TEST(KeyBlocks, AWalkSkipsExactlyTheBlocksOutsideARange) {
  Tile tile{};
  tile.steps = 5;
  tile.key_end = 20;
  for (int trial = 0; trial < 2 * 20 * 20; ++trial) {
    const Range keys{trial / 2 % 20, trial / 40 + 1};
    if (keys.size() <= 0) continue;
    for (KeyBlocks<4, true> blocks(tile, trial % 2 == 1); blocks.more(); blocks.advance()) {
      const int first = blocks.current().first_key;
      EXPECT_EQ(!blocks.is_short_of(keys) && blocks.reaches(keys),
                first < keys.end && first + 4 > keys.begin);
    }
  }
}

TEST(Divisor, MatchesDivision) {
  constexpr int kMost = std::numeric_limits<int>::max();
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test is meant to repeat.
  for (int trial = 0; trial < 20000; ++trial) {
    const int value = trial < 300 ? trial + 1 : static_cast<int>(random() >> (2 + trial % 29)) + 1;
    const Divisor divisor(value);
    const int multiple = kMost / value * value;
    for (const int number : {0, value - 1, value, multiple - 1, multiple, kMost}) {
      ASSERT_EQ(divisor.divide(number), number / value) << number << " / " << value;
    }
  }
}

}  // namespace
}  // namespace instride::attention
