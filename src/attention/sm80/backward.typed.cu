// A pass of attention backward (see common/backward/pass.cuh) on Ampere and later.
//
// Warp roles. One block a tile. Its warps all load, and each owns 16 rows. Gradients wider than
// kBlockColumns are divided across the grid's y, and each block recomputes dS.
//
// Tiles. The resident operands stay in shared memory; a step takes kBlockN rows of the streamed
// ones, in kStages buffers. With two, a step loads under the one before.
//
// Barriers. One block-wide barrier a step, and a second if there is one buffer.
#include "attention/common/backward/pass.cuh"
#include "attention/common/variant.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"

namespace instride::attention::sm80 {
namespace {

constexpr int kBlockColumns = 256;

template <class Variant, Pass Which>
struct PassConfig : Variant, PassTraits<Which> {
  static constexpr int kStages = Variant::kHeadSize > 256 ? 1 : 2;
  static constexpr int kThreads = Variant::kBlockM / 16 * 32;
};

struct BackwardParams {
  PassParams pass;
  PassOperands<RowFormat> formats;
};

template <class Config>
struct BackwardStorage {
  using T = typename Config::Element;
  static constexpr int kRows = Config::kBlockM;

  SharedTile<T, kRows, Config::kHeadSize> resident_s;
  SharedTile<T, kRows, Config::kValueSize> resident_dp;
  SharedTile<T, Config::kBlockN, Config::kHeadSize> streamed_s[Config::kStages];
  SharedTile<T, Config::kBlockN, Config::kValueSize> streamed_dp[Config::kStages];
  SharedLseDelta<Config::kTransposed ? Config::kBlockN : kRows, Config::kGeneral>
      lse_delta[Config::kStages];
  Tile tile;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  using T = typename Config::Element;
  constexpr int kThreads = Config::kThreads;
  constexpr int kBlockN = Config::kBlockN;
  constexpr int kDqkColumns = min(Config::kHeadSize, kBlockColumns);
  constexpr int kDvColumns = min(Config::kValueSize, kBlockColumns);
  const PassParams& pass = params.pass;
  const Problem& problem = pass.problem;
  const auto& operands = pass.operands;
  const auto& formats = params.formats;
  auto& shared = shared_storage<BackwardStorage<Config>>();
  if (threadIdx.x == 0) shared.tile = pass.schedule.tile(problem, blockIdx.x);
  __syncthreads();
  const Tile& tile = shared.tile;
  if (tile.steps == 0) return;

  const auto load_resident = [&](auto& target, const Operand& operand, const RowFormat& format) {
    block_copy<kThreads>(target, format, [&](int index) {
      const QueryRow row = pass.schedule.row(tile, index);
      return GlobalRow<const T>{operand.at<T>(tile.query_outer, row.query, row.head), row.used};
    });
  };
  const auto load_streamed = [&](const Step<kBlockN>& step, int stage) {
    const auto load = [&](auto& target, const Operand& operand, const RowFormat& format) {
      block_copy<kThreads>(target, format, operand.at<const T>(tile.key_outer, 0, step.head),
                           operand.stride[kRow], step.block.first_key);
    };
    load(shared.streamed_s[stage], operands.streamed_s, formats.streamed_s);
    load(shared.streamed_dp[stage], operands.streamed_dp, formats.streamed_dp);
    if constexpr (Config::kTransposed) {
      shared.lse_delta[stage].template copy_step<kThreads>(
          threadIdx.x, pass.lse_delta, tile.key_outer, step.block.first_key, step.head);
    }
  };
  load_resident(shared.resident_s, operands.resident_s, formats.resident_s);
  if (Config::kHasDs) load_resident(shared.resident_dp, operands.resident_dp, formats.resident_dp);
  if constexpr (!Config::kTransposed) {
    shared.lse_delta[0].template copy_rows<kThreads>(threadIdx.x, pass.lse_delta, pass.schedule,
                                                     tile, 0);
  }

