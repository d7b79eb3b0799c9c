// The public plans of the quantisers.
#include "core/plan.hpp"

#include <instride/quant.hpp>

#include "quant/host/lower.hpp"
#include "quant/host/support.hpp"
#include "quant/host/validate.hpp"

namespace instride {

template <class Tensors>
struct plan::OperationOf<QuantDescription, Tensors> {
  using Problem = quant::Problem;
  using Support = quant::Support;
  using Kernels = const Support*;
  static constexpr bool kQuantizes = std::is_same_v<Tensors, QuantizeTensors>;

  static auto table() { return kQuantizes ? quant::quantize_table() : quant::dequantize_table(); }

  static const char* range_name(const Tensors& /*tensors*/) {
    return kQuantizes ? "instride::quantize" : "instride::dequantize";
  }

  static Status check_description(const QuantDescription& description) {
    return check_floating(kQuantizes ? "x" : "out", description.dtype);
  }

  static auto arguments(const Tensors& tensors) { return quant::arguments_of(tensors); }

  static Status check_views(const QuantDescription& description, const Tensors& tensors) {
    return quant::check_views(description, tensors);
  }

  static Problem lower(const QuantDescription& /*description*/, void* workspace, const Tensors& t) {
    if constexpr (kQuantizes) {
      return quant::lower(t.out, t.x, workspace);
    } else {
      return quant::lower(t.x, t.out, workspace);
    }
  }

  static Result<const Support*> choose(const Site& site, const QuantDescription& description,
                                       const Problem* /*call*/,
                                       std::vector<Choice::Declined>* declined) {
    return choose_engine(table(), site, description.engine, declined);
  }

  static Kernels choose_kernels(const Support& support, const Problem& call, const Site& site,
                                Choice* choice) {
    return &choose_kernel(table(), support.engine, site, choice, call);
  }

  static std::size_t workspace_bytes(Kernels kernel, const Problem& call,
                                     const DeviceFacts& facts) {
    return kernel->workspace_for(call, facts);
  }

  /// Every engine needs the same.
  static std::size_t largest_workspace(const Site& site, const QuantDescription& /*description*/,
                                       const Problem& call) {
    return table().back().workspace_for(call, site.facts);
  }

  static Status launch(Kernels kernel, const Problem& call, const Launch& where) {
    return kernel->launch(call, where);
  }
};

template class Plan<QuantDescription, QuantizeTensors>;
template class Plan<QuantDescription, DequantizeTensors>;

template class plan::CheckedCall<QuantDescription, QuantizeTensors>;
template class plan::CheckedCall<QuantDescription, DequantizeTensors>;

}  // namespace instride
