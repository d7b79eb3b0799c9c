// How a persistent Hopper kernel gets its tiles and addresses its operands.
#pragma once

#include "attention/decode/decode.hpp"
#include "attention/common/schedule.hpp"
#include "device/launch.cuh"
#include "device/tma.cuh"

namespace instride::attention::sm90 {

using namespace device;

struct Nothing {};

template <bool Present, class Member>
using Optional = std::conditional_t<Present, Member, Nothing>;

/// Hands out tile numbers. A block's first is its own index.
struct Claims {
  int blocks;
  int* counter;  ///< Of the tiles claimed after the first. Null with a block for each tile.
  bool zeroed_by_previous_kernel;
  /// If set, it holds the counter, and numbers count from its sequences' first.
  const Remainder* remainder = nullptr;

  static Claims of(const Schedule& schedule, const DeviceFacts& device, int* counter,
                   bool zeroed_by_previous_kernel) {
    if (counter == nullptr || schedule.tiles <= device.sm_count) {
      return {schedule.tiles, nullptr, false};
    }
    return {device.sm_count, counter, zeroed_by_previous_kernel};
  }
};

/// The loader asks for the next tile with this many steps left: soon enough to hide the claim, and
/// no sooner, since a tile claimed early may wait while another block is idle.
inline constexpr int kClaimSteps = 3;

/// The descriptions of a block's tiles, the last of which has no steps. One thread writes them, and
/// the loader waits for each. The consumers learn of one when its first operands arrive.
///
/// The writer runs at most three tiles, and the `Stages` of the tile's own operands, ahead of the
/// tile whose output is being written.
template <int Stages, int Slots = 8>
class TileFeed {
  static_assert(Stages + 4 <= Slots);

 public:
  INSTRIDE_DEVICE void initialize(int asking_threads = 1) { ring_.initialize(asking_threads); }

  INSTRIDE_DEVICE const Tile& operator[](unsigned ordinal) const { return tiles_[ordinal % Slots]; }

  INSTRIDE_DEVICE const Tile& wait(unsigned ordinal) const {
    ring_.wait(PipelineState<1>(ordinal));
    return (*this)[ordinal];
  }

  /// From each asking thread, once for each tile that has steps.
  INSTRIDE_DEVICE void ask_for_next() { ring_.release({}); }

  struct Idle {
    INSTRIDE_DEVICE void operator()(unsigned /*ordinal*/) const {}
  };

  /// `after(ordinal)` runs for each tile but the last, once the next is described.
  template <bool InParts = false, class After = Idle>
  INSTRIDE_DEVICE void run(const Problem& problem, const Schedule& schedule, const Claims& claims,
                           After after = {}) {
    const Range numbers = claims.remainder != nullptr
                              ? schedule.numbers_of(problem, claims.remainder->sequences)
                              : Range{0, schedule.tiles};
    const auto claim = [&] {
      if (claims.counter == nullptr) return schedule.tiles;
      if (claims.zeroed_by_previous_kernel) wait_for_previous_kernel();
      return numbers.begin + claims.blocks + atomicAdd(claims.counter, 1);
    };
    unsigned ordinal = 0;
    Barrier& full = ring_.acquire({});
    for (int number = numbers.begin + blockIdx.x; number < numbers.end; number = claim()) {
      const Tile tile = InParts ? schedule.part(problem, number) : schedule.tile(problem, number);
      if (tile.steps == 0) continue;
      tiles_[ordinal % Slots] = tile;
      full.arrive();
      if (ordinal > 0) after(ordinal - 1);
      ring_.acquire_idly(PipelineState<1>(++ordinal));
    }
    tiles_[ordinal % Slots] = Tile{};
    full.arrive();
    wait_for_previous_kernel();
  }

 private:
  Tile tiles_[Slots];
  Pipeline<1> ring_;
};

/// The outer axes of an operand's map are head, row of the sequence, and Sequence::outer. The last
/// is an axis of its own also when packed, so that a sequence's negative rows fall outside the map
/// instead of in the sequence before.
struct OperandMapper {
  const Problem& problem;
  const Schedule& schedule;

  /// For loads of 64 rows of a tile.
  Status map_queries(CUtensorMap& map, const Operand& operand, int columns) const {
    const int pack = 1 << schedule.pack_shift;
    return make(map, operand, problem.queries, columns, problem.heads, pack, 64 / pack);
  }

  /// For loads of one step. With no keys nothing is read, but the map needs some valid address.
  Status map_keys(CUtensorMap& map, const Operand& operand, int columns, int heads) const {
    return make(map, problem.keys.rows == 0 ? Operand{problem.q.data} : operand, problem.keys,
                columns, heads, 1, schedule.step_keys.value());
  }

  /// For loads of `rows` of one page.
  Status map_pages(CUtensorMap& map, const Operand& operand, int columns, int rows) const {
    return make_tensor_map(map, operand.data, {columns},
                           {{{problem.kv_heads, operand.head, 1},
                             {problem.pages.size.value(), operand.row, rows},
                             {problem.pages.count, operand.outer, 1}}});
  }

 private:
  Status make(CUtensorMap& map, const Operand& operand, const Side& side, int columns, int heads,
              int box_heads, int box_rows) const {
    const int rows = max(side.rows, 1);
    return make_tensor_map(map, operand.data, {columns},
                           {{{heads, operand.head, box_heads},
                             {rows, operand.row, box_rows},
                             {side.packed() ? rows : problem.batch, operand.outer, 1}}});
  }
};

}  // namespace instride::attention::sm90
