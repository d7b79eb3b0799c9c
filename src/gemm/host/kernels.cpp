#include "gemm/host/kernels.hpp"

#include "core/compiled.hpp"
#include "gemm/decode/decode.hpp"
#include "gemm/decode/small.hpp"
#include "gemm/decode/stream_k.hpp"
#include "gemm/host/gpu_workspace.hpp"
#include "gemm/sm80/tiling.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm {
namespace {

constexpr bool kSm90 = is_compiled(Family::gemm, Engine::sm90);
constexpr bool kSm80 = is_compiled(Family::gemm, Engine::sm80);
constexpr bool kGpu = kSm90 || kSm80;
constexpr bool kCpu = is_compiled(Family::gemm, Engine::cpu);

/// `sm90` takes a quantised a only beside a quantised b, or where it reads neither.
bool has_16_bit_b(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  return !gemm.b_quant || decline(gemm.b_name, " is quantised");
}

bool has_16_bit_operands(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  return (!gemm.a_quant || decline(gemm.a_name, " is quantised")) &&
         has_16_bit_b(gemm, device, decline);
}

bool has_quantized_operand(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  return gemm.a_quant || gemm.b_quant || decline("neither operand is quantised");
}

bool has_gguf_b(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  return (gemm.b_quant && quant::is_gguf(gemm.b_quant->problem.format)) ||
         decline(gemm.b_name, " is not in a GGUF format");
}

bool has_integer_b(const Gemm& gemm, const DeviceFacts& /*device*/, Decline decline) {
  return (gemm.b_quant && sm90::kernel_of(gemm.b_quant->problem.format) == sm90::kIntegerKernel) ||
         decline(gemm.b_name, " is not in int8 or an int4 format");
}

bool has_scaled_b(const Gemm& gemm, const DeviceFacts& device, Decline decline) {
  if (!gemm.b_quant) return decline(gemm.b_name, " is not quantised");
  if (const Format format = gemm.b_quant->problem.format; !quant::info_of(format).can_quantize) {
    return decline(gemm.b_name, " is in ", quant::is_gguf(format) ? "a GGUF format" : name(format));
  }
  return gemm.grouping != Grouping::k || !sm90::suits_fp8_wgmma(gemm, device, decline.silently()) ||
         decline("the groups are padded along K for gemm_fp8");
}

template <Tiling (*TilingOf)(const Gemm&, const DeviceFacts&)>
KernelConfig tiled(const Gemm& gemm, const DeviceFacts& device) {
  const Tiling tiling = TilingOf(gemm, device);
  return {tiling, gemm.batch_invariant ? 1 : choose_splits(tiling, gemm)};
}

constexpr Variant kSmallVariants[] = {
    {"tile_64x64", 64, 64, 0},      {"tile_64x128", 64, 128, 0},    {"tile_128x64", 128, 64, 0},
    {"tile_128x128", 128, 128, 0},  {"tile_64x192", 64, 192, 0},    {"tile_64x256", 64, 256, 0},
    {"split_k_cluster_2", 0, 0, 2}, {"split_k_cluster_4", 0, 0, 4}, {"split_k_cluster_8", 0, 0, 8},
};

constexpr Variant kDecodeVariants[] = {
    {"tile_16x32", 16, 32, 0}, {"tile_16x64", 16, 64, 0}, {"tile_16x128", 16, 128, 0},
    {"tile_32x32", 32, 32, 0}, {"tile_32x64", 32, 64, 0}, {"tile_32x128", 32, 128, 0},
    {"tile_64x32", 64, 32, 0}, {"tile_64x64", 64, 64, 0}, {"tile_64x128", 64, 128, 0},
};

constexpr Variant kStreamKVariants[] = {
    {"tile_16x64", 16, 64, 0},      {"tile_16x128", 16, 128, 0},    {"tile_16x256", 16, 256, 0},
    {"tile_32x128", 32, 128, 0},    {"tile_32x256", 32, 256, 0},    {"tile_64x256", 64, 256, 0},
    {"split_k_cluster_2", 0, 0, 2}, {"split_k_cluster_3", 0, 0, 3}, {"split_k_cluster_4", 0, 0, 4},
    {"split_k_cluster_5", 0, 0, 5}, {"split_k_cluster_6", 0, 0, 6}, {"split_k_cluster_7", 0, 0, 7},
    {"split_k_cluster_8", 0, 0, 8},
};

constexpr GemmKernel decode_kernel(Engine engine) {
  return {"gemm_decode",
          engine,
          decode::serves,
          engine == Engine::sm90 ? decode::wins : decode::wins_on_sm80,
          decode::configure,
          INSTRIDE_BY_TYPE(kGpu, decode::launch_gemm),
          kDecodeVariants,
          decode::tiling,
          true};
}

/// Fastest first. An engine's rows together serve every GEMM, also one that the engine declines.
constexpr GemmKernel kKernels[] = {
    {"gemm_small", Engine::sm90, small::serves, small::wins, small::configure,
     INSTRIDE_BY_TYPE(kSm90, small::launch_gemm), kSmallVariants, small::tiling},
    {"gemm_stream_k", Engine::sm90, stream_k::serves, stream_k::wins, stream_k::configure,
     INSTRIDE_BY_TYPE(kSm90, stream_k::launch_gemm), kStreamKVariants, stream_k::tiling, true,
     stream_k::workspace_bytes},
    decode_kernel(Engine::sm90),
    {"gemm_16bit", Engine::sm90, has_16_bit_b, nullptr, tiled<sm90::tiling>,
     INSTRIDE_BY_TYPE(kSm90, sm90::launch_16bit)},
    {"gemm_fp8", Engine::sm90, sm90::suits_fp8_wgmma, nullptr, tiled<sm90::tiling>,
     INSTRIDE_BY_TYPE(kSm90, sm90::launch_fp8)},
    {"gemm_dequant", Engine::sm90, has_scaled_b, nullptr, tiled<sm90::tiling>,
     INSTRIDE_BY_TYPE(kSm90, sm90::launch_dequant)},
    {"gemm_dequant_gguf", Engine::sm90, has_gguf_b, nullptr, tiled<sm90::tiling>,
     INSTRIDE_BY_TYPE(kSm90, sm90::launch_dequant_read_only)},
    {"gemm_dequant_int", Engine::sm90, has_integer_b, nullptr, tiled<sm90::tiling>,
     INSTRIDE_BY_TYPE(kSm90, sm90::launch_dequant_read_only)},

    decode_kernel(Engine::sm80),
    {"gemm_16bit", Engine::sm80, has_16_bit_operands, nullptr, tiled<sm80::tiling>,
     INSTRIDE_BY_TYPE(kSm80, sm80::launch_16bit)},
    {"gemm_dequant", Engine::sm80, has_quantized_operand, nullptr, tiled<sm80::tiling>,
     INSTRIDE_BY_TYPE(kSm80, sm80::launch_dequant)},

    {"gemm_cpu", Engine::cpu},
};

/// The kernel that adds up split-K's partial results from the workspace.
constexpr const char* kSplitKReduce = "split_k_reduce";
/// It can only be forced.
constexpr const char* kNoCluster = "no_cluster";

void force_variants(const GemmKernel& kernel, const Gemm& gemm, const Site& site,
                    KernelConfig& config) {
  constexpr int kMaxSplits = 64, kMaxResults = 1 << 24;
  const auto is_forced = [&](const char* name) {
    return std::ranges::find(site.forced_kernels, name) != site.forced_kernels.end();
  };
  const auto steps = [&] { return ceil_div(gemm.k, config.tiling.step_k); };
  for (const Variant& variant : kernel.variants) {
    if (!is_forced(variant.name)) continue;
    if (variant.cluster_splits == 0) {
      config.tiling = kernel.tiling(gemm, site.facts, variant.tile_rows, variant.tile_columns);
      config.splits = min(config.splits, steps());
      config.cluster_splits = min(config.cluster_splits, steps());
    } else if (variant.cluster_splits <= steps() && gemm.grouping == Grouping::none) {
      config = {config.tiling, 1, variant.cluster_splits};
    }
  }
  if (is_forced(kNoCluster)) config.cluster_splits = 1;
  if (is_forced(kSplitKReduce) && gemm.grouping == Grouping::none && steps() > 1 &&
      result_count(gemm) <= kMaxResults) {
    config = {config.tiling, min(steps(), kMaxSplits), 1};
  }
}

void name_variants(const GemmKernel& kernel, const KernelConfig& config, Choice& explained) {
  const Tiling& tiling = config.tiling;
  for (const Variant& variant : kernel.variants) {
    if (variant.cluster_splits == config.cluster_splits ||
        (variant.tile_rows == tiling.max_rows && variant.tile_columns == tiling.columns)) {
      explained.kernels.emplace_back(variant.name);
    }
  }
  if (config.splits > 1) explained.kernels.emplace_back(kSplitKReduce);
}

}  // namespace

