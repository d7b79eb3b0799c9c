// One instruction set's kernels, for every type.
#pragma once

#include <algorithm>

#include "attention/cpu/backward.hpp"
#include "attention/cpu/forward.hpp"
#include "core/elements.hpp"

namespace instride::attention::cpu::INSTRIDE_ISA {

/// With few scores that matter, chance decides the largest rounding error, and float32 arithmetic
/// on float32 inputs sometimes exceeds twice that of the plain formula. Such sequences use double.
inline bool is_small(const Problem& problem, const Stack& stack) {
  constexpr int kKeysThatMatter = 256;
  constexpr std::int64_t kFewScores = 1 << 13;
  const std::int64_t rows = std::int64_t{stack.queries.length} * problem.heads;
  return rows < kFewScores && rows * min(stack.keys.length, kKeysThatMatter) < kFewScores;
}

/// Makes a `Kernel` for the stack's types and calls `use` with it.
template <template <class, class> class Kernel, class AnyProblem, class Use>
void with_kernel(const AnyProblem& problem, const Problem& forward, const Stack& stack,
                 void* scratch, const Use& use) {
  if (forward.dtype == DType::bfloat16) {
    use(Kernel<BFloat16, float>(problem, stack, scratch));
  } else if (forward.dtype == DType::float16) {
    use(Kernel<Float16, float>(problem, stack, scratch));
  } else if (is_small(forward, stack)) {
    use(Kernel<float, double>(problem, stack, scratch));
  } else {
    use(Kernel<float, float>(problem, stack, scratch));
  }
}

inline void write_out(const Problem& problem, const Task& task, void* scratch) {
  with_kernel<Forward>(problem, problem, task.stack, scratch, [&](const auto& kernel) {
    kernel.write(task.first, task.first + task.count);
  });
}

inline void write_dq(const BackwardCall& problem, const Task& task, void* scratch) {
  with_kernel<Backward>(problem, problem.forward, task.stack, scratch, [&](const auto& kernel) {
    kernel.write_dq(task.first, task.first + task.count);
  });
}

inline void write_dk_and_dv(const BackwardCall& problem, const Task& task, void* scratch) {
  const auto first = static_cast<int>(task.first);
  with_kernel<Backward>(problem, problem.forward, task.stack, scratch, [&](const auto& kernel) {
    kernel.write_dk_and_dv({first, first + task.count});
  });
}

inline void write_dbias(const BackwardCall& problem, const BiasTask& task, void* scratch) {
  const Problem& forward = problem.forward;
  auto* sums = static_cast<double*>(scratch);
  std::fill_n(sums, task.keys.size() * kBiasTaskQueries, 0.0);
  for (int sequence = task.sequences.begin; sequence < task.sequences.end; ++sequence) {
    for (int head = task.heads.begin; head < task.heads.end; ++head) {
      with_kernel<Backward>(problem, forward, Stack::of_head(forward, sequence, head), scratch,
                            [&](const auto& kernel) {
                              kernel.add_dbias({task, sums});
                            });
    }
  }
  const Bias& dbias = problem.dbias;
  for (int query = task.queries.begin; query < task.queries.end; ++query) {
    for (int key = task.keys.begin; key < task.keys.end; ++key) {
      const double sum =
          sums[(key - task.keys.begin) * kBiasTaskQueries + query - task.queries.begin];
      write_element(dbias.dtype, dbias.data,
                    dbias.offset(task.sequences.begin, query, task.heads.begin, key),
                    static_cast<float>(sum));
    }
  }
}

inline void write_dsink(const BackwardCall& problem, int head) {
  const Problem& forward = problem.forward;
  double sum = 0;
  for (int sequence = 0; sequence < forward.batch; ++sequence) {
    with_kernel<Backward>(problem, forward, Stack::of_head(forward, sequence, head), nullptr,
                          [&](const auto& kernel) { sum += kernel.dsink(); });
  }
  const Operand& dsinks = problem.dsinks;
  write_element(dsinks.dtype, dsinks.data, head * dsinks.stride[kHead], static_cast<float>(sum));
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each namespace is compiled by one source file.
const Kernels kKernels{write_out, write_dq, write_dk_and_dv, write_dbias, write_dsink};

}  // namespace instride::attention::cpu::INSTRIDE_ISA
