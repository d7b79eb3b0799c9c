// The two roles that fill the 16-bit kernel's stages: by TMA, and by gathering rows.
#pragma once

#include "device/copy.cuh"
#include "gemm/sm90/bf16/storage.cuh"
#include "gemm/sm90/tma_operand.cuh"

namespace instride::gemm::sm90::plain {

/// A whole warp. Each block loads half of the operand that the pair shares, for both.
template <class T>
INSTRIDE_DEVICE void load_tiles(const Params& params, Storage<T>& shared) {
  const Work& work = params.work;
  PipelineState<TileFeed::kSlots> tile_cursor;
  StageCursor cursor;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    cursor.fit(params, tile);
    const int a_rows =
        work.a.tokens != nullptr ? 0 : (tile.rows + params.a_box - 1) & -params.a_box;
    const int b_rows = work.b.tokens != nullptr ? 0 : 64 * params.squares_of_b();
    const int first_row = tile.first_row, origin = tile.depth_origin;
    const int b_outer = work.schedule.split == Split::depth ? origin : tile.group;
    const int b_columns[2] = {work.finish.b_column(own_block(tile), 0),
                              work.finish.b_column(own_block(tile), 1)};
    int depth = tile.first_depth, left = tile.steps;
    if (left < TileFeed::kClaimSteps) shared.tiles.warp_ask_for_next();
    for (; left > 0; --left, depth += kStepDepth, cursor.advance()) {
      if (left == TileFeed::kClaimSteps) shared.tiles.warp_ask_for_next();
      Barrier& full = shared.stage_ring.acquire(cursor);
      __syncwarp();
      if (!elect_one()) continue;
      const Tile64<T>* squares = shared.b(cursor);
      full.arrive_expecting((a_rows + b_rows) * kPanelRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int line = b_columns[half];
        if (b_rows == 0) break;
        const int column = work.b.depth_outer ? line : depth;
        const int3 at{work.b.depth_outer ? depth : line, b_outer, 0};
        if (params.divides_rows) {
          load_box<true>(squares[2 * cluster_rank() + half].address(), params.b, column, at, full);
        } else {
          load_box(squares[half].address(), params.b, column, at, full);
        }
      }
      load_shared_rows(params.a, work.a, squares[2].address(), {first_row, first_row + a_rows},
                       params.a_box, depth, origin, full);
    }
  }
  shared.stage_ring.drain(cursor, cursor.stages());
}

/// Two warps, which copy the operand whose rows are tokens. A pass copies eight rows of a square,
/// with a chunk for each thread.
template <class T>
class Gatherer {
 public:
  INSTRIDE_DEVICE Gatherer(const Params& params, Storage<T>& shared)
      : params_(params),
        shared_(shared),
        row_(static_cast<int>(threadIdx.x / 8 % 8)),
        chunk_(static_cast<int>(threadIdx.x % 8)) {}

