// `gemm_16bit` on sm90: bfloat16 or float16 operands. docs/gemm-kernels.md gives the reasons.
//
// Warp roles. Persistent clusters of two blocks, a block to an SM. In warpgroup 0 one warp is the
// TMA producer, one thread the tile scheduler, and two warps gather tokens if there are any.
// Warpgroup 1 runs the epilogue. Warpgroups 2 and 3 are the consumers, which issue wgmma.
//
// Tiles. A cluster takes up to 256 rows by 256 columns, 64 of K at a step. Each block takes half of
// the columns or, if a is gathered, half of the rows. The GEMM is computed transposed: b is wgmma's
// left operand, so a tile's rows set the instruction's width.
//
// Barriers. A full and an empty barrier for each slot of the tile scheduler, for each stage, and
// for the one subtile of results. A stage is empty once the warps of both blocks have read it.
// Where stages lie over the subtile, a named barrier keeps the results back until every warp has
// read its last.
#include "device/store.cuh"
#include "gemm/epilogue/bias.cuh"
#include "gemm/host/engines.hpp"
#include "gemm/sm90/bf16/producers.cuh"
#include "gemm/sm90/k_step.cuh"

namespace instride::gemm::sm90 {
namespace bf16 {

/// Calls `use<Width>()` with the narrowest multiple of `Step` that covers the rows.
template <int Step, int Most, int Least = Step, class Use>
INSTRIDE_DEVICE void with_width(int rows, const Use& use) {
  constexpr int kMiddle = (Least + Most) / 2 / Step * Step;
  if constexpr (Least == Most) {
    use.template operator()<Most>();
  } else if (rows > kMiddle) {
    with_width<Step, Most, kMiddle + Step>(rows, use);
  } else {
    with_width<Step, kMiddle, Least>(rows, use);
  }
}

/// A tile's first subtile is staged as soon as it is complete. The second is held in registers,
/// rounded, until the epilogue is done with the first, so that the next tile need not wait.
template <class T>
class Consumer {
 public:
  INSTRIDE_DEVICE Consumer(const Params& params, Storage<T>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    const Work& work = params_.work;
    PipelineState<TileScheduler::kSlots> tile_state;
    Accumulators acc;
    for (;;) {
      const Tile tile = shared_.tiles.warp_take(tile_state);
      const int rows = params_.block_rows(tile.rows), own_rows = params_.own_part(tile).rows;
      steps_left_ = tile.steps;
      const bool multiplies = steps_left_ > 0;
      started_ = false;
      state_.fit(params_, tile);
      // Main loop, interrupted once to stage the last tile's held half.
      do {
        if (multiplies) multiply(acc, rows);
        if (holding_) stage(held_);
        holding_ = false;
      } while (steps_left_ > 0);
      if (rows == 0) return;
      if (!multiplies || own_rows == 0) continue;
      // Scale, add the bias, and hand the results to the epilogue warpgroup.
      if (params_.one_tile_each) named_sync<32 * kConsumerWarps>();
      scale_and_add_bias<T, true>(acc, work.epilogue.alpha, work.epilogue, params_.own_part(tile),
                                  [&](int half, int lane) { return place_of(tile, half, lane); });
      const int rows_of[2] = {own_rows, params_.divides_rows ? own_rows : own_rows - kHalfRows};
      Subtile<T>::is_wide(work.epilogue) ? stage_wide(acc, rows_of) : stage_narrow(acc, rows_of);
    }
  }

 private:
  /// The accumulators are two halves, each the size of a subtile. One instruction for both is out
  /// of reach: ptxas allows none that would not fit the registers that a thread has at launch.
  static constexpr int kHalfRows = Subtile<T>::kNarrowRows;
  using Accumulators = Accumulator<kHalfRows>[2];
  using Half = Fragment<T, kHalfRows>;

  template <bool DividesRows, bool MMajorA, bool NMajorB>
  struct Layout {
    static constexpr bool kDividesRows = DividesRows;
    static constexpr bool kMMajorA = MMajorA, kNMajorB = NMajorB;
    static constexpr int kStep = MMajorA ? kMMajorUnit : kUnit;
    static constexpr int kMaxWidth = DividesRows ? kHalfRows : kMaxRows;
  };