  WarpRows<T, Config::kGeneral, Config::kTransposed> rows{problem, pass.schedule, tile,
                                                          16 * warp_index()};
  PassAccum<Config, kDqkColumns, kDvColumns> accum;
  StepWalk<Config> walk(pass, tile);
  load_streamed(walk.step(), 0);
  // Rows that face nothing get zeros whatever they hold.
  for (int stage = 0; walk.blocks().reaches({0, tile.key_end});
       stage = (stage + 1) % Config::kStages) {
    // Wait for this step's operands, and start the next one's.
    const KeyBlock<kBlockN> block = walk.step().block;
    rows.step_head = walk.step().head;
    walk.advance();
    block_wait_for_copies();
    if (Config::kStages > 1 && walk.more()) load_streamed(walk.step(), stage ^ 1);

    // S and dP, and from them P and dS.
    Accumulator<kBlockN> scores[1] = {}, dp[1] = {};
    warp_mma_nt(scores, shared.resident_s, rows.first_row, shared.streamed_s[stage]);
    if (Config::kHasDs)
      warp_mma_nt(dp, shared.resident_dp, rows.first_row, shared.streamed_dp[stage]);
    const WarpLseDelta<Config::kTransposed> lse_delta(
        shared.lse_delta[Config::kTransposed ? stage : 0], rows.first_row);
    differentiate<Config>(rows, block, rows.mask_of(block, tile.unmasked),
                          rows.dropout_mask_of(block), lse_delta, scores[0], dp[0]);

    // The gradients' GEMMs.
    Fragment<T, kBlockN> a;
    if constexpr (Config::kHasDv) {
      a.round_from(scores[0]);
      warp_mma_nn<1>(&accum.dv, &a,
                     shared.streamed_dp[stage].template part<kDvColumns>(blockIdx.y));
    }
    if constexpr (Config::kHasDs) {
      a.round_from(dp[0]);
      warp_mma_nn<1>(&accum.dqk, &a,
                     shared.streamed_s[stage].template part<kDqkColumns>(blockIdx.y));
    }
    if (Config::kStages == 1 && walk.more()) {
      __syncthreads();
      load_streamed(walk.step(), 0);
    }
  }
  wait_for_copies();
  accum.store(rows, pass, ShuffleTranspose{}, blockIdx.y);
}

template <class Config>
Status launch_pass(const BackwardProblem& backward, const BackwardScratch& scratch,
                   const Launch& launch) {
  const auto pass = PassParams::of<Config>(backward, scratch, launch.device);
  if (pass.schedule.tiles == 0) return {};
  const int d = pass.problem.head_size, dv = pass.problem.value_size;
  const auto& operands = pass.operands;
  const BackwardParams params{
      pass,
      {format_of(operands.resident_s, d), format_of(operands.streamed_s, d),
       format_of(operands.streamed_dp, dv), format_of(operands.resident_dp, dv)}};
  const dim3 blocks(pass.schedule.tiles, ceil_div(Config::kHasDs ? d : dv, kBlockColumns));
  return launch_kernel<backward_kernel<Config>>(
      {blocks, Config::kThreads, kPortableBytes<BackwardStorage<Config>>}, params, launch);
}

template <class Variant>
Status launch_passes(const BackwardProblem& problem, const BackwardScratch& scratch,
                     const Launch& launch) {
  if constexpr (Variant::kHeadSize <= 128) {
    INSTRIDE_TRY((launch_pass<PassConfig<Variant, Pass::dk_dv>>(problem, scratch, launch)));
  } else {
    INSTRIDE_TRY((launch_pass<PassConfig<Variant, Pass::dk>>(problem, scratch, launch)));
    INSTRIDE_TRY((launch_pass<PassConfig<Variant, Pass::dv>>(problem, scratch, launch)));
  }
  return launch_pass<PassConfig<Variant, Pass::dq>>(problem, scratch, launch);
}

}  // namespace

template <>
Status backward<kCompiledType>(const NamedKernel& kernel, const BackwardProblem& problem,
                               const BackwardScratch& scratch, const Launch& launch) {
  const auto launch_as = [&]<class Own>() { return launch_passes<Own>(problem, scratch, launch); };
  return run_backward(problem, scratch, launch, [&] {
    return with_variant<kCompiledType, table::kSm80Backward>(kernel, launch_as);
  });
}

}  // namespace instride::attention::sm80
