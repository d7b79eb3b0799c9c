// Where the intermediates of a call lie.
#pragma once

#include "core/tensor.hpp"
#include "gemm/program.hpp"

namespace instride::gemm {

/// Intermediates, and each of their rows, start on a multiple of this many bytes.
inline constexpr std::size_t kIntermediateAlignment = 128;

/// A matrix whose rows are contiguous and `row` elements apart.
inline Matrix row_major(void* data, DType dtype, int rows, int columns, std::int64_t row) {
  return {data, dtype, rows, columns, 0, rows > 1 ? row : 0, columns > 1 ? 1 : 0};
}

/// Hands out the front of a workspace.
class Carver {
 public:
  explicit Carver(void* workspace)
      : begin_(aligned(
            reinterpret_cast<std::uintptr_t>(workspace != nullptr ? workspace : stand_in()))) {}

  static std::uintptr_t aligned(std::uintptr_t bytes) {
    return ceil_div<std::uintptr_t>(bytes, kIntermediateAlignment) * kIntermediateAlignment;
  }

  template <class T>
  T* array(std::size_t count) {
    return static_cast<T*>(take(count * sizeof(T)));
  }

  Matrix matrix(DType dtype, int rows, int columns) {
    const std::size_t element = element_bytes(dtype);
    const std::size_t row_bytes = aligned(columns * element);
    return row_major(take(rows * row_bytes), dtype, rows, columns,
                     static_cast<std::int64_t>(row_bytes / element));
  }

  /// With room to align the first piece in any workspace.
  std::size_t bytes() const {
    return taken_ == 0 ? 0 : taken_ + kIntermediateAlignment - kWorkspaceAlignment;
  }

 private:
  void* take(std::size_t bytes) {
    if (bytes == 0) return stand_in();
    const std::uintptr_t piece = begin_ + taken_;
    taken_ += aligned(bytes);
    return reinterpret_cast<void*>(piece);
  }

  std::uintptr_t begin_;
  std::size_t taken_ = 0;
};

}  // namespace instride::gemm
