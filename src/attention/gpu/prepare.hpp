// The small kernel that runs ahead of a GPU engine's main ones.
#pragma once

#include <algorithm>

#include "attention/schedule.hpp"
#include "core/launch.hpp"

namespace instride::attention {

/// An output whose rows of no sequence must become 0, and those of its LSE, if any, -inf.
struct GappedOutput {
  Side side;
  int heads = 0, columns = 0;
  Operand rows, lse = {};

  static INSTRIDE_PORTABLE GappedOutput of_forward(const Problem& p) {
    return {p.queries, p.heads, p.value_size, p.out, p.lse};
  }
};

struct Preparation {
  int batch = 0;
  GappedOutput outputs[3];
  int* counters = nullptr;  ///< Zeroed unless null.
  std::int64_t counter_count = 1;

  static Preparation of_forward(const Problem& p) {
    return {p.batch, {GappedOutput::of_forward(p)}};
  }

  static Preparation of_backward(const BackwardProblem& problem) {
    const Problem& p = problem.forward;
    return {p.batch,
            {{p.queries, p.heads, p.head_size, problem.dq},
             {p.keys, p.kv_heads, p.head_size, problem.dk},
             {p.keys, p.kv_heads, p.value_size, problem.dv}}};
  }

  bool has_gaps() const {
    return std::ranges::any_of(outputs, [&](const GappedOutput& output) {
      return Gap::possible(output.side, batch).size() > 0;
    });
  }
};

/// Launches nothing if there is nothing to do.
Status prepare(const Preparation& preparation, const Launch& launch);

}  // namespace instride::attention
