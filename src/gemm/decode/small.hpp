// Which dense products are small enough for the Hopper kernel with the least set-up, and its tiles.
#pragma once

#include <optional>

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm::sm90::small {

/// A block for each tile and each part of the depth, all running at once.
struct Plan {
  int rows = 0, columns = 0;  ///< Of a tile: 64 or 128.
  int parts = 0;
  int clocks = 0;  ///< Estimated.

  /// More parts than this leave their sums in the workspace, for a second kernel to add up.
  static constexpr int kMostInCluster = 8;

  bool in_cluster() const { return parts <= kMostInCluster; }

  /// Absent for a program that the persistent kernels serve better, or alone.
  static std::optional<Plan> of(const Program& program, const DeviceFacts& device) {
    // Past this the persistent kernel's larger tiles make up for its start.
    constexpr int kMostClocks = 50000;
    const Product& product = program.product_slots[0];
    if (program.product_count != 1 || !is_bare(product)) return std::nullopt;
    std::optional<Plan> best;
    for (int parts = 1; parts <= kMostInCluster; parts *= 2) {
      improve(best, product, parts, device);
    }
    for (const int side : {64, 128}) {
      const std::int64_t tiles =
          std::int64_t{ceil_div(product.rows, side)} * ceil_div(product.columns, side);
      const auto parts = static_cast<int>(device.sm_count / tiles);
      if (parts > kMostInCluster) improve(best, product, parts, device);
    }
    if (!best || best->clocks > kMostClocks) return std::nullopt;
    // The bits depend on the parts alone, which thus ignore the layout of out.
    std::optional<Plan> turned;
    improve(turned, with_rows_contiguous(product), best->parts, device);
    return turned;
  }

 private:
  static bool is_bare(const Product& product) {
    return product.split == Split::none && product.epilogue == Epilogue::store &&
           !product.a_codes && !product.b_codes && product.beta == 0 && !product.bias.present() &&
           product.out.dtype != DType::float32 && product.rows > 0 && product.columns > 0 &&
           product.depth > 0;
  }

  static void improve(std::optional<Plan>& best, const Product& product, int parts,
                      const DeviceFacts& device) {
    // L2 delivers a line of a step in about three clocks.
    constexpr int kLine = 3, kSquare = 125, kAdding = 1200, kAddingASquare = 1000,
                  kAddingAPart = 150, kSecondKernel = 12000;
    const int steps = ceil_div(product.depth, kStepDepth);
    if (parts > steps) return;
    // Clusters of more than two blocks cannot cover the whole card.
    const bool in_cluster = parts <= kMostInCluster;
    const int room = parts > 2 && in_cluster ? device.sm_count * 3 / 4 : device.sm_count;
    for (const int rows : {64, 128}) {
      for (const int columns : {64, 128}) {
        const std::int64_t blocks =
            std::int64_t{ceil_div(product.rows, rows)} * ceil_div(product.columns, columns) * parts;
        const int lines = min(rows, product.rows) + min(columns, product.columns);
        const int squares = rows / 64 * (columns / 64);
        const int step = max(kLine * lines, kSquare * squares);
        const int adding = kAddingASquare * squares +
                           (in_cluster ? kAdding + kAddingAPart * parts : kSecondKernel);
        const std::int64_t clocks =
            std::int64_t{ceil_div(steps, parts)} * step + 4 * columns + (parts > 1 ? adding : 0);
        if (blocks > room || clocks >= (best ? best->clocks : 1 << 30)) continue;
        best = {rows, columns, parts, static_cast<int>(clocks)};
      }
    }
  }
};

std::size_t workspace_bytes(const Plan& plan, const Product& product);

template <class T>
Status multiply(const Plan& plan, const Program& program, const Launch& launch);

}  // namespace instride::gemm::sm90::small
