// The `cpu` engine's units of work, and the kernels that do them.
#pragma once

#include <cstddef>
#include <limits>

#include "core/elements.hpp"
#include "core/team.hpp"
#include "gemm/common/program.hpp"

namespace instride::gemm::cpu {

inline constexpr int kTileRows = 256;
inline constexpr int kTileColumns = 256;
/// Holds whole panels on every instruction set, also when halved into gate and up.
inline constexpr int kMinTileColumns = 64;

/// The main loop loads this much of each row of a at a time, and as many rows of b.
inline constexpr int kStepBytes = 1024;

/// One thread's memory. Each line more than the data needs spreads a column over the cache's sets.
struct Scratch {
  alignas(kCacheLine) std::byte a[kTileRows * (kStepBytes + kCacheLine)];
  alignas(kCacheLine) std::byte b[kTileColumns * (kStepBytes + kCacheLine)];
  /// Of doubles, or two arrays of floats.
  alignas(kCacheLine) std::byte sums[(kTileRows + 1) * kTileColumns * sizeof(double)];
};

/// At most `most` from the start of `range`.
inline Range first_of(Range range, int most) {
  return {range.begin, range.begin + min(range.size(), most)};
}

/// Part of one group's output. Under a gated epilogue `columns` are those of h, and either lie
/// within one run or are whole runs.
struct Tile {
  static constexpr int kRest = -1;

  int group;
  Range rows, columns;
  Range k;         ///< What is summed over.
  int group_rows;  ///< Of the output that the tile is part of.
  int column_tile;
  bool faulty;  ///< Its group, or the rest.

  /// What the rest and a faulty group are filled with.
  float filling() const { return faulty ? std::numeric_limits<float>::quiet_NaN() : 0; }
};

inline bool is_gated(const Program& program, const Gemm& gemm) {
  return has<&EpilogueTraits::activates>(gemm) && program.glu.gated;
}

/// The columns of c behind some of h. Put side by side, the two ranges are laid out as c is, with
/// runs of `run`. Without a gate the second is empty.
struct Preactivations {
  Range first, second;
  int run;

  Preactivations(const Glu& glu, bool gated, Range columns) : first(columns), run(columns.size()) {
    if (!gated) return;
    run = min(glu.run.value(), columns.size());
    const int gate = glu.gate_column(columns.begin);
    const int distance = max(glu.run.value(), columns.size());
    first = {gate, gate + columns.size()};
    second = {first.begin + distance, first.end + distance};
  }
};

/// The first term of dprobs, as one partial sum for each row and column tile.
struct ProbPartials {
  double* data = nullptr;
  int per_row = 0;

  double* of_row(int row) const { return data + std::int64_t{row} * per_row; }
};

inline float read(const Matrix& matrix, int row, int column) {
  return read_element(matrix.dtype, matrix.data, matrix.offset(0, row, column));
}

inline float prob_of(const Program& program, int row) {
  return program.probs.present() ? read(program.probs, row, 0) : 1;
}

/// Each task has its outputs to itself.
struct Kernels {
  void (*gemm)(const Program& program, const Gemm& gemm, const Tile& tile, ProbPartials partials,
               Scratch& scratch);
  void (*combine)(const Combination& combination, const Routing& routing, const Tile& tile);
  void (*bias_gradient)(const Program& program, const BiasGradient& gradient, const Tile& tile);
  /// The second term of dprobs.
  double (*dout_times_bias)(const ProbGradient& gradient, int group, int dout_row);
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

}  // namespace instride::gemm::cpu
