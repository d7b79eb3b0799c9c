// The list of formats, and what follows from it: their count, their properties, and dispatch.
#pragma once

#include <utility>

#include "quant/formats/fp8_block.hpp"
#include "quant/formats/gguf_32.hpp"
#include "quant/formats/gguf_codebook.hpp"
#include "quant/formats/gguf_fp4.hpp"
#include "quant/formats/gguf_k.hpp"
#include "quant/formats/int4.hpp"
#include "quant/formats/mx.hpp"
#include "quant/formats/nvfp4.hpp"
#include "quant/formats/scaled_8bit.hpp"

namespace instride::quant {

/// In the order of `Format`. A macro, as kernels compile to other code from a chain of tests than
/// from the switch in `with_format`.
// clang-format off
#define INSTRIDE_FORMATS(X) \
  X(Mxfp8) X(Mxfp8E5M2) X(Mxfp4) X(Nvfp4) X(Fp8Block) \
  X(Q8_0) X(Q4_0) X(Q4K) X(Q5K) X(Q6K) X(Iq4Nl) \
  X(Q4_1) X(Q5_0) X(Q5_1) X(Q2K) X(Q3K) X(Iq4Xs) X(Tq2_0) X(Tq1_0) X(GgufMxfp4) X(GgufNvfp4) \
  X(Iq2Xxs) X(Iq2Xs) X(Iq2S) X(Iq3Xxs) X(Iq3S) X(Iq1S) X(Iq1M) \
  X(Int4) X(Int4Gptq) X(Int4Awq) X(ScaledInt8) X(ScaledFp8) X(Nvfp4ModelOpt)
// clang-format on

#define INSTRIDE_ROW(Traits) FormatInfo::of<Traits>(),
inline constexpr std::array kFormats{INSTRIDE_FORMATS(INSTRIDE_ROW)};
#undef INSTRIDE_ROW

constexpr bool is_valid(Format format) { return static_cast<unsigned>(format) < kFormats.size(); }

// Everything below is for a valid format.

constexpr const FormatInfo& info_of(Format format) { return kFormats[static_cast<int>(format)]; }

using EveryFormat = std::make_index_sequence<kFormats.size()>;

/// For kernels: it compiles to a comparison, where `info_of` would be a load.
template <auto Field, auto Value, std::size_t... I>
INSTRIDE_PORTABLE constexpr bool has(Format format, std::index_sequence<I...> /*all*/) {
  static_assert(((kFormats[I].format == Format{I}) && ...), "the list must be in the enum's order");
  return ((std::bool_constant<kFormats[I].*Field == Value>::value && format == Format{I}) || ...);
}

INSTRIDE_PORTABLE constexpr bool is_gguf(Format format) {
  return !has<&FormatInfo::is_gguf, false>(format, EveryFormat{});
}
INSTRIDE_PORTABLE constexpr bool has_tensor_scale(Format format) {
  return has<&FormatInfo::has_tensor_scale, true>(format, EveryFormat{});
}
INSTRIDE_PORTABLE constexpr bool has_float_scales(Format format) {
  return has<&FormatInfo::scale_bytes, 4>(format, EveryFormat{});
}
INSTRIDE_PORTABLE constexpr bool is_int4(Format format) {
  return has<&FormatInfo::is_int4, true>(format, EveryFormat{});
}

constexpr bool has_8_bits(Format format) {
  return info_of(format).block.bytes == info_of(format).block.elements;
}

/// The bytes of a line of `length` elements, which in GGUF are whole blocks.
constexpr std::int64_t line_bytes(Format format, std::int64_t length) {
  const BlockShape block = info_of(format).block;
  return ceil_div<std::int64_t>(length * block.bytes, block.elements);
}

/// Calls `function<Traits>()`, for a lowered format. Any one format can stand as the switch's
/// default.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Function>
INSTRIDE_PORTABLE auto with_format(Format format, const Function& function) {
#define INSTRIDE_CASE(Traits)                                                         \
  case Traits::kFormat:                                                               \
    if constexpr (!std::is_same_v<Traits, Iq4Nl> && std::is_void_v<Traits::ReadAs>) { \
      return function.template operator()<Traits>();                                  \
    }                                                                                 \
    break;
  switch (format) { INSTRIDE_FORMATS(INSTRIDE_CASE) }
#undef INSTRIDE_CASE
  return function.template operator()<Iq4Nl>();
}

/// The same on the host, for a format that can be made.
template <class Function>
auto with_encoder(Format format, const Function& function) {
  using Result = decltype(function.template operator()<Mxfp8>());
  return with_format(format, [&]<class Traits>() -> Result {
    if constexpr (Traits::kCanQuantize) return function.template operator()<Traits>();
    return Result();
  });
}

}  // namespace instride::quant
