#include "core/aligned_lines.hpp"

namespace instride {

bool are_aligned(const Lines& lines, std::int64_t max_stride, Decline decline) {
  constexpr int kAlignment = 16;
  const int aligned_elements = kAlignment / lines.element_bytes;
  const auto refuse = [&](const auto&... reason) {
    return decline.layout(lines.tensor, lines.tensor, lines.member, reason...);
  };
  if (lines.along.stride != 1) {
    return refuse(" has stride ", lines.along.stride, " along its ", lines.along.name,
                  " axis; the engine needs 1");
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(lines.data) % kAlignment) {
    return refuse(" starts ", excess, " bytes past a 16-byte boundary; the engine needs aligned ",
                  lines.kind);
  }
  for (const auto& [axis, stride] : lines.across) {
    if (stride < 0 || stride > max_stride) {
      return refuse(" has ", axis, " stride ", stride, "; the engine needs one from 0 to ",
                    max_stride);
    }
    if ((stride & (aligned_elements - 1)) != 0) {
      return refuse(" has ", axis, " stride ", stride, "; the engine needs a multiple of ",
                    aligned_elements, " elements (16 bytes)");
    }
  }
  return true;
}

}  // namespace instride
