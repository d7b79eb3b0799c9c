// The list of epilogues, and all that the code around them knows of each.
#pragma once

#include <iterator>

#include "core/portable.hpp"

namespace instride::gemm {

/// What becomes of r = a * b, which is not rounded first, but that `glu_backward` may round it to
/// bfloat16. An absent bias is 0, and absent probs are 1.
enum class Epilogue : std::uint8_t {
  /// out = alpha * r + beta * out + bias.
  store,
  /// c = r + bias, rounded to the program's type and stored if present;  out = glu(c).
  glu,
  /// With c an input: out = dc, the derivative under probs * r;  `activations`, if present, = probs
  /// * glu(c);  and the first term of `Program::dprobs`, if present: the sum of r * glu(c).
  glu_backward,
};

/// With none of these an epilogue takes r + bias in 16 bits, and writes an `out` of r's shape.
struct EpilogueTraits {
  Epilogue kind;
  /// It is linear in r. So probs and prob scales go on the accumulators, and it must also take
  /// results in float32, for a beta or an `out` of that type.
  bool is_linear = false;
  bool activates = false;      ///< It follows `Program::glu`, and walks the activation's columns.
  bool pairs_columns = false;  ///< The columns of r are gates and ups, so a block needs both.
  /// c is an input and `out` has its shape. The other outputs are `activations` and dprobs.
  bool reads_c = false;
  bool wide_in_float16 = false;  ///< In a float16 program it takes r in float32.
};

/// In the order in which kernels test for them.
inline constexpr EpilogueTraits kEpilogues[] = {
    {.kind = Epilogue::glu_backward, .activates = true, .reads_c = true, .wide_in_float16 = true},
    {.kind = Epilogue::store, .is_linear = true},
    {.kind = Epilogue::glu, .activates = true, .pairs_columns = true},
};

/// A set of epilogues has a bit for each.
inline constexpr unsigned kAllEpilogues = (1U << std::size(kEpilogues)) - 1;

constexpr unsigned epilogues_where(bool EpilogueTraits::*trait, bool value = true) {
  unsigned set = 0;
  for (const EpilogueTraits& row : kEpilogues) {
    if (row.*trait == value) set |= 1U << static_cast<int>(row.kind);
  }
  return set;
}

/// Of an `EpilogueOperands`.
template <bool EpilogueTraits::*Trait, class Operands>
INSTRIDE_PORTABLE bool has(const Operands& operands) {
  const Epilogue kind = operands.epilogue_kind;
  // One comparison is the cheapest test, where it will do.
  constexpr unsigned kWith = epilogues_where(Trait), kWithout = epilogues_where(Trait, false);
  constexpr bool kIsRare = std::has_single_bit(kWith);
  if constexpr (kIsRare || std::has_single_bit(kWithout)) {
    constexpr auto kOnly = static_cast<Epilogue>(std::countr_zero(kIsRare ? kWith : kWithout));
    return (kind == kOnly) == kIsRare;
  } else {
    return (kWith >> static_cast<int>(kind) & 1) != 0;
  }
}

/// Each engine has an overload of its epilogue for each.
template <Epilogue Kind>
struct EpilogueTag {};

/// Calls `use(tag)` for `kind`, which is in `Set`.
template <unsigned Set = kAllEpilogues, int Row = 0, class Use>
INSTRIDE_PORTABLE void with_epilogue(Epilogue kind, const Use& use) {
  constexpr Epilogue kKind = kEpilogues[Row].kind;
  constexpr unsigned kOthers = Set & ~(1U << static_cast<int>(kKind));
  if constexpr (kOthers == 0) {
    use(EpilogueTag<kKind>{});
  } else if constexpr (kOthers == Set) {
    with_epilogue<Set, Row + 1>(kind, use);
  } else {
    kind == kKind ? use(EpilogueTag<kKind>{}) : with_epilogue<kOthers, Row + 1>(kind, use);
  }
}

}  // namespace instride::gemm