  /// Turns the GEMM's flags into a `Layout`, one at a time.
  template <bool... Known>
  INSTRIDE_DEVICE void multiply(Accumulators& acc, int rows) {
    if constexpr (sizeof...(Known) == 3) {
      using As = Layout<Known...>;
      with_width<As::kStep, As::kMaxWidth>(rows, [&]<int Rows>() { main_loop<As, Rows>(acc); });
    } else {
      const bool flags[] = {params_.divides_rows, params_.work.a.mn_major, params_.work.b.mn_major};
      flags[sizeof...(Known)] ? multiply<Known..., true>(acc, rows)
                              : multiply<Known..., false>(acc, rows);
    }
  }

  template <class As, int Rows>
  INSTRIDE_DEVICE void start_step(Accumulators& acc) {
    const Tile64<T>* panels = shared_.b(state_);
    const Tile64<T>* b = panels + warp_ / 4;
    if constexpr (As::kDividesRows) {
      start_k_step<Rows, Rows, As::kNMajorB, As::kMMajorA, T>(acc, {b, b + 2},
                                                              {panels + 4, panels + 4}, started_);
    } else {
      start_k_step<min(Rows, kHalfRows), Rows - kHalfRows, As::kNMajorB, As::kMMajorA, T>(
          acc, {b, b}, {panels + 2, panels + 4}, started_);
    }
  }

  /// Until the tile is complete, or the held subtile can be staged.
  template <class As, int Rows>
  INSTRIDE_DEVICE void main_loop(Accumulators& acc) {
    bool releases = false;
    PipelineState<kMaxStages> previous;
#pragma unroll 1
    do {
      // Wait for the stage. Gathered rows come by cp.async, and need a fence.
      shared_.stage_pipeline.wait(state_);
      if (As::kDividesRows || (As::kMMajorA && params_.gathers)) fence_for_async_reads();
      // Issue this step's wgmma.
      start_step<As, Rows>(acc);
      started_ = true;
      // Wait for the step before, and release its stage in both blocks.
      wgmma_wait<1>();
      if (releases) shared_.stage_pipeline.warp_release_in_cluster(previous);
      releases = true;
      previous = state_;
      state_.advance();
    } while (--steps_left_ > 0 &&
             !(holding_ && warp_any(shared_.subtile_pipeline.is_free(subtile_state_))));
    // Drain.
    wgmma_wait<0>(acc[0], acc[1]);
    shared_.stage_pipeline.warp_release_in_cluster(previous);
  }

  INSTRIDE_DEVICE AccumulatorPlace place_of(const Tile& tile, int half, int lane) const {
    const int column = 16 * warp_ + lane / 4;
    const bool divides_rows = params_.divides_rows;
    return {divides_rows ? 2 * tile.column + half : own_block(tile),
            {column, column + 8},
            divides_rows ? 0 : half * kHalfRows};
  }

  INSTRIDE_DEVICE void stage_narrow(const Accumulators& acc, const int (&rows)[2]) {
    held_.round_from(acc[0]);
    stage(held_);
    holding_ = rows[1] > 0;
    held_.round_from(acc[1]);
  }

  INSTRIDE_DEVICE void stage(const Half& half) {
    shared_.subtile_pipeline.acquire(subtile_state_);
#pragma unroll
    for (int slice = 0; slice < half.kSlices; ++slice) {
      store_matrices<true>(
          block_address<Role::a_m_major>(shared_.subtile.narrow, 16 * slice, warp_),
          half.slices[slice]);
    }
    commit_subtile();
  }

  INSTRIDE_DEVICE void stage_wide(const Accumulators& acc, const int (&rows)[2]) {
    constexpr int kRows = Subtile<T>::kWideRows;
    // The permutation of a row's columns is the same in all of a thread's rows.
    float* const own[2] = {&shared_.subtile.wide_at(acc->column(0), 16 * warp_ + acc->row(0)),
                           &shared_.subtile.wide_at(acc->column(0), 16 * warp_ + acc->row(1))};
#pragma unroll
    for (int first = 0; first < kMaxRows; first += kRows) {
      if (first % kHalfRows >= rows[first / kHalfRows]) continue;
      shared_.subtile_pipeline.acquire(subtile_state_);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        own[i % 2][acc->column_step(i / 2) * kBlockColumns] =
            acc[first / kHalfRows].at(i % 2, first % kHalfRows / 4 + i / 2);
      }
      commit_subtile();
    }
    held_ = {};  // Or the compiler keeps the old one's registers, which `add_bias` needs.
  }

