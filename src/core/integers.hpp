// Offsets, lengths and indices as the engines read them.
#pragma once

#include "core/portable.hpp"

namespace instride {

/// A vector of int32 or int64 on the device.
struct Integers {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool wide = false;

  INSTRIDE_PORTABLE std::int64_t read(int index) const {
    return wide ? static_cast<const std::int64_t*>(data)[index * stride]
                : static_cast<const std::int32_t*>(data)[index * stride];
  }

  INSTRIDE_PORTABLE int read_clamped(int index, int low, int high) const {
    return static_cast<int>(clamp<std::int64_t>(read(index), low, high));
  }
};

}  // namespace instride
