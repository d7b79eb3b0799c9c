#include "core/aligned_lines.hpp"

namespace instride {

bool are_aligned(const Lines& lines, std::int64_t max_stride, Decline decline) {
  constexpr int kAlignment = 16;
  constexpr int kAlignedElements = kAlignment / 2;
  const char* name = lines.tensor;
  if (lines.along.stride != 1) {
    return decline.layout(name, name, " has stride ", lines.along.stride, " along its ",
                          lines.along.name, " axis; the engine needs 1");
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(lines.data) % kAlignment) {
    return decline.layout(name, name, " starts ", excess,
                          " bytes past a 16-byte boundary; the engine needs aligned ", lines.kind);
  }
  for (const auto& [axis, stride] : lines.across) {
    if (stride < 0 || stride > max_stride) {
      return decline.layout(name, name, " has ", axis, " stride ", stride,
                            "; the engine needs one from 0 to ", max_stride);
    }
    if (stride % kAlignedElements != 0) {
      return decline.layout(name, name, " has ", axis, " stride ", stride,
                            "; the engine needs a multiple of 8 elements (16 bytes)");
    }
  }
  return true;
}

}  // namespace instride
