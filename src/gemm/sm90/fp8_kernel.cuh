// Products of two fp8_block factors that are stored along the depth, on FP8 wgmma.
//
// Warp roles. Blocks run in pairs, one a multiprocessor, until the tiles run out. In warpgroup 0
// one warp loads a, one thread claims tiles, and one warp loads b and its scales. Warpgroups 1 and
// 2 multiply and run the epilogue.
//
// Tiles. A pair takes up to 256 rows by 256 columns, and each block half of the columns. A step is
// one block of 128. A warpgroup takes every other slab of 64 rows: it multiplies the slab's step,
// and then scales the result into float32 sums while the other warpgroup has the tensor cores.
//
// Barriers. A full and an empty barrier for each slot of the tile feed and for each stage. A stage
// is empty once the warps of both blocks have read it. A named barrier for each warpgroup's piece.
#pragma once

#include "device/wgmma.cuh"
#include "gemm/sm90/finish.cuh"

namespace instride::gemm::sm90::fp8 {

inline constexpr int kStages = 4;

template <class T>
struct Storage {
  /// Two codes pass for one 16-bit element.
  struct Stage {
    SharedTile<T, kBlockColumns, kPanelColumns> b;
    Square<T> a[kMostRows / kSlabLines];
  };

  Stage stages[kStages];
  ShortPiece<T> pieces[2];
  /// In the order of `place_of`. There is no room for a's, which go straight to registers.
  alignas(16) float b_scales[kStages][kBlockColumns];
  TileFeed tiles;
  Ring<kStages> ring;

  /// Puts four of a thread's columns side by side.
  static INSTRIDE_DEVICE int place_of(int column) {
    return (column & ~14) | (column & 6) * 2 | (column & 8) / 4;
  }

  INSTRIDE_DEVICE void initialize() {
    tiles.initialize(2 + kProductWarps);
    ring.initialize(2 * kProductWarps, 2 + 32);
    publish_barriers();
  }
};

INSTRIDE_DEVICE const float* scale_of_a(const ScaledParams& params, const quant::ScaleMatrix& scales,
                                        const Tile& tile, int row, int step) {
  const quant::Problem& a = params.a_side.codes;
  const unsigned line = tile.first_row + lesser(row, tile.rows - 1);
  return static_cast<const float*>(a.scales.data) + scales.first +
         (a.squares ? line / 128 : line) * a.scales.line + static_cast<unsigned>(step) * a.scales.along;
}

/// A whole warp.
template <class T>
INSTRIDE_DEVICE void load_a(const ScaledParams& params, Storage<T>& shared) {
  Cursor<TileFeed::kSlots> tile_cursor;
  Cursor<kStages> cursor;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    const Range steps = steps_of(params.work.schedule, tile);
    const CodeLoader loader(params, tile, false);
    for (int step = steps.begin; step < steps.end; ++step, cursor.advance()) {
      Barrier& full = shared.ring.acquire(cursor);
      __syncwarp();
      if (elect_one()) {
        load_a_slabs(params, loader, tile, step, shared.stages[cursor.stage()].a->address(), full);
      }
      // The multipliers fetch all later scales ahead for themselves.
      if (step >= steps.begin + 4) continue;
#pragma unroll 1
      for (int row = lane_index() + 32 * rank_in_pair(); row < tile.rows; row += 64) {
        prefetch_to_l2(scale_of_a(params, loader.stretch().scales, tile, row, step));
      }
    }
  }
  shared.ring.drain(cursor, kStages);
}

template <class T>
class Multiplier {
 public:
  INSTRIDE_DEVICE Multiplier(const ScaledParams& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warpgroup_(warp / 4), warp_(warp % 4) {}

  INSTRIDE_DEVICE void run() {
    const Finish& finish = params_.work.finish;
    // Each half of a block's columns lies in one square.
    const bool in_squares =
        params_.b_side.codes.squares && !(finish.spreads() && finish.glu.run.value() % 64 != 0);
    Cursor<TileFeed::kSlots> tile_cursor;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_cursor)).rows != 0;) {
      Sums sums = {};
      in_squares ? multiply<true>(sums, tile) : multiply<false>(sums, tile);
      finish_sums(finish, tile, sums, finish.alpha, piece(), warpgroup_, *this);
    }
  }

  INSTRIDE_DEVICE void meet() const { device::meet<kWarpgroupThreads>(warpgroup_); }

  INSTRIDE_DEVICE void stage(const Fragment<T, 128>& half) const {
    warp_store(piece().narrow, 16 * warp_, half);
  }

  INSTRIDE_DEVICE void stage_wide(const Sums& sums, int round) const {
    if (warp_ / 2 != round % 2) return;
    const int row = unhoisted(16 * (warp_ % 2) + sums->row(0));
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      reinterpret_cast<float2&>(piece().wide_at(row + i % 4 * 4, sums->column(i / 4 * 2))) = {
          sums[0].values[i], sums[0].values[i + 1]};
    }
  }

  INSTRIDE_DEVICE void move_on(Sums& sums, int round) const {
    if (round == 1) sums[0] = sums[1];
  }

 private:
  /// Of the thread's two rows in each slab. The threads of a quad hold those of four steps.
  struct RowScales {
    float of[2][2];
  };

  INSTRIDE_DEVICE ShortPiece<T>& piece() const { return shared_.pieces[warpgroup_]; }

  template <bool InSquares>
  INSTRIDE_DEVICE void multiply(Sums& sums, const Tile& tile) {
    const Schedule& schedule = params_.work.schedule;
    const Range steps = steps_of(schedule, tile);
    if (steps.size() == 0) return;
    const quant::ScaleMatrix matrix =
        params_.a_side.codes.stretch(stretch_index(schedule, tile, false)).scales;
    const auto fetch = [&](int first_step) {
      const int lane = unhoisted(lane_index());
      const int step = lesser(first_step + lane % 4, steps.end - 1);
      RowScales scales;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 128 * (i / 2) + 64 * warpgroup_ + 16 * warp_ + 8 * (i % 2) + lane / 4;
        scales.of[i / 2][i % 2] = *scale_of_a(params_, matrix, tile, row, step);
      }
      return scales;
    };
    RowScales scales, next = fetch(steps.begin);
    const int own_rows = tile.rows - 64 * warpgroup_;
