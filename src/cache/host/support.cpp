#include "cache/host/support.hpp"

#include "build_config.hpp"

namespace instride::cache {
namespace {

constexpr std::array<Support, 3> kTable{{
    {.engine = Engine::sm90,
     .append = INSTRIDE_WITH_SM90 ? gpu::append : nullptr,
     .merge = INSTRIDE_WITH_SM90 ? gpu::merge : nullptr,
     .merge_backward = INSTRIDE_WITH_SM90 ? gpu::merge_backward : nullptr},
    {.engine = Engine::sm80,
     .append = INSTRIDE_WITH_CUDA ? gpu::append : nullptr,
     .merge = INSTRIDE_WITH_CUDA ? gpu::merge : nullptr,
     .merge_backward = INSTRIDE_WITH_CUDA ? gpu::merge_backward : nullptr},
    {.engine = Engine::cpu,
     .append = cpu::append,
     .merge = cpu::merge,
     .merge_backward = cpu::merge_backward},
}};

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& /*support*/) {
  return "appending and merging: bfloat16, float16, float32; any layout";
}

}  // namespace instride::cache
