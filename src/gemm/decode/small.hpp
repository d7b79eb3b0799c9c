// Which dense GEMMs are small enough for the Hopper kernel with the least set-up, and its tiles.
#pragma once

#include <optional>

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm::sm90::small {

/// A block for each tile and each part of K, all running at once.
struct Plan {
  int rows = 0, columns = 0;  ///< Of a tile: 64 or 128.
  int splits = 0;
  int clocks = 0;  ///< Estimated.

  /// More parts than this leave their accumulators in the workspace, for a second kernel to add up.
  static constexpr int kMostInCluster = 8;

  bool in_cluster() const { return splits <= kMostInCluster; }

  /// Absent for a program that the persistent kernels serve better, or alone.
  static std::optional<Plan> of(const Program& program, const DeviceFacts& device) {
    // Past this the persistent kernel's larger tiles make up for its start.
    constexpr int kMostClocks = 50000;
    const Gemm& gemm = program.gemm_slots[0];
    if (program.gemm_count != 1 || !is_bare(gemm)) return std::nullopt;
    std::optional<Plan> best;
    for (int splits = 1; splits <= kMostInCluster; splits *= 2) {
      improve(best, gemm, splits, device);
    }
    for (const int side : {64, 128}) {
      const std::int64_t tiles =
          std::int64_t{ceil_div(gemm.rows, side)} * ceil_div(gemm.columns, side);
      const auto splits = static_cast<int>(device.sm_count / tiles);
      if (splits > kMostInCluster) improve(best, gemm, splits, device);
    }
    if (!best || best->clocks > kMostClocks) return std::nullopt;
    // The bits depend on the parts alone, which thus ignore the layout of out.
    std::optional<Plan> turned;
    improve(turned, with_rows_contiguous(gemm), best->splits, device);
    return turned;
  }

 private:
  static bool is_bare(const Gemm& gemm) {
    return gemm.grouping == Grouping::none && gemm.epilogue == Epilogue::store && !gemm.a_quant &&
           !gemm.b_quant && gemm.beta == 0 && !gemm.bias.present() &&
           gemm.out.dtype != DType::float32 && gemm.rows > 0 && gemm.columns > 0 && gemm.k > 0;
  }

  static void improve(std::optional<Plan>& best, const Gemm& gemm, int splits,
                      const DeviceFacts& device) {
    // L2 delivers a line of a step in about three clocks.
    constexpr int kLine = 3, kPanel = 125, kAdding = 1200, kAddingAPanel = 1000,
                  kAddingASplit = 150, kSecondKernel = 12000;
    const int steps = ceil_div(gemm.k, kStepK);
    if (splits > steps) return;
    // Clusters of more than two blocks cannot cover the whole GPU.
    const bool in_cluster = splits <= kMostInCluster;
    const int room = splits > 2 && in_cluster ? device.sm_count * 3 / 4 : device.sm_count;
    for (const int rows : {64, 128}) {
      for (const int columns : {64, 128}) {
        const std::int64_t blocks =
            std::int64_t{ceil_div(gemm.rows, rows)} * ceil_div(gemm.columns, columns) * splits;
        const int lines = min(rows, gemm.rows) + min(columns, gemm.columns);
        const int panels = rows / 64 * (columns / 64);
        const int step = max(kLine * lines, kPanel * panels);
        const int adding = kAddingAPanel * panels +
                           (in_cluster ? kAdding + kAddingASplit * splits : kSecondKernel);
        const std::int64_t clocks =
            std::int64_t{ceil_div(steps, splits)} * step + 4 * columns + (splits > 1 ? adding : 0);
        if (blocks > room || clocks >= (best ? best->clocks : 1 << 30)) continue;
        best = {rows, columns, splits, static_cast<int>(clocks)};
      }
    }
  }
};

std::size_t workspace_bytes(const Plan& plan, const Gemm& gemm);

template <class T>
Status multiply(const Plan& plan, const Program& program, const Launch& launch);

}  // namespace instride::gemm::sm90::small
