// `gemm_fp8`: two K-major fp8_block operands, on FP8 wgmma. docs/gemm-kernels.md gives the reasons.
//
// Warp roles. Persistent clusters of two blocks, a block to an SM. In warpgroup 0 one warp produces
// a, one thread is the tile scheduler, and one warp produces b and its scales. Warpgroups 1 and 2
// are the consumers, and run the epilogue.
//
// Tiles. A cluster takes up to 256 rows by 256 columns, and each block half of the columns. A step
// is the 128 of K that share a scale. A warpgroup takes every other slab of 64 rows: it multiplies
// the slab's step, and then promotes the partial result, scaling it into float32 accumulators,
// while the other warpgroup has the tensor cores.
//
// Barriers. A full and an empty barrier for each slot of the tile scheduler and for each stage. A
// stage is empty once the warps of both blocks have read it. A named barrier for each warpgroup's
// subtile.
#include "device/wgmma.cuh"
#include "gemm/sm90/consumer_epilogue.cuh"

namespace instride::gemm::sm90 {
namespace fp8 {

inline constexpr int kStages = 4;

struct Params : QuantizedParams {
  bool in_squares;  ///< Each half of a block's columns lies in one of b's squares.
};

template <class T>
struct Storage {
  struct Stage {
    SharedTile<Fp8, kBlockColumns, kPanelRowBytes> b;
    Tile64<Fp8> a[kMaxRows / kSlabLines];
  };

  Stage stages[kStages];
  ShortSubtile<T> subtiles[2];
  /// In the order of `place_by_thread`. There is no room for a's, which go straight to registers.
  alignas(16) float b_scales[kStages][kBlockColumns];
  TileScheduler tiles;
  Pipeline<kStages> pipeline;

  INSTRIDE_DEVICE void initialize(bool in_squares) {
    tiles.initialize(2 + kConsumerWarps);
    pipeline.initialize(2 * kConsumerWarps, 2 + (in_squares ? 2 : 32));
    publish_barriers();
  }
};

/// A whole warp.
template <class T>
INSTRIDE_DEVICE void load_a(const QuantizedParams& params, Storage<T>& shared) {
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<kStages> state;
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    const Range steps = steps_of(params.work.schedule, tile);
    const SlabLoader loader(params.a_quant, params.a, params.work.a,
                            params.a_quant.segment_of(tile));
    for (int step = steps.begin; step < steps.end; ++step, state.advance()) {
      Barrier& full = shared.pipeline.acquire(state);
      __syncwarp();
      if (elect_one()) {
        full.arrive_expecting(ceil_div(tile.rows, kSlabLines) * sizeof(Tile64<Fp8>));
        loader.load<true>(shared.stages[state.stage()].a[cluster_rank()].address(),
                          2 * sizeof(Tile64<Fp8>), own_lines_of_a(tile), own_slabs_of_a(tile), step,
                          full);
      }
      __syncwarp();
    }
  }
  shared.pipeline.drain(state, kStages);
}

/// A `ScaleLoader` for when only the first line of each slab is needed. Two lanes take one each.
class SquareScaleLoader {
 public:
  INSTRIDE_DEVICE SquareScaleLoader(const QuantizedSource& side, const quant::Segment& segment,
                                    int2 lines, int line_end, int first_step)
      : side_(side),
        line_(lane_index() == 0 ? lines.x : lines.y),
        bytes_(line_ < line_end ? 4 : 0),
        source_(static_cast<const float*>(side.problem.scales.data) +
                side.problem.scale_index(segment, line_, first_step)) {}

  INSTRIDE_DEVICE void load(std::uint32_t* own, Barrier& full) {
    if (lane_index() < 2) {
      // The second lane's own place is 1, and its line's is 64.
      copy_word_async(own + 63 * lane_index(), source_, bytes_);
      full.arrive_after_copies();
    }
    source_ += side_.problem.scales.along;
  }

 private:
  const QuantizedSource& side_;
  const int line_, bytes_;
  const float* source_;
};

template <class T>
class Consumer {
 public:
  static constexpr bool kCopies = false, kTransposed = false;

