// Copies keys or values from a paged or E4M3 cache into a step's tile, on every GPU engine.
#pragma once

#include "attention/schedule.hpp"
#include "device/copy.cuh"
#include "gemm/gpu/expand.cuh"

namespace instride::attention {

/// The rows of k or v from `first_column` on, with strides in bytes.
struct CachedOperand {
  Operand rows;
  int columns;
  bool aligned;  ///< Rows are contiguous and start on 16-byte boundaries.

  static INSTRIDE_PORTABLE CachedOperand of(const Problem& p, Operand rows, int columns,
                                            int first_column = 0) {
    const int bytes = p.e4m3 ? 1 : 2;
    rows = {static_cast<char*>(rows.data) + first_column * rows.column * bytes, rows.outer * bytes,
            rows.row * bytes, rows.head * bytes, rows.column * bytes};
    const auto bits =
        reinterpret_cast<std::uintptr_t>(rows.data) | rows.outer | rows.row | rows.head;
    return {rows, columns - first_column, rows.column == bytes && bits % 16 == 0};
  }
};

/// A warp's `Rows` of a tile, from `first_row`, a multiple of 4. Eight lanes take each row.
template <int Rows, bool MayBeE4m3, bool MayBeUnaligned>
struct WarpCachedRows {
  const Problem& problem;
  int first_row = 0;

  /// Starts to copy the step from `first_key`. Keys that no query of the tile sees become 0, since
  /// their pages may have been given away.
  template <class Shared>
  INSTRIDE_DEVICE void copy(Shared& target, const CachedOperand& operand, const Tile& tile,
                            int first_key) const {
    using namespace device;
    const int lane = unhoisted(lane_index()) & 31;
    const int least = tile.mask.seen_by(problem.window, greater(tile.first_query, 0)).begin;
    const bool in_chunks =
        !is_e4m3() && operand.columns % 8 == 0 && (operand.aligned || !MayBeUnaligned);
#pragma unroll 1
    for (int first = first_row; first < first_row + Rows; first += 32) {
      const int key = first_key + first + lane,
                count = Rows % 32 == 0 ? 32 : lesser(first_row + Rows - first, 32);
      Pages::Place place{};
      if (key >= least && lane < count) place = problem.pages.place(tile.key_outer, key);
      const auto own = reinterpret_cast<std::uintptr_t>(
          operand.rows.at<const char>(place.outer, place.row, tile.kv_head));
      const int absent = least - first_key - first - lane / 8;
      const auto source = [&](int row) {
        return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, own, row + lane / 8));
      };
      if (!in_chunks) {
#pragma unroll 2
        for (int row = 0; row < count; row += 4) {
          copy_row(target, first + row + lane / 8, operand, source(row), row >= absent);
        }
        continue;
      }
      const std::uint32_t start = target.address() + target.offset(first + lane / 8, lane % 8);
#pragma unroll
      for (int row = 0; row < lesser(Rows, 32); row += 4) {
        if (row >= count) break;
        const char* chunk = source(row) + lane % 8 * 16;
#pragma unroll
        for (int panel = 0; panel < target.kPanels; ++panel) {
          // Four rows on, the swizzle has flipped one bit.
          const std::uint32_t address = (start ^ row % 8 * 16) + row * kPanelRowBytes;
          const bool present =
              row >= absent && panel * kPanelColumns + lane % 8 * 8 < operand.columns;
          copy_async(address + panel * target.kPanelBytes, chunk + panel * kPanelRowBytes,
                     present ? 16 : 0);
        }
      }
    }
    __syncwarp();
  }

  /// Once the lane's own copies are complete. A chunk of codes lies where its first values belong.
  template <class Shared>
  INSTRIDE_DEVICE void expand(Shared& target) const {
    using namespace device;
    using T = typename Shared::Element;
    if (!is_e4m3()) return;
    const int lane = unhoisted(lane_index()) & 31;
#pragma unroll 2
    for (int row = first_row + lane / 8; row < first_row + Rows; row += 4) {
#pragma unroll
      for (int first = 0; first < Shared::kColumns / 8; first += 16) {
        const int chunk = first + lane % 8 * 2;
        if (chunk >= Shared::kColumns / 8) break;
        const auto values = [&](int half) -> uint4& {
          return reinterpret_cast<uint4&>(target.bytes[target.offset(row, chunk + half)]);
        };
        const auto eight = [](std::uint32_t low, std::uint32_t high) {
          using gemm::from_halves, gemm::halves_of, quant::E4M3;
          return uint4{
              from_halves<T>(halves_of<E4M3>(low)), from_halves<T>(halves_of<E4M3, 1>(low)),
              from_halves<T>(halves_of<E4M3>(high)), from_halves<T>(halves_of<E4M3, 1>(high))};
        };
        const uint4 codes = values(0);
        values(0) = eight(codes.x, codes.y);
        values(1) = eight(codes.z, codes.w);
      }
    }
    __syncwarp();
  }

 private:
  INSTRIDE_DEVICE bool is_e4m3() const { return MayBeE4m3 && problem.e4m3; }

  template <class Shared>
  INSTRIDE_DEVICE void copy_row(Shared& target, int row, const CachedOperand& operand,
                                const char* source, bool present) const {
    using namespace device;
    const int size = is_e4m3() ? 1 : 2;
    const int bytes = present ? operand.columns * size : 0;
#pragma unroll 1
    for (int byte = lane_index() % 8 * 16; byte < Shared::kColumns * size; byte += 128) {
      const int offset = target.offset(row, byte / 8 >> (size - 1));
      if (operand.aligned || !MayBeUnaligned) {
        copy_async(target.address() + offset, source + byte, clamped(bytes - byte, 0, 16));
        continue;
      }
#pragma unroll 4
      for (int i = byte; i < byte + 16; ++i) {
        const std::int64_t index = (i >> (size - 1)) * operand.rows.column + (i & (size - 1));
        target.bytes[offset + i - byte] = i < bytes ? __ldg(source + index) : 0;
      }
    }
    __syncwarp();
  }
};

}  // namespace instride::attention
