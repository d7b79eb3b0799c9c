// Dequantises a GGUF block in shared memory, for a thread that has adjacent elements of it.
#pragma once

#include "device/tile.cuh"
#include "gemm/decode/tiles.hpp"
#include "quant/gpu/quant_map.cuh"

namespace instride::gemm::decode {

/// As quant/formats/gguf.hpp asks, for four adjacent elements. The compiler merges the loads that
/// the calls have in common. It may read a word past the block.
template <class Traits>
struct SharedBlock {
  static constexpr int kAlignment = alignment_of(Traits::kBlockBytes);

  const unsigned char* first;

  /// No load then moves ahead of the wait for the stage.
  static INSTRIDE_DEVICE SharedBlock at(const unsigned char* block) {
    if (kAlignment < 16) return {block};
    return {static_cast<const unsigned char*>(
        __cvta_shared_to_generic(device::unhoisted(device::shared_address(block))))};
  }

  INSTRIDE_DEVICE std::uint32_t table(std::uint32_t word) const { return quant::as_table(word); }
  INSTRIDE_DEVICE std::uint32_t operator[](unsigned index) const { return first[index]; }

  INSTRIDE_DEVICE std::uint32_t two(unsigned index) const {
    return *reinterpret_cast<const std::uint16_t*>(first + index);
  }

  INSTRIDE_DEVICE float float16(unsigned index) const {
    return *reinterpret_cast<const device::Float16*>(first + index);
  }

  INSTRIDE_DEVICE unsigned later(int n) const { return n; }

  INSTRIDE_DEVICE std::uint32_t bytes(unsigned index) const {
    if (kAlignment == 16 && index % 4 == 0) {
      // The compiler knows which it is. With a mask it would not see that neighbours share a load.
      const unsigned word = index % 16 / 4;
      return word == 0   ? chunk(index).x
             : word == 1 ? chunk(index - 4).y
             : word == 2 ? chunk(index - 8).z
                         : chunk(index - 12).w;
    }
    if (kAlignment >= 4 && index % 4 == 0) {
      return *reinterpret_cast<const std::uint32_t*>(first + index);
    }
    const unsigned address = device::shared_address(first) + (index & ~28U);
    const auto* words =
        static_cast<const std::uint32_t*>(__cvta_shared_to_generic(address & ~3U)) + index % 32 / 4;
    return __funnelshift_r(words[0], words[1], 8 * address);
  }

  /// Left to the compiler, this becomes four loads, each with a four-way bank conflict.
  INSTRIDE_DEVICE uint4 chunk(unsigned index) const {
    uint4 four;
    asm("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
        : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
        : "r"(device::shared_address(first) + index));
    return four;
  }
};

/// The eight elements from `first` on, in the block's 64 of number `quarter`.
template <class T, class Traits, class Block>
INSTRIDE_DEVICE void dequantize_eight(Block block, unsigned quarter, unsigned first,
                                      std::uint32_t (&pairs)[4]) {
  const auto map = quant::GgufMap<Traits>::of(Traits::scale_min(block, {quarter, first & ~15U}));
  const std::uint32_t base = quant::as_table(map.kBaseBits);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const std::uint32_t quants = Traits::quants(block, {quarter, first + 4 * j});
    const auto value = [&](int n) { return map(quants, n, base); };
    pairs[2 * j] = device::pack<T>(value(0), value(1));
    pairs[2 * j + 1] = device::pack<T>(value(2), value(3));
  }
}

}  // namespace instride::gemm::decode
