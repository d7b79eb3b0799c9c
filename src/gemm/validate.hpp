// What makes a call of the product family valid, whichever engine is to serve it.
#pragma once

#include <instride/gemm.hpp>

#include "core/arguments.hpp"

namespace instride::gemm {

/// Of every axis, and of tokens times choices.
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxGroups = std::int64_t{1} << 20;

/// The columns of c for each column of the activation.
inline int parts_of(const MlpDescription& description) {
  return description.activation == Activation::srelu ? 1 : 2;
}

inline auto arguments_of(const MatmulTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"a", t.a},
                                               {"b", t.b},
                                               {"offsets", t.offsets},
                                               {"bias", t.bias},
                                               {"probs", t.probs},
                                               {"out", t.out},
                                               {"dbias", t.dbias}}),
                      /*outputs=*/2};
}

/// What both directions of the MLP read, then `more`.
template <class... More>
auto inputs_and(const MlpTensors& t, More... more) {
  return std::to_array<Argument>({{"x", t.x},
                                  {"w1", t.w1},
                                  {"w2", t.w2},
                                  {"offsets", t.offsets},
                                  {"expert_ids", t.expert_ids},
                                  {"probs", t.probs},
                                  {"b1", t.b1},
                                  {"b2", t.b2},
                                  more...});
}

inline auto arguments_of(const MlpTensors& t) {
  return ArgumentList{inputs_and(t, Argument{"out", t.out}, Argument{"c", t.c}), /*outputs=*/2};
}

inline auto arguments_of(const MlpTensors& t, const MlpGradients& g) {
  return ArgumentList{
      inputs_and(t, Argument{"c", t.c}, Argument{"dout", g.dout}, Argument{"dx", g.dx},
                 Argument{"dprobs", g.dprobs}, Argument{"dw1", g.dw1}, Argument{"dw2", g.dw2},
                 Argument{"db1", g.db1}, Argument{"db2", g.db2}),
      /*outputs=*/6};
}

inline auto arguments_of(const GluTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"x", t.x},
                                               {"w1", t.w1},
                                               {"offsets", t.offsets},
                                               {"probs", t.probs},
                                               {"b1", t.b1},
                                               {"a", t.a},
                                               {"c", t.c}}),
                      /*outputs=*/2};
}

inline auto arguments_of(const GluBackwardTensors& t) {
  return ArgumentList{std::to_array<Argument>({{"dout", t.dout},
                                               {"w2", t.w2},
                                               {"offsets", t.offsets},
                                               {"c", t.c},
                                               {"probs", t.probs},
                                               {"b2", t.b2},
                                               {"dc", t.dc},
                                               {"a", t.a},
                                               {"dprobs", t.dprobs}}),
                      /*outputs=*/3};
}

/// The options that are an operation's own.
inline Status check_options(const MatmulDescription& /*description*/) { return {}; }
Status check_options(const MlpDescription& description);

/// Ranks, types, devices and shapes: all that lowering relies on.
Status check_views(const MatmulDescription& description, const MatmulTensors& tensors);
Status check_views(const MlpDescription& description, const MlpTensors& tensors);
Status check_views(const MlpDescription& description, const MlpTensors& tensors,
                   const MlpGradients& gradients);
Status check_views(const MlpDescription& description, const GluTensors& tensors);
Status check_views(const MlpDescription& description, const GluBackwardTensors& tensors);

}  // namespace instride::gemm
