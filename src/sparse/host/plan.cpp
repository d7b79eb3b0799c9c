// The public plans of the sparse family.
#include "core/plan.hpp"

#include "sparse/host/kernels.hpp"
#include "sparse/host/lower.hpp"
#include "sparse/host/validate.hpp"

namespace instride {
namespace {

const char* name_of(const SparseAttentionTensors&) { return "instride::sparse_attention"; }
const char* name_of(const SparseAttentionTensors&, const SparseAttentionGradients&) {
  return "instride::sparse_attention_backward";
}
const char* name_of(const IndexerScoresTensors&) { return "instride::indexer_scores"; }
const char* name_of(const IndexerBackwardTensors&) { return "instride::indexer_scores_backward"; }
const char* name_of(const TopkTensors&) { return "instride::topk"; }
const char* name_of(const IndexerTopkTensors&) { return "instride::indexer_topk"; }
const char* name_of(const IndexerLossTensors&) { return "instride::indexer_loss"; }
const char* name_of(const IndexerLossBackwardTensors&) { return "instride::indexer_loss_backward"; }

}  // namespace

template <class... Tensors>
struct plan::OperationOf<SparseDescription, Tensors...> {
  using Problem = decltype(sparse::lower(SparseDescription{}, std::declval<Tensors>()...));
  using Support = sparse::Support;
  using Kernels = sparse::Kernels<Problem>;

  static const char* range_name(const Tensors&... tensors) { return name_of(tensors...); }

  static Status check_description(const SparseDescription& description) {
    return check_floating(sparse::kTypedTensor<Problem>, description.dtype);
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
    return sparse::choose(site, description, call, declined);
  }

  static constexpr auto choose_kernels = Kernels::choose;

  static std::size_t workspace_bytes(const Kernels& kernels, const Problem& call,
                                     const DeviceFacts& facts) {
    return kernels.workspace_bytes(call, facts);
  }

  /// `create` has seen that an engine serves the description. Both GPU engines need the same.
  static std::size_t largest_workspace(const Site& site, const SparseDescription& description,
                                       const Problem& call) {
    const Support& support = **choose(site, description, nullptr, nullptr);
    return choose_kernels(support, call, site, nullptr).workspace_bytes(call, site.facts);
  }

  static Status launch(const Kernels& kernels, const Problem& call, const Launch& where) {
    return kernels.launch(call, where);
  }
};

#define INSTRIDE_SPARSE_PLAN(...)                      \
  template class Plan<SparseDescription, __VA_ARGS__>; \
  template class plan::CheckedCall<SparseDescription, __VA_ARGS__>
INSTRIDE_SPARSE_PLAN(SparseAttentionTensors);
INSTRIDE_SPARSE_PLAN(SparseAttentionTensors, SparseAttentionGradients);
INSTRIDE_SPARSE_PLAN(IndexerScoresTensors);
INSTRIDE_SPARSE_PLAN(IndexerBackwardTensors);
INSTRIDE_SPARSE_PLAN(TopkTensors);
INSTRIDE_SPARSE_PLAN(IndexerTopkTensors);
INSTRIDE_SPARSE_PLAN(IndexerLossTensors);
INSTRIDE_SPARSE_PLAN(IndexerLossBackwardTensors);

}  // namespace instride
