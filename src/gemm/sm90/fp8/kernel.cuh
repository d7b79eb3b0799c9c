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
#include "gemm/sm90/consumer_epilogue.cuh"

namespace instride::gemm::sm90::fp8 {

inline constexpr int kStages = 4;

struct Params : ScaledParams {
  bool in_squares;  ///< Each half of a block's columns lies in one of b's squares.
};

template <class T>
struct Storage {
  struct Stage {
    SharedTile<Fp8, kBlockColumns, kPanelRowBytes> b;
    Tile64<Fp8> a[kMostRows / kSlabLines];
  };

  Stage stages[kStages];
  ShortPiece<T> pieces[2];
  /// In the order of `place_by_thread`. There is no room for a's, which go straight to registers.
  alignas(16) float b_scales[kStages][kBlockColumns];
  TileFeed tiles;
  Pipeline<kStages> ring;

  INSTRIDE_DEVICE void initialize(bool in_squares) {
    tiles.initialize(2 + kProductWarps);
    ring.initialize(2 * kProductWarps, 2 + (in_squares ? 2 : 32));
    publish_barriers();
  }
};

/// A whole warp.
template <class T>
INSTRIDE_DEVICE void load_a(const ScaledParams& params, Storage<T>& shared) {
  PipelineState<TileFeed::kSlots> tile_cursor;
  PipelineState<kStages> cursor;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_cursor)).rows != 0;) {
    const Range steps = steps_of(params.work.schedule, tile);
    const SlabLoader loader(params.a_side, params.a, params.work.a, params.a_side.stretch_of(tile));
    for (int step = steps.begin; step < steps.end; ++step, cursor.advance()) {
      Barrier& full = shared.ring.acquire(cursor);
      __syncwarp();
      if (elect_one()) {
        full.arrive_expecting(ceil_div(tile.rows, kSlabLines) * sizeof(Tile64<Fp8>));
        loader.load<true>(shared.stages[cursor.stage()].a[cluster_rank()].address(),
                          2 * sizeof(Tile64<Fp8>), own_lines_of_a(tile), own_slabs_of_a(tile), step,
                          full);
      }
      __syncwarp();
    }
  }
  shared.ring.drain(cursor, kStages);
}

/// A `ScaleLoader` for when only the first line of each slab is needed. Two lanes take one each.
class SquareScaleLoader {
 public:
  INSTRIDE_DEVICE SquareScaleLoader(const QuantizedSide& side, const quant::Stretch& stretch,
                                    int2 lines, int line_end, int first_step)
      : side_(side),
        line_(lane_index() == 0 ? lines.x : lines.y),
        bytes_(line_ < line_end ? 4 : 0),
        source_(static_cast<const float*>(side.codes.scales.data) +
                side.codes.scale_index(stretch, line_, first_step)) {}

  INSTRIDE_DEVICE void load(std::uint32_t* own, Barrier& full) {
    if (lane_index() < 2) {
      // The second lane's own place is 1, and its line's is 64.
      copy_word_async(own + 63 * lane_index(), source_, bytes_);
      full.arrive_after_copies();
    }
    source_ += side_.codes.scales.along;
  }

 private:
  const QuantizedSide& side_;
  const int line_, bytes_;
  const float* source_;
};

template <class T>
class Multiplier {
 public:
  static constexpr bool kCopies = false, kTransposed = false;

