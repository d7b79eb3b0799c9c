// Chooses a call's kernels, sizes their workspace and launches them.
#pragma once

#include "core/kernel_choice.hpp"
#include "sparse/host/support.hpp"

namespace instride::sparse {

/// Every decision about a call.
template <class Problem>
struct Kernels {
  const Kernel<Problem>* main = nullptr;
  bool fixed_point = false, sorts_slots = false;

  static Kernels choose(const Support& support, const Problem& p, const Site& site, Choice* choice);

  std::size_t workspace_bytes(const Problem& p, const DeviceFacts& device) const {
    return main->workspace_for(decided(p), device);
  }

  Status launch(const Problem& p, const Launch& where) const {
    return main->launch(decided(p), where);
  }

 private:
  Problem decided(Problem p) const {
    if constexpr (std::is_same_v<Problem, AttentionBackward>) {
      p.deterministic = fixed_point;
      p.sorts_slots = sorts_slots;
    } else if constexpr (requires { p.gradients; }) {
      p.gradients.deterministic = fixed_point;
    }
    return p;
  }
};

/// Any engine's scores and then its top-k, a chunk of rows at a time.
template <>
struct Kernels<IndexerTopk> {
  Kernels<Scores> scores;
  Kernels<Topk> topk;
  std::int64_t max_chunk_scores = 0;

  static Kernels choose(const Support& support, const IndexerTopk& p, const Site& site,
                        Choice* choice);
  std::size_t workspace_bytes(const IndexerTopk& p, const DeviceFacts& device) const;
  Status launch(const IndexerTopk& p, const Launch& where) const;
};

}  // namespace instride::sparse
