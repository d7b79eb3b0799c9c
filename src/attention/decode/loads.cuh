// One warp's ring of keys and values, copied as they are stored from pages or from plain rows.
#pragma once

#include "attention/decode/params.cuh"

namespace instride::attention::split {

inline constexpr int kStages = 2;

/// E4M3 codes lie in their tiles two to an element.
template <class Config>
struct Ring {
  using Stage = SharedTile<typename Config::Element, Config::kKeys, Config::kRowBytes / 2>;

  Stage k[kStages], v[kStages];
};

/// Each lane's own entry of the page table for the next step of each stage, in one word or two.
/// Entries come by the same kind of copy as keys, so that waiting for one holds up no later copy.
struct Entries {
  std::uint32_t words[kStages][2][32];
};

/// Lane i finds the step's key i. Eight lanes copy each row. Keys past the piece become 0.
template <class Config>
class WarpLoader {
 public:
  using Stage = typename Ring<Config>::Stage;

  INSTRIDE_DEVICE WarpLoader(const Problem& problem, Entries& entries, const Tile& tile, Range keys)
      : pages_(problem.pages),
        entries_(entries),
        outer_(tile.key_outer),
        kv_head_(tile.kv_head),
        keys_(keys) {}

  INSTRIDE_DEVICE int first_key(int step) const { return keys_.begin + step * Config::kKeys; }

  INSTRIDE_DEVICE void copy_entries(int step) const {
    const int key = first_key(step) + lane_index();
    if (!pages_.present() || lane_index() >= Config::kKeys || key >= keys_.end) return;
    const Integers table = pages_.entries_of(outer_);
    const auto* source = static_cast<const std::uint32_t*>(table.data) +
                         pages_.size.divide(key) * table.stride * (table.wide ? 2 : 1);
    auto& words = entries_.words[step % kStages];
    copy_word_async(&words[0][lane_index()], source, 4);
    if (table.wide) copy_word_async(&words[1][lane_index()], source + 1, 4);
  }

  /// Once the step's entries have arrived. Of no use for a lane without a key.
  INSTRIDE_DEVICE Pages::Place locate(int step) const {
    const int key = first_key(step) + lane_index();
    if (!pages_.present()) return {outer_, key};
    const auto& words = entries_.words[step % kStages];
    const std::uint32_t low = words[0][lane_index()];
    const std::uint64_t high = words[1][lane_index()];
    const std::int64_t page =
        pages_.table.wide ? static_cast<std::int64_t>(high << 32 | low) : static_cast<int>(low);
    return {pages_.page_named(page), key - pages_.size.divide(key) * pages_.size.value()};
  }

  INSTRIDE_DEVICE void copy(Stage& target, const CachedOperand& operand, Pages::Place place,
                            int step) const {
    const auto own = reinterpret_cast<std::uint64_t>(operand.row(place, kv_head_));
    const int rows = keys_.end - first_key(step);
    if (Config::kGeneral && !operand.aligned) return copy_elements(target, operand, own, rows);

    const int own_row = lane_index() / 8;
    const int own_chunk = lane_index() % 8;
    const int bytes = operand.columns * sizeof(Stored) - 16 * own_chunk;
    const std::uint32_t start = target.address() + target.offset(own_row, own_chunk);
#pragma unroll
    for (int row = 0; row < Config::kKeys; row += 4) {
      const char* source = row_of(own, row + own_row) + 16 * own_chunk;
      if (Config::kRowBytes < kPanelRowBytes && 16 * own_chunk >= Config::kRowBytes) continue;
      // Four rows on, the swizzle has flipped one bit.
      const std::uint32_t address = (start ^ row % 8 * 16) + row * kPanelRowBytes;
#pragma unroll
      for (int panel = 0; panel < Stage::kPanels; ++panel) {
        const int count = clamp(bytes - panel * kPanelRowBytes, 0, 16);
        copy_async(address + panel * Stage::kPanelBytes, source + panel * kPanelRowBytes,
                   row + own_row < rows ? count : 0);
      }
    }
  }

 private:
  using Stored = std::conditional_t<Config::kE4m3, std::uint8_t, std::uint16_t>;

  static INSTRIDE_DEVICE const char* row_of(std::uint64_t own, int row) {
    return reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, own, row));
  }

  static INSTRIDE_DEVICE void copy_elements(Stage& target, const CachedOperand& operand,
                                            std::uint64_t own, int rows) {
#pragma unroll 1
    for (int row = 0; row < Config::kKeys; ++row) {
      const char* source = row_of(own, row);
#pragma unroll
      for (int first = 0; first < Config::kSize; first += 32) {
        const int column = first + lane_index();
        const int byte = column * sizeof(Stored);
        const auto* element =
            reinterpret_cast<const Stored*>(source + column * operand.column_stride(source));
        reinterpret_cast<Stored&>(target.bytes[target.offset(row, byte / 16) + byte % 16]) =
            row < rows && column < operand.columns ? __ldg(element) : Stored{};
      }
    }
  }

  const Pages& pages_;
  Entries& entries_;
  int outer_, kv_head_;
  Range keys_;
};

}  // namespace instride::attention::split
