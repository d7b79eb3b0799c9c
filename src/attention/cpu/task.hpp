// The `cpu` engine's unit of work, and the memory that a thread does it in.
#pragma once

#include <type_traits>

#include "attention/problem.hpp"

namespace instride::attention::cpu {

/// A task starts at a multiple of `kMinTaskRows`, which holds whole panels on every instruction
/// set. So how the rows are cut into tasks changes no bit of the result.
inline constexpr int kMinTaskRows = 32;
inline constexpr int kMaxTaskRows = 256;
inline constexpr int kTileKeys = 96;
/// q·k is summed in chunks of this many columns, which rounds less than one long sum.
inline constexpr int kChunkColumns = 32;

/// Some rows of one sequence and one KV head. The G query heads that share it are stacked: row r
/// is query r / G of the group's head r % G. Rows past the used length are only cleared.
struct Task {
  int sequence;
  Sequence queries, keys;
  int kv_head;
  std::int64_t first_row;
  int rows;
};

inline constexpr int kCacheLine = 64;

/// One thread's buffers of float or double, as offsets from the start of a cache line.
template <class Real>
struct Scratch {
  /// Query rows held at once.
  static constexpr int kRows = std::is_same_v<Real, float> ? kMaxTaskRows : kMinTaskRows;
  static constexpr int kLine = kCacheLine / sizeof(Real);

  int v_pitch;  ///< An odd number of cache lines, so that a column spreads over all cache sets.
  std::ptrdiff_t out, k, v, scores;  ///< The queries come first.
  std::size_t bytes;

  constexpr Scratch(int head_size, int value_size)
      : v_pitch((ceil_div(value_size, kLine) | 1) * kLine),
        out(std::ptrdiff_t{kRows} * head_size),
        k(out + std::ptrdiff_t{kRows} * value_size),
        v(k + std::ptrdiff_t{kTileKeys} * kChunkColumns * ceil_div(head_size, kChunkColumns)),
        scores(v + std::ptrdiff_t{kTileKeys} * v_pitch),
        bytes(sizeof(Real) * (scores + std::ptrdiff_t{kTileKeys} * kMinTaskRows)) {}
};

using Kernel = void(const Problem& problem, const Task& task, void* scratch);

// kernel.hpp, compiled for each instruction set. The last two exist on x86-64 only.
namespace baseline {
Kernel attend;
}
namespace avx2 {
Kernel attend;
}
namespace avx512 {
Kernel attend;
}

}  // namespace instride::attention::cpu
