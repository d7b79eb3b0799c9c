// Gathers what every family's support table says about this build.
#include "attention/host/support.hpp"
#include "build_config.hpp"
#include "gemm/host/support.hpp"
#include "quant/host/support.hpp"
#include "sparse/host/support.hpp"

namespace instride {
namespace {

/// Every table has a row for each engine, in the order of `Engine`.
template <class Support>
std::string summary_in(std::span<const Support> table, Engine engine) {
  return summary(table[static_cast<std::size_t>(engine)]);
}

}  // namespace

BuildInfo build_info() {
  const CudaTargets targets = built_targets();
  BuildInfo info{INSTRIDE_VERSION, text(targets), {}};
  for (const Engine engine : {Engine::sm90, Engine::sm80, Engine::cpu}) {
    if (!is_built(engine, targets)) continue;
    info.engines.push_back({engine, text(summary_in(attention::support_table(), engine), ". ",
                                         summary_in(gemm::support_table(), engine), ". ",
                                         summary_in(quant::quantize_table(), engine), ". ",
                                         summary_in(sparse::support_table(), engine))});
  }
  return info;
}

}  // namespace instride
