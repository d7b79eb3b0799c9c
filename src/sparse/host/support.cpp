#include "sparse/host/support.hpp"

#include "core/aligned_lines.hpp"
#include "core/tensor.hpp"
#include "sparse/launchers.hpp"

namespace instride::sparse {
namespace {

constexpr std::int64_t kGpuChunkScores = std::int64_t{1} << 26, kCpuChunkScores = 1 << 23;

constexpr std::array<Support, 3> kTable{{
    {Engine::sm90, false, sm90::kMaxStride - 1, sm90::kMaxIndexerHeads, kGpuChunkScores},
    {Engine::sm80, false, std::nullopt, std::nullopt, kGpuChunkScores},
    {Engine::cpu, true, std::nullopt, std::nullopt, kCpuChunkScores},
}};

template <int Rank>
bool addresses(const Support& support, const char* name, const Strided<Rank>& view,
               Decline decline) {
  return !support.max_aligned_stride ||
         are_aligned({.tensor = name,
                      .data = view.data,
                      .kind = "rows",
                      .along = {"last", view.stride[Rank - 1]},
                      .across = {{"head", Rank == 3 ? view.stride[1] : 0}, {"row", view.stride[0]}},
                      .element_bytes = element_bytes(view.dtype)},
                     *support.max_aligned_stride, decline);
}

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& support) {
  return text(
      "sparse attention and its indexer, forward and backward: bfloat16, float16",
      support.takes_float32 ? ", float32" : "", ", and E4M3 for scores; ",
      support.max_indexer_heads
          ? text("at most ", *support.max_indexer_heads, " heads for scores; ")
          : "",
      support.max_aligned_stride ? "q, kv, k and dout with 16-byte-aligned rows" : "any layout",
      ". top-k: bfloat16, float16, float32; any layout");
}

bool serves(const Support& support, const Attention& p, Decline decline) {
  return addresses(support, "q", p.q, decline) && addresses(support, "kv", p.kv, decline);
}

bool serves(const Support& support, const AttentionBackward& p, Decline decline) {
  return serves(support, p.forward, decline) && addresses(support, "dout", p.dout, decline);
}

bool serves(const Support& support, const Indexer& p, Decline decline) {
  if (support.max_indexer_heads && p.heads > *support.max_indexer_heads) {
    return decline("q has ", p.heads, " heads; the limit is ", *support.max_indexer_heads);
  }
  if (support.max_aligned_stride && p.k.stride[0] <= 0) {
    return decline.layout("k", "k has row stride ", p.k.stride[0],
                          "; the engine needs a positive one");
  }
  return addresses(support, "q", p.q, decline) && addresses(support, "k", p.k, decline);
}

}  // namespace instride::sparse
