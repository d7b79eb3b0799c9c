#include "sparse/host/support.hpp"

#include "build_config.hpp"
#include "core/aligned_lines.hpp"
#include "core/tensor.hpp"
#include "sparse/cpu/engine.hpp"
#include "sparse/launchers.hpp"

namespace instride::sparse {
namespace {

using Entries = decltype(Support::entries);

constexpr Entries gpu_entries(decltype(&sm80::forward) forward, decltype(&sm80::backward) backward,
                              decltype(&sm80::scores) scores) {
  return {{forward},   {backward, gpu::backward_workspace_bytes},
          {scores},    {gpu::scores_backward, gpu::scores_backward_workspace_bytes},
          {gpu::topk}, {gpu::loss, gpu::loss_workspace_bytes}};
}

constexpr std::int64_t kGpuChunkScores = std::int64_t{1} << 26, kCpuChunkScores = 1 << 23;

constexpr std::array<Support, 3> kTable{{
    {.engine = Engine::sm90,
     .takes_float32 = false,
     .max_aligned_stride = sm90::kMaxStride - 1,
     .most_indexer_heads = sm90::kMostIndexerHeads,
     .most_chunk_scores = kGpuChunkScores,
     .entries =
         INSTRIDE_WITH_SM90 ? gpu_entries(sm90::forward, sm90::backward, sm90::scores) : Entries{}},
    {.engine = Engine::sm80,
     .takes_float32 = false,
     .max_aligned_stride = std::nullopt,
     .most_indexer_heads = std::nullopt,
     .most_chunk_scores = kGpuChunkScores,
     .entries =
         INSTRIDE_WITH_CUDA ? gpu_entries(sm80::forward, sm80::backward, sm80::scores) : Entries{}},
    {.engine = Engine::cpu,
     .takes_float32 = true,
     .max_aligned_stride = std::nullopt,
     .most_indexer_heads = std::nullopt,
     .most_chunk_scores = kCpuChunkScores,
     .entries = {{cpu::forward, cpu::forward_workspace_bytes},
                 {cpu::backward, cpu::backward_workspace_bytes},
                 {cpu::scores, cpu::scores_workspace_bytes},
                 {cpu::scores_backward, cpu::scores_backward_workspace_bytes},
                 {cpu::topk},
                 {cpu::loss, cpu::loss_workspace_bytes}}},
}};

bool addresses(const Support& support, const char* name, const Array& array, Decline decline) {
  return !support.max_aligned_stride ||
         are_aligned({.tensor = name,
                      .data = array.data,
                      .kind = "rows",
                      .along = {"last", array.column},
                      .across = {{"head", array.head}, {"row", array.row}},
                      .element_bytes = element_bytes(array.dtype)},
                     *support.max_aligned_stride, decline);
}

bool serves(const Support& support, const Attention& attention, Decline decline) {
  return addresses(support, "q", attention.q, decline) &&
         addresses(support, "kv", attention.kv, decline);
}

bool serves(const Support& support, const Indexer& indexer, Decline decline) {
  if (support.most_indexer_heads && indexer.heads > *support.most_indexer_heads) {
    return decline("q has ", indexer.heads, " heads; the limit is ", *support.most_indexer_heads);
  }
  if (support.max_aligned_stride && indexer.k.row <= 0) {
    return decline.layout("k", "k has row stride ", indexer.k.row,
                          "; the engine needs a positive one");
  }
  return addresses(support, "q", indexer.q, decline) && addresses(support, "k", indexer.k, decline);
}

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& support) {
  return text(
      "sparse attention and its indexer, forward and backward: bfloat16, float16",
      support.takes_float32 ? ", float32" : "", ", and E4M3 for scores; ",
      support.most_indexer_heads
          ? text("at most ", *support.most_indexer_heads, " heads for scores; ")
          : "",
      support.max_aligned_stride ? "q, kv, k and dout with 16-byte-aligned rows" : "any layout",
      ". top-k: bfloat16, float16, float32; any layout");
}

Result<const Support*> choose(const Site& site, const Request& request, const Factors& factors,
                              std::vector<Choice::Declined>* declined) {
  const auto serves_call = [&](const Support& support, Decline decline) {
    return (support.takes_float32 || request.only_selects ||
            is_16_bit(request.name, request.dtype, decline)) &&
           (factors.attention == nullptr || serves(support, *factors.attention, decline)) &&
           (factors.dout == nullptr || addresses(support, "dout", *factors.dout, decline)) &&
           (factors.indexer == nullptr || serves(support, *factors.indexer, decline));
  };
  return choose_engine(support_table(), site, request.engine, serves_call, declined);
}

}  // namespace instride::sparse
