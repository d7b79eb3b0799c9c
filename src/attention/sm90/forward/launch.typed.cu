// The Hopper forward kernel's stages, and its launch.
#include "attention/common/variant.cuh"
#include "attention/sm90/forward/kernel.cuh"
#include "attention/sm90/tensor_maps.cuh"

namespace instride::attention::sm90 {
namespace {

template <class Variant>
struct ForwardConfig : Variant {
  using T = typename Variant::Element;
  using Variant::kBlockN, Variant::kHeadSize, Variant::kValueSize;
  static constexpr bool kShort = Variant::kTraits & table::kShort;
  static constexpr int kWarpgroups = Variant::kBlockM / 64;
  static constexpr bool kStagesBias = Variant::kGeneral && !Variant::kKvCache && kHeadSize <= 128;
  static constexpr int kQueryStages = kHeadSize <= 128 ? 2 : 1;

  // K and V get the shared memory that Q and the transposes leave.
  static constexpr int kQueryBytes =
      kWarpgroups * kQueryStages * sizeof(SharedTile<T, 64, kHeadSize>);
  static constexpr int kStepBytes =
      sizeof(SharedTile<T, kBlockN, kHeadSize>) + sizeof(SharedTile<T, kBlockN, kValueSize>);
  static constexpr int kTileBudget =
      224 * 1024 - (kStagesBias ? 4 * kWarpgroups * sizeof(SharedBias<kBlockN, false>) : 0);
  static constexpr int kTransposeBytes = 4 * kWarpgroups * sizeof(SharedTranspose);
  static constexpr bool kTransposeInShared =
      kQueryBytes + 2 * kStepBytes + kTransposeBytes <= kTileBudget;
  static constexpr int kStages =
      min((kTileBudget - kQueryBytes - (kTransposeInShared ? kTransposeBytes : 0)) / kStepBytes, 4);
};

template <class Config>
Status launch_forward(const NamedKernel* decode_kernel, const Problem& problem,
                      const Launch& launch) {
  Params params;
  params.problem = problem;
  params.out = ResultFormat::of(problem.out, problem.value_size);
  const Tiling tiling = Tiling::of_forward(problem, Config::kBlockM, Config::kBlockN,
                                           Config::kKvCache ? kBoxKeys : 1);
  params.schedule = Schedule::make(problem, tiling, launch.device);
  params.bias_staging = StagedBias::form_for(problem.bias, params.schedule.pack_shift > 0);
  const std::size_t counter_bytes = tile_counter_bytes(problem, launch.device);
  const bool decodes = decode_kernel != nullptr;
  TileCounter& counter = params.tile_counter;
  counter =
      TileCounter::of(params.schedule, launch.device,
                      counter_bytes > 0 ? static_cast<int*>(launch.workspace) : nullptr, !decodes);
  if (counter.blocks == 0) return fill_after(RowFill::of_forward(problem), launch);

  const OperandMapper mapper{problem, params.schedule, problem.q.data};
  INSTRIDE_TRY(mapper.map_resident(params.q, problem.q, problem.head_size));
  if constexpr (Config::kKvCache) {
    params.k_rows = KvRows::of(problem, problem.k, problem.head_size);
    params.v_rows = KvRows::of(problem, problem.v, problem.value_size);
    params.page_boxes = problem.pages.present() && problem.keys.rows > 0 && !problem.e4m3 &&
                        problem.pages.size.value() % kBoxKeys == 0;
    if (params.page_boxes) {
      INSTRIDE_TRY(mapper.map_pages(params.k, problem.k, problem.head_size, kBoxKeys));
      INSTRIDE_TRY(mapper.map_pages(params.v, problem.v, problem.value_size, kBoxKeys));
    }
  } else {
    INSTRIDE_TRY(mapper.map_streamed(params.k, problem.k, problem.head_size, problem.kv_heads));
    INSTRIDE_TRY(mapper.map_streamed(params.v, problem.v, problem.value_size, problem.kv_heads));
  }
  if (decodes) {
    Launch rest = launch;
    rest.workspace = static_cast<char*>(launch.workspace) + counter_bytes;
    auto* remainder = reinterpret_cast<decode::Remainder*>(counter.claimed);
    counter.remainder = remainder;
    INSTRIDE_TRY(decode::forward<kCompiledType>(*decode_kernel, problem, remainder, rest));
  } else {
    INSTRIDE_TRY(fill_before({counter.claimed},
                             Config::kKvCache ? RowFill::of_forward(problem) : RowFill{}, launch));
  }
  return launch_kernel<forward_kernel<Config>>(
      {dim3(counter.blocks), Roles<Config::kWarpgroups>::kThreads, kHopperBytes<Storage<Config>>,
       decodes || counter.claimed != nullptr},
      params, launch);
}

}  // namespace

template <>
Status forward<kCompiledType>(const ForwardKernels& kernels, const Problem& problem,
                              const Launch& launch) {
  return with_variant<kCompiledType, table::kSm90Forward>(*kernels.main, [&]<class Own>() {
    return launch_forward<ForwardConfig<Own>>(kernels.decode, problem, launch);
  });
}

}  // namespace instride::attention::sm90
