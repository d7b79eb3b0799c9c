#include "attention/host/support.hpp"

#include <limits>

#include "attention/common/backward/workspace.hpp"
#include "attention/host/kernels.hpp"
#include "attention/host/validate.hpp"
#include "core/aligned_lines.hpp"

namespace instride::attention {
namespace {

constexpr Support kTable[] = {{Engine::sm90, sm90::kMaxHeadSize, sm90::kMaxStride},
                              {Engine::sm80, sm80::kMaxHeadSize},
                              {Engine::cpu, cpu::kMaxHeadSize}};

template <class AnyProblem>
bool serves(const Support& support, const AttentionDescription& description, Decline decline) {
  constexpr bool kForward = std::is_same_v<AnyProblem, Problem>;
  if (support.on_gpu() && !is_16_bit("q", description.dtype, decline)) return false;
  const std::int64_t head_size = description.head_size, value_size = value_size_of(description);
  const auto has_sizes = [&](const NamedKernel& kernel) {
    return kernel.head_size == head_size && kernel.value_size == value_size;
  };
  NamedKernel widest{"", support.max_head_size, support.max_head_size};
  if (kForward && support.engine != Engine::sm90) widest.head_size = kMlaHeadSize;
  const bool has_mla = kForward && support.engine == Engine::sm90;
  return (has_mla && std::ranges::any_of(table::kSm90Mla, has_sizes)) ||
         fits(widest, head_size, value_size, decline);
}

bool serves_as_mla(const Problem& p, Decline decline) {
  if (p.v.data != p.k.data || !std::ranges::equal(p.v.stride, p.k.stride)) {
    return decline("q has head size ", p.head_size, "; the limit is ", sm90::kMaxHeadSize,
                   " unless v is a view of k's first columns");
  }
  return !p.dropout.on() || decline("the MLA kernels take no dropout");
}

/// `outer` names the first axis.
bool addresses(const Support& support, const char* name, const Operand& operand, Decline decline,
               const char* outer = "batch", int element_bytes = 2) {
  if (!support.max_aligned_stride) return true;
  const auto& stride = operand.stride;
  return are_aligned(
      {.tensor = name,
       .data = operand.data,
       .kind = "rows",
       .along = {"last", stride[kColumn]},
       .across = {{"head", stride[kHead]}, {"row", stride[kRow]}, {outer, stride[kOuter]}},
       .element_bytes = element_bytes},
      *support.max_aligned_stride, decline);
}

/// Whether the engine can number the tiles of one side, which `name` stands for.
bool counts(const Support& support, const char* name, const Side& side, const Problem& problem,
            Decline decline) {
  const std::int64_t batch = problem.batch;
  const std::int64_t rows = side.total_rows(problem.batch);
  if (!support.on_gpu() || rows + 256 * batch <= kMaxGpuRowHeads / problem.heads) return true;
  return decline(name, " has ", rows, " rows in ", batch, " sequences, for ", problem.heads,
                 " query heads; (rows + 256 * sequences) * heads may be at most ", kMaxGpuRowHeads);
}

bool counts(const Support& support, const Problem& problem, Decline decline) {
  return counts(support, "q", problem.queries, problem, decline);
}

bool counts(const Support& support, const BackwardProblem& problem, Decline decline) {
  const Problem& p = problem.forward;
  return counts(support, p, decline) && counts(support, "k", p.keys, p, decline);
}

bool counts_dbias(const Support& support, const BackwardProblem& problem, Decline decline) {
  constexpr std::int64_t kMost = std::numeric_limits<int>::max();
  const std::int64_t regions = support.on_gpu() ? dbias_regions(problem) : 0;
  return regions <= kMost ||
         decline("dbias has ", regions, " regions of 64 by 64; the limit is ", kMost);
}

bool addresses_inputs(const Support& support, const Problem& problem, Decline decline) {
  const char* outer = problem.pages.present() ? "page" : "batch";
  const int bytes = problem.e4m3 ? 1 : 2;
  return addresses(support, "q", problem.q, decline) &&
         addresses(support, "k", problem.k, decline, outer, bytes) &&
         addresses(support, "v", problem.v, decline, outer, bytes);
}

bool serves(const Support& support, const Problem& problem, Decline decline) {
  const bool is_mla = support.engine == Engine::sm90 && problem.head_size > support.max_head_size;
  return (!is_mla || serves_as_mla(problem, decline)) && counts(support, problem, decline) &&
         addresses_inputs(support, problem, decline);
}

bool serves(const Support& support, const BackwardProblem& problem, Decline decline) {
  return counts(support, problem, decline) && counts_dbias(support, problem, decline) &&
         addresses_inputs(support, problem.forward, decline) &&
         addresses(support, "dout", problem.dout, decline);
}

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& support) {
  return text(
      "attention forward and backward: bfloat16, float16", support.on_gpu() ? "" : ", float32",
      "; head sizes 1 to ", support.max_head_size,
      "; MLA, and paged and E4M3 KV caches, in forward; ",
      support.max_aligned_stride ? "q, k, v and dout with 16-byte-aligned rows" : "any layout",
      ". appending and merging: bfloat16, float16, float32; any layout");
}

template <class AnyProblem>
Result<const Support*> choose(const Site& site, const AttentionDescription& description,
                              const AnyProblem* problem, std::vector<Choice::Declined>* declined) {
  const auto serves_call = [&](const Support& support, Decline decline) {
    return serves<AnyProblem>(support, description, decline) &&
           (problem == nullptr || serves(support, *problem, decline));
  };
  return choose_engine(support_table(), site, description.engine, serves_call, declined);
}

template Result<const Support*> choose(const Site&, const AttentionDescription&, const Problem*,
                                       std::vector<Choice::Declined>*);
template Result<const Support*> choose(const Site&, const AttentionDescription&,
                                       const BackwardProblem*, std::vector<Choice::Declined>*);

template <class AnyProblem>
std::size_t largest_workspace(const Site& site, const AttentionDescription& description,
                              const AnyProblem& problem) {
  const auto may_serve = [&](const Support& support, Decline decline) {
    return serves<AnyProblem>(support, description, decline) && counts(support, problem, decline);
  };
  return largest_among(support_table(), site, description.engine, may_serve, [&](const auto& row) {
    return workspace_bytes(choose_kernels(row.engine, problem, site, nullptr), problem, site.facts);
  });
}

template std::size_t largest_workspace(const Site&, const AttentionDescription&, const Problem&);
template std::size_t largest_workspace(const Site&, const AttentionDescription&,
                                       const BackwardProblem&);

}  // namespace instride::attention