  INSTRIDE_DEVICE void commit_subtile() {
    __syncwarp();
    if (lane_index() == 0) shared_.subtile_pipeline.commit(subtile_state_);
    subtile_state_.advance();
  }

  const Params& params_;
  Storage<T>& shared_;
  const int warp_;
  StageState state_;
  PipelineState<1> subtile_state_;
  int steps_left_ = 0;
  bool started_ = false, holding_ = false;
  Half held_;
};

template <class T>
INSTRIDE_DEVICE void run_epilogues(const Params& params, Storage<T>& shared) {
  PipelineState<TileScheduler::kSlots> tile_state;
  PipelineState<1> state;
  constexpr unsigned kNapNanoseconds = 100;
  const auto wait = [&]() -> Subtile<T>& {
    shared.subtile_pipeline.wait_idly(state, kNapNanoseconds);
    return shared.subtile;
  };
  const auto release = [&] {
    __syncwarp();
    shared.subtile_pipeline.warp_release(state);
  };
  for (Tile tile; (tile = shared.tiles.warp_take(tile_state)).rows != 0;) {
    tile = params.own_part(tile);
    int block = params.divides_rows ? 2 * tile.column : own_block(tile);
#pragma unroll 1
    for (int left = tile.rows == 0 ? 0 : params.panels_of_b() / 2; left > 0; --left, ++block) {
      // The shuffle keeps every epilogue's addresses from being hoisted, and then spilled.
      const int thread = __shfl_sync(kWholeWarp, threadIdx.x % kEpilogueThreads, lane_index());
      const TileEpilogue<T> tile_epilogue(params.work.epilogue, tile, block, thread);
      tile.steps == 0 ? tile_epilogue.clear() : tile_epilogue.run(wait, release);
    }
  }
}

template <class T>
__global__ void __cluster_dims__(2) __launch_bounds__(4 * kWarpgroupThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 128, kProducerRegisters = 48, kEpilogueRegisters = 112;
  constexpr int kConsumerRegisters = (4 * kAtLaunch - kProducerRegisters - kEpilogueRegisters) / 2;
  auto& shared = shared_storage<Storage<T>>();
  const Work& work = params.work;
  const int warp = warp_index();
  if (threadIdx.x == 0) shared.initialize(params.gathers);
  if (threadIdx.x == 32 && work.a.tokens == nullptr) prefetch_tensor_map(params.a);
  if (threadIdx.x == 64 && work.b.tokens == nullptr) prefetch_tensor_map(params.b);
  const Tile first = begin_cluster(work, warp);

  if (warp < 4) {
    set_registers<kProducerRegisters, kAtLaunch>();
    if (warp == 0) {
      tma_producer(params, shared);
    } else if (warp == 1) {
      schedule_tiles(work, shared.tiles, first);
    } else if (params.gathers) {
      GatherProducer<T>(params, shared).run();
    }
  } else if (warp < 8) {
    set_registers<kEpilogueRegisters, kAtLaunch>();
    run_epilogues(params, shared);
  } else {
    set_registers<kConsumerRegisters, kAtLaunch>();
    Consumer<T>(params, shared, warp - 8).run();
  }
}

}  // namespace bf16

template <DType Type>
Status launch_16bit(const KernelCall& call, const Launch& launch) {
  using namespace bf16;
  using T = ElementOf<Type>;
  const Work& work = call.work;
  static_assert(offsetof(Storage<T>, subtile) == StageState::kPipelineBytes);
  Params params;
  params.work = work;
  params.divides_rows = work.a.tokens != nullptr;
  params.gathers = work.a.tokens != nullptr || work.b.tokens != nullptr;
  params.one_tile_each =
      work.counter == nullptr && work.schedule.bound() <= clusters_of(launch.device);
  params.a_box = work.a.mn_major || params.divides_rows ? 64 : params.one_tile_each ? 16 : 32;
  INSTRIDE_TRY(map_operand(params.a, work.a, work, params.a_box));
  INSTRIDE_TRY(map_operand(params.b, work.b, work, 64));
  return launch_clusters<gemm_kernel<T>, Storage<T>>(4, params, launch);
}

template Launcher launch_16bit<kCompiledType>;

}  // namespace instride::gemm::sm90
