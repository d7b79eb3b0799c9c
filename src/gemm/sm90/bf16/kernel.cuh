// Products of 16-bit factors on Hopper. docs/gemm-kernels.md gives the reasons.
//
// Warp roles. Blocks run in pairs, one a multiprocessor, until the tiles run out. In warpgroup 0
// one warp loads by TMA, one thread claims tiles, and two warps gather tokens if there are any.
// Warpgroup 1 runs the epilogue. Warpgroups 2 and 3 multiply.
//
// Tiles. A pair takes up to 256 rows by 256 columns, 64 of the depth at a step. Each block takes
// half of the columns or, if a is gathered, half of the rows. The product is computed transposed: b
// is wgmma's left operand, so a tile's rows set the instruction's width.
//
// Barriers. A full and an empty barrier for each slot of the tile feed, for each stage, and for the
// one piece of results. A stage is empty once the warps of both blocks have read it. Where stages
// lie over the piece, a named barrier keeps the results back until every warp has read its last.
#pragma once

#include "device/store.cuh"
#include "gemm/epilogue/bias.cuh"
#include "gemm/sm90/bf16/producers.cuh"
#include "gemm/sm90/k_step.cuh"

namespace instride::gemm::sm90::plain {

/// A tile's first piece is staged as soon as it is complete. The second is held in registers,
/// rounded, until the epilogue is done with the first, so that the next tile need not wait.
template <class T>
class Multiplier {
 public:
  INSTRIDE_DEVICE Multiplier(const Params& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    const Work& work = params_.work;
    PipelineState<TileFeed::kSlots> tile_cursor;
    Sums sums;
    for (;;) {
      const Tile tile = shared_.tiles.warp_take(tile_cursor);
      const int rows = params_.block_rows(tile.rows), own_rows = params_.own_part(tile).rows;
      steps_left_ = tile.steps;
      const bool multiplies = steps_left_ > 0;
      started_ = false;
      cursor_.fit(params_, tile);
      do {
        if (multiplies) multiply(sums, rows);
        if (holding_) stage(held_);
        holding_ = false;
      } while (steps_left_ > 0);
      if (rows == 0) return;
      if (!multiplies || own_rows == 0) continue;
      if (params_.one_tile_each) named_sync<32 * kProductWarps>();
      const float alpha = work.finish.alpha * group_factor<T>(work.finish, tile.group);
      if (warp_any(alpha != 1)) {
        sums[0].scale_rows({alpha, alpha});
        sums[1].scale_rows({alpha, alpha});
      }
      add_bias<T, true>(sums, work.finish, params_.own_part(tile),
                        [&](int half, int lane) { return place_of(tile, half, lane); });
      const int rows_of[2] = {own_rows, params_.divides_rows ? own_rows : own_rows - kHalfRows};
      Piece<T>::is_wide(work.finish) ? stage_wide(sums, rows_of) : stage_narrow(sums, rows_of);
    }
  }

 private:
  /// The sums are two halves, each the size of a piece. One instruction for both is out of reach:
  /// ptxas allows none that would not fit the registers that a thread has at launch.
  static constexpr int kHalfRows = Piece<T>::kNarrowRows;
  using Sums = Accumulator<kHalfRows>[2];
  using Half = Fragment<T, kHalfRows>;

  template <bool DividesRows, bool TransposedA, bool TransposedB>
  struct Layout {
    static constexpr bool kDividesRows = DividesRows;
    static constexpr bool kTransposedA = TransposedA, kTransposedB = TransposedB;
    static constexpr int kStep = TransposedA ? kTransposedUnit : kUnit;
    static constexpr int kMost = DividesRows ? kHalfRows : kMostRows;
  };

