// The list of formats, and what follows from it: their count, their properties, and dispatch.
#pragma once

#include <algorithm>

#include "quant/formats/fp8_block.hpp"
#include "quant/formats/gguf_32.hpp"
#include "quant/formats/gguf_k.hpp"
#include "quant/formats/mx.hpp"
#include "quant/formats/nvfp4.hpp"

namespace instride::quant {

struct BlockShape {
  int elements, bytes;
};

/// A format's traits at run time, for the host.
struct FormatInfo {
  Format format;
  const char* name;
  BlockShape block;
  int scale_bytes;
  bool can_quantize, allows_squares, allows_packed_scales, allows_groups, suits_fp8_wgmma;
};

template <class... Traits>
struct FormatList {
  static constexpr std::array<FormatInfo, sizeof...(Traits)> kTable{
      FormatInfo{Traits::kFormat,
                 Traits::kName,
                 {Traits::kBlockElements, Traits::kBlockBytes},
                 Traits::kScaleBytes,
                 Traits::kCanQuantize,
                 Traits::kAllowsSquares,
                 Traits::kAllowsPackedScales,
                 Traits::kAllowsGroups,
                 Traits::kSuitsFp8Wgmma}...};

  // Kernels ask for these too. They compile to a comparison, where the table would be a load.
  static INSTRIDE_PORTABLE constexpr bool is_gguf(Format format) {
    return ((Traits::kIsGguf || format != Traits::kFormat) && ...);
  }
  static INSTRIDE_PORTABLE constexpr bool has_tensor_scale(Format format) {
    return ((Traits::kHasTensorScale && format == Traits::kFormat) || ...);
  }
  static INSTRIDE_PORTABLE constexpr bool has_float_scales(Format format) {
    return ((Traits::kScaleBytes == 4 && format == Traits::kFormat) || ...);
  }
};

/// In the order of `Format`.
using Formats =
    FormatList<Mxfp8, Mxfp8E5M2, Mxfp4, Nvfp4, Fp8Block, Q8_0, Q4_0, Q4K, Q5K, Q6K, Iq4Nl>;

constexpr bool is_valid(Format format) {
  return static_cast<unsigned>(format) < Formats::kTable.size();
}

// Everything below is for a valid format.

constexpr const FormatInfo& info_of(Format format) {
  return Formats::kTable[static_cast<int>(format)];
}

static_assert(std::ranges::all_of(Formats::kTable,
                                  [](const FormatInfo& info) {
                                    return &info_of(info.format) == &info;
                                  }),
              "the list must follow the order of Format");

INSTRIDE_PORTABLE constexpr bool is_gguf(Format format) { return Formats::is_gguf(format); }
INSTRIDE_PORTABLE constexpr bool has_tensor_scale(Format format) {
  return Formats::has_tensor_scale(format);
}
INSTRIDE_PORTABLE constexpr bool has_float_scales(Format format) {
  return Formats::has_float_scales(format);
}

constexpr bool has_8_bits(Format format) {
  return info_of(format).block.bytes == info_of(format).block.elements;
}

/// The bytes of a line of `length` elements, which in GGUF are whole blocks.
constexpr std::int64_t line_bytes(Format format, std::int64_t length) {
  const BlockShape block = info_of(format).block;
  return ceil_div<std::int64_t>(length * block.bytes, block.elements);
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Function, class First, class... Rest>
INSTRIDE_PORTABLE auto dispatch(Format format, const Function& function,
                                FormatList<First, Rest...> /*among*/) {
  if constexpr (sizeof...(Rest) > 0) {
    if (format != First::kFormat) return dispatch(format, function, FormatList<Rest...>{});
  }
  return function.template operator()<First>();
}

/// Calls `function<Traits>()`. The compiler makes one switch of it.
template <class Function>
INSTRIDE_PORTABLE auto with_format(Format format, const Function& function) {
  return dispatch(format, function, Formats{});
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
