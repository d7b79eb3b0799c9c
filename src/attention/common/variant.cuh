// From a row of the kernel table to its template instance.
#pragma once

#include "attention/common/engines.hpp"
#include "core/compiled.hpp"
#include "device/numeric.cuh"

namespace instride::attention {

/// A row as a type, from which each kernel derives its `Config`.
template <class T, int HeadSize, int ValueSize, unsigned Traits, int M, int N, int DqM, int DqN>
struct Variant {
  using Element = T;
  static constexpr int kHeadSize = HeadSize, kValueSize = ValueSize;
  static constexpr int kBlockM = M, kBlockN = N, kDqBlockM = DqM, kDqBlockN = DqN;
  static constexpr unsigned kTraits = Traits;
  static constexpr bool kGeneral = Traits & table::kGeneral, kKvCache = Traits & table::kKvCache;
};

/// Calls `function<Variant>()` for `kernel`, which is a row of `Table`.
template <DType Type, const auto& Table, std::size_t Index = 0, class Function>
Status with_variant(const NamedKernel& kernel, const Function& function) {
  if constexpr (Index == std::size(Table)) {
    return left_out();
  } else {
    constexpr NamedKernel kOwn = Table[Index];
    if constexpr (is_compiled_head_size(kOwn.has(table::kMla) ? kMlaHeadSize : kOwn.head_size)) {
      if (kernel.head_size == kOwn.head_size && kernel.value_size == kOwn.value_size &&
          kernel.traits == kOwn.traits) {
        using Own = Variant<device::ElementOf<Type>, kOwn.head_size, kOwn.value_size, kOwn.traits,
                            kOwn.tile.m, kOwn.tile.n, kOwn.dq_tile.m, kOwn.dq_tile.n>;
        return function.template operator()<Own>();
      }
    }
    return with_variant<Type, Table, Index + 1>(kernel, function);
  }
}

}  // namespace instride::attention
