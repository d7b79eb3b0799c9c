// Applies an encoder's `limit` to elements as they lie in registers.
#pragma once

#include <instride/core.hpp>

#include "device/numeric.cuh"
#include "quant/elements.hpp"

namespace instride::quant {

/// `word` has two 16-bit elements or one float. A NaN becomes a number, so the block's scale must
/// come from the elements as they were.
template <class Encoder, class Element>
INSTRIDE_DEVICE std::uint32_t clamped(std::uint32_t word) {
  if constexpr (!Encoder::kHasLimit) {
    return word;
  } else if constexpr (std::is_same_v<Element, float>) {
    const float limit = Encoder::limit(DType::float32);
    return bits_of(min_number(max_number(float_of(word), -limit), limit));
  } else {
    using Pair = device::PairOf<Element>;
    const float limit =
        Encoder::limit(device::kIsBFloat16<Element> ? DType::bfloat16 : DType::float16);
    const std::uint32_t high = device::pack<Element>(limit, limit), low = high | 0x80008000U;
    const auto pair_of = [](const std::uint32_t& bits) {
      return reinterpret_cast<const Pair&>(bits);
    };
    const Pair pair = __hmin2(__hmax2(pair_of(word), pair_of(low)), pair_of(high));
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

}  // namespace instride::quant
