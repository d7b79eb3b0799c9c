// The form of plan that the products and the quantisers share.
#pragma once

#include <instride/core.hpp>

namespace instride {

/// An operation on `Arguments`, with the methods of `AttentionPlan`. Immutable, cheap to make and
/// to copy, and safe to share between threads and streams. Results are the same bits on every run.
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
