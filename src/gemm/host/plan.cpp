// The public plans of the GEMM family.
#include "core/plan.hpp"

#include <instride/gemm.hpp>

#include "gemm/host/lower.hpp"
#include "gemm/host/support.hpp"
#include "gemm/host/validate.hpp"

namespace instride {
namespace {

using gemm::Lowered;
using gemm::Support;

const char* name_of(const MatmulTensors& t) {
  return t.offsets ? "instride::grouped_matmul" : "instride::matmul";
}
const char* name_of(const MlpTensors& t) {
  return t.offsets ? "instride::grouped_mlp" : "instride::moe";
}
const char* name_of(const MlpTensors& t, const MlpGradients& /*gradients*/) {
  return t.offsets ? "instride::grouped_mlp_backward" : "instride::moe_backward";
}
const char* name_of(const GluTensors& /*tensors*/) { return "instride::grouped_glu"; }
const char* name_of(const GluBackwardTensors& /*tensors*/) {
  return "instride::grouped_glu_backward";
}

/// The tensor that messages about a description's type name.
template <class... Tensors>
constexpr const char* kFirstTensor = "x";
template <>
constexpr const char* kFirstTensor<MatmulTensors> = "a";
template <>
constexpr const char* kFirstTensor<GluBackwardTensors> = "dout";

template <class... Tensors>
constexpr auto kDirection = gemm::Direction::forward;
template <>
constexpr auto kDirection<MlpTensors, MlpGradients> = gemm::Direction::backward;
template <>
constexpr auto kDirection<GluBackwardTensors> = gemm::Direction::backward;

/// In the sense of core/plan.hpp.
template <class Description, class... Tensors>
struct Operation {
  using Kernels = gemm::ProgramKernels;

  static const char* range_name(const Tensors&... tensors) { return name_of(tensors...); }

  static Status check_description(const Description& description) {
    INSTRIDE_TRY(check_floating(kFirstTensor<Tensors...>, description.dtype));
    return gemm::check_options(description, kDirection<Tensors...>);
  }

  static auto arguments(const Tensors&... tensors) { return gemm::arguments_of(tensors...); }

  static Status check_views(const Description& description, const Tensors&... tensors) {
    return gemm::check_views(description, tensors...);
  }

  static Lowered lower(const Description& description, void* workspace, const Tensors&... tensors) {
    return gemm::lower(description, workspace, tensors...);
  }

  static gemm::Request request_of(const Description& description) {
    return {kFirstTensor<Tensors...>, description.dtype, description.engine};
  }

  static Result<const Support*> choose(const Site& site, const Description& description,
                                       const Lowered* call,
                                       std::vector<Choice::Declined>* declined) {
    return gemm::choose(site, request_of(description), call, declined);
  }

  static Kernels choose_kernels(const Support& support, const Lowered& call, const Site& site,
                                Choice* explained) {
    return gemm::choose_kernels(support.engine, call.program, site, explained);
  }

  static std::size_t workspace_bytes(const Kernels& kernels, const Lowered& call,
                                     const DeviceFacts& facts) {
    return call.intermediate_bytes + gemm::workspace_bytes(kernels, call.program, facts);
  }

  static std::size_t largest_workspace(const Site& site, const Description& description,
                                       const Lowered& call) {
    return gemm::largest_workspace(site, request_of(description), call);
  }

  static Status launch(const Kernels& kernels, const Lowered& call, Launch where) {
    where.workspace = static_cast<char*>(where.workspace) + call.intermediate_bytes;
    return gemm::run(kernels, call.program, where);
  }
};

}  // namespace

Result<std::int64_t> preferred_row_stride(Device device, DType dtype, std::int64_t columns) {
  INSTRIDE_TRY(check_floating("the matrix", dtype));
  if (columns < 0) return invalid_value("columns is ", columns, "; it must be 0 or more");
  INSTRIDE_TRY(check_count("the matrix", columns, "columns", gemm::kMaxSize));
  const Result<Site> site = site_of(device);
  if (!site.ok()) return site.status();
  return gemm::preferred_row_stride(*site, dtype, columns);
}

template <class... Tensors>
struct plan::OperationOf<MatmulDescription, Tensors...> : Operation<MatmulDescription, Tensors...> {
};
template <class... Tensors>
struct plan::OperationOf<MlpDescription, Tensors...> : Operation<MlpDescription, Tensors...> {};

template class Plan<MatmulDescription, MatmulTensors>;
template class Plan<MlpDescription, MlpTensors>;
template class Plan<MlpDescription, MlpTensors, MlpGradients>;
template class Plan<MlpDescription, GluTensors>;
template class Plan<MlpDescription, GluBackwardTensors>;

template class plan::CheckedCall<MatmulDescription, MatmulTensors>;
template class plan::CheckedCall<MlpDescription, MlpTensors>;
template class plan::CheckedCall<MlpDescription, MlpTensors, MlpGradients>;
template class plan::CheckedCall<MlpDescription, GluTensors>;
template class plan::CheckedCall<MlpDescription, GluBackwardTensors>;

}  // namespace instride
