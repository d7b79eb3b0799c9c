// Which of a `cpu` engine's compiled copies runs. See simd.hpp for how they are compiled.
#pragma once

#include <cstdint>

namespace instride {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

/// The widest that this CPU runs. `INSTRIDE_CPU_ISA=baseline` or `avx2` sets a ceiling. Fixed at
/// the first call.
Isa widest_isa();

}  // namespace instride

/// `name` from the namespace of `widest_isa()`.
#ifdef __x86_64__
#define INSTRIDE_WIDEST(name)                 \
  (widest_isa() == Isa::avx512 ? avx512::name \
   : widest_isa() == Isa::avx2 ? avx2::name   \
                               : baseline::name)
#else
#define INSTRIDE_WIDEST(name) baseline::name
#endif
