// Where the keys and values of a KV cache lie, for every GPU kernel: dense or paged, 16-bit or
// E4M3.
//
// A source locates a key, which gives a `Pages::Place`. `KvRows` turns that into the address of a
// row, and kv_copy.cuh copies rows by address. Only the first step knows how keys map to memory.
#pragma once

#include "attention/common/key_blocks.hpp"
#include "attention/common/row_format.cuh"
#include "device/copy.cuh"

namespace instride::attention {

struct alignas(128) NanRow {
  std::uint8_t bytes[1152];  ///< Of the largest head. All ones are NaN in every type.

  constexpr NanRow() : bytes{} {
    for (std::uint8_t& byte : bytes) byte = 0xff;
  }
};

/// What is read in place of a row of a page that does not exist.
static __device__ const NanRow kNanRow;

/// The rows of k or v from `first_column` on, with strides in bytes.
struct KvRows {
  Operand rows;
  int columns;
  bool aligned;  ///< Rows are contiguous and start on 16-byte boundaries.

  static KvRows of(const Problem& p, Operand rows, int columns, int first_column = 0) {
    const int bytes = p.e4m3 ? 1 : 2;
    rows.data = static_cast<char*>(rows.data) + first_column * rows.stride[kColumn] * bytes;
    const bool aligned = rows.has_aligned_rows(bytes);
    for (std::int64_t& stride : rows.stride) stride *= bytes;
    return {rows, columns - first_column, aligned};
  }

  INSTRIDE_DEVICE const char* row(Pages::Place place, int head) const {
    const char* data = unhoisted(rows.at<const char>(place.outer, place.row, head));
    return place.exists() ? data : reinterpret_cast<const char*>(kNanRow.bytes);
  }

  /// Between the elements of a result of `row`.
  INSTRIDE_DEVICE std::int64_t column_stride(const char* row) const {
    return row == reinterpret_cast<const char*>(kNanRow.bytes) ? 0 : rows.stride[kColumn];
  }
};

/// Locates a tile's keys. One that no query of the sequence sees is absent, since its page may have
/// been freed, and so is one before the tile's windows.
class KvSource {
 public:
  INSTRIDE_DEVICE KvSource(const Problem& problem, const Schedule& schedule, const Tile& tile)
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
  INSTRIDE_DEVICE void locate(Pages::Place (&places)[Count], int first) const {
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
  INSTRIDE_DEVICE const char* row(const KvRows& operand, Pages::Place place, int key) const {
    const char* data = operand.row(place, head_);
    return has(key) ? data : nullptr;
  }

 private:
  const Problem& problem_;
  const Integers entries_;
  const int least_, end_, outer_, head_;
};

/// A key's entry in the page table as one word or two, which a kernel can fetch with no wait.
struct PageEntry {
  static INSTRIDE_DEVICE const std::uint32_t* words(const Pages& pages, int sequence, int key) {
    const Integers table = pages.entries_of(sequence);
    return static_cast<const std::uint32_t*>(table.data) +
           pages.size.divide(key) * table.stride * (table.wide ? 2 : 1);
  }

  static INSTRIDE_DEVICE Pages::Place place(const Pages& pages, std::uint32_t low,
                                            std::uint64_t high, int key) {
    return pages.place_in(
        pages.table.wide ? static_cast<std::int64_t>(high << 32 | low) : static_cast<int>(low),
        key);
  }
};

/// Decode's source, for a run of keys. Its one warp cannot wait for the page table, so each lane
/// fetches its entry some steps ahead. Entries come by the same kind of copy as keys, so that
/// waiting for one holds up no later copy. Lane i has a block's key i.
template <int Keys, int Stages>
class PrefetchingKvSource {
 public:
  using Entries = std::uint32_t[Stages][2][32];  ///< In shared memory, of one word or two.

  INSTRIDE_DEVICE PrefetchingKvSource(const Problem& problem, Entries& entries, const Tile& tile,
                                      int key_end)
      : pages_(problem.pages), entries_(entries), outer_(tile.key_outer), end_(key_end) {}

  INSTRIDE_DEVICE int keys_from(KeyBlock<Keys> block) const { return end_ - block.first_key; }

  INSTRIDE_DEVICE void prefetch(KeyBlock<Keys> block, int stage) const {
    const int lane = lane_index(), key = block.first_key + lane;
    if (!pages_.present() || lane >= Keys || key >= end_) return;
    const std::uint32_t* source = PageEntry::words(pages_, outer_, key);
    copy_word_async(&entries_[stage][0][lane], source, 4);
    if (pages_.table.wide) copy_word_async(&entries_[stage][1][lane], source + 1, 4);
  }

  /// Once the prefetch is complete. Of no use for a lane without a key.
  INSTRIDE_DEVICE Pages::Place locate(KeyBlock<Keys> block, int stage) const {
    const int lane = lane_index(), key = block.first_key + lane;
    if (!pages_.present()) return {outer_, key};
    return PageEntry::place(pages_, entries_[stage][0][lane], entries_[stage][1][lane], key);
  }

 private:
  const Pages& pages_;
  Entries& entries_;
  int outer_, end_;
};

}  // namespace instride::attention
