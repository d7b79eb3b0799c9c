// Restates a valid call in the engines' terms.
#pragma once

#include <instride/attention.hpp>

#include "attention/problem.hpp"

namespace instride::attention {

/// The call has passed `check_views`, and an engine serves its description.
Problem lower(const AttentionDescription& description, const AttentionTensors& tensors);
BackwardProblem lower(const AttentionDescription& description, const AttentionTensors& tensors,
                      const AttentionGradients& gradients);

}  // namespace instride::attention