  INSTRIDE_DEVICE Consumer(const Params& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warpgroup_(warp / 4), warp_(warp % 4) {}

  INSTRIDE_DEVICE void run() {
    PipelineState<TileScheduler::kSlots> tile_state;
    for (Tile tile; (tile = shared_.tiles.warp_take(tile_state)).rows != 0;) {
      Accumulators acc = {};
      params_.in_squares ? multiply<true>(acc, tile) : multiply<false>(acc, tile);
      ConsumerEpilogue<T, Params, Consumer>{params_, tile, subtile(), warpgroup_, *this}.run(
          acc, params_.work.epilogue.alpha);
    }
    wait_for_bulk_reads();
  }

  INSTRIDE_DEVICE void sync() const { device::named_sync<kWarpgroupThreads>(warpgroup_); }

  INSTRIDE_DEVICE AccumulatorPlace place_of(const Tile& tile, int half, int lane) const {
    const int row = 128 * half + 64 * warpgroup_ + 16 * warp_ + lane / 4;
    return {own_block(tile), {row, row + 8}, 0};
  }

  INSTRIDE_DEVICE void stage(const Fragment<T, 128>& half) const {
    warp_store(subtile().narrow, 16 * warp_, half);
  }

  INSTRIDE_DEVICE void stage_wide(const Accumulators& acc, int round) const {
    if (warp_ / 2 != round % 2) return;
    const int row = unhoisted(16 * (warp_ % 2) + acc->row(0));
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
      reinterpret_cast<float2&>(subtile().wide_at(row + i % 4 * 4, acc->column(i / 4 * 2))) = {
          acc[0].values[i], acc[0].values[i + 1]};
    }
  }

  INSTRIDE_DEVICE void move_on(Accumulators& acc, int round) const {
    if (round == 1) acc[0] = acc[1];
  }

 private:
  /// For the thread's two rows of a slab: a's scales, and in squares those times b's for each half
  /// of the columns.
  struct Scales {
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

  INSTRIDE_DEVICE ShortSubtile<T>& subtile() const { return shared_.subtiles[warpgroup_]; }

  template <bool InSquares>
  INSTRIDE_DEVICE void multiply(Accumulators& acc, const Tile& tile) {
    const Range steps = steps_of(params_.work.schedule, tile);
    const int own_rows = tile.rows - 64 * warpgroup_;
    if (own_rows > 0 && steps.size() > 0) {
      return own_rows > 128 ? main_loop<InSquares, 2>(acc, tile, steps)
                            : main_loop<InSquares, 1>(acc, tile, steps);
    }
#pragma unroll 1
    for (int left = steps.size(); left > 0; --left, state_.advance()) {
      shared_.pipeline.wait(state_);
      release(state_);
    }
  }

  /// Only the promotion lies between one wgmma's end and the next one's start. All else is done
  /// while a wgmma runs, an iteration before it is needed: ptxas would move it to its use.
  template <bool InSquares, int Slabs>
  INSTRIDE_DEVICE void main_loop(Accumulators& acc, const Tile& tile, Range steps) {
    const int lane = unhoisted(lane_index()) & 31;
    const int row = min(64 * warpgroup_ + 16 * warp_ + lane / 4, tile.rows - 1);
    const quant::Lines& strides = params_.a_quant.problem.scales;
    // a is not in squares.
    const float* source = static_cast<const float*>(strides.data) +
                          params_.a_quant.segment_of(tile).scales.first +
                          static_cast<unsigned>(tile.first_row + row) * strides.line +
                          static_cast<unsigned>(steps.begin + lane % 4) * strides.along;
    RowScales<Slabs> scales{source, tile.rows - 1 - row, steps.size() - lane % 4, {}};
    scales.fetch(strides);

    Accumulator<128> partial;
    Scales step_scales[Slabs];
    const auto begin_step = [&](int done) {
      start_wgmma(partial, 0);
#pragma unroll
      for (int slab = 0; slab < Slabs; ++slab)
        step_scales[slab] = scales_of<InSquares>(scales.of[slab], done);
    };
    // Prologue: issue the first step's first slab.
    shared_.pipeline.wait(state_);
    begin_step(0);
#pragma unroll 1
    for (int done = 1;; ++done) {
      // Promote the first slab, and issue the second.
      if constexpr (Slabs == 2) {
        promote<InSquares>(acc[0], partial, step_scales[0], state_);
        start_wgmma(partial, 1);
      }
      const PipelineState<kStages> at = state_;
      state_.advance();
      if (done == steps.size()) {
        promote<InSquares>(acc[Slabs - 1], partial, step_scales[Slabs - 1], at);
        return release(at);
      }
      // Wait for the next stage, promote the last slab, and issue the next step's first.
      shared_.pipeline.wait(state_);
      promote<InSquares>(acc[Slabs - 1], partial, step_scales[Slabs - 1], at);
      begin_step(done);
      // Under that wgmma, release the old stage and fetch a's scales.
      release(at);
      if (done % 4 == 3) scales.fetch(strides);
    }
  }

