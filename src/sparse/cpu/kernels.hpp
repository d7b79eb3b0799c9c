// One instruction set's kernels, for every type.
#pragma once

#include "sparse/cpu/engine.hpp"
#include "sparse/loss/cpu/loss.hpp"

namespace instride::sparse::cpu::INSTRIDE_ISA {

inline DType query_type(const Attention& p) { return p.dtype; }
inline DType query_type(const AttentionBackward& p) { return p.forward.dtype; }

template <class Problem>
DType query_type(const Problem& p) {
  return p.indexer.is_e4m3() ? DType::uint8 : p.indexer.dtype;
}

/// float32 inputs are computed in double: in their own precision, chance would sometimes make the
/// largest error more than twice that of the plain formula.
template <template <class> class Kernel, class Problem = typename Kernel<float>::Problem>
constexpr Operation<Problem> operation() {
  return {[](const Problem& p) {
            return query_type(p) == DType::float32
                       ? Call<Kernel<double>>(p, nullptr).workspace_bytes()
                       : Call<Kernel<float>>(p, nullptr).workspace_bytes();
          },
          [](const Problem& p, void* workspace) {
            query_type(p) == DType::float32 ? Kernel<double>::run(p, {p, workspace})
                                            : Kernel<float>::run(p, {p, workspace});
          }};
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each namespace is compiled by one source file.
const Operations kOperations{operation<Forward>(),       operation<Backward>(),
                             operation<ScoresForward>(), operation<ScoresGradients>(),
                             operation<LossForward>(),   operation<LossGradients>()};

}  // namespace instride::sparse::cpu::INSTRIDE_ISA
