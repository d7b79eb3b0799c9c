// Copies keys or values from a paged or E4M3 cache into a step's tile, on every GPU engine.
#pragma once

#include "attention/common/schedule.hpp"
#include "device/copy.cuh"
#include "quant/gpu/convert.cuh"

namespace instride::attention {

struct alignas(128) NanRow {
  std::uint8_t bytes[1024];  ///< Of the largest head. All ones are NaN in every type of cache.

  constexpr NanRow() : bytes{} {
    for (std::uint8_t& byte : bytes) byte = 0xff;
  }
};

/// What is read in place of a row of a page that does not exist.
static __device__ const NanRow kNanRow;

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

  INSTRIDE_DEVICE const char* row(Pages::Place place, int head) const {
    const char* data = device::unhoisted(rows.at<const char>(place.outer, place.row, head));
    return place.exists() ? data : reinterpret_cast<const char*>(kNanRow.bytes);
  }

  /// Between the elements of a result of `row`.
  INSTRIDE_DEVICE std::int64_t column_stride(const char* row) const {
    return row == reinterpret_cast<const char*>(kNanRow.bytes) ? 0 : rows.column;
  }
};

/// Finds a tile's keys. One that no query of the sequence sees is absent, since its page may have
/// been freed, and so is one before the tile's windows.
class CachedKeys {
 public:
  INSTRIDE_DEVICE CachedKeys(const Problem& problem, const Schedule& schedule, const Tile& tile)
      : problem_(problem),
        entries_(problem.pages.entries_of(tile.key_outer)),
        least_(tile.mask.seen_by(problem.window, max(tile.first_query, 0)).begin),
        end_(
            problem.window.top_left
                ? tile.mask
                      .seen_by(problem.window, tile.first_query + schedule.tile_queries.value() - 1)
                      .end
                : tile.mask.keys),
        outer_(tile.key_outer),
        head_(tile.kv_head) {}

  INSTRIDE_DEVICE bool has(int key) const { return key >= least_ && key < end_; }

  /// Of `Count` keys, 32 apart. Their reads of the table overlap.
  template <int Count>
  INSTRIDE_DEVICE void find(Pages::Place (&places)[Count], int first) const {
    const Pages& pages = problem_.pages;
    const auto each = [&](bool wide) INSTRIDE_INLINED {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        places[i] = pages.place({entries_.data, pages.table.stride, wide},
                                clamp(first + 32 * i, 0, problem_.keys.rows - 1));
      }
    };
    if (pages.present() && problem_.keys.rows > 0)
      return pages.table.wide ? each(true) : each(false);
#pragma unroll
    for (int i = 0; i < Count; ++i) places[i] = {outer_, first + 32 * i};
  }

  /// Null if it is absent.
  INSTRIDE_DEVICE const char* row(const CachedOperand& operand, Pages::Place place, int key) const {
    const char* data = operand.row(place, head_);
    return has(key) ? data : nullptr;
  }

 private:
  const Problem& problem_;
  const Integers entries_;
  const int least_, end_, outer_, head_;
};

/// A warp's `Rows` of a step, from `first_row`, a multiple of 4. Eight lanes take each row. With
/// E4M3 a tile's columns are a multiple of 128.
template <int Rows, bool MayBeUnaligned>
struct WarpCachedRows {
  bool e4m3;
  int first_row = 0;

  /// `source(i)` is row `4 * i + lane / 8` of the warp's, and null gives zeros.
  template <class Shared, class Source>
  INSTRIDE_DEVICE void copy(Shared& target, const CachedOperand& operand, Source source) const {
    using namespace device;
    const int lane = unhoisted(lane_index()) & 31, size = e4m3 ? 1 : 2;
    const int bytes = operand.columns * size - lane % 8 * 16;
    const bool aligned = operand.aligned || !MayBeUnaligned;
    if (!aligned || operand.columns * size % 16 != 0) {
#pragma unroll 1
      for (int i = 0; i < Rows / 4; ++i) {
        copy_row(target, first_row + 4 * i + lane / 8, operand, source(i));
      }
      return;
    }
    // A lone warp issues slowly, so here a copy costs little more than its own instruction.
    const auto copy_all = [&]<int Spread>() INSTRIDE_INLINED {
      const std::uint32_t start =
          target.address() + target.offset(first_row + lane / 8, lane % 8 * Spread);
      constexpr int kAtOnce = min(Rows / 4, 8);  // No load moves ahead of a copy by itself.
      const char* rows[kAtOnce];
#pragma unroll
      for (int i = 0; i < Rows / 4; ++i) {
#pragma unroll
        for (int j = 0; j < kAtOnce && i % kAtOnce == 0; ++j) rows[j] = source(i + j);
        const char* row = rows[i % kAtOnce];
        // Four rows on, the swizzle has flipped one bit.
        const std::uint32_t address = (start ^ i % 2 * 64) + 4 * i * kPanelRowBytes;
#pragma unroll
        for (int part = 0; part < Shared::kPanels / Spread; ++part) {
          copy_async(address + part * Spread * target.kPanelBytes, row + lane % 8 * 16 + part * 128,
                     row != nullptr && part * 128 < bytes ? 16 : 0);
        }
      }
    };
    e4m3 ? copy_all.template operator()<2>() : copy_all.template operator()<1>();
  }

  /// Once the lane's own copies are complete. A chunk of codes lies where its first values belong.
  template <class Shared>
  INSTRIDE_DEVICE void expand(Shared& target) const {
    using namespace device;
    using T = typename Shared::Element;
    if (!e4m3) return;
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
        const uint4 codes = values(0);
        values(0) = quant::convert_e4m3<T>(codes.x, codes.y);
        values(1) = quant::convert_e4m3<T>(codes.z, codes.w);
      }
    }
    __syncwarp();
  }

 private:
  template <class Shared>
  INSTRIDE_DEVICE void copy_row(Shared& target, int row, const CachedOperand& operand,
                                const char* source) const {
    using namespace device;
    const int size = e4m3 ? 1 : 2;
    const int bytes = source != nullptr ? operand.columns * size : 0;
#pragma unroll 1
    for (int byte = lane_index() % 8 * 16; byte < Shared::kColumns * size; byte += 128) {
      const int offset = target.offset(row, byte / 8 >> (size - 1));
      if (operand.aligned || !MayBeUnaligned) {
        copy_async(target.address() + offset, source + byte, clamp(bytes - byte, 0, 16));
        continue;
      }
#pragma unroll 4
      for (int i = byte; i < byte + 16; ++i) {
        const std::int64_t index =
            (i >> (size - 1)) * operand.column_stride(source) + (i & (size - 1));
        target.bytes[offset + i - byte] = i < bytes ? __ldg(source + index) : 0;
      }
    }
    __syncwarp();
  }
};

}  // namespace instride::attention
