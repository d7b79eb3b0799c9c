// Restates a valid call in the engines' terms.
#pragma once

#include <instride/gemm.hpp>

#include "gemm/common/program.hpp"

namespace instride::gemm {

struct Lowered {
  /// Which operands of a GEMM are the transposes of the tensors that they are named after.
  struct Transposed {
    bool a = false, b = false;
  };

  Program program;
  std::array<Transposed, kMaxGemms> transposed;
  /// The front of the workspace, wherever that starts. The engine's own part follows it.
  std::size_t intermediate_bytes = 0;
};

/// The call has passed `check_views`. `workspace` is only an address, and may be null.
Lowered lower(const MatmulDescription& description, void* workspace, const MatmulTensors& tensors);
Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors);
Lowered lower(const MlpDescription& description, void* workspace, const MlpTensors& tensors,
              const MlpGradients& gradients);
Lowered lower(const MlpDescription& description, void* workspace, const GluTensors& tensors);
Lowered lower(const MlpDescription& description, void* workspace,
              const GluBackwardTensors& tensors);

}  // namespace instride::gemm