  INSTRIDE_DEVICE Multiplier(const Params& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warpgroup_(warp / 4), warp_(warp % 4) {}

  INSTRIDE_DEVICE void run() {
    PipelineState<TileFeed::kSlots> tile_cursor;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_cursor)).rows != 0;) {
      Sums sums = {};
      params_.in_squares ? multiply<true>(sums, tile) : multiply<false>(sums, tile);
      SumsFinisher<T, Params, Multiplier>{params_, tile, piece(), warpgroup_, *this}.finish(
          sums, params_.work.finish.alpha);
    }
    wait_for_bulk_reads();
  }

  INSTRIDE_DEVICE void meet() const { device::named_sync<kWarpgroupThreads>(warpgroup_); }

  INSTRIDE_DEVICE SumsPlace place_of(const Tile& tile, int half, int lane) const {
    const int row = 128 * half + 64 * warpgroup_ + 16 * warp_ + lane / 4;
    return {own_block(tile), {row, row + 8}, 0};
  }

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
  /// For the thread's two rows of a slab: a's scales, and in squares those times b's for each half
  /// of the columns.
  struct Factors {
    float of[2][2];
  };

  /// Of the thread's rows. The threads of a quad hold those of four steps.
  template <int Slabs>
  struct RowScales {
    const float* source;  ///< In the first row.
    int later_rows, steps_left;
    float of[Slabs][2];

    /// Moves on by four steps.
    INSTRIDE_DEVICE void fetch(const quant::Lines& strides) {
#pragma unroll
      for (int i = 0; i < 2 * Slabs; ++i) {
        const int row = min(i / 2 * 128 + i % 2 * 8, unhoisted(later_rows));
        if (steps_left > 0) of[i / 2][i % 2] = source[static_cast<unsigned>(row) * strides.line];
      }
      source += 4 * strides.along;
      steps_left -= 4;
    }
  };

  INSTRIDE_DEVICE ShortPiece<T>& piece() const { return shared_.pieces[warpgroup_]; }

  template <bool InSquares>
  INSTRIDE_DEVICE void multiply(Sums& sums, const Tile& tile) {
    const Range steps = steps_of(params_.work.schedule, tile);
    const int own_rows = tile.rows - 64 * warpgroup_;
    if (own_rows > 0 && steps.size() > 0) {
      return own_rows > 128 ? take_steps<InSquares, 2>(sums, tile, steps)
                            : take_steps<InSquares, 1>(sums, tile, steps);
    }
#pragma unroll 1
    for (int left = steps.size(); left > 0; --left, cursor_.advance()) {
      shared_.ring.wait(cursor_);
      release(cursor_);
    }
  }

  /// Only the promotion lies between one product's end and the next one's start. All else is done
  /// while a product runs, and in the turn before it is needed: ptxas would move it to its use.
  template <bool InSquares, int Slabs>
  INSTRIDE_DEVICE void take_steps(Sums& sums, const Tile& tile, Range steps) {
    const int lane = unhoisted(lane_index()) & 31;
    const int row = min(64 * warpgroup_ + 16 * warp_ + lane / 4, tile.rows - 1);
    const quant::Lines& strides = params_.a_side.codes.scales;
    // a is not in squares.
    const float* source = static_cast<const float*>(strides.data) +
                          params_.a_side.stretch_of(tile).scales.first +
                          static_cast<unsigned>(tile.first_row + row) * strides.line +
                          static_cast<unsigned>(steps.begin + lane % 4) * strides.along;
    RowScales<Slabs> scales{source, tile.rows - 1 - row, steps.size() - lane % 4, {}};
    scales.fetch(strides);

    Accumulator<128> part;
    Factors factors[Slabs];
    const auto begin_step = [&](int done) {
      start(part, 0);
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab)
        factors[slab] = factors_of<InSquares>(scales.of[slab], done);
    };
    shared_.ring.wait(cursor_);
    begin_step(0);