  INSTRIDE_DEVICE void run() {
    const Work& work = params_.work;
    PipelineState<TileFeed::kSlots> tile_cursor;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_cursor)).rows != 0;) {
      cursor_.fit(params_, tile);
      tile = params_.own_part(tile);
      if (work.b.tokens != nullptr) {
        copy_down_depth(work.b, tile, 0, own_block(tile) * kBlockColumns, kBlockColumns);
      } else if (work.a.depth_outer) {
        copy_down_depth(work.a, tile, kFirstOfA, tile.first_row, tile.rows);
      } else if (tile.steps > 0) {
        copy_along_depth(work.a, tile);
      }
    }
    wait_for_copies();
  }

 private:
  static constexpr int kPasses = 8, kFirstOfA = 4;

  /// Of the thread's rows of a square. A negative one stands for a row of zeros.
  struct Tokens {
    int of_pass[kPasses];
  };

  /// The thread's chunks of a square. These are found in an earlier turn of a loop than they are
  /// used in. Otherwise ptxas passes them all through one register, for which each copy waits.
  struct Sources {
    const char* of_pass[kPasses];
  };

  /// Whether `locate` serves the square that starts at a column.
  static INSTRIDE_DEVICE bool is_plain(const Matrix& matrix, int column) {
    return column >= 0 && column + 64 <= matrix.columns && matrix.row < 1u << 31;
  }

  INSTRIDE_DEVICE Sources locate(const Matrix& matrix, int column, const Tokens& tokens) const {
    const char* top = unhoisted(static_cast<const char*>(matrix.data) + 2u * column + 16 * chunk_);
    const std::uint64_t row_bytes = unhoisted(2 * static_cast<std::uint32_t>(matrix.row));
    Sources sources;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources.of_pass[pass] =
          unhoisted(top + row_bytes * static_cast<unsigned>(tokens.of_pass[pass]));
    }
    return sources;
  }

  INSTRIDE_DEVICE std::uint32_t target(const Tile64<T>& square, int pass) const {
    return square.address() + square.offset(row_, chunk_) + 8 * pass * kPanelRowBytes;
  }

  /// `across` counts squares from the one that was located.
  INSTRIDE_DEVICE void copy_plain(const Tile64<T>& square, const Sources& sources,
                                  int across) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async(target(square, pass), sources.of_pass[pass] + across * kPanelRowBytes);
    }
  }

  INSTRIDE_DEVICE void copy_any(const Tile64<T>& square, const Matrix& matrix, int first_column,
                                const Tokens& tokens) const {
    const int column = first_column + 8 * chunk_;
    const int bytes = column < 0 ? 0 : 2 * clamp(matrix.columns - column, 0, 8);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = tokens.of_pass[pass];
      copy_async(target(square, pass), matrix.at<T>(0, token, 0) + column, token < 0 ? 0 : bytes);
    }
  }

  /// Every step takes the same tokens, which wait in shared memory. Rows past the tile's repeat its
  /// last.
  INSTRIDE_DEVICE void copy_along_depth(const Operand& a, const Tile& tile) {
    const auto token = [&](int pass) {
      return a.tokens[tile.first_row + min(8 * (4 * chunk_ + pass) + row_, tile.rows - 1)];
    };
    __syncwarp();
    if (chunk_ < 4 && tile.rows > 0)
      shared_.tokens[chunk_][row_] = {token(0), token(1), token(2), token(3)};
    __syncwarp();
    const auto tokens_of = [&](int square) {
      const int4 low = shared_.tokens[2 * square][row_],
                 high = shared_.tokens[2 * square + 1][row_];
      return Tokens{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    };

    const int squares = ceil_div(tile.rows, 64);
    int depth = tile.first_depth;
    Sources sources = locate(a.matrix, depth, tokens_of(0));
    for (; is_plain(a.matrix, depth); depth += kStepDepth) {
      fill_stage([&] {
#pragma unroll 1
        for (int i = 0; i < squares; ++i) {
          const bool last = i + 1 == squares;
          const Tokens next = tokens_of(last ? 0 : i + 1);
          copy_plain(shared_.b(cursor_)[kFirstOfA + i], sources, 0);
          sources = locate(a.matrix, last ? depth + kStepDepth : depth, next);
        }
      });
    }
    for (; depth < tile.first_depth + tile.steps * kStepDepth; depth += kStepDepth) {
      fill_stage([&] {
#pragma unroll 1
        for (int i = 0; i < squares; ++i)
          copy_any(shared_.b(cursor_)[kFirstOfA + i], a.matrix, depth, tokens_of(i));
      });
    }
  }

  /// Each step has tokens of its own, for `width` columns, at most 128, from `first_column`.
  INSTRIDE_DEVICE void copy_down_depth(const Operand& operand, const Tile& tile, int first_square,
                                       int first_column, int width) {
    const int* group_tokens = operand.tokens + tile.depth_origin;
    Tokens tokens;
    const auto fetch = [&](int depth) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = depth + 8 * pass + row_;
        tokens.of_pass[pass] = -1;
        if (row >= 0) tokens.of_pass[pass] = group_tokens[row];
      }
    };
    int depth = tile.first_depth;
    fetch(depth);
    for (int left = tile.steps; left > 0; --left, depth += kStepDepth) {
      const Tile64<T>* squares = shared_.b(cursor_) + first_square;
      if (depth >= 0 && is_plain(operand.matrix, first_column + (width - 1) / 64 * 64)) {
        const Sources sources = locate(operand.matrix, first_column, tokens);
        if (left > 1) fetch(depth + kStepDepth);
        fill_stage([&] {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (64 * i < width) copy_plain(squares[i], sources, i);
          }
        });
      } else {
        fill_stage([&] {
#pragma unroll 1
          for (int i = 0; 64 * i < width; ++i)
            copy_any(squares[i], operand.matrix, first_column + 64 * i, tokens);
        });
        if (left > 1) fetch(depth + kStepDepth);
      }
    }
  }

  template <class Copies>
  INSTRIDE_DEVICE void fill_stage(Copies copies) {
    Barrier& full = shared_.stage_ring.acquire(cursor_);
    copies();
    full.arrive_after_copies();
    cursor_.advance();
  }

  const Params& params_;
  Storage<T>& shared_;
  const int row_, chunk_;
  StageCursor cursor_;
};

}  // namespace instride::gemm::sm90::plain
