// Where the intermediates of a call lie.
#pragma once

#include "core/carver.hpp"
#include "gemm/common/program.hpp"

namespace instride::gemm {

/// Intermediates, and each of their rows, start on a multiple of this many bytes.
inline constexpr std::size_t kIntermediateAlignment = 128;

/// A matrix whose rows are contiguous and `row` elements apart.
inline Matrix row_major(void* data, DType dtype, int rows, int columns, std::int64_t row) {
  return {{data, dtype, {0, rows > 1 ? row : 0, columns > 1 ? 1 : 0}}, rows, columns};
}

/// The bytes from one row of an intermediate to the next.
inline std::size_t intermediate_pitch(std::size_t row_bytes) {
  return ceil_div(row_bytes, kIntermediateAlignment) * kIntermediateAlignment;
}

inline Matrix intermediate(Carver& carver, DType dtype, int rows, int columns) {
  const std::size_t element = element_bytes(dtype);
  const std::size_t pitch = intermediate_pitch(columns * element);
  return row_major(carver.array<std::byte>(rows * pitch), dtype, rows, columns,
                   static_cast<std::int64_t>(pitch / element));
}

}  // namespace instride::gemm
