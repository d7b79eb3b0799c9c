// The layouts that TMA can address, as a rule for support tables.
#pragma once

#include "core/engine_choice.hpp"

namespace instride {

/// A tensor, seen as lines along one axis. Words and strides are the caller's.
struct Lines {
  struct Axis {
    const char* name;
    std::int64_t stride;
  };

  const char* tensor;
  const void* data;
  const char* kind;  ///< "rows" or "columns".
  Axis along;        ///< Named by its place: "last".
  std::initializer_list<Axis> across;
  int element_bytes = 2;
  const char* member = "";  ///< Follows the name in a reason: ".data".
};

/// Whether each line is contiguous and starts on a 16-byte boundary, with every stride across the
/// lines in [0, max_stride].
bool are_aligned(const Lines& lines, std::int64_t max_stride, Decline decline);

}  // namespace instride
