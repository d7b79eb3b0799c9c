// Hands out the regions of a workspace.
#pragma once

#include "core/portable.hpp"
#include "core/tensor.hpp"

namespace instride {

/// With no workspace the regions are stand-ins, and `bytes` gives the size that one needs.
class Carver {
 public:
  /// Each region starts on a multiple of `alignment`, itself a multiple of kWorkspaceAlignment.
  explicit Carver(void* workspace, std::size_t alignment = kWorkspaceAlignment)
      : alignment_(alignment),
        begin_(aligned(
            reinterpret_cast<std::uintptr_t>(workspace != nullptr ? workspace : stand_in()))) {}

  /// Never null.
  template <class T>
  T* array(std::size_t count) {
    if (count == 0) return static_cast<T*>(stand_in());
    const std::uintptr_t region = begin_ + taken_;
    taken_ += aligned(count * sizeof(T));
    return reinterpret_cast<T*>(region);
  }

  /// With room to align the first region in any workspace.
  std::size_t bytes() const { return taken_ == 0 ? 0 : taken_ + alignment_ - kWorkspaceAlignment; }

 private:
  std::uintptr_t aligned(std::uintptr_t bytes) const {
    return ceil_div<std::uintptr_t>(bytes, alignment_) * alignment_;
  }

  std::size_t alignment_;
  std::uintptr_t begin_;
  std::size_t taken_ = 0;
};

}  // namespace instride
