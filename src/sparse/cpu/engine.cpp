// Picks the instruction set.
#include "sparse/cpu/engine.hpp"

#include "core/isa.hpp"
#include "sparse/cpu/operations.hpp"

namespace instride::sparse::cpu {
namespace {

const Operations& operations() { return INSTRIDE_WIDEST(kOperations); }

const Operation<Loss>& operation_for(const Loss& problem) {
  return problem.dloss != nullptr ? operations().loss_backward : operations().loss;
}

}  // namespace

std::size_t forward_workspace_bytes(const Attention& problem, const DeviceFacts& /*device*/) {
  return operations().forward.workspace_bytes(problem);
}

Status forward(const Attention& problem, const Launch& launch) {
  operations().forward.run(problem, launch.workspace);
  return {};
}

std::size_t backward_workspace_bytes(const AttentionBackward& problem,
                                     const DeviceFacts& /*device*/) {
  return operations().backward.workspace_bytes(problem);
}

Status backward(const AttentionBackward& problem, const Launch& launch) {
  operations().backward.run(problem, launch.workspace);
  return {};
}

std::size_t scores_workspace_bytes(const Scores& problem, const DeviceFacts& /*device*/) {
  return operations().scores.workspace_bytes(problem);
}

Status scores(const Scores& problem, const Launch& launch) {
  operations().scores.run(problem, launch.workspace);
  return {};
}

std::size_t scores_backward_workspace_bytes(const ScoresBackward& problem,
                                            const DeviceFacts& /*device*/) {
  return operations().scores_backward.workspace_bytes(problem);
}

Status scores_backward(const ScoresBackward& problem, const Launch& launch) {
  operations().scores_backward.run(problem, launch.workspace);
  return {};
}

std::size_t loss_workspace_bytes(const Loss& problem, const DeviceFacts& /*device*/) {
  return operation_for(problem).workspace_bytes(problem);
}

Status loss(const Loss& problem, const Launch& launch) {
  operation_for(problem).run(problem, launch.workspace);
  return {};
}

}  // namespace instride::sparse::cpu
