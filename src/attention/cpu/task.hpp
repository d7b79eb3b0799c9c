// The `cpu` engine's units of work, and the kernels that do them.
#pragma once

#include "attention/common/problem.hpp"

namespace instride::attention::cpu {

/// A task of queries starts at a multiple of `kMinTaskRows`, which holds whole panels on every
/// instruction set, and a task of keys at a multiple of `kTileKeys`. So how a call is cut into
/// tasks changes no bit of the result.
inline constexpr int kMinTaskRows = 32;
inline constexpr int kMaxTaskRows = 256;
inline constexpr int kTileKeys = 96;
inline constexpr int kMaxTaskKeys = 4 * kTileKeys;

struct Place {
  int query, head;
};

/// One sequence's queries for some heads that share a KV head. They are stacked: row r is query
/// r / `heads` of head `first_head` + r % `heads`.
struct Stack {
  int sequence;
  Sequence queries, keys;
  int kv_head;
  int first_head, heads;

  std::int64_t used_rows() const { return std::int64_t{queries.length} * heads; }

  Place place(std::int64_t row) const {
    return {static_cast<int>(row / heads), first_head + static_cast<int>(row % heads)};
  }

  /// One query head of a sequence.
  static Stack of_head(const Problem& problem, int sequence, int head) {
    return {.sequence = sequence,
            .queries = problem.queries.sequence(sequence),
            .keys = problem.keys.sequence(sequence),
            .kv_head = head / (problem.heads / problem.kv_heads),
            .first_head = head,
            .heads = 1};
  }
};

/// Some rows of a stack, or some of its keys. Those past the used length are only cleared.
struct Task {
  Stack stack;
  std::int64_t first;
  int count;
};

inline constexpr int kBiasTaskQueries = 2 * kMinTaskRows;
inline constexpr int kBiasTaskKeys = 2 * kTileKeys;

/// Some entries of dbias, and the sequences and heads whose scores read them.
struct BiasTask {
  Range sequences, heads;
  Range queries, keys;
};

/// A row's P is exp((logit - row_max) - log_sum). As a rule these are its LSE and 0; see
/// common/large_lse.hpp.
struct Normalizer {
  double row_max, log_sum;
};

/// The pass for dq writes each row's `Normalizer`, and the later ones read it.
struct BackwardCall : BackwardProblem {
  Operand normalizers;
};

/// Each task has its outputs to itself, and `scratch` starts a cache line.
struct Kernels {
  void (*out)(const Problem& problem, const Task& task, void* scratch);
  void (*dq)(const BackwardCall& problem, const Task& task, void* scratch);
  void (*dk_and_dv)(const BackwardCall& problem, const Task& task, void* scratch);
  void (*dbias)(const BackwardCall& problem, const BiasTask& task, void* scratch);
  void (*dsink)(const BackwardCall& problem, int head);
};

// kernels.hpp, compiled for each instruction set. The last two exist on x86-64 only.
namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace instride::attention::cpu