ProgramKernels choose_kernels(Engine engine, const Program& program, const Site& site,
                              Choice* explained) {
  ProgramKernels kernels{engine, {}};
  for (int i = 0; i < program.gemm_count; ++i) {
    const RowsContiguous oriented(program.gemm_slots[i]);
    const Gemm& gemm = *oriented;
    const GemmKernel& kernel = choose_kernel(kKernels, engine, site, explained, gemm);
    if (engine == Engine::cpu) continue;
    KernelConfig config = kernel.configure(gemm, site.facts);
    force_variants(kernel, gemm, site, config);
    kernels.of_gemm[i] = {&kernel, config};
    if (explained == nullptr) continue;
    name_variants(kernel, config, *explained);
    if (is_unfused(gemm, program.glu)) explained->kernels.emplace_back("unfused_glu");
  }
  return kernels;
}

std::size_t workspace_bytes(const ProgramKernels& kernels, const Program& program,
                            const DeviceFacts& device) {
  if (kernels.engine != Engine::cpu) return GpuWorkspace(kernels, program, nullptr).bytes;
  if constexpr (kCpu) return cpu::workspace_bytes(program, device);
  return 0;
}

Status run(const ProgramKernels& kernels, const Program& program, const Launch& launch) {
  if (kernels.engine == Engine::cpu) return if_compiled<kCpu, cpu::run>(program, launch);
  return if_compiled<kGpu, run_on_gpu>(kernels, program, launch);
}

}  // namespace instride::gemm
