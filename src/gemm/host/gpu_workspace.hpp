// The GPU engines' own part of the workspace.
#pragma once

#include "core/carver.hpp"
#include "gemm/common/auxiliary_kernels.hpp"
#include "gemm/host/kernels.hpp"
#include "quant/gpu/batch.hpp"

namespace instride::gemm {

inline bool makes_tensor_scale(const Program& program) {
  const auto is = [](const auto& problem) {
    return problem && quant::has_tensor_scale(problem->format);
  };
  // The activations of a forward are the only result that is copied in 4 bits.
  return is(program.quantizations[0]) ||
         (program.gemm_count > 0 && is(program.gemm_slots[0].out_copies.rows));
}

/// With no workspace only `bytes` means anything.
struct GpuWorkspace {
  GpuWorkspace(const ProgramKernels& kernels, const Program& program, void* workspace) {
    Carver carver(workspace);
    const Groups& groups = program.groups;
    if (program.routing) counts = carver.array<int>(std::int64_t{sort_runs(groups)} * groups.count);
    if (groups.offsets.data != nullptr) {
      ends = carver.array<int>(groups.count);
      faulty = carver.array<bool>(groups.count + 1);
      counters = carver.array<int>(program.gemm_count);
    }
    if (makes_tensor_scale(program)) maxima = carver.array<unsigned>(quant::gpu::kMaxProblems);
    if (program.dprobs.target.present()) {
      dprob_partials = carver.array<float>(std::int64_t{groups.rows} *
                                           ceil_div(program.glu.width, kBlockColumns));
    }
    std::size_t kernel_bytes = 0;
    for (int i = 0; i < program.gemm_count; ++i) {
      const Gemm& gemm = program.gemm_slots[i];
      if (const auto& [kernel, config] = kernels.of_gemm[i];
          kernel != nullptr && kernel->workspace_bytes != nullptr) {
        kernel_bytes = max(kernel_bytes, kernel->workspace_bytes(*RowsContiguous(gemm), config));
      }
      if (gemm.grouping == Grouping::m) tile_ends[i] = carver.array<int>(groups.count + 2);
      if (const int splits = kernels.of_gemm[i].config.splits; splits > 1) {
        results = carver.array<float>(splits * result_count(gemm));
      } else if (is_unfused(gemm, program.glu) && !gemm.c.present()) {
        results = carver.array<std::uint16_t>(result_count(gemm));
      }
    }
    if (kernel_bytes > 0)
      of_kernels = carver.array<std::byte>(static_cast<std::int64_t>(kernel_bytes));
    bytes = carver.bytes();
  }

  std::size_t bytes = 0;
  int *counts = nullptr, *ends = nullptr, *counters = nullptr;
  bool* faulty = nullptr;
  std::array<int*, kMaxGemms> tile_ends{};
  unsigned* maxima = nullptr;
  float* dprob_partials = nullptr;
  void* results = nullptr;     ///< Of the one GEMM whose epilogue is a kernel of its own.
  void* of_kernels = nullptr;  ///< The kernels that need a workspace take turns.
};

}  // namespace instride::gemm
