// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include <instride/sparse.hpp>

#include "core/engine_choice.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {

struct Support {
  Engine engine;
  bool takes_float32;  ///< Top-k always does.
  /// When set, attention's q, kv and dout, and the q and k of scores, need aligned rows and strides
  /// up to this.
  std::optional<std::int64_t> max_aligned_stride;
  std::optional<int> max_indexer_heads;  ///< Of scores.
  std::int64_t max_chunk_scores;         ///< That `IndexerTopk` holds, unless one row has more.
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

/// The name of a tensor that has the description's type.
template <class Problem>
constexpr const char* kTypedTensor = std::is_same_v<Problem, Topk>   ? "scores"
                                     : std::is_same_v<Problem, Loss> ? "index_q"
                                                                     : "q";

/// Whether the engine takes the layouts and head counts of a call's GEMM operands.
bool serves(const Support& support, const Attention& p, Decline decline);
bool serves(const Support& support, const AttentionBackward& p, Decline decline);
bool serves(const Support& support, const Indexer& p, Decline decline);

/// With no `call`, for any call of the description.
template <class Problem>
Result<const Support*> choose(const Site& site, const SparseDescription& description,
                              const Problem* call, std::vector<Choice::Declined>* declined) {
  const auto serves_call = [&](const Support& support, Decline decline) {
    const bool takes_type = support.takes_float32 || std::is_same_v<Problem, Topk> ||
                            is_16_bit(kTypedTensor<Problem>, description.dtype, decline);
    if (!takes_type || call == nullptr) return takes_type;
    if constexpr (std::is_same_v<Problem, Scores> || std::is_same_v<Problem, IndexerTopk>) {
      return serves(support, call->indexer, decline);
    } else if constexpr (requires { serves(support, *call, decline); }) {
      return serves(support, *call, decline);
    } else {
      return true;  // The GPU engines share the kernels of every other problem.
    }
  };
  return choose_engine(support_table(), site, description.engine, serves_call, declined);
}

}  // namespace instride::sparse
