// The Hopper backward kernel's stages, and the launch of its passes.
#include "attention/common/variant.cuh"
#include "attention/sm90/backward/kernel.cuh"
#include "attention/sm90/tensor_maps.cuh"

namespace instride::attention::sm90 {
namespace {

/// Fills the shared memory that the other buffers leave with stages.
template <class Variant, Pass Which>
struct PassConfig : Variant, PassTraits<Which> {
  using T = typename Variant::Element;
  using Variant::kHeadSize, PassTraits<Which>::kFused, PassTraits<Which>::kPaired;
  static constexpr int kBlockM = Which == Pass::dq ? Variant::kDqBlockM : Variant::kBlockM;
  static constexpr int kBlockN = Which == Pass::dq ? Variant::kDqBlockN : Variant::kBlockN;
  static constexpr int kResidentGroups = kBlockM / 64;
  static constexpr int kWarpgroups = kPaired ? 2 : kResidentGroups;
  static constexpr int kHeldColumns = kPaired ? 128 : 0;
  static constexpr bool kTransposeInShared = kPaired || (kHeadSize < 256 && !kFused);
  static constexpr bool kMayRise = Which != Pass::dq && kWarpgroups == 2;
  static constexpr bool kMaySweep = Which == Pass::dk_dv && kWarpgroups == 3;
  static constexpr bool kStagesBias = Variant::kGeneral && kHeadSize <= 128 && !kFused;

  static constexpr int kBiasBytes =
      kStagesBias ? 4 * kWarpgroups * sizeof(SharedBias<kBlockN, Which != Pass::dq>) : 0;
  static constexpr int kStepBytes = sizeof(SharedTile<T, kBlockN, kHeadSize>) +
                                    sizeof(SharedTile<T, kBlockN, Variant::kValueSize>);
  static constexpr int kResidentBytes = kBlockM * kStepBytes / kBlockN;
  static constexpr int kDqBytes =
      4 * sizeof(SharedTile<T, 64, kBlockN>) + 8 * sizeof(SharedAdder<64>);
  static constexpr int kBudget = kFused               ? 224 * 1024 - kDqBytes
                                 : kTransposeInShared ? 216 * 1024 - kBiasBytes
                                                      : 224 * 1024;

  static constexpr int kResidentStages =
      !kPaired && 2 * kResidentBytes + 4 * kStepBytes <= kBudget ? 2 : 1;
  /// A paired step's Q is held from one consumer's first GEMM to the other's last.
  static constexpr int kSStages =
      kPaired ? (kHeadSize == 256 ? 3 : 4)
              : min((kBudget - kResidentStages * kResidentBytes) / kStepBytes, 4);
  /// Three stages of 128 queries' `LseDelta`s leave no room for the last of dO.
  static constexpr int kDpStages = kSStages - (kPaired || (kFused && kBlockN == 128) ? 1 : 0);
};

/// Launches the passes of one call. They write different gradients, so the second starts on the SMs
/// that the first has left, unless that one preprocesses.
class PassLauncher {
 public:
  PassLauncher(const BackwardProblem& problem, const BackwardScratch& scratch, const Launch& launch)
      : problem_(problem), scratch_(scratch), launch_(launch) {}

  template <class Variant>
  Status launch() {
    if constexpr (Variant::kTraits & table::kFused) {
      const auto pre_post =
          PrePostParams::of(problem_, scratch_, Variant::kHeadSize, launch_.device);
      INSTRIDE_TRY((launch_one<PassConfig<Variant, Pass::fused>>(&pre_post)));
      return postprocess_dq<typename Variant::Element, Variant::kHeadSize>(pre_post, launch_);
    } else {
      using ForQueries = PassConfig<Variant, Pass::dq>;
      using ForKeys =
          PassConfig<Variant, Variant::kTraits & table::kPaired ? Pass::paired : Pass::dk_dv>;
      // The dQ pass has the shorter tiles, so it comes last if it can.
      if (scratch_.wanted.inline_preprocess) INSTRIDE_TRY(launch_one<ForQueries>());
      INSTRIDE_TRY(launch_one<ForKeys>());
      return scratch_.wanted.inline_preprocess ? Status{} : launch_one<ForQueries>();
    }
  }

