// Sixteen bytes of a row in registers: what one thread loads or stores at once.
#pragma once

#include "device/numeric.cuh"

namespace instride::device {

/// Predicated by hand: a branch would keep the work for the next store from overlapping this one.
INSTRIDE_DEVICE void store_chunk_if(bool condition, uint4* target,
                                    const std::uint32_t (&words)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int{condition}),
      "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

INSTRIDE_DEVICE void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

/// `Element` is a 16-bit type or float.
template <class Element>
struct alignas(16) Chunk {
  static constexpr bool kWide = sizeof(Element) == 4;
  static constexpr int kCount = 16 / sizeof(Element);
  using Values = float[kCount];

  std::uint32_t words[4];

  /// These two need a 16-byte boundary.
  static INSTRIDE_DEVICE Chunk load(const void* source) {
    const uint4 bits = *static_cast<const uint4*>(source);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  INSTRIDE_DEVICE void store_global_if(bool condition, void* target) const {
    store_chunk_if(condition, static_cast<uint4*>(target), words);
  }

  /// Stores the first `count` elements, `stride` apart. `aligned` says that they are contiguous and
  /// start on a 16-byte boundary.
  INSTRIDE_DEVICE void store_global(Element* target, std::int64_t stride, bool aligned,
                                    int count = kCount) const {
    if (aligned && count >= kCount) {
      store_global_if(true, target);
    } else {
      scatter(count, [&](int i) { return target + i * stride; });
    }
  }

  /// Element i from `address(i)` for i below `count`, and zeros after them.
  template <class Address>
  static INSTRIDE_DEVICE Chunk gather(int count, Address address) {
    Chunk chunk{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const std::uint32_t bits = i < count ? *reinterpret_cast<const Bits*>(address(i)) : 0;
      chunk.words[i / kPerWord] |= bits << (i % kPerWord * 16);
    }
    return chunk;
  }

  template <class Address>
  INSTRIDE_DEVICE void scatter(int count, Address address) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto bits = static_cast<Bits>(words[i / kPerWord] >> (i % kPerWord * 16));
      if (i < count) *reinterpret_cast<Bits*>(address(i)) = bits;
    }
  }

  static INSTRIDE_DEVICE Chunk round(const Values& values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kWide) {
        chunk.words[i] = __float_as_uint(values[i]);
      } else {
        chunk.words[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
      }
    }
    return chunk;
  }

  INSTRIDE_DEVICE float operator[](int index) const {
    if constexpr (kWide) {
      return __uint_as_float(words[index]);
    } else {
      const float2 two = unpack<Element>(words[index / 2]);
      return index % 2 == 0 ? two.x : two.y;
    }
  }

 private:
  using Bits = std::conditional_t<kWide, std::uint32_t, std::uint16_t>;
  static constexpr int kPerWord = kCount / 4;
};

/// Adds to global memory without waiting for what is there. Subnormal numbers count as zero.
INSTRIDE_DEVICE void add_to(float* target, const Chunk<float>& chunk) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(chunk[0]),
               "f"(chunk[1]), "f"(chunk[2]), "f"(chunk[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, chunk[i]);
#endif
}

}  // namespace instride::device
