// TMA: tensor maps on the host, tile loads on the device.
#pragma once

#include <array>

#include "core/driver.hpp"
#include "device/pipeline.cuh"

namespace instride::device {

/// One of the three outer axes of a tensor map.
struct MapAxis {
  std::int64_t size;
  std::int64_t stride;  ///< In elements.
  int box;              ///< Entries that one load takes.
};

/// The inner axis. By default a box is a panel of a SharedTile.
struct MapRows {
  std::int64_t columns;
  int element_bytes = 2;
  /// A box whose rows take 128 or 64 bytes has the swizzle of that span. Any other has none.
  int box = kPanelColumns;
};

/// Coordinates outside the sizes, negative ones too, read as zero, but `data` must still be mapped.
/// A box starts on a multiple of 16 bytes. `whole_rows` says that what lies beside a box is about
/// to be loaded too.
inline Status make_tensor_map(CUtensorMap& map, void* data, const MapRows& rows,
                              const std::array<MapAxis, 3>& axes, bool whole_rows = false) {
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(rows.columns)};
  cuuint64_t byte_strides[3];
  cuuint32_t box[4] = {static_cast<cuuint32_t>(rows.box)};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  for (int i = 0; i < 3; ++i) {
    sizes[i + 1] = axes[i].size;
    byte_strides[i] = rows.element_bytes * axes[i].stride;
    box[i + 1] = axes[i].box;
  }
  const int span = rows.box * rows.element_bytes;
  const CUtensorMapSwizzle swizzle = span == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : span == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  const CUtensorMapDataType type =
      rows.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  // Rows that straddle the lines of L2 load a tenth slower if each fetches two.
  const bool in_pairs = whole_rows && byte_strides[0] % 128 == 0;
  const CUresult result = driver().encode_tensor_map(
      &map, type, 4, data, sizes, byte_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
      in_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return driver().status(result, "make a tensor map");
}

INSTRIDE_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define INSTRIDE_LOAD_BOX(MULTICAST, BLOCKS)                                                  \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST \
      " [%0], [%1, {%2, %3, %4, %5}], [%6]" BLOCKS ";" ::"r"(target),                         \
      "l"(&map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address())            \
      : "memory")

/// From one thread: copies the box at `column` and the three outer coordinates, and counts its
/// bytes at `full`. `Multicast` does so in both blocks of the cluster.
template <bool Multicast = false>
INSTRIDE_DEVICE void load_box(std::uint32_t target, const CUtensorMap& map, int column, int3 at,
                              Barrier& full) {
  if constexpr (Multicast) {
    INSTRIDE_LOAD_BOX(".multicast::cluster", ", 3");
  } else {
    INSTRIDE_LOAD_BOX("", "");
  }
}

/// The same for data that is read once, if `once`: L2 then gives its lines up before all others.
INSTRIDE_DEVICE void stream_box(std::uint32_t target, const CUtensorMap& map, int column, int3 at,
                                Barrier& full, bool once) {
  if (!once) return load_box(target, map, column, at, full);
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], policy;}" ::"r"(target),
      "l"(&map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address())
      : "memory");
}

#undef INSTRIDE_LOAD_BOX

/// Of the whole 16-byte chunks between two addresses.
INSTRIDE_DEVICE void prefetch_range_to_l2(const void* first, const void* end) {
  const auto start = (reinterpret_cast<std::uintptr_t>(first) + 15) & ~std::uintptr_t{15};
  const int bytes = static_cast<int>(reinterpret_cast<std::uintptr_t>(end) - start) & ~15;
  if (bytes > 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

/// From one thread: the reverse. What falls outside the map is not written.
INSTRIDE_DEVICE void store_box(std::uint32_t source, const CUtensorMap& map, int column, int3 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(source),
      "l"(&map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

/// Waits until the thread's stores and additions have read shared memory. Must come before the
/// block ends.
INSTRIDE_DEVICE void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Waits until they are complete.
INSTRIDE_DEVICE void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/// From one thread: copies shared memory to the same place in the cluster's other block, and counts
/// the bytes at `full` there.
INSTRIDE_DEVICE void copy_to_other_block(std::uint32_t address, int bytes, Barrier& full) {
  const int other = 1 - cluster_rank();
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(in_block(other, address)),
      "r"(address), "r"(bytes), "r"(in_block(other, full.address()))
      : "memory");
}

/// From one thread: arrives at `full` and fills `tile` from the box at the three outer coordinates.
template <class Shared>
INSTRIDE_DEVICE void load_tile(Shared& tile, const CUtensorMap& map, int3 at, Barrier& full) {
  full.arrive_expecting(sizeof(Shared));
#pragma unroll
  for (int panel = 0; panel < Shared::kPanels; ++panel) {
    load_box(tile.address() + panel * Shared::kPanelBytes, map, panel * Shared::kPanelWidth, at,
             full);
  }
}

/// A warp's accumulator in shared memory: thread after thread for each four of their registers.
template <int Columns>
struct alignas(128) SharedAccumulator {
  float4 quads[Columns / 8][32];

  INSTRIDE_DEVICE void warp_stage(const Accumulator<Columns>& source) {
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) {
      const float* four = source.values + 4 * i;
      quads[i][lane_index()] = make_float4(four[0], four[1], four[2], four[3]);
    }
  }

  INSTRIDE_DEVICE Accumulator<Columns> warp_load() const {
    Accumulator<Columns> result;
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) result.set_four(i, quads[i][lane_index()]);
    return result;
  }
};

/// One warp's means of adding accumulators to float32 sums in global memory, by TMA's atomic
/// reduction. The sums lie as this does. `warp_stage` comes after `warp_finish`.
template <int Columns>
struct SharedAdder : SharedAccumulator<Columns> {
  /// After `warp_stage` and `warp_publish_stores`.
  INSTRIDE_DEVICE void warp_add(float* sums) const {
    if (!elect_one()) return;
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        "cp.async.bulk.commit_group;" ::"l"(sums),
        "r"(shared_address(this->quads)), "n"(sizeof(this->quads))
        : "memory");
  }

  /// Waits until the buffer has been read. Must come before the block ends.
  INSTRIDE_DEVICE void warp_finish() const {
    wait_for_bulk_reads();
    __syncwarp();
  }
};

}  // namespace instride::device
