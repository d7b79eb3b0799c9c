// Cuts an output into numbered tiles.
#pragma once

#include <optional>

#include "gemm/cpu/task.hpp"

namespace instride::gemm::cpu {

/// Cuts columns into ranges of at most `most`, each within one run or made of whole runs.
class ColumnCut {
 public:
  explicit ColumnCut(int columns, int most = kTileColumns, int run = 1)
      : columns_(columns),
        most_(most),
        span_(max(run, most / run * run)),
        per_span_(ceil_div<std::int64_t>(span_, most)) {}

  int count() const { return ceil_div<std::int64_t>(columns_, span_) * per_span_; }

  Range operator[](int index) const {
    const Range span = first_of({index / per_span_ * span_, columns_}, span_);
    return first_of({span.begin + index % per_span_ * most_, span.end}, most_);
  }

 private:
  int columns_, most_, span_, per_span_;
};

/// An output of `rows` by the cut's columns, with a K of `k`.
struct Tiling {
  Grouping grouping = Grouping::none;
  int rows = 0, k = 0;
  ColumnCut columns;
  bool with_rest = false;  ///< Grouped along M: the rest has tiles too.
};

/// Finds tiles by number: by group, then column, then row. Each thread has its own, so no list is
/// stored.
class TileScheduler {
 public:
  TileScheduler(const Groups& groups, const Tiling& tiling) : groups_(groups), tiling_(tiling) {}

  /// `number` must not fall from one call to the next. Empty past the last tile.
  std::optional<Tile> seek(std::int64_t number) {
    while (row_tiles_ == 0 || number >= end_) {
      if (!enter_next_group()) return {};
    }
    const auto column_tile = static_cast<int>((number - begin_) / row_tiles_);
    const auto row_tile = static_cast<int>((number - begin_) % row_tiles_);
    const bool is_rest = tiling_.grouping == Grouping::m && group_ == groups_.count;
    return Tile{
        .group = is_rest ? Tile::kRest : static_cast<int>(group_),
        .rows = first_of({rows().begin + row_tile * kTileRows, rows().end}, kTileRows),
        .columns = tiling_.columns[column_tile],
        .k = tiling_.grouping == Grouping::k ? current_.owned : Range{0, tiling_.k},
        .group_rows = rows().size(),
        .column_tile = column_tile,
        .faulty = current_.faulty,
    };
  }

 private:
  Range rows() const {
    return tiling_.grouping == Grouping::m ? current_.owned : Range{0, tiling_.rows};
  }

  bool enter_next_group() {
    ++group_;
    if (tiling_.grouping == Grouping::none) {
      if (group_ > 0) return false;
    } else if (group_ < groups_.count ||
               (group_ == groups_.count && tiling_.grouping == Grouping::m && tiling_.with_rest)) {
      current_ = quant::next_group(current_, groups_.offsets, static_cast<int>(group_),
                                   groups_.count, groups_.rows);
    } else {
      return false;
    }
    row_tiles_ = ceil_div<std::int64_t>(rows().size(), kTileRows);
    begin_ = end_;
    end_ += row_tiles_ * tiling_.columns.count();
    return true;
  }

  const Groups& groups_;
  Tiling tiling_;
  std::int64_t group_ = -1;
  quant::Group current_;
  std::int64_t row_tiles_ = 0;
  std::int64_t begin_ = 0, end_ = 0;  // The numbers of this group's tiles.
};

}  // namespace instride::gemm::cpu