  /// Turns the product's flags into a `Layout`, one at a time.
  template <bool... Known>
  INSTRIDE_DEVICE void multiply(Sums& sums, int rows) {
    if constexpr (sizeof...(Known) == 3) {
      using As = Layout<Known...>;
      with_width<As::kStep, As::kMost>(rows, [&]<int Rows>() { take_steps<As, Rows>(sums); });
    } else {
      const bool flags[] = {params_.divides_rows, params_.work.a.depth_outer,
                            params_.work.b.depth_outer};
      flags[sizeof...(Known)] ? multiply<Known..., true>(sums, rows)
                              : multiply<Known..., false>(sums, rows);
    }
  }

  template <class As, int Rows>
  INSTRIDE_DEVICE void start_step(Sums& sums) {
    const Tile64<T>* squares = shared_.b(cursor_);
    const Tile64<T>* b = squares + warp_ / 4;
    if constexpr (As::kDividesRows) {
      start_k_step<Rows, Rows, As::kTransposedB, As::kTransposedA, T>(
          sums, {b, b + 2}, {squares + 4, squares + 4}, started_);
    } else {
      start_k_step<min(Rows, kHalfRows), Rows - kHalfRows, As::kTransposedB, As::kTransposedA, T>(
          sums, {b, b}, {squares + 2, squares + 4}, started_);
    }
  }

  /// Until the tile is complete, or the held piece can be staged.
  template <class As, int Rows>
  INSTRIDE_DEVICE void take_steps(Sums& sums) {
    bool releases = false;
    PipelineState<kMostStages> previous;
#pragma unroll 1
    do {
      shared_.stage_ring.wait(cursor_);
      if (As::kDividesRows || (As::kTransposedA && params_.gathers)) fence_for_async_reads();
      start_step<As, Rows>(sums);
      started_ = true;
      wgmma_wait<1>();
      if (releases) shared_.stage_ring.warp_release_in_cluster(previous);
      releases = true;
      previous = cursor_;
      cursor_.advance();
    } while (--steps_left_ > 0 &&
             !(holding_ && warp_any(shared_.piece_ring.is_free(piece_cursor_))));
    wgmma_wait<0>(sums[0], sums[1]);
    shared_.stage_ring.warp_release_in_cluster(previous);
  }

  INSTRIDE_DEVICE SumsPlace place_of(const Tile& tile, int half, int lane) const {
    const int column = 16 * warp_ + lane / 4;
    const bool divides_rows = params_.divides_rows;
    return {divides_rows ? 2 * tile.column + half : own_block(tile),
            {column, column + 8},
            divides_rows ? 0 : half * kHalfRows};
  }

  INSTRIDE_DEVICE void stage_narrow(const Sums& sums, const int (&rows)[2]) {
    held_.round_from(sums[0]);
    stage(held_);
    holding_ = rows[1] > 0;
    held_.round_from(sums[1]);
  }

  INSTRIDE_DEVICE void stage(const Half& half) {
    shared_.piece_ring.acquire(piece_cursor_);
#pragma unroll
    for (int slice = 0; slice < half.kSlices; ++slice) {
      store_matrices<true>(block_address<Role::a_m_major>(shared_.piece.narrow, 16 * slice, warp_),
                           half.slices[slice]);
    }
    announce();
  }

  INSTRIDE_DEVICE void stage_wide(const Sums& sums, const int (&rows)[2]) {
    constexpr int kRows = Piece<T>::kWideRows;
    // The permutation of a row's columns is the same in all of a thread's rows.
    float* const own[2] = {&shared_.piece.wide_at(sums->column(0), 16 * warp_ + sums->row(0)),
                           &shared_.piece.wide_at(sums->column(0), 16 * warp_ + sums->row(1))};
#pragma unroll
    for (int first = 0; first < kMostRows; first += kRows) {
      if (first % kHalfRows >= rows[first / kHalfRows]) continue;
      shared_.piece_ring.acquire(piece_cursor_);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        own[i % 2][sums->column_step(i / 2) * kBlockColumns] =
            sums[first / kHalfRows].at(i % 2, first % kHalfRows / 4 + i / 2);
      }
      announce();
    }
    held_ = {};  // Or the compiler keeps the old one's registers, which `add_bias` needs.
  }

