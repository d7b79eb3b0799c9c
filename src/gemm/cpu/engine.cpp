// Runs a program's steps in turn, and shares each step's tiles among threads.
#include <algorithm>
#include <numeric>
#include <utility>

#include "core/isa.hpp"
#include "gemm/cpu/tile_scheduler.hpp"
#include "gemm/host/engines.hpp"
#include "quant/elements.hpp"
#include "quant/launchers.hpp"

namespace instride::gemm::cpu {
namespace {

const Kernels& kernels() { return INSTRIDE_WIDEST(kKernels); }

int useful_threads(const Program& program) {
  // Moving an element of b or of the output costs about this many multiplications.
  constexpr double kMove = 16;
  double multiplies = 0;
  for (const Gemm& gemm : program.gemms()) {
    const double groups = gemm.grouping == Grouping::none ? 1 : program.groups.count;
    const double weights = gemm.grouping == Grouping::m ? min<double>(groups, gemm.rows) : 1;
    const double outputs = gemm.grouping == Grouping::k ? groups : 1;
    const double rows = gemm.rows, k = gemm.k;
    multiplies += (rows * k + kMove * (weights * k + outputs * rows)) * gemm.columns;
  }
  return Team::threads_for(multiplies);
}

/// A counting sort. Each expert's offset is in turn its count, its next row, and its end.
void route(const Routing& routing, int experts) {
  const auto for_each_entry = [&](const auto& visit) {
    for (int token = 0; token < routing.tokens; ++token) {
      for (int choice = 0; choice < routing.choices; ++choice) {
        const int expert = routing.expert(token, choice, experts);
        visit(token, choice, expert >= 0 && expert < experts ? routing.offsets + expert : nullptr);
      }
    }
  };
  std::fill_n(routing.offsets, experts, 0);
  for_each_entry([](int /*token*/, int /*choice*/, int* count) {
    if (count != nullptr) ++*count;
  });
  for (int expert = 0, begin = 0; expert < experts; ++expert) {
    begin += std::exchange(routing.offsets[expert], begin);
  }
  for_each_entry([&](int token, int choice, int* next) {
    const int row = next != nullptr ? (*next)++ : -1;
    routing.row_of_entry[token * routing.choices + choice] = row;
    if (row < 0) return;
    routing.token_of_row[row] = token;
    if (routing.weights.present()) routing.probs[row] = read(routing.weights, token, choice);
  });
}

void find_prob_scales(const Program& program) {
  const Groups& groups = program.groups;
  quant::Group group;
  for (int index = 0; index < groups.count; ++index) {
    group = quant::next_group(group, groups.offsets, index, groups.count, groups.rows);
    float largest = 0;
    for (int row = group.owned.begin; row < group.owned.end; ++row) {
      largest = quant::max_number(std::fabs(prob_of(program, row)), largest);
    }
    program.prob_scales[index] = static_cast<std::uint8_t>(quant::E8M0::encode_up(largest));
  }
}

/// Wide tiles load a less often; narrow ones give every thread some. The partials of dprobs follow
/// the cut, so that of `glu_backward` must not depend on the threads.
ColumnCut cut_columns(const Program& program, const Gemm& gemm, int threads) {
  constexpr double kTilesPerThread = 4;
  const double outputs = gemm.grouping == Grouping::k ? program.groups.count : 1;
  const double row_tiles = outputs * ceil_div<std::int64_t>(gemm.rows, kTileRows);
  int most = kTileColumns;
  while (!has<&EpilogueTraits::reads_c>(gemm) && most > kMinTileColumns &&
         row_tiles * gemm.columns / most < kTilesPerThread * (threads - 1)) {
    most /= 2;
  }
  if (!is_gated(program, gemm)) return ColumnCut(gemm.columns, most);
  return ColumnCut(program.glu.width, has<&EpilogueTraits::pairs_columns>(gemm) ? most / 2 : most,
                   max(program.glu.run.value(), 1));
}

int prob_partials_per_row(const Program& program) {
  return program.dprobs.target.present() ? cut_columns(program, program.gemms()[0], 1).count() : 0;
}

/// They start the workspace.
std::size_t prob_partials_bytes(const Program& program) {
  return sizeof(double) * prob_partials_per_row(program) * program.groups.rows;
}

void quantize(const std::optional<quant::Problem>& problem) {
  if (problem) quant::cpu::quantize_with_ends(*problem);
}

void multiply(const Program& program, const Gemm& gemm, ProbPartials partials, const Team& team) {
  const Tiling tiling{gemm.grouping, gemm.rows, gemm.k, cut_columns(program, gemm, team.threads()),
                      gemm.clears_rest};
  team.share(TileScheduler(program.groups, tiling), [&](const Tile& tile, void* scratch) {
    kernels().gemm(program, gemm, tile, partials, *static_cast<Scratch*>(scratch));
  });
  for (const Copies* copies : {&gemm.out_copies, &gemm.activations_copies}) {
    quantize(copies->rows);
    quantize(copies->columns);
  }
}

void combine(const Program& program, const Routing& routing, const Team& team) {
  const Tiling tiling{.rows = routing.tokens,
                      .columns = ColumnCut(program.combination.target.columns)};
  team.share(TileScheduler(program.groups, tiling), [&](const Tile& tile, void* /*scratch*/) {
    kernels().combine(program.combination, routing, tile);
  });
}

void write_dprobs(const Program& program, ProbPartials partials, const Team& team) {
  const ProbGradient& gradient = program.dprobs;
  const Matrix& target = gradient.target;
  const auto write = [&](int token, int choice, int group, int row, double sum = 0) {
    if (group != Tile::kRest) {
      sum = std::accumulate(partials.of_row(row), partials.of_row(row) + partials.per_row, 0.0);
      if (gradient.b2.present()) sum += kernels().dout_times_bias(gradient, group, token);
    }
    write_element(target.dtype, target.data, target.offset(0, token, choice),
                  static_cast<float>(sum));
  };
  const Routing* routing = program.routing ? &*program.routing : nullptr;
  const Tiling tiling{.grouping = routing != nullptr ? Grouping::none : Grouping::m,
                      .rows = target.rows,
                      .columns = ColumnCut(1),
                      .with_rest = true};
  team.share(TileScheduler(program.groups, tiling), [&](const Tile& tile, void* /*scratch*/) {
    for (int token = tile.rows.begin; token < tile.rows.end; ++token) {
      if (routing == nullptr) {
        write(token, 0, tile.group, token, tile.filling());
        continue;
      }
      for (int choice = 0; choice < routing->choices; ++choice) {
        const int row = routing->row_of_entry[token * routing->choices + choice];
        const int expert = routing->expert(token, choice, program.groups.count);
        write(token, choice, row < 0 ? Tile::kRest : expert, row);
      }
    }
  });
}

void write_bias_gradient(const Program& program, const BiasGradient& gradient, const Team& team) {
  const Tiling tiling{
      .grouping = Grouping::k, .rows = 1, .columns = ColumnCut(gradient.target.columns)};
  team.share(TileScheduler(program.groups, tiling), [&](const Tile& tile, void* /*scratch*/) {
    kernels().bias_gradient(program, gradient, tile);
  });
}

}  // namespace

std::size_t workspace_bytes(const Program& program, const DeviceFacts& /*device*/) {
  return prob_partials_bytes(program) +
         Team::workspace_bytes(useful_threads(program), sizeof(Scratch));
}

Status run(const Program& program, const Launch& launch) {
  const Team team(useful_threads(program),
                  static_cast<std::byte*>(launch.workspace) + prob_partials_bytes(program),
                  sizeof(Scratch));
  ProbPartials partials;
  if (program.dprobs.target.present()) {
    partials = {static_cast<double*>(launch.workspace), prob_partials_per_row(program)};
  }
  if (program.routing) route(*program.routing, program.groups.count);
  if (program.prob_scales != nullptr) find_prob_scales(program);
  if (program.group_ends != nullptr) {
    const Groups& groups = program.groups;
    quant::cpu::fill_group_ends({groups.offsets, groups.count, program.group_ends}, groups.rows);
  }
  for (const auto& problem : program.quantizations) quantize(problem);
  for (const Gemm& gemm : program.gemms()) multiply(program, gemm, partials, team);
  if (program.routing && program.combination.target.present())
    combine(program, *program.routing, team);
  if (program.dprobs.target.present()) write_dprobs(program, partials, team);
  for (const BiasGradient& gradient : program.bias_gradients) {
    if (gradient.target.present()) write_bias_gradient(program, gradient, team);
  }
  return {};
}

}  // namespace instride::gemm::cpu