#pragma unroll 1
    for (int done = 1;; ++done) {
      if constexpr (Slabs == 2) {
        promote<InSquares>(sums[0], part, factors[0], cursor_);
        start(part, 1);
      }
      const PipelineState<kStages> at = cursor_;
      cursor_.advance();
      if (done == steps.size()) {
        promote<InSquares>(sums[Slabs - 1], part, factors[Slabs - 1], at);
        return release(at);
      }
      shared_.ring.wait(cursor_);
      promote<InSquares>(sums[Slabs - 1], part, factors[Slabs - 1], at);
      begin_step(done);
      release(at);
      if (done % 4 == 3) scales.fetch(strides);
    }
  }

  INSTRIDE_DEVICE void start(Accumulator<128>& part, int slab) const {
    const auto& stage = shared_.stages[cursor_.stage()];
    wgmma_start(part, k_major(stage.a[2 * slab + warpgroup_]), k_major(stage.b), false);
  }

  template <bool InSquares>
  INSTRIDE_DEVICE Factors factors_of(const float (&of_quad)[2], int done) const {
    Factors factors;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float of_a = __shfl_sync(kWholeWarp, of_quad[row], done, 4);
#pragma unroll
      for (int half = 0; half < (InSquares ? 2 : 1); ++half) {
        factors.of[half][row] =
            InSquares ? of_a * shared_.b_scales[cursor_.stage()][64 * half] : of_a;
      }
    }
    return factors;
  }

  /// Waits for `part`, and adds it.
  template <bool InSquares>
  INSTRIDE_DEVICE void promote(Accumulator<128>& sums, Accumulator<128>& part,
                               const Factors& factors, PipelineState<kStages> at) const {
    if constexpr (InSquares) {
      wgmma_wait<0>(part);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        sums.values[i] = fmaf(part.values[i], factors.of[i / 32][i / 2 % 2], sums.values[i]);
      }
    } else {
      constexpr int kAhead = 3;
      const float* of_b = shared_.b_scales[at.stage()];
      Chunk<float> fours[8];
      const auto load = [&](int i) {
        fours[i] = Chunk<float>::load(of_b + 16 * i + lane_index() % 4 * 4);
      };
#pragma unroll
      for (int i = 0; i < kAhead; ++i) load(i);
      wgmma_wait<0>(part);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (i % 8 == 0 && i / 8 + kAhead < 8) load(i / 8 + kAhead);
        const float both = factors.of[0][i / 2 % 2] * fours[i / 8][i / 4 % 2 * 2 + i % 2];
        sums.values[i] = fmaf(part.values[i], both, sums.values[i]);
      }
    }
    pin(sums);
  }

  INSTRIDE_DEVICE void release(PipelineState<kStages> at) const {
    __syncwarp();
    shared_.ring.warp_release_in_cluster(at);
  }

  const Params& params_;
  Storage<T>& shared_;
  const int warpgroup_, warp_;
  PipelineState<kStages> cursor_;
};

template <class T>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kWarpgroupThreads, 1)
    product_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 168, kLoaderRegisters = 40, kMultiplierRegisters = 232;
  auto& shared = shared_storage<Storage<T>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize(params.in_squares);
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
      const auto slabs = [&](PipelineState<kStages> at) {
        return shared.stages[at.stage()].b.address();
      };
      const auto scales = [&](PipelineState<kStages> at) {
        return reinterpret_cast<std::uint32_t*>(shared.b_scales[at.stage()]) +
               place_by_thread(lane_index());
      };
      params.in_squares ? load_b_codes<SquareScaleLoader>(params, shared.tiles, shared.ring,
                                                          kStages, slabs, scales)
                        : load_b_codes(params, shared.tiles, shared.ring, kStages, slabs, scales);
    }
  } else {
    set_registers<kMultiplierRegisters, kAtLaunch>();
    Multiplier<T>(params, shared, warp - 4).run();
  }
}

template <class T>
Status multiply(const Work& work, const Product& product, const Launch& launch) {
  Params params{};
  params.work = work;
  params.in_squares = product.b_codes->problem.squares &&
                      !(work.finish.spreads() && work.finish.glu.run.value() % 64 != 0);
  INSTRIDE_TRY(set_sides(params, product));
  INSTRIDE_TRY(map_out(params));
  return launch_pairs<product_kernel<T>, Storage<T>>(3, params, launch);
}

}  // namespace instride::gemm::sm90::fp8
