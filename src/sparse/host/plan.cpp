// The public plans of the sparse family.
#include "core/plan.hpp"

#include "sparse/host/kernels.hpp"
#include "sparse/host/lower.hpp"
#include "sparse/host/validate.hpp"

namespace instride {
namespace {

template <class... Tensors>
constexpr const char* kRangeName = "instride::sparse_attention";
template <>
constexpr const char* kRangeName<SparseAttentionTensors, SparseAttentionGradients> =
    "instride::sparse_attention_backward";
template <>
constexpr const char* kRangeName<IndexerScoresTensors> = "instride::indexer_scores";
template <>
constexpr const char* kRangeName<IndexerBackwardTensors> = "instride::indexer_scores_backward";
template <>
constexpr const char* kRangeName<TopkTensors> = "instride::topk";
template <>
constexpr const char* kRangeName<IndexerTopkTensors> = "instride::indexer_topk";
template <>
constexpr const char* kRangeName<IndexerLossTensors> = "instride::indexer_loss";
template <>
constexpr const char* kRangeName<IndexerLossBackwardTensors> = "instride::indexer_loss_backward";

}  // namespace

template <class... Tensors>
struct plan::OperationOf<SparseDescription, Tensors...> : plan::OneAlgorithm<sparse::Support> {
  using Problem = decltype(sparse::lower(SparseDescription{}, std::declval<Tensors>()...));
  using Support = sparse::Support;

  static const char* range_name(const Tensors&... /*tensors*/) { return kRangeName<Tensors...>; }

  static Status check_description(const SparseDescription& description) {
    return check_floating(sparse::request_for<Problem>(description).name, description.dtype);
  }

  static auto arguments(const Tensors&... tensors) { return sparse::arguments_of(tensors...); }

  static Status check_views(const SparseDescription& description, const Tensors&... tensors) {
    INSTRIDE_TRY(Arguments(arguments(tensors...)).check_views(description.device));
    return sparse::check(description.dtype, tensors...);
  }

  static Problem lower(const SparseDescription& description, void* /*workspace*/,
                       const Tensors&... tensors) {
    return sparse::lower(description, tensors...);
  }

  static Result<const Support*> choose(const Site& site, const SparseDescription& description,
                                       const Problem* call,
                                       std::vector<Choice::Declined>* declined) {
    return sparse::choose(site, sparse::request_for<Problem>(description),
                          call != nullptr ? sparse::factors_of(*call) : sparse::Factors{},
                          declined);
  }

  static std::size_t workspace_bytes(const Support& support, const Problem& call,
                                     const DeviceFacts& facts) {
    return sparse::workspace_bytes(support, call, facts);
  }

  static std::size_t largest_workspace(const Site& site, const SparseDescription& description,
                                       const Problem& call) {
    // `create` has seen that an engine serves the description.
    return workspace_bytes(**choose(site, description, nullptr, nullptr), call, site.facts);
  }

  static Status launch(const Support& support, const Problem& call, const Launch& where) {
    return sparse::run(support, call, where);
  }
};

template class Plan<SparseDescription, SparseAttentionTensors>;
template class Plan<SparseDescription, SparseAttentionTensors, SparseAttentionGradients>;
template class Plan<SparseDescription, IndexerScoresTensors>;
template class Plan<SparseDescription, IndexerBackwardTensors>;
template class Plan<SparseDescription, TopkTensors>;
template class Plan<SparseDescription, IndexerTopkTensors>;
template class Plan<SparseDescription, IndexerLossTensors>;
template class Plan<SparseDescription, IndexerLossBackwardTensors>;

template class plan::CheckedCall<SparseDescription, SparseAttentionTensors>;
template class plan::CheckedCall<SparseDescription, SparseAttentionTensors,
                                 SparseAttentionGradients>;
template class plan::CheckedCall<SparseDescription, IndexerScoresTensors>;
template class plan::CheckedCall<SparseDescription, IndexerBackwardTensors>;
template class plan::CheckedCall<SparseDescription, TopkTensors>;
template class plan::CheckedCall<SparseDescription, IndexerTopkTensors>;
template class plan::CheckedCall<SparseDescription, IndexerLossTensors>;
template class plan::CheckedCall<SparseDescription, IndexerLossBackwardTensors>;

}  // namespace instride
