// The form of plan that the GEMMs, the quantisers and the sparse family share.
#pragma once

#include <instride/core.hpp>

namespace instride {

/// An operation with `AttentionPlan`'s methods. Immutable, cheap, and safe to share between threads
/// and streams. Results repeat bit for bit, but sparse's key gradients only with `deterministic`.
template <class Description, class... Arguments>
class Plan {
 public:
  static Result<Plan> create(const Description& description);

  /// Enough for `run` on tensors of these shapes, whichever engine serves them. 0 for tensors whose
  /// types or shapes `run` would refuse.
  std::size_t workspace_bytes(const Arguments&... arguments) const;

  Result<Choice> explain(const Arguments&... arguments) const;

  Status run(const Arguments&... arguments, Workspace workspace, Stream stream = nullptr,
             Choice* choice = nullptr) const;

 private:
  explicit Plan(const Description& description) : description_(description) {}

  Description description_;
};

}  // namespace instride
