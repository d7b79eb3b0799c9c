// The table of GEMM kernels, and the choice of one for each GEMM of a program.
#pragma once

#include "core/kernel_choice.hpp"
#include "gemm/host/engines.hpp"

namespace instride::gemm {

/// A tile shape or a cluster size of one kernel. `explain` lists it after the kernel, and it is
/// forced as a kernel is. A member that is 0 says nothing.
struct Variant {
  const char* name;
  int tile_rows, tile_columns, cluster_splits;
};

/// A row of the table. Its functions get the GEMM as `RowsContiguous` has it.
struct GemmKernel {  // NOLINT(*.Padding): the order lets most rows leave out their last fields.
  const char* name;
  Engine engine;
  Kernel<Gemm>::Rule serves = nullptr, wins = nullptr;
  // The rest is for a GPU. Split-K may depend on sizes and formats, but on no stride or address:
  // it decides the workspace and the bits of the result.
  KernelConfig (*configure)(const Gemm&, const DeviceFacts&) = nullptr;
  Launcher* launch = nullptr;
  std::span<const Variant> variants = {};
  Tiling (*tiling)(const Gemm&, const DeviceFacts&, int rows, int columns) = nullptr;  ///< Of one.
  /// A group's tiles are full but for its last, and it takes none from a counter.
  bool has_even_tiles = false;
  std::size_t (*workspace_bytes)(const Gemm&, const KernelConfig&) = nullptr;  ///< Null for 0.
};

/// Every decision about a program.
struct ProgramKernels {
  struct OfGemm {
    const GemmKernel* kernel = nullptr;
    KernelConfig config;
  };

  Engine engine = Engine::cpu;
  std::array<OfGemm, kMaxGemms> of_gemm;
};

/// `explained` may be null.
ProgramKernels choose_kernels(Engine engine, const Program& program, const Site& site,
                              Choice* explained);

/// The engine's own part.
std::size_t workspace_bytes(const ProgramKernels& kernels, const Program& program,
                            const DeviceFacts& device);

Status run(const ProgramKernels& kernels, const Program& program, const Launch& launch);

}  // namespace instride::gemm
