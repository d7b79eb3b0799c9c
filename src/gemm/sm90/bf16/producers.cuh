// The two producers that fill the 16-bit kernel's stages: by TMA, and by gathering rows.
#pragma once

#include "device/copy.cuh"
#include "gemm/sm90/bf16/storage.cuh"
#include "gemm/sm90/tma_operand.cuh"

namespace instride::gemm::sm90::bf16 {

/// A whole warp. Each block loads half of the operand that the cluster shares, for both.
template <class T>
INSTRIDE_DEVICE void tma_producer(const Params& params, Storage<T>& shared) {
  const Work& work = params.work;
  PipelineState<TileScheduler::kSlots> tile_state;
  StageState state;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    state.fit(params, tile);
    const int a_rows =
        work.a.tokens != nullptr ? 0 : (tile.rows + params.a_box - 1) & -params.a_box;
    const int b_rows = work.b.tokens != nullptr ? 0 : 64 * params.panels_of_b();
    const int first_row = tile.first_row, origin = tile.k_origin;
    const int b_outer = work.schedule.grouping == Grouping::k ? origin : tile.group;
    const int b_columns[2] = {work.epilogue.b_column(own_block(tile), 0),
                              work.epilogue.b_column(own_block(tile), 1)};
    int k = tile.first_k, left = tile.steps;
    if (left < TileScheduler::kLookAheadSteps) shared.tiles.warp_ask_for_next();
    for (; left > 0; --left, k += kStepK, state.advance()) {
      if (left == TileScheduler::kLookAheadSteps) shared.tiles.warp_ask_for_next();
      Barrier& full = shared.stage_pipeline.acquire(state);
      __syncwarp();
      if (!elect_one()) continue;
      // Load b, and then this block's half of a.
      const Tile64<T>* panels = shared.b(state);
      full.arrive_expecting((a_rows + b_rows) * kPanelRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int line = b_columns[half];
        if (b_rows == 0) break;
        const int column = work.b.mn_major ? line : k;
        const int3 at{work.b.mn_major ? k : line, b_outer, 0};
        if (params.divides_rows) {
          load_box<true>(panels[2 * cluster_rank() + half].address(), params.b, column, at, full);
        } else {
          load_box(panels[half].address(), params.b, column, at, full);
        }
      }
      load_shared_rows(params.a, work.a, panels[2].address(), {first_row, first_row + a_rows},
                       params.a_box, k, origin, full);
    }
  }
  shared.stage_pipeline.drain(state, state.stages());
}

/// Two warps, which copy the operand whose rows are tokens. A pass copies eight rows of a panel,
/// with a chunk for each thread.
template <class T>
class GatherProducer {
 public:
  INSTRIDE_DEVICE GatherProducer(const Params& params, Storage<T>& shared)
      : params_(params),
        shared_(shared),
        row_(static_cast<int>(threadIdx.x / 8 % 8)),
        chunk_(static_cast<int>(threadIdx.x % 8)) {}

