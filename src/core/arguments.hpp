// The checks that concern all the tensors of a call at once.
#pragma once

#include <tuple>

#include "core/tensor.hpp"

namespace instride {

/// Every tensor of a call. The last `outputs` of them are written.
template <std::size_t N>
struct ArgumentList {
  std::array<Argument, N> all;
  std::size_t outputs;
};

template <std::size_t N>
ArgumentList(std::array<Argument, N>, std::size_t) -> ArgumentList<N>;

/// One array of the arguments in all of `parts`.
template <std::size_t... N>
auto joined(const std::array<Argument, N>&... parts) {
  return std::apply([](auto... all) { return std::array{all...}; }, std::tuple_cat(parts...));
}

/// A view of an `ArgumentList`. The other checks rely on `check_views`.
class Arguments {
 public:
  template <std::size_t N>
  explicit Arguments(const ArgumentList<N>& list) : all_(list.all), outputs_(list.outputs) {}

  Status check_views(Device device) const;

  /// That what is written overlaps nothing. Any `data` may still be null.
  Status check_overlap() const;

  /// The rest, once the buffers exist.
  Status check_buffers(Workspace workspace, std::size_t needed_bytes) const;

  /// Whether any output has an element.
  bool has_work() const;

 private:
  std::span<const Argument> all_;
  std::size_t outputs_;
};

}  // namespace instride
