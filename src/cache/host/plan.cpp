// The public plans for appending and merging.
#include "core/plan.hpp"

#include <instride/cache.hpp>

#include "cache/host/lower.hpp"
#include "cache/host/support.hpp"
#include "cache/host/validate.hpp"

namespace instride {

template <class... Tensors>
struct plan::OperationOf<CacheDescription, Tensors...> : plan::OneAlgorithm<cache::Support> {
  using Call = decltype(cache::lower(std::declval<Tensors>()...));
  using Support = cache::Support;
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
    return choose_engine(cache::support_table(), site, description.engine, declined);
  }

  static std::size_t workspace_bytes(const Support& /*support*/, const Call& /*call*/,
                                     const DeviceFacts& /*facts*/) {
    return 0;
  }

  static std::size_t largest_workspace(const Site& /*site*/,
                                       const CacheDescription& /*description*/,
                                       const Call& /*call*/) {
    return 0;
  }

  static Status launch(const Support& support, const Call& call, const Launch& where) {
    if constexpr (kAppends) {
      // The caches have elements even when nothing is new.
      return call.rows == 0 ? Status() : support.append(call, where);
    } else if constexpr (kBackward) {
      return support.merge_backward(call, where);
    } else {
      return support.merge(call, where);
    }
  }
};

template class Plan<CacheDescription, AppendTensors>;
template class Plan<CacheDescription, MergeTensors>;
template class Plan<CacheDescription, MergeTensors, MergeGradients>;

template class plan::CheckedCall<CacheDescription, AppendTensors>;
template class plan::CheckedCall<CacheDescription, MergeTensors>;
template class plan::CheckedCall<CacheDescription, MergeTensors, MergeGradients>;

}  // namespace instride
