#include "attention/support.hpp"

#include <algorithm>

#include "attention/engines.hpp"
#include "attention/validate.hpp"
#include "build_config.hpp"

namespace instride::attention {
namespace {

constexpr std::array<Support, 3> kTable{{
    {.engine = Engine::sm90,
     .takes_float32 = false,
     .max_head_size = sm90::kMaxHeadSize,
     .max_row_heads = kMaxGpuRowHeads,
     .max_aligned_stride = sm90::kMaxStride,
     .workspace_bytes = [](int, int) { return sm90::kWorkspaceBytes; },
     .forward = INSTRIDE_WITH_SM90 ? sm90::forward : nullptr},
    {.engine = Engine::sm80,
     .takes_float32 = false,
     .max_head_size = sm80::kMaxHeadSize,
     .max_row_heads = kMaxGpuRowHeads,
     .max_aligned_stride = std::nullopt,
     .workspace_bytes = [](int, int) { return std::size_t{0}; },
     .forward = INSTRIDE_WITH_CUDA ? sm80::forward : nullptr},
    {.engine = Engine::cpu,
     .takes_float32 = true,
     .max_head_size = cpu::kMaxHeadSize,
     .max_row_heads = std::nullopt,
     .max_aligned_stride = std::nullopt,
     .workspace_bytes = cpu::workspace_bytes,
     .forward = cpu::forward},
}};

bool serves(const Support& support, const AttentionDescription& description, Decline decline) {
  if (description.dtype == DType::float32 && !support.takes_float32) {
    return decline("q has dtype float32; the engine takes bfloat16 or float16");
  }
  const int limit = support.max_head_size;
  if (description.head_size > limit) {
    return decline("q has head size ", description.head_size, "; the limit is ", limit);
  }
  if (value_size_of(description) > limit) {
    return decline("v has head size ", value_size_of(description), "; the limit is ", limit);
  }
  return true;
}

bool addresses(const char* name, const Operand& operand, std::int64_t max_stride, Decline decline) {
  if (operand.column != 1) {
    return decline.layout(name, name, " has stride ", operand.column,
                          " along its last axis; the engine needs 1");
  }
  constexpr int kAlignment = 16;
  constexpr int kAlignedElements = kAlignment / 2;
  if (const auto excess = reinterpret_cast<std::uintptr_t>(operand.data) % kAlignment) {
    return decline.layout(name, name, " starts ", excess,
                          " bytes past a 16-byte boundary; the engine needs aligned rows");
  }
  const std::array<std::pair<const char*, std::int64_t>, 3> axes{
      {{"head", operand.head}, {"row", operand.row}, {"batch", operand.outer}}};
  for (const auto& [axis, stride] : axes) {
    if (stride < 0 || stride > max_stride) {
      return decline.layout(name, name, " has ", axis, " stride ", stride,
                            "; the engine needs one from 0 to ", max_stride);
    }
    if (stride % kAlignedElements != 0) {
      return decline.layout(name, name, " has ", axis, " stride ", stride,
                            "; the engine needs a multiple of 8 elements (16 bytes)");
    }
  }
  return true;
}

bool serves(const Support& support, const Problem& problem, Decline decline) {
  if (support.max_row_heads) {
    const std::int64_t batch = problem.batch;
    const std::int64_t rows = problem.queries.rows * (problem.queries.packed() ? 1 : batch);
    if (rows + 256 * batch > *support.max_row_heads / problem.heads) {
      return decline("q has ", rows, " rows in ", batch, " sequences and ", problem.heads,
                     " heads; (rows + 256 * sequences) * heads may be at most ",
                     *support.max_row_heads);
    }
  }
  const auto max_stride = support.max_aligned_stride;
  return !max_stride || (addresses("q", problem.q, *max_stride, decline) &&
                         addresses("k", problem.k, *max_stride, decline) &&
                         addresses("v", problem.v, *max_stride, decline));
}

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& support) {
  return text("attention forward: bfloat16, float16", support.takes_float32 ? ", float32" : "",
              "; head sizes 1 to ", support.max_head_size, "; ",
              support.max_aligned_stride ? "q, k and v with 16-byte-aligned rows" : "any layout");
}

Result<const Support*> choose(const Site& site, const AttentionDescription& description,
                              const Problem* problem, std::vector<Choice::Declined>* declined) {
  const auto serves_call = [&](const Support& support, Decline decline) {
    return serves(support, description, decline) &&
           (problem == nullptr || serves(support, *problem, decline));
  };
  return choose_engine(support_table(), site, description.engine, serves_call, declined);
}

std::size_t largest_workspace(const Site& site, const AttentionDescription& description) {
  std::size_t bytes = 0;
  for (const Support& support : kTable) {
    const Decline silently(support.engine, nullptr);
    if (is_available(support.engine, site, description.engine, silently) &&
        serves(support, description, silently)) {
      bytes =
          std::max(bytes, support.workspace_bytes(static_cast<int>(description.head_size),
                                                  static_cast<int>(value_size_of(description))));
    }
  }
  return bytes;
}

}  // namespace instride::attention
