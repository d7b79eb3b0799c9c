// Copies the rows that a KV source has located into a tile in shared memory, with cp.async.
#pragma once

#include "attention/common/kv_source.cuh"
#include "quant/gpu/convert.cuh"

namespace instride::attention {

INSTRIDE_DEVICE const char* row_of_lane(const char* own, int lane) {
  const auto bits = reinterpret_cast<std::uintptr_t>(own);
  return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, bits, lane));
}

/// The paged row copy: a warp takes four rows at once, and each of a row's eight lanes 16 bytes of
/// every 128. A `Spread` of 2 leaves room after each 16 bytes, to dequantise them in place.
template <class Shared, int Spread = 1>
class FourRowCopy {
 public:
  /// `first_row` is a multiple of 4.
  INSTRIDE_DEVICE FourRowCopy(const Shared& target, int first_row, int lane)
      : start_(target.address() + target.offset(first_row + lane / 8, lane % 8 * Spread)),
        lane_(lane) {}

  /// The `i`-th four rows. `bytes(offset)` is how many of the lane's 16 at `source + offset` exist.
  template <class Bytes>
  INSTRIDE_DEVICE void copy(int i, const char* source, const Bytes& bytes) const {
    // Four rows on, the swizzle has flipped one bit.
    const std::uint32_t address = (start_ ^ i % 2 * 64) + 4 * i * kPanelRowBytes;
#pragma unroll
    for (int panel = 0; panel < ceil_div(Shared::kPanels, Spread); ++panel) {
      if (panel * Spread + Spread > Shared::kPanels && lane_ % 8 >= 8 / Spread) break;
      copy_async(address + panel * Spread * Shared::kPanelBytes, source + panel * kPanelRowBytes,
                 bytes(panel * kPanelRowBytes));
    }
  }

 private:
  std::uint32_t start_;
  int lane_;
};

/// A warp's `Rows` of a key block, from `first_row`, for a GEMM on 16-bit elements.
template <int Rows, bool MayBeUnaligned>
struct WarpKvCopy {
  bool e4m3;
  int first_row = 0;

  /// `source(i)` is row `4 * i + lane / 8` of the warp's, and null gives zeros.
  template <class Shared, class Source>
  INSTRIDE_DEVICE void copy(Shared& target, const KvRows& operand, Source source) const {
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
      const FourRowCopy<Shared, Spread> four_rows(target, first_row, lane);
      constexpr int kAtOnce = min(Rows / 4, 8);  // No load moves ahead of a copy by itself.
      const char* rows[kAtOnce];
#pragma unroll
      for (int i = 0; i < Rows / 4; ++i) {
#pragma unroll
        for (int j = 0; j < kAtOnce && i % kAtOnce == 0; ++j) rows[j] = source(i + j);
        const char* row = rows[i % kAtOnce];
        four_rows.copy(i, row + lane % 8 * 16,
                       [&](int offset) { return row != nullptr && offset < bytes ? 16 : 0; });
      }
    };
    e4m3 ? copy_all.template operator()<2>() : copy_all.template operator()<1>();
  }

  /// Once the lane's own copies are complete. An E4M3 chunk lies where its first values belong.
  template <class Shared>
  INSTRIDE_DEVICE void dequantize(Shared& target) const {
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
        const uint4 stored = values(0);
        values(0) = quant::convert_e4m3<T>(stored.x, stored.y);
        values(1) = quant::convert_e4m3<T>(stored.z, stored.w);
      }
    }
    __syncwarp();
  }

 private:
  template <class Shared>
  INSTRIDE_DEVICE void copy_row(Shared& target, int row, const KvRows& operand,
                                const char* source) const {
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

/// Decode's copy of a whole key block by one warp, as it is `Stored`. `own` is the row of the
/// lane's key. Rows from `count` on become 0.
template <class Stored, bool MayBeUnaligned, class Shared>
INSTRIDE_DEVICE void warp_copy_stored(Shared& target, const KvRows& operand, const char* own,
                                      int count) {
  constexpr int kRowBytes = 2 * Shared::kColumns;
  if (MayBeUnaligned && !operand.aligned) {
#pragma unroll 1
    for (int row = 0; row < Shared::kRows; ++row) {
      const char* source = row_of_lane(own, row);
#pragma unroll
      for (int first = 0; first < kRowBytes / sizeof(Stored); first += 32) {
        const int column = first + lane_index();
        const int byte = column * sizeof(Stored);
        const auto* element =
            reinterpret_cast<const Stored*>(source + column * operand.column_stride(source));
        reinterpret_cast<Stored&>(target.bytes[target.offset(row, byte / 16) + byte % 16]) =
            row < count && column < operand.columns ? __ldg(element) : Stored{};
      }
    }
    return;
  }
  const int own_row = lane_index() / 8, own_byte = 16 * (lane_index() % 8);
  const int bytes = operand.columns * sizeof(Stored) - own_byte;
  const FourRowCopy<Shared> four_rows(target, 0, lane_index());
#pragma unroll
  for (int row = 0; row < Shared::kRows; row += 4) {
    const char* source = row_of_lane(own, row + own_row) + own_byte;
    if (kRowBytes < kPanelRowBytes && own_byte >= kRowBytes) continue;
    four_rows.copy(row / 4, source, [&](int offset) {
      const int existing = clamp(bytes - offset, 0, 16);
      return row + own_row < count ? existing : 0;
    });
  }
}

}  // namespace instride::attention
