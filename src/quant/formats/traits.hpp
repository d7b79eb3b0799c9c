// What a format's traits struct holds. All that is known of a format comes from that struct.
//
//     kFormat, kName                   Its value in the public enum, and its name.
//     kBlockElements, kBlockBytes      A block's elements along a line, and their bytes of data.
//
// The rest comes from a base: `BlockScaled` below, `Gguf` in gguf.hpp, or `Int4` in int4.hpp.
#pragma once

#include <instride/quant.hpp>

#include "quant/elements.hpp"

namespace instride::quant {

/// A format hides the ones that hold for it.
struct DefaultTraits {
  /// If not void, the format that it is lowered to. No kernel is then compiled for this one.
  using ReadAs = void;

  static constexpr bool kIsGguf = false, kNeedsCodebooks = false;
  static constexpr bool kIsInt4 = false, kPacksLines = false;
  static constexpr bool kSharesScales = false;    ///< An axis of its scales may be broadcast.
  static constexpr int kScaleBytes = 0;           ///< Of an element of `Quantized::scales`, if any.
  static constexpr bool kHasTensorScale = false;  ///< One float32 that divides every value.
  static constexpr bool kCanQuantize = false;     ///< Otherwise it can only be read.
  static constexpr bool kAllowsSquares = false;   ///< `BlockAxis::both`.
  static constexpr bool kAllowsPackedScales = false;
  static constexpr bool kAllowsGroups = false;  ///< `Quantized::offsets`.
  /// FP8 wgmma can multiply its data as they are, once they are K-major.
  static constexpr bool kSuitsFp8Wgmma = false;
};

/// A format whose scales lie apart from its data. A value is an element times its block's scale.
///
/// If it `kCanQuantize`, an instance of the struct is the encoder of one block. It has:
///
///     Traits(amax, tensor_scale)   `amax` is NaN or infinite if any element is.
///     scale                        What is stored. It is NaN under such an `amax`.
///     scaled(x)                    What is cast to `Element` for x.
///     is_extreme(dtype)            If not, `scaled<false>` will do, and no element passes `limit`.
///     is_blank()                   With 4 bits, which have no NaN: whether to store zeros.
///     limit(dtype)                 If it `kHasLimit`: the magnitude that x is first clamped to.
///     tensor_scale_for(amax)       If it `kHasTensorScale`: from the tensor's finite amax.
template <class ElementT, class ScaleT, int BlockElements>
struct BlockScaled : DefaultTraits {
  using Element = ElementT;
  using ScaleType = ScaleT;
  using Scale = typename ScaleType::Stored;

  static constexpr int kBlockElements = BlockElements;
  static constexpr int kBlockBytes = BlockElements * Element::kBits / 8;
  static constexpr int kScaleBytes = sizeof(Scale);
  static constexpr bool kAllowsPackedScales = kScaleBytes == 1;
  /// A group may start at any element, so each needs a byte of its own.
  static constexpr bool kAllowsGroups = Element::kBits == 8;
  static constexpr bool kHasLimit = false;
};

struct BlockShape {
  int elements, bytes;
};

/// A format's traits at run time.
struct FormatInfo {
  Format format;
  const char* name;
  BlockShape block;
  int scale_bytes;
  bool is_gguf, has_tensor_scale, can_quantize;
  bool allows_squares, allows_packed_scales, allows_groups, suits_fp8_wgmma;
  bool needs_codebooks, is_int4, packs_lines, shares_scales;
  Format read_as;

  template <class T>
  static constexpr FormatInfo of() {
    using Read = std::conditional_t<std::is_void_v<typename T::ReadAs>, T, typename T::ReadAs>;
    // clang-format off
    return {T::kFormat, T::kName, {T::kBlockElements, T::kBlockBytes}, T::kScaleBytes,
            T::kIsGguf, T::kHasTensorScale, T::kCanQuantize,
            T::kAllowsSquares, T::kAllowsPackedScales, T::kAllowsGroups, T::kSuitsFp8Wgmma,
            T::kNeedsCodebooks, T::kIsInt4, T::kPacksLines, T::kSharesScales,
            Read::kFormat};
    // clang-format on
  }
};

}  // namespace instride::quant
