// The dropout mask: a function of the seed and the position alone, so that every engine, tiling and
// direction agrees.
#pragma once

#include "core/portable.hpp"

namespace instride::attention {

/// The decisions for one query head of one sequence.
struct DropoutStream {
  std::uint32_t query_salt, key_salt;  ///< Odd.
  std::uint32_t threshold;

  /// Each position gives an odd factor, by steps of an irrational share of 2^32. Their product is
  /// folded, and mixed by one more. A hash for each entry suits a tile of any alignment and its
  /// transpose alike, and this one takes four instructions.
  INSTRIDE_PORTABLE bool keeps(int query, int key) const {
    const std::uint32_t left = query_salt + static_cast<std::uint32_t>(query) * 0x9E3779BAU;
    const std::uint32_t right = key_salt + static_cast<std::uint32_t>(key) * 0x6A09E666U;
    return (high_product(left, right) ^ left * right) * 0xD256D193U >= threshold;
  }

 private:
  /// From a 64-bit product, nvcc makes an addition for the multiplier's high word too.
  static INSTRIDE_PORTABLE std::uint32_t high_product(std::uint32_t a, std::uint32_t b) {
#ifdef __CUDA_ARCH__
    return __umulhi(a, b);
#else
    return static_cast<std::uint32_t>(std::uint64_t{a} * b >> 32);
#endif
  }
};

struct Dropout {
  std::uint32_t threshold = 0;  ///< The probability of dropping, times 2^32. 0 is off.
  float gain = 1;               ///< Multiplies the kept entries of P.
  std::uint64_t seed = 0;
  const std::int64_t* seed_offset = nullptr;  ///< On the device. May be null.

  static Dropout of(float probability, std::uint64_t seed, const std::int64_t* seed_offset) {
    return {static_cast<std::uint32_t>(probability * 0x1p32), 1 / (1 - probability), seed,
            seed_offset};
  }

  INSTRIDE_PORTABLE bool on() const { return threshold != 0; }

  /// Positions count from the sequence's start.
  INSTRIDE_PORTABLE DropoutStream stream(int batch, int head) const {
    const std::uint64_t whole = seed + (seed_offset != nullptr ? *seed_offset : 0);
    const std::uint64_t place =
        static_cast<std::uint64_t>(batch) << 32 | static_cast<unsigned>(head);
    const std::uint64_t salt = scramble(whole * 0x9E3779B97F4A7C15U + place) | 0x100000001U;
    return {static_cast<std::uint32_t>(salt), static_cast<std::uint32_t>(salt >> 32), threshold};
  }

 private:
  /// One step of SplitMix64.
  static INSTRIDE_PORTABLE std::uint64_t scramble(std::uint64_t x) {
    x += 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
  }
};

}  // namespace instride::attention
