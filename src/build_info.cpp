// Gathers what every family's support table says about this build.
#include "attention/support.hpp"
#include "build_config.hpp"

namespace instride {

BuildInfo build_info() {
  const CudaTargets targets = built_targets();
  BuildInfo info{INSTRIDE_VERSION, text(targets), {}};
  for (const attention::Support& support : attention::support_table()) {
    if (is_built(support.engine, targets)) {
      info.engines.push_back({support.engine, attention::summary(support)});
    }
  }
  return info;
}

}  // namespace instride
