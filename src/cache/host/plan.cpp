// The public plans for appending and merging.
#include "core/plan.hpp"

#include <instride/cache.hpp>

#include "attention/host/support.hpp"
#include "cache/host/kernel_table.hpp"
#include "cache/host/lower.hpp"
#include "cache/host/validate.hpp"

namespace instride {

template <class... Tensors>
struct plan::OperationOf<CacheDescription, Tensors...> {
  using Call = decltype(cache::lower(std::declval<Tensors>()...));
  using Support = attention::Support;
  using Kernels = const Kernel<Call>*;
  static constexpr bool kAppends = std::is_same_v<Call, cache::Append>;
  static constexpr bool kBackward = std::is_same_v<Call, cache::MergeBackward>;

  static const char* range_name(const Tensors&... /*tensors*/) {
    if (kAppends) return "instride::append_to_cache";
    return kBackward ? "instride::merge_attention_backward" : "instride::merge_attention";
  }

  static Status check_description(const CacheDescription& description) {
    return check_floating(kAppends ? "k" : "merged.out", description.dtype);
  }

  static auto arguments(const Tensors&... tensors) { return cache::arguments_of(tensors...); }

  static Status check_views(const CacheDescription& description, const Tensors&... tensors) {
    return cache::check_views(description, tensors...);
  }

  static Call lower(const CacheDescription& /*description*/, void* /*workspace*/,
                    const Tensors&... tensors) {
    return cache::lower(tensors...);
  }

  static Result<const Support*> choose(const Site& site, const CacheDescription& description,
                                       const Call* /*call*/,
                                       std::vector<Choice::Declined>* declined) {
    return choose_engine(attention::support_table(), site, description.engine, declined);
  }

  static Kernels choose_kernels(const Support& support, const Call& call, const Site& site,
                                Choice* choice) {
    const auto serves = [&](const Kernel<Call>& kernel, Decline decline) {
      return (kernel.engine != Engine::cpu) == support.on_gpu() &&
             (kernel.serves == nullptr || kernel.serves(call, site.facts, decline));
    };
    const auto& table = std::get<std::array<Kernel<Call>, 3>>(cache::kTables);
    return first_kernel(table, support.engine, site, choice, serves, kAlways);
  }

  static std::size_t workspace_bytes(Kernels /*kernel*/, const Call& /*call*/,
                                     const DeviceFacts& /*facts*/) {
    return 0;
  }

  static std::size_t largest_workspace(const Site& /*site*/,
                                       const CacheDescription& /*description*/,
                                       const Call& /*call*/) {
    return 0;
  }

  static Status launch(Kernels kernel, const Call& call, const Launch& where) {
    if constexpr (kAppends) {
      // The KV cache has elements even when nothing is new.
      if (call.rows == 0) return {};
    }
    return kernel->launch(call, where);
  }
};

template class Plan<CacheDescription, AppendTensors>;
template class Plan<CacheDescription, MergeTensors>;
template class Plan<CacheDescription, MergeTensors, MergeGradients>;

template class plan::CheckedCall<CacheDescription, AppendTensors>;
template class plan::CheckedCall<CacheDescription, MergeTensors>;
template class plan::CheckedCall<CacheDescription, MergeTensors, MergeGradients>;

}  // namespace instride
