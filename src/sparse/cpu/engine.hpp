// The `cpu` engine: any type and layout. Results have the same bits for any number of threads.
#pragma once

#include "core/isa.hpp"
#include "core/launch.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse::cpu {

template <class Problem>
struct Operation {
  std::size_t (*workspace_bytes)(const Problem& problem);
  void (*run)(const Problem& problem, void* workspace);
};

struct Operations {
  Operation<Attention> forward;
  Operation<AttentionBackward> backward;
  Operation<Scores> scores;
  Operation<ScoresBackward> scores_backward;
  Operation<Loss> loss, loss_backward;
};

// kernels.hpp, compiled for each instruction set. The last two exist on x86-64 only.
namespace baseline {
extern const Operations kOperations;
}
namespace avx2 {
extern const Operations kOperations;
}
namespace avx512 {
extern const Operations kOperations;
}

/// These two reach a `Member` of `Operations`, in the widest instruction set that runs here.
template <auto Member, class Problem>
std::size_t workspace_bytes(const Problem& problem, const DeviceFacts& /*device*/) {
  return (INSTRIDE_WIDEST(kOperations).*Member).workspace_bytes(problem);
}

template <auto Member, class Problem>
Status launch(const Problem& problem, const Launch& where) {
  (INSTRIDE_WIDEST(kOperations).*Member).run(problem, where.workspace);
  return {};
}

/// Needs no workspace.
Status topk(const Topk& problem, const Launch& launch);

}  // namespace instride::sparse::cpu