 private:
  template <class Config>
  Status launch_one(const PrePostParams* pre_post = nullptr) {
    BackwardParams params;
    params.pass = PassParams::of<Config>(problem_, scratch_, launch_.device);
    params.tile_counter =
        TileCounter::of(params.pass.schedule, launch_.device, scratch_.counters + launched_, false);
    if (params.tile_counter.blocks == 0) return {};
    if (pre_post != nullptr) params.pre_post = *pre_post;
    if (Config::kFused) narrow_l2_sections(params.pass.schedule);
    const bool preprocesses = scratch_.wanted.inline_preprocess && !Config::kTransposed;
    params.forward_out = preprocesses ? problem_.forward.out : Operand{};
    params.dlse = problem_.dlse;
    params.bias_staging =
        StagedBias::form_for(problem_.forward.bias, params.pass.schedule.pack_shift > 0);
    const Window& window = problem_.forward.window;
    params.ping_pong = !Config::kMaySweep || window.left + window.right >= 64 * Config::kWarpgroups;
    if (!params.ping_pong) params.pass.sweeps = std::exchange(params.pass.step_heads, 1);
    params.reads_previous_kernel = launched_++ <= (scratch_.wanted.inline_preprocess ? 1 : 0);

    const Problem& p = params.pass.problem;
    const auto& operands = params.pass.operands;
    auto& maps = params.maps;
    const OperandMapper mapper{p, params.pass.schedule, operands.resident_s.data};
    const int heads = p.kv_heads * params.pass.step_heads * params.pass.sweeps;
    INSTRIDE_TRY(mapper.map_resident(maps.resident_s, operands.resident_s, p.head_size));
    INSTRIDE_TRY(mapper.map_resident(maps.resident_dp, operands.resident_dp, p.value_size));
    INSTRIDE_TRY(mapper.map_streamed(maps.streamed_s, operands.streamed_s, p.head_size, heads));
    INSTRIDE_TRY(mapper.map_streamed(maps.streamed_dp, operands.streamed_dp, p.value_size, heads));
    const Grid grid{dim3(params.tile_counter.blocks), Roles<Config::kWarpgroups>::kThreads,
                    kHopperBytes<BackwardStorage<Config>>, true};
    return launch_kernel<backward_kernel<Config>>(grid, params, launch_);
  }

  /// dQ's accumulator takes as much of L2 as Q and dO do. It stays there while a section's tiles
  /// meet on the same rows, which ends at about two and a half waves.
  void narrow_l2_sections(Schedule& schedule) const {
    const Side& keys = problem_.forward.keys;
    const int blocks = max(ceil_div(keys.rows, schedule.tile_queries.value()), 1);
    // The schedule rounds a pack's m-blocks down to a power of two.
    const double rounding = keys.varlen() ? 2 : 1.0 * blocks / (1 << floor_log2(blocks));
    const double most = 2.5 * launch_.device.sm_count / schedule.splits.value();
    schedule.level_tiles = static_cast<int>(most / rounding);
    schedule.l2_keys /= 2;
  }

  const BackwardProblem& problem_;
  const BackwardScratch& scratch_;
  const Launch& launch_;
  int launched_ = 0;
};

}  // namespace

template <>
Status backward<kCompiledType>(const NamedKernel& kernel, const BackwardProblem& problem,
                               const BackwardScratch& scratch, const Launch& launch) {
  PassLauncher passes(problem, scratch, launch);
  const auto launch_as = [&]<class Own>() { return passes.launch<Own>(); };
  return run_backward(problem, scratch, launch, [&] {
    return with_variant<kCompiledType, table::kSm90Backward>(kernel, launch_as);
  });
}

}  // namespace instride::attention::sm90