#pragma unroll 1
    for (int done = 0; done < steps.size(); ++done, cursor_.advance()) {
      shared_.ring.wait(cursor_);
      Accumulator<128> part;
      if (own_rows <= 0) {
        release();
        continue;
      }
      start(part, 0);
      if (done % 4 == 0) {
        scales = next;
        next = fetch(steps.begin + done + 4);
      }
      promote<InSquares>(sums[0], part, scales.of[0], done, own_rows <= 128);
      if (own_rows <= 128) continue;
      start(part, 1);
      promote<InSquares>(sums[1], part, scales.of[1], done, true);
    }
  }

  INSTRIDE_DEVICE void start(Accumulator<128>& part, int slab) const {
    const auto& stage = shared_.stages[cursor_.stage()];
    warpgroup_multiply_e4m3(part, stage.a[2 * slab + warpgroup_], stage.b);
  }

  /// Waits for `part`, and adds it. Whatever can be done before the wait is.
  template <bool InSquares>
  INSTRIDE_DEVICE void promote(Accumulator<128>& sums, Accumulator<128>& part,
                               const float (&of_quad)[2], int done, bool releases) const {
    const float* of_b = shared_.b_scales[cursor_.stage()];
    const float of_a[2] = {__shfl_sync(kWholeWarp, of_quad[0], done, 4),
                           __shfl_sync(kWholeWarp, of_quad[1], done, 4)};
    if constexpr (InSquares) {
      float both[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) both[i] = pinned(of_a[i % 2] * of_b[i / 2 * 64]);
      warpgroup_wait<0>(part);
      if (releases) release();
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        sums.values[i] = fmaf(part.values[i], both[i / 32 * 2 + i / 2 % 2], sums.values[i]);
      }
    } else {
      constexpr int kAhead = 3;
      Chunk<float> fours[8];
      const auto load = [&](int i) { fours[i] = Chunk<float>::load(of_b + 16 * i + lane_index() % 4 * 4); };
#pragma unroll
      for (int i = 0; i < kAhead; ++i) load(i);
      warpgroup_wait<0>(part);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (i % 8 == 0 && i / 8 + kAhead < 8) load(i / 8 + kAhead);
        const float both = of_a[i / 2 % 2] * fours[i / 8][i / 4 % 2 * 2 + i % 2];
        sums.values[i] = fmaf(part.values[i], both, sums.values[i]);
      }
      if (releases) release();
    }
    pin(sums);
  }

  static INSTRIDE_DEVICE float pinned(float value) {
    asm volatile("" : "+f"(value));
    return value;
  }

  INSTRIDE_DEVICE void release() const {
    __syncwarp();
    if (lane_index() < 2) shared_.ring.release_in(lane_index(), cursor_);
  }

  const ScaledParams& params_;
  Storage<T>& shared_;
  const int warpgroup_, warp_;
  Cursor<kStages> cursor_;
};

template <class T>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kWarpgroupThreads, 1)
    product_kernel(const __grid_constant__ ScaledParams params) {
  constexpr int kAtLaunch = 168, kLoaderRegisters = 40, kMultiplierRegisters = 232;
  auto& shared = shared_storage<Storage<T>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize();
  if (threadIdx.x == 32) prefetch_tensor_map(params.a);
  if (threadIdx.x == 64) prefetch_tensor_map(params.b);
  const Tile first = begin_pair(params.work, warp);

  if (warp < 4) {
    set_registers<kLoaderRegisters, kAtLaunch>();
    if (warp == 0) {
      load_a(params, shared);
    } else if (warp == 1) {
      claim_tiles(params.work, shared.tiles, first);
    } else if (warp == 2) {
      load_b_codes(
          params, shared.tiles, shared.ring, kStages,
          [&](Cursor<kStages> at) { return shared.stages[at.stage()].b.address(); },
          [&](Cursor<kStages> at) {
            return reinterpret_cast<std::uint32_t*>(shared.b_scales[at.stage()]);
          },
          [](int column) { return Storage<T>::place_of(column); });
    }
  } else {
    set_registers<kMultiplierRegisters, kAtLaunch>();
    Multiplier<T>(params, shared, warp - 4).run();
  }
}

template <class T>
Status multiply(const Work& work, const Product& product, const Launch& launch) {
  ScaledParams params{};
  params.work = work;
  INSTRIDE_TRY(set_side(params.a_side, params.a, *product.a_codes, work.a, work.schedule));
  INSTRIDE_TRY(set_side(params.b_side, params.b, *product.b_codes, work.b, work.schedule));
  return launch_pairs<product_kernel<T>, Storage<T>>(3, params, launch);
}

}  // namespace instride::gemm::sm90::fp8
