// Launches split-KV decode's three kernels.
#include "attention/common/variant.cuh"
#include "attention/decode/combine.cuh"
#include "attention/decode/kernel.cuh"

namespace instride::attention::decode {
namespace {

template <class Variant>
struct DecodeConfig : Variant {
  static constexpr bool kE4m3 = Variant::kTraits & table::kE4m3;
  static constexpr int kMmaTiles = Variant::kBlockM / 16;
  /// Where it costs no spills, a block of the combine has room to start early.
  static constexpr int kRegisters = kE4m3 || Variant::kGeneral ? 255 : 224;
  static_assert(kKeyUnit % Variant::kBlockN == 0 &&
                Variant::kBlockM == max_block_m(Variant::kHeadSize));
};

/// The blocks of the decode kernel that the GPU holds at once.
int resident_blocks(int shared_bytes, const DeviceFacts& device) {
  // As many as can have all the registers that a thread may.
  constexpr int kMostOnAnSm = 8, kReservedBytes = 1024;
  const int capability = device.compute_capability;
  const int kilobytes = capability >= 90 && capability < 120   ? 228
                        : capability == 80 || capability == 87 ? 164
                                                               : 100;
  return device.sm_count * min(kilobytes * 1024 / (shared_bytes + kReservedBytes), kMostOnAnSm);
}

}  // namespace

template <>
Status run<kCompiledType>(const TaskKernel& kernel, const Problem& p, Remainder* remainder,
                          const Launch& launch) {
  Params params{};
  params.scratch = Scratch::carve(p, launch.workspace);
  params.problem = p;
  params.packing = Packing::of(p, kernel.tile.m);
  params.schedule.pack_shift = params.packing.head_shift;
  params.splitter = Splitter::of(p);
  params.q = format_of(p.q, p.head_size);
  params.out = ResultFormat::of(p.out, p.value_size);
  params.k = KvRows::of(p, p.k, p.head_size);
  params.v = KvRows::of(p, p.v, p.value_size);
  params.head_groups = ceil_div(p.heads, kCombineWarps);
  params.remainder = remainder;

  const int packs = params.packing.packs.value();
  const int resident = kernel.resident;
  const std::int64_t slots = params.splitter.slots();
  const std::int64_t tiles =
      std::int64_t{p.batch} * params.packing.tiles(min(p.max_decode_queries, p.queries.rows));
  params.wave_tiles = max(resident / packs, 1);
  params.blocks = static_cast<int>(
      clamp<std::int64_t>(min<std::int64_t>(slots + tiles, resident) * packs, 1, resident));

  INSTRIDE_TRY(plan(params, kernel, launch));
  const bool follows_plan = params.planner == Planner::kernel;
  INSTRIDE_TRY(kernel.launch(
      {dim3(params.blocks), kernel.threads, kernel.shared_bytes, follows_plan}, params, launch));
  const std::int64_t combines =
      follows_plan ? slots * params.head_groups : params.known_counts.combines;
  if (combines == 0) return {};
  const dim3 blocks(min<std::int64_t>(combines, kResidentCombineBlocks * launch.device.sm_count));
  return launch_kernel<combine_kernel<ElementOf<kCompiledType>>>(
      {blocks, 32 * kCombineWarps, 0, true}, params, launch);
}

template <>
Status forward<kCompiledType>(const NamedKernel& kernel, const Problem& problem,
                              Remainder* remainder, const Launch& launch) {
  return with_variant<kCompiledType, table::kDecode>(kernel, [&]<class Own>() {
    using Config = DecodeConfig<Own>;
    constexpr int kBytes = kPortableBytes<Storage<Config>>;
    const TaskKernel tasks{kernel.tile,
                           /*start_keys=*/64,
                           resident_blocks(kBytes, launch.device),
                           32,
                           kBytes,
                           launch_kernel<decode_kernel<Config>, Params>};
    return run<kCompiledType>(tasks, problem, remainder, launch);
  });
}

}  // namespace instride::attention::decode
