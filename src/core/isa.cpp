#include "core/isa.hpp"

#include <cstdlib>
#include <string_view>

namespace instride {
namespace {

Isa detect_isa() {
#ifdef __x86_64__
  const char* setting = std::getenv("INSTRIDE_CPU_ISA");
  const std::string_view ceiling = setting != nullptr ? setting : "";
  __builtin_cpu_init();
  // Every CPU with these two has F16C as well, which Clang 14 cannot ask about.
  if (ceiling != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide && ceiling != "avx2" ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

}  // namespace

Isa widest_isa() {
  static const Isa widest = detect_isa();
  return widest;
}

}  // namespace instride
