// Whether strided views share memory. The views have passed `check_view` and lie on one device.
#pragma once

#include <span>

#include "core/tensor.hpp"

namespace instride {

/// The question is NP-hard, so the search is bounded. Slices, permutations and reversals of one
/// buffer take a few steps; `undecided` takes long axes with unrelated strides.
enum class Overlap : std::uint8_t { no, yes, undecided };

/// Whether a byte belongs to an element of each. A null `data` stands for a buffer of its own.
Overlap overlap(const Tensor& a, const Tensor& b);

/// Whether two indices lead to the same element.
Overlap self_overlap(const Tensor& tensor);

/// That no output can overlap itself, another output or an input.
Status check_disjoint(std::span<const Argument> outputs, std::span<const Argument> inputs);

}  // namespace instride