  INSTRIDE_DEVICE void start_wgmma(Accumulator<128>& partial, int slab) const {
    const auto& stage = shared_.stages[state_.stage()];
    wgmma_start(partial, k_major(stage.a[2 * slab + warpgroup_]), k_major(stage.b), false);
  }

  template <bool InSquares>
  INSTRIDE_DEVICE Scales scales_of(const float (&of_quad)[2], int done) const {
    Scales step_scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float of_a = __shfl_sync(kWholeWarp, of_quad[row], done, 4);
#pragma unroll
      for (int half = 0; half < (InSquares ? 2 : 1); ++half) {
        step_scales.of[half][row] =
            InSquares ? of_a * shared_.b_scales[state_.stage()][64 * half] : of_a;
      }
    }
    return step_scales;
  }

  /// Waits for `partial`, and adds it.
  template <bool InSquares>
  INSTRIDE_DEVICE void promote(Accumulator<128>& acc, Accumulator<128>& partial,
                               const Scales& step_scales, PipelineState<kStages> at) const {
    if constexpr (InSquares) {
      wgmma_wait<0>(partial);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        acc.values[i] = fmaf(partial.values[i], step_scales.of[i / 32][i / 2 % 2], acc.values[i]);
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
      wgmma_wait<0>(partial);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (i % 8 == 0 && i / 8 + kAhead < 8) load(i / 8 + kAhead);
        const float both = step_scales.of[0][i / 2 % 2] * fours[i / 8][i / 4 % 2 * 2 + i % 2];
        acc.values[i] = fmaf(partial.values[i], both, acc.values[i]);
      }
    }
    pin(acc);
  }

  INSTRIDE_DEVICE void release(PipelineState<kStages> at) const {
    __syncwarp();
    shared_.pipeline.warp_release_in_cluster(at);
  }

  const Params& params_;
  Storage<T>& shared_;
  const int warpgroup_, warp_;
  PipelineState<kStages> state_;
};

template <class T>
__global__ void __cluster_dims__(2) __launch_bounds__(3 * kWarpgroupThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 168, kProducerRegisters = 40, kConsumerRegisters = 232;
  auto& shared = shared_storage<Storage<T>>();
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize(params.in_squares);
  if (threadIdx.x == 32) prefetch_tensor_map(params.a);
  if (threadIdx.x == 64) prefetch_tensor_map(params.b);
  const Tile first = begin_cluster(params.work, warp);

  if (warp < 4) {
    set_registers<kProducerRegisters, kAtLaunch>();
    if (warp == 0) {
      load_a(params, shared);
    } else if (warp == 1) {
      schedule_tiles(params.work, shared.tiles, first);
    } else if (warp == 2) {
      const auto slabs = [&](PipelineState<kStages> at) {
        return shared.stages[at.stage()].b.address();
      };
      const auto scales = [&](PipelineState<kStages> at) {
        return reinterpret_cast<std::uint32_t*>(shared.b_scales[at.stage()]) +
               place_by_thread(lane_index());
      };
      params.in_squares
          ? load_quantized_b<SquareScaleLoader>(params, shared.tiles, shared.pipeline, kStages,
                                                slabs, scales)
          : load_quantized_b(params, shared.tiles, shared.pipeline, kStages, slabs, scales);
    }
  } else {
    set_registers<kConsumerRegisters, kAtLaunch>();
    Consumer<T>(params, shared, warp - 4).run();
  }
}

}  // namespace fp8

template <DType Type>
Status launch_fp8(const KernelCall& call, const Launch& launch) {
  using namespace fp8;
  using T = ElementOf<Type>;
  const Work& work = call.work;
  Params params{};
  params.work = work;
  params.in_squares = call.gemm.b_quant->problem.squares &&
                      !(work.epilogue.spreads() && work.epilogue.glu.run.value() % 64 != 0);
  INSTRIDE_TRY(set_sources(params, call.gemm));
  INSTRIDE_TRY(map_out(params));
  return launch_clusters<gemm_kernel<T>, Storage<T>>(3, params, launch);
}

template Launcher launch_fp8<kCompiledType>;

}  // namespace instride::gemm::sm90
