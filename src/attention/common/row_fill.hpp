// The small kernel that runs before or after a GPU engine's main ones. It fills the output rows of
// no sequence with zeros, and those that bad metadata governs with NaN.
#pragma once

#include <algorithm>

#include "attention/common/faults.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// An output whose rows of no sequence must become 0, and those of its LSE, if any, -inf.
struct GappedOutput {
  bool of_keys = false;  ///< Its rows are the keys', not the queries'.
  int heads = 0, columns = 0;
  Operand rows, lse = {};

  static INSTRIDE_PORTABLE GappedOutput of_forward(const Problem& p) {
    return {false, p.heads, p.value_size, p.out, p.lse};
  }

  INSTRIDE_PORTABLE const Side& side(const Problem& p) const {
    return of_keys ? p.keys : p.queries;
  }
};

/// The results that the main kernels leave unwritten, or may write wrongly under bad metadata.
struct RowFill {
  Problem problem;
  GappedOutput outputs[3];
  int output_count = 0;
  Operand dsinks;
  Bias dbias;
  bool gaps_are_clear = false;  ///< Only a fault leaves something to do.

  static RowFill of_forward(const Problem& p) {
    return {p, {GappedOutput::of_forward(p)}, 1, {}, {}};
  }

  static RowFill of_backward(const BackwardProblem& problem) {
    const Problem& p = problem.forward;
    return {p,
            {{false, p.heads, p.head_size, problem.dq},
             {true, p.kv_heads, p.head_size, problem.dk},
             {true, p.kv_heads, p.value_size, problem.dv}},
            3,
            problem.dsinks,
            problem.dbias};
  }

  bool has_gaps() const {
    return !gaps_are_clear &&
           std::any_of(outputs, outputs + output_count, [&](const GappedOutput& output) {
             return Gap::possible(output.side(problem), problem.batch).size() > 0;
           });
  }
};

struct Counters {
  int* data = nullptr;
  std::int64_t count = 1;
};

/// An ordinary launch that zeroes the counters, and fills the rows of a call whose main kernel
/// marks the spoiled sequences. Launches nothing without counters or gaps.
Status fill_before(Counters counters, const RowFill& fill, const Launch& launch);

/// Fills over whatever the kernels before have written. Launches nothing for a call without offsets
/// or lengths.
Status fill_after(const RowFill& fill, const Launch& launch);

}  // namespace instride::attention
