// Chooses an engine's kernels for a call, once, and launches them.
#pragma once

#include "attention/common/engines.hpp"
#include "core/kernel_choice.hpp"

namespace instride::attention {

bool fits(const NamedKernel& kernel, std::int64_t head_size, std::int64_t value_size,
          Decline decline);

/// For a call that has work, and that the engine serves. `explained` may be null.
ForwardKernels choose_kernels(Engine engine, const Problem& problem, const Site& site,
                              Choice* explained);
BackwardKernels choose_kernels(Engine engine, const BackwardProblem& problem, const Site& site,
                               Choice* explained);

std::size_t workspace_bytes(const ForwardKernels& kernels, Problem problem,
                            const DeviceFacts& device);
std::size_t workspace_bytes(const BackwardKernels& kernels, const BackwardProblem& problem,
                            const DeviceFacts& device);

Status launch(const ForwardKernels& kernels, Problem problem, const Launch& where);
Status launch(const BackwardKernels& kernels, const BackwardProblem& problem, const Launch& where);

}  // namespace instride::attention
