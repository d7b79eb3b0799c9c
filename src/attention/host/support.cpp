#include "attention/host/support.hpp"

#include <limits>

#include "attention/common/engines.hpp"
#include "attention/host/validate.hpp"
#include "build_config.hpp"
#include "core/aligned_lines.hpp"

namespace instride::attention {
namespace {

constexpr std::array<Support, 3> kTable{{
    {.engine = Engine::sm90,
     .takes_float32 = false,
     .max_head_size = sm90::kMaxHeadSize,
     .max_row_heads = kMaxGpuRowHeads,
     .max_aligned_stride = sm90::kMaxStride,
     .workspace_bytes = sm90::workspace_bytes,
     .forward = INSTRIDE_WITH_SM90 ? sm90::forward : nullptr,
     .backward_workspace_bytes = INSTRIDE_WITH_SM90 ? sm90::backward_workspace_bytes : nullptr,
     .backward = INSTRIDE_WITH_SM90 ? sm90::backward : nullptr,
     .backward_estimates = INSTRIDE_WITH_SM90 ? sm90::backward_estimates : nullptr},
    {.engine = Engine::sm80,
     .takes_float32 = false,
     .max_head_size = sm80::kMaxHeadSize,
     .max_row_heads = kMaxGpuRowHeads,
     .max_aligned_stride = std::nullopt,
     .workspace_bytes = sm80::workspace_bytes,
     .forward = INSTRIDE_WITH_CUDA ? sm80::forward : nullptr,
     .backward_workspace_bytes = INSTRIDE_WITH_CUDA ? sm80::backward_workspace_bytes : nullptr,
     .backward = INSTRIDE_WITH_CUDA ? sm80::backward : nullptr},
    {.engine = Engine::cpu,
     .takes_float32 = true,
     .max_head_size = cpu::kMaxHeadSize,
     .max_row_heads = std::nullopt,
     .max_aligned_stride = std::nullopt,
     .workspace_bytes = cpu::workspace_bytes,
     .forward = cpu::forward,
     .backward_workspace_bytes = cpu::backward_workspace_bytes,
     .backward = cpu::backward},
}};

bool serves(const Support& support, const AttentionDescription& description, Decline decline) {
  if (!support.takes_float32 && !is_16_bit("q", description.dtype, decline)) return false;
  const int limit = support.max_head_size;
  if (description.head_size > limit) {
    return decline("q has head size ", description.head_size, "; the limit is ", limit);
  }
  if (value_size_of(description) > limit) {
    return decline("v has head size ", value_size_of(description), "; the limit is ", limit);
  }
  return true;
}

/// `outer` names the first axis.
bool addresses(const Support& support, const char* name, const Operand& operand, Decline decline,
               const char* outer = "batch", int element_bytes = 2) {
  return !support.max_aligned_stride ||
         are_aligned(
             {.tensor = name,
              .data = operand.data,
              .kind = "rows",
              .along = {"last", operand.column},
              .across = {{"head", operand.head}, {"row", operand.row}, {outer, operand.outer}},
              .element_bytes = element_bytes},
             *support.max_aligned_stride, decline);
}

/// Whether the engine can number the tiles of one side, which `name` stands for.
bool counts(const Support& support, const char* name, const Side& side, const Problem& problem,
            Decline decline) {
  const std::int64_t batch = problem.batch;
  const std::int64_t rows = side.total_rows(problem.batch);
  if (!support.max_row_heads || rows + 256 * batch <= *support.max_row_heads / problem.heads) {
    return true;
  }
  return decline(name, " has ", rows, " rows in ", batch, " sequences, for ", problem.heads,
                 " query heads; (rows + 256 * sequences) * heads may be at most ",
                 *support.max_row_heads);
}

bool counts_both_sides(const Support& support, const Problem& problem, Decline decline) {
  return counts(support, "q", problem.queries, problem, decline) &&
         counts(support, "k", problem.keys, problem, decline);
}

/// A GPU gives a block to each piece of dbias. The last row and column are pieces of their own.
bool counts_dbias(const Support& support, const BackwardProblem& problem, Decline decline) {
  constexpr std::int64_t kSide = 64, kMostPieces = std::numeric_limits<int>::max();
  const Bias& dbias = problem.dbias;
  if (!support.max_row_heads || dbias.data == nullptr) return true;
  const auto along = [&](std::int64_t last) { return ceil_div(last, kSide) + 1; };
  const std::int64_t pieces = along(dbias.last_query) * along(dbias.last_key) *
                              (dbias.head == 0 ? 1 : problem.forward.heads) *
                              (dbias.batch == 0 ? 1 : problem.forward.batch);
  return pieces <= kMostPieces ||
         decline("dbias has ", pieces, " pieces of 64 by 64; the limit is ", kMostPieces);
}

bool addresses_inputs(const Support& support, const Problem& problem, Decline decline) {
  const char* outer = problem.pages.present() ? "page" : "batch";
  const int bytes = problem.e4m3 ? 1 : 2;
  return addresses(support, "q", problem.q, decline) &&
         addresses(support, "k", problem.k, decline, outer, bytes) &&
         addresses(support, "v", problem.v, decline, outer, bytes);
}

bool serves(const Support& support, const Problem& problem, Decline decline) {
  return counts(support, "q", problem.queries, problem, decline) &&
         addresses_inputs(support, problem, decline);
}

bool serves(const Support& support, const BackwardProblem& problem, Decline decline) {
  return counts_both_sides(support, problem.forward, decline) &&
         counts_dbias(support, problem, decline) &&
         addresses_inputs(support, problem.forward, decline) &&
         addresses(support, "dout", problem.dout, decline);
}

/// The largest `bytes_of(support)` among the engines that serve the description.
template <class BytesOf>
std::size_t largest(const Site& site, const AttentionDescription& description,
                    const BytesOf& bytes_of) {
  const auto may_serve = [&](const Support& support, Decline decline) {
    return serves(support, description, decline);
  };
  return largest_among(support_table(), site, description.engine, may_serve, bytes_of);
}

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& support) {
  return text(
      "attention forward and backward: bfloat16, float16", support.takes_float32 ? ", float32" : "",
      "; head sizes 1 to ", support.max_head_size, "; pages and E4M3 caches in forward; ",
      support.max_aligned_stride ? "q, k, v and dout with 16-byte-aligned rows" : "any layout");
}

template <class AnyProblem>
Result<const Support*> choose(const Site& site, const AttentionDescription& description,
                              const AnyProblem* problem, std::vector<Choice::Declined>* declined) {
  const auto serves_call = [&](const Support& support, Decline decline) {
    return serves(support, description, decline) &&
           (problem == nullptr || serves(support, *problem, decline));
  };
  return choose_engine(support_table(), site, description.engine, serves_call, declined);
}

template Result<const Support*> choose(const Site&, const AttentionDescription&, const Problem*,
                                       std::vector<Choice::Declined>*);
template Result<const Support*> choose(const Site&, const AttentionDescription&,
                                       const BackwardProblem*, std::vector<Choice::Declined>*);

std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                              const Problem& problem) {
  return largest(site, description, [&](const Support& support) {
    return counts(support, "q", problem.queries, problem, Decline(support.engine, nullptr))
               ? support.workspace_bytes(problem, site.facts)
               : 0;
  });
}

std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                              const BackwardProblem& problem) {
  return largest(site, description, [&](const Support& support) {
    return counts_both_sides(support, problem.forward, Decline(support.engine, nullptr))
               ? support.backward_workspace_bytes(problem, site.facts)
               : 0;
  });
}

}  // namespace instride::attention
