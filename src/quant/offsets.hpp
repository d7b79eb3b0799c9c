// What the offsets of groups mean, for the quantisers and the GEMMs on every engine.
//
// An offset is bad if it is below the one before it, below 0, or past the axis. The groups from the
// first bad offset on are faulty: they own nothing, and their results are NaN. The rest, which is
// all that follows the last good offset, is then faulty too, and is NaN instead of 0.
#pragma once

#include "core/integers.hpp"

namespace instride::quant {

struct Group {
  Range owned;
  bool faulty = false;
};

INSTRIDE_PORTABLE int offset_before(const Integers& offsets, int index, int length) {
  return index == 0 ? 0 : offsets.read_clamped(index - 1, 0, length);
}

/// Offset `index` of an axis of `length`, or -1 if it is bad.
INSTRIDE_PORTABLE int checked_offset(const Integers& offsets, int index, int length) {
  const int before = offset_before(offsets, index, length);
  const int own = offsets.read_clamped(index, -1, length + 1);
  return own >= before && own <= length ? own : -1;
}

/// Group `index`, from the one before it. Index `count` is the rest.
inline Group next_group(const Group& before, const Integers& offsets, int index, int count,
                        int length) {
  const int begin = before.owned.end;
  if (index == count) return {{begin, length}, before.faulty};
  const int end = before.faulty ? -1 : checked_offset(offsets, index, length);
  return {{begin, max(begin, end)}, end < 0};
}

}  // namespace instride::quant
