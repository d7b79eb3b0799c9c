// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include <instride/sparse.hpp>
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

/// What a valid description asks for.
struct Request {
  const char* name;  ///< Of a tensor that has the type.
  DType dtype;
  bool only_selects;  ///< Top-k.
  std::optional<Engine> engine;
};

/// What an engine's own kernels multiply in one call. Any may be null.
struct Factors {
  const Attention* attention = nullptr;
  const Array* dout = nullptr;
  const Indexer* indexer = nullptr;
};

inline Factors factors_of(const Attention& p) { return {.attention = &p}; }
inline Factors factors_of(const AttentionBackward& p) { return {&p.forward, &p.dout}; }
inline Factors factors_of(const Scores& p) { return {.indexer = &p.indexer}; }
inline Factors factors_of(const IndexerTopk& p) { return {.indexer = &p.indexer}; }

/// The GPU engines share the kernels of every other problem, which take any layout.
template <class Problem>
Factors factors_of(const Problem& /*problem*/) {
  return {};
}

template <class Problem>
Request request_for(const SparseDescription& description) {
  constexpr bool kSelects = std::is_same_v<Problem, Topk>, kLoss = std::is_same_v<Problem, Loss>;
  return {kSelects ? "scores"
          : kLoss  ? "index_q"
                   : "q",
          description.dtype, kSelects, description.engine};
}

Result<const Support*> choose(const Site& site, const Request& request, const Factors& factors,
                              std::vector<Choice::Declined>* declined);

/// The same on both GPU engines.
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