  INSTRIDE_DEVICE void announce() {
    __syncwarp();
    if (lane_index() == 0) shared_.piece_ring.commit(piece_cursor_);
    piece_cursor_.advance();
  }

  const Params& params_;
  Storage<T>& shared_;
  const int warp_;
  StageCursor cursor_;
  PipelineState<1> piece_cursor_;
  int steps_left_ = 0;
  bool started_ = false, holding_ = false;
  Half held_;
};

template <class T>
INSTRIDE_DEVICE void finish_tiles(const Params& params, Storage<T>& shared) {
  PipelineState<TileFeed::kSlots> tile_cursor;
  PipelineState<1> cursor;
  constexpr unsigned kNapNanoseconds = 100;
  const auto wait = [&]() -> Piece<T>& {
    shared.piece_ring.wait_idly(cursor, kNapNanoseconds);
    return shared.piece;
  };
  const auto release = [&] {
    __syncwarp();
    shared.piece_ring.warp_release(cursor);
  };
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    tile = params.own_part(tile);
    int block = params.divides_rows ? 2 * tile.column : own_block(tile);
#pragma unroll 1
    for (int left = tile.rows == 0 ? 0 : params.squares_of_b() / 2; left > 0; --left, ++block) {
      // The shuffle keeps every epilogue's addresses from being hoisted, and then spilled.
      const int thread = __shfl_sync(kWholeWarp, threadIdx.x % kFinishThreads, lane_index());
      const Finisher<T> finisher(params.work.finish, tile, block, thread);
      tile.steps == 0 ? finisher.clear() : finisher.finish(wait, release);
    }
  }
}

template <class T>
__global__ void __cluster_dims__(2) __launch_bounds__(4 * kWarpgroupThreads, 1)
    product_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 128, kLoaderRegisters = 48, kFinisherRegisters = 112;
  constexpr int kMultiplierRegisters = (4 * kAtLaunch - kLoaderRegisters - kFinisherRegisters) / 2;
  auto& shared = shared_storage<Storage<T>>();
  const Work& work = params.work;
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize(params.gathers);
  if (threadIdx.x == 32 && work.a.tokens == nullptr) prefetch_tensor_map(params.a);
  if (threadIdx.x == 64 && work.b.tokens == nullptr) prefetch_tensor_map(params.b);
  const Tile first = begin_pair(work, warp);

  if (warp < 4) {
    set_registers<kLoaderRegisters, kAtLaunch>();
    if (warp == 0) {
      load_tiles(params, shared);
    } else if (warp == 1) {
      claim_tiles(work, shared.tiles, first);
    } else if (params.gathers) {
      Gatherer<T>(params, shared).run();
    }
  } else if (warp < 8) {
    set_registers<kFinisherRegisters, kAtLaunch>();
    finish_tiles(params, shared);
  } else {
    set_registers<kMultiplierRegisters, kAtLaunch>();
    Multiplier<T>(params, shared, warp - 8).run();
  }
}

template <class T>
Status multiply(const Work& work, const Product& /*product*/, const Launch& launch) {
  static_assert(offsetof(Storage<T>, piece) == StageCursor::kRingBytes);
  Params params;
  params.work = work;
  params.divides_rows = work.a.tokens != nullptr;
  params.gathers = work.a.tokens != nullptr || work.b.tokens != nullptr;
  params.one_tile_each =
      work.counter == nullptr && work.schedule.bound() <= pairs_of(launch.device);
  params.a_box = work.a.depth_outer || params.divides_rows ? 64 : params.one_tile_each ? 16 : 32;
  INSTRIDE_TRY(map_operand(params.a, work.a, work, params.a_box));
  INSTRIDE_TRY(map_operand(params.b, work.b, work, 64));
  return launch_pairs<product_kernel<T>, Storage<T>>(4, params, launch);
}

}  // namespace instride::gemm::sm90::plain
