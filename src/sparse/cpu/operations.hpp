// The operations that are compiled for each instruction set.
#pragma once

#include <cstddef>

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

}  // namespace instride::sparse::cpu
