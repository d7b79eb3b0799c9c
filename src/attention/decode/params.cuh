// What split-KV decode's kernels share: the plan, the decode or MLA kernel, and the combine.
#pragma once

#include "attention/common/engines.hpp"
#include "attention/common/kv_source.cuh"
#include "attention/common/row_format.cuh"
#include "attention/decode/shares.hpp"
#include "device/launch.cuh"

namespace instride::attention::decode {

/// Who splits the sequences. The first two save a launch, and deal out the tasks with no counter.
enum class Planner : std::uint8_t {
  host,   ///< It knows the lengths, which are all alike.
  warps,  ///< Each one for itself, as shares.hpp says.
  kernel,
};

inline constexpr int kCombineWarps = 4;
/// That is 64 registers, which the decode kernel's `kRegisters` leaves free.
inline constexpr int kResidentCombineBlocks = 8;

struct Params {
  Problem problem;
  Packing packing;
  Schedule schedule;  ///< Only for its `row`.
  Splitter splitter;
  RowFormat q;
  ResultFormat out;
  KvRows k, v;
  int wave_tiles;        ///< Tiles of each pack that the GPU runs at once.
  int blocks;            ///< Of the decode kernel. Each starts with the task of its own number.
  int head_groups;       ///< A block of the combine takes one of these sets of heads at a time.
  Remainder* remainder;  ///< May be null.
  Scratch scratch;
  Planner planner;
  Counts known_counts;  ///< Unless a kernel plans. If warps do, they are bounds.
  Placement second;     ///< If the host plans.
  Shares shares;        ///< If warps do.

  INSTRIDE_DEVICE Counts read_counts() const {
    return planner == Planner::kernel ? *scratch.counts : known_counts;
  }

  /// The index of the first split's result.
  INSTRIDE_DEVICE std::int64_t first_result(const Placement& placement, int query, int head) const {
    const int splits = placement.splits.count;
    return std::int64_t{placement.first_slot + query * splits} * problem.heads +
           std::int64_t{head} * splits;
  }
};

/// The kernel between the plan and the combine.
struct TaskKernel {
  TileShape tile;
  int start_keys;  ///< As many keys take as long as starting and ending a task does.
  int resident;    ///< The blocks that the GPU holds at once.
  int threads;
  int shared_bytes;
  Status (*launch)(const Grid&, const Params&, const Launch&);
};

/// Chooses the planner, and launches it if it is the plan kernel.
Status plan(Params& params, const TaskKernel& kernel, const Launch& launch);

/// `forward`, with any such kernel.
template <DType>
Status run(const TaskKernel& kernel, const Problem& problem, Remainder* remainder,
           const Launch& launch);

}  // namespace instride::attention::decode
