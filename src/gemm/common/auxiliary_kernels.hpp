// The small kernels around a program's GEMMs.
#pragma once

#include "core/launch.hpp"
#include "gemm/common/work.hpp"

namespace instride::gemm {

struct Queue {
  Launch launch;
  /// Programmatic dependent launch. Only code built for Hopper can wait for the kernel before.
  bool overlaps;
};

inline constexpr int kSortThreads = 1024;

/// The blocks of a routing's counting sort. Every block reads every count, which bounds them.
inline int sort_runs(const Groups& groups) {
  constexpr int kMaxRuns = 128, kMaxCounts = 1 << 16;
  return clamp(ceil_div(groups.rows, kSortThreads), 1,
               min(kMaxRuns, kMaxCounts / max(groups.count, 1)));
}

/// The `Tables` of a forward whose tiles all have one height, which a routing can fill at no cost.
struct EvenTables {
  int* ends = nullptr;  ///< Null if they are not wanted.
  bool* faulty = nullptr;
  int* tile_ends[2] = {};
  int height = 0;
};

/// Fills the routing's arrays. `counts` is workspace, with an int for each run and expert.
Status route(const Program& program, int* counts, const EvenTables& tables, const Queue& queue);

/// What the GEMMs' schedules and the quantisers read from the device.
struct Tables {
  struct OfGemm {
    int* counter;
    int* tile_ends;  ///< Null unless grouped along M.
    Tiling tiling;
    int column_tiles, unit;
    bool clears_rest;
  };

  Groups groups;
  int* ends;
  bool* faulty;  ///< As in `Schedule`.
  // These two are for the quantisers, and may be null.
  quant::GroupEnd* group_ends;
  unsigned* maxima;  ///< `quant::gpu::kMaxProblems` words to clear.
  int count;
  OfGemm gemms[kMaxGemms];
  // As in `Program`. The probs are float32 or float16.
  Matrix probs;
  std::uint8_t* prob_scales;
};

Status fill_tables(const Tables& tables, const Queue& queue);

/// Adds up split-K's float32 partial results, and takes the sum through a `store` epilogue.
Status reduce_splits(const Matrix& partials, int splits, const EpilogueParams& epilogue,
                     DType dtype, const Queue& queue);

/// The `glu` epilogue as a kernel of its own, which reads the GEMM plus its bias from `source`.
Status activate(const Matrix& source, const EpilogueParams& epilogue, const Schedule& schedule,
                bool clears_rest, const Queue& queue);

Status combine(const Program& program, const Queue& queue);

/// `partials` is `EpilogueParams::dprob_partials`.
Status compute_dprobs(const Program& program, const float* partials, const int* ends,
                      const bool* faulty, const Queue& queue);

Status compute_bias_gradient(const Program& program, const BiasGradient& gradient, const int* ends,
                             const bool* faulty, const Queue& queue);

}  // namespace instride::gemm
