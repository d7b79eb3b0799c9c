// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include <tuple>

#include "core/engine_choice.hpp"
#include "sparse/problem.hpp"

namespace instride::sparse {

/// Both are null when the engine is not built.
template <class Problem>
struct Entry {
  Status (*run)(const Problem&, const Launch&) = nullptr;
  /// Also null when it needs none.
  std::size_t (*workspace_bytes)(const Problem&, const DeviceFacts&) = nullptr;
};

struct Support {
  Engine engine;
  bool takes_float32;  ///< Top-k always does.
  /// When set, attention's q, kv and dout, and the q and k of scores, need aligned rows and strides
  /// up to this.
  std::optional<std::int64_t> max_aligned_stride;
  std::optional<int> most_indexer_heads;  ///< Of scores.
  std::int64_t most_chunk_scores;         ///< That `IndexerTopk` holds, unless one row has more.
  std::tuple<Entry<Attention>, Entry<AttentionBackward>, Entry<Scores>, Entry<ScoresBackward>,
             Entry<Topk>, Entry<Loss>>
      entries;
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

/// Whether the engine serves a problem of a type that it takes.
bool serves(const Support& support, const Attention& problem, Decline decline);
bool serves(const Support& support, const AttentionBackward& problem, Decline decline);
bool serves(const Support& support, const Scores& problem, Decline decline);
bool serves(const Support& support, const IndexerTopk& problem, Decline decline);

/// The GPU engines share the kernels of every other problem, which take any layout.
template <class Problem>
bool serves(const Support& /*support*/, const Problem& /*problem*/, Decline /*decline*/) {
  return true;
}

/// The tensor that has the description's type.
template <class Problem>
inline constexpr const char* kLeader = "q";
template <>
inline constexpr const char* kLeader<Topk> = "scores";
template <>
inline constexpr const char* kLeader<Loss> = "index_q";

template <class Problem>
bool takes(const Support& support, DType dtype, Decline decline) {
  return support.takes_float32 || std::is_same_v<Problem, Topk> ||
         is_16_bit(kLeader<Problem>, dtype, decline);
}

/// The fastest engine for a valid description's type and, unless it is null, one call's `problem`.
template <class Problem>
Result<const Support*> choose(const Site& site, std::optional<Engine> forced, DType dtype,
                              const Problem* problem, std::vector<Choice::Declined>* declined) {
  const auto serves_call = [&](const Support& support, Decline decline) {
    return takes<Problem>(support, dtype, decline) &&
           (problem == nullptr || serves(support, *problem, decline));
  };
  return choose_engine(support_table(), site, forced, serves_call, declined);
}

template <class Problem>
std::size_t workspace_bytes(const Support& support, const Problem& problem,
                            const DeviceFacts& device) {
  const auto bytes_of = std::get<Entry<Problem>>(support.entries).workspace_bytes;
  return bytes_of != nullptr ? bytes_of(problem, device) : 0;
}

template <class Problem>
Status run(const Support& support, const Problem& problem, const Launch& launch) {
  return std::get<Entry<Problem>>(support.entries).run(problem, launch);
}

}  // namespace instride::sparse