  INSTRIDE_DEVICE void run() {
    const Work& work = params_.work;
    PipelineState<TileScheduler::kSlots> tile_state;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_state)).rows != 0;) {
      state_.fit(params_, tile);
      tile = params_.own_part(tile);
      if (work.b.tokens != nullptr) {
        copy_mn_major(work.b, tile, 0, own_block(tile) * kBlockColumns, kBlockColumns);
      } else if (work.a.mn_major) {
        copy_mn_major(work.a, tile, kFirstOfA, tile.first_row, tile.rows);
      } else if (tile.steps > 0) {
        copy_k_major(work.a, tile);
      }
    }
    wait_for_copies();
  }

 private:
  static constexpr int kPasses = 8, kFirstOfA = 4;

  /// Of the thread's rows of a panel. A negative one stands for a row of zeros.
  struct Tokens {
    int of_pass[kPasses];
  };

  /// The thread's chunks of a panel. These are found in an earlier iteration than they are used in.
  /// Otherwise ptxas passes them all through one register, for which each copy waits.
  struct Sources {
    const char* of_pass[kPasses];
  };

  /// Whether `locate` serves the panel that starts at a column.
  static INSTRIDE_DEVICE bool is_plain(const Matrix& matrix, int column) {
    return column >= 0 && column + 64 <= matrix.columns && matrix.row_stride() < 1u << 31;
  }

  INSTRIDE_DEVICE Sources locate(const Matrix& matrix, int column, const Tokens& tokens) const {
    const char* top = unhoisted(static_cast<const char*>(matrix.data) + 2u * column + 16 * chunk_);
    const std::uint64_t row_bytes = unhoisted(2 * static_cast<std::uint32_t>(matrix.row_stride()));
    Sources sources;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources.of_pass[pass] =
          unhoisted(top + row_bytes * static_cast<unsigned>(tokens.of_pass[pass]));
    }
    return sources;
  }

  INSTRIDE_DEVICE std::uint32_t target(const Tile64<T>& panel, int pass) const {
    return panel.address() + panel.offset(row_, chunk_) + 8 * pass * kPanelRowBytes;
  }

  /// `across` counts panels from the one that was located.
  INSTRIDE_DEVICE void copy_plain(const Tile64<T>& panel, const Sources& sources,
                                  int across) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async(target(panel, pass), sources.of_pass[pass] + across * kPanelRowBytes);
    }
  }

  INSTRIDE_DEVICE void copy_any(const Tile64<T>& panel, const Matrix& matrix, int first_column,
                                const Tokens& tokens) const {
    const int column = first_column + 8 * chunk_;
    const int bytes = column < 0 ? 0 : 2 * clamp(matrix.columns - column, 0, 8);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = tokens.of_pass[pass];
      copy_async(target(panel, pass), matrix.at<T>(0, token, 0) + column, token < 0 ? 0 : bytes);
    }
  }

  /// Every step takes the same tokens, which wait in shared memory. Rows past the tile's repeat its
  /// last.
  INSTRIDE_DEVICE void copy_k_major(const Operand& a, const Tile& tile) {
    const auto token = [&](int pass) {
      return a.tokens[tile.first_row + min(8 * (4 * chunk_ + pass) + row_, tile.rows - 1)];
    };
    __syncwarp();
    if (chunk_ < 4 && tile.rows > 0)
      shared_.tokens[chunk_][row_] = {token(0), token(1), token(2), token(3)};
    __syncwarp();
    const auto tokens_of = [&](int panel) {
      const int4 low = shared_.tokens[2 * panel][row_], high = shared_.tokens[2 * panel + 1][row_];
      return Tokens{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    };

    const int panels = ceil_div(tile.rows, 64);
    int k = tile.first_k;
    Sources sources = locate(a.matrix, k, tokens_of(0));
    for (; is_plain(a.matrix, k); k += kStepK) {
      fill_stage([&] {
#pragma unroll 1
        for (int i = 0; i < panels; ++i) {
          const bool last = i + 1 == panels;
          const Tokens next = tokens_of(last ? 0 : i + 1);
          copy_plain(shared_.b(state_)[kFirstOfA + i], sources, 0);
          sources = locate(a.matrix, last ? k + kStepK : k, next);
        }
      });
    }
    for (; k < tile.first_k + tile.steps * kStepK; k += kStepK) {
      fill_stage([&] {
#pragma unroll 1
        for (int i = 0; i < panels; ++i)
          copy_any(shared_.b(state_)[kFirstOfA + i], a.matrix, k, tokens_of(i));
      });
    }
  }

  /// Each step has tokens of its own, for `width` columns, at most 128, from `first_column`.
  INSTRIDE_DEVICE void copy_mn_major(const Operand& operand, const Tile& tile, int first_panel,
                                     int first_column, int width) {
    const int* group_tokens = operand.tokens + tile.k_origin;
    Tokens tokens;
    const auto fetch = [&](int k) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = k + 8 * pass + row_;
        tokens.of_pass[pass] = -1;
        if (row >= 0) tokens.of_pass[pass] = group_tokens[row];
      }
    };
    int k = tile.first_k;
    fetch(k);
    for (int left = tile.steps; left > 0; --left, k += kStepK) {
      const Tile64<T>* panels = shared_.b(state_) + first_panel;
      if (k >= 0 && is_plain(operand.matrix, first_column + (width - 1) / 64 * 64)) {
        const Sources sources = locate(operand.matrix, first_column, tokens);
        if (left > 1) fetch(k + kStepK);
        fill_stage([&] {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (64 * i < width) copy_plain(panels[i], sources, i);
          }
        });
      } else {
        fill_stage([&] {
#pragma unroll 1
          for (int i = 0; 64 * i < width; ++i)
            copy_any(panels[i], operand.matrix, first_column + 64 * i, tokens);
        });
        if (left > 1) fetch(k + kStepK);
      }
    }
  }

  template <class Copies>
  INSTRIDE_DEVICE void fill_stage(Copies copies) {
    Barrier& full = shared_.stage_pipeline.acquire(state_);
    copies();
    full.arrive_after_copies();
    state_.advance();
  }

  const Params& params_;
  Storage<T>& shared_;
  const int row_, chunk_;
  StageState state_;
};

}  // namespace instride::gemm::sm90::bf16
