// What each engine serves. Planning, explaining, running and `build_info` all read this one table.
#pragma once

#include "core/engine_choice.hpp"
#include "quant/launchers.hpp"

namespace instride::quant {

struct Support {
  Engine engine;
  // These are null when the engine is not built.
  Status (*quantize)(const Problem&, const Launch&);
  Status (*dequantize)(const Problem&, const Launch&);
};

/// Fastest first.
std::span<const Support> support_table();

/// One line for people to read.
std::string summary(const Support& support);

}  // namespace instride::quant
