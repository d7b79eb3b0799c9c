// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include "gemm/host/kernels.hpp"
#include "gemm/host/lower.hpp"

namespace instride::gemm {

struct Support {
  Engine engine;
  bool takes_float32;
  bool has_gpu_limits;  ///< See `kMaxGpuExperts` and `max_gpu_tiles`.
  /// When set, a and b follow sm90's layout rules, with strides from 0 up to this.
  std::optional<std::int64_t> max_aligned_stride;
  int preferred_row_bytes;
};

/// What of a description bears on the choice of engine.
struct Request {
  const char* tensor;  ///< The one that `dtype` is told of.
  DType dtype;
  std::optional<Engine> engine;
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

/// The fastest engine that serves the request and, unless it is null, every GEMM of `call`.
Result<const Support*> choose(const Site& site, const Request& request, const Lowered* call,
                              std::vector<Choice::Declined>* declined);

/// The most that an engine which might be chosen for these sizes needs, in any layout.
std::size_t largest_workspace(const Site& site, const Request& request, const Lowered& call);

/// For a floating-point `dtype` and valid `columns`.
Result<std::int64_t> preferred_row_stride(const Site& site, DType dtype, std::int64_t columns);

}  // namespace instride::gemm
