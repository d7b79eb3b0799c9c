// The 16-bit floating-point types on the host. Conversions round to nearest even.
#pragma once

#include <bit>
#include <cstdint>

namespace instride {

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;

  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
    bits = static_cast<std::uint16_t>((is_nan ? wide | 0x400000U : rounded) >> 16);
  }

  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;

  explicit Float16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    std::uint32_t narrow = 0;
    if (magnitude > 0x7f800000U) {
      narrow = 0x7e00U;
    } else if (magnitude >= std::bit_cast<std::uint32_t>(65520.0F)) {
      narrow = 0x7c00U;
    } else if (magnitude >= std::bit_cast<std::uint32_t>(0x1p-14F)) {
      narrow = (magnitude - kExponentGap + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    } else {
      // Floats just above 0.5 are as far apart as float16's subnormals, so the addition rounds.
      narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU;
    }
    bits = static_cast<std::uint16_t>(narrow | ((wide >> 16) & 0x8000U));
  }

  /// Selects with masks, not branches, so that loops over it vectorise.
  explicit operator float() const {
    const std::int32_t magnitude = bits & 0x7fff;
    const std::uint32_t is_special = magnitude >= 0x7c00 ? ~0U : 0U;
    const std::uint32_t is_subnormal = magnitude < 0x400 ? ~0U : 0U;
    const std::uint32_t normal =
        ((static_cast<std::uint32_t>(magnitude) << 13) + kExponentGap) | (is_special & 0x7f800000U);
    const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                                ((bits & 0x8000U) << 16));
  }

 private:
  /// The difference between the two types' exponent biases, at float32's exponent field.
  static constexpr std::uint32_t kExponentGap = (127U - 15U) << 23;
};

}  // namespace instride
