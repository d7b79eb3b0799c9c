// What makes a call of the GEMM family valid, whichever engine is to serve it.
#pragma once

#include <instride/gemm.hpp>

#include "core/arguments.hpp"

namespace instride::gemm {

/// Of every axis, and of tokens times choices.
inline constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxGroups = std::int64_t{1} << 20;

/// The columns of c for each column of the activation.
inline int columns_per_output(const MlpDescription& description) {
  return description.activation == Activation::srelu ? 1 : 2;
}

/// Every tensor that a call reads, and then those that it writes.
ArgumentList<13> arguments_of(const MatmulTensors& t);
ArgumentList<19> arguments_of(const MlpTensors& t);
ArgumentList<25> arguments_of(const MlpTensors& t, const MlpGradients& g);
ArgumentList<17> arguments_of(const GluTensors& t);
ArgumentList<23> arguments_of(const GluBackwardTensors& t);

enum class Direction : bool { forward, backward };

/// The options that are an operation's own.
Status check_options(const MatmulDescription& description, Direction direction);
Status check_options(const MlpDescription& description, Direction direction);

/// Ranks, types, devices and shapes: all that lowering relies on.
Status check_views(const MatmulDescription& description, const MatmulTensors& tensors);
Status check_views(const MlpDescription& description, const MlpTensors& tensors);
Status check_views(const MlpDescription& description, const MlpTensors& tensors,
                   const MlpGradients& gradients);
Status check_views(const MlpDescription& description, const GluTensors& tensors);
Status check_views(const MlpDescription& description, const GluBackwardTensors& tensors);

}  // namespace instride::gemm
