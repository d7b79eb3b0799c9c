// A consumer thread's weights: in each step a run of each of two columns, which it dequantises into
// wgmma's fragments a part at a time.
#pragma once

#include "gemm/decode/gguf_block.cuh"
#include "gemm/decode/sm90/stream_k/scales.cuh"

namespace instride::gemm::stream_k {

/// What one group of wgmma takes of a run.
template <class Traits>
inline constexpr int kPart = min(kRun<Traits>, 32);
template <class T, class Traits>
using Part = Fragment<T, 4 * kPart<Traits>>;

struct Step {
  const unsigned char* stage;  ///< Its weights.
  int slice, next_slice;       ///< The thread's.
};

/// Sets pairs `first` to `first + Count` of one of the thread's columns.
template <int Count, class Fragment>
INSTRIDE_DEVICE void put(Fragment& fragment, int column, int first,
                         const std::uint32_t (&pairs)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) fragment.slices[(first + i) / 2][i % 2 * 2 + column] = pairs[i];
}

/// Reads the thread's runs as K-major storage has them, whichever way the stage lies.
template <int ElementBits, bool IsInt4, bool KMajor = false>
class RunReader {
 public:
  INSTRIDE_DEVICE RunReader(const Params& p, const Share& share)
      : boxes_(p.boxes), offset_(share.offset) {}

  /// Sixteen bytes of each run.
  INSTRIDE_DEVICE void load(const unsigned char* stage, int half,
                            std::uint32_t (&words)[2][4]) const {
    if (KMajor || boxes_.line_bits == 0) [[likely]] {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 four =
            *reinterpret_cast<const uint4*>(stage + (offset_ ^ 16 * half) + i * 8 * 128);
        words[i][0] = four.x, words[i][1] = four.y, words[i][2] = four.z, words[i][3] = four.w;
      }
    } else if constexpr (ElementBits == 16) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_matrices<true>(
            words[i], shared_address(stage) + (offset_ ^ 16 * i) + half * 8 * boxes_.row_bytes);
      }
    } else if constexpr (!IsInt4) {
      load_bytes(shared_address(stage) + offset_ + half * 16 * boxes_.row_bytes, words);
    } else if (boxes_.line_bits == 4) {
      load_nibbles(shared_address(stage) + offset_ + half * 32 * boxes_.row_bytes, words);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int offset = Boxes{}.swizzled(unhoisted(offset_) + (4 * half + j) * 128);
        const uint2 two = *reinterpret_cast<const uint2*>(stage + offset);
        words[0][j] = two.x, words[1][j] = two.y;
      }
    }
  }

 private:
  /// A register has both columns of one row, and then of the next.
  INSTRIDE_DEVICE void load_bytes(std::uint32_t address, std::uint32_t (&words)[2][4]) const {
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      std::uint32_t in[4];
      load_matrices<true>(in, address + j * 4 * boxes_.row_bytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i % 2][j + i / 2] =
            __byte_perm(in[i / 2 * 2], in[i / 2 * 2 + 1], i % 2 == 0 ? 0x6420 : 0x7531);
      }
    }
  }

  /// AWQ's. A register has four columns of two rows, of which two are the next or the last warp's.
  INSTRIDE_DEVICE void load_nibbles(std::uint32_t address, std::uint32_t (&words)[2][4]) const {
    const std::uint32_t own = threadIdx.x / 32 % 2 == 0 ? 0x6240 : 0x7351;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      std::uint32_t in[4];
      load_matrices<true>(in, address + j * 8 * boxes_.row_bytes);
      const std::uint32_t low = __byte_perm(in[0], in[1], own),
                          high = __byte_perm(in[2], in[3], own);
      const std::uint32_t even = __byte_perm(low, high, 0x5410),
                          odd = __byte_perm(low, high, 0x7632);
      words[0][j] = (even & 0x0f0f0f0f) | (odd << 4 & 0xf0f0f0f0);
      words[1][j] = (even >> 4 & 0x0f0f0f0f) | (odd & 0xf0f0f0f0);
    }
  }

  const Boxes& boxes_;
  const int offset_;
};

template <class T>
class PlainWeights {
 public:
  static constexpr float kFactor = 1;

  INSTRIDE_DEVICE PlainWeights(const Params& p, const Share& share) : reader_(p, share) {}

  INSTRIDE_DEVICE void dequantize(const Step& step, int /*part*/,
                                  Part<T, decode::SixteenBit>& fragment) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      std::uint32_t words[2][4];
      reader_.load(step.stage, half, words);
#pragma unroll
      for (int i = 0; i < 2; ++i) put(fragment, i, 4 * half, words[i]);
    }
  }

 private:
  RunReader<16, false> reader_;
};

/// Of a format whose elements have 8 bits, and whose scales lie apart from its data.
template <class T, class Traits>
class EightBitWeights {
  static_assert(Traits::kBlockElements == (Traits::kScaleBytes == 1 ? 32 : 128));

 public:
  static constexpr float kFactor = 1;

  INSTRIDE_DEVICE EightBitWeights(const Params& p, const Share& share)
      : reader_(p, share), scales_(p, share) {}

  INSTRIDE_DEVICE void dequantize(const Step& step, int /*part*/, Part<T, Traits>& fragment) {
    using Pairs = quant::PairScale<T, Traits>;
    scales_.advance(step.next_slice, 0);
    const Pairs scales[2] = {{scales_.scale(0), scales_.scale(0)},
                             {scales_.scale(1), scales_.scale(1)}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      std::uint32_t words[2][4];
      reader_.load(step.stage, half, words);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        std::uint32_t pairs[2];
        Pairs::unscaled(words[at % 2][at / 2], pairs);
        put(fragment, at % 2, 8 * half + at / 2 * 2,
            {scales[at % 2](pairs[0]), scales[at % 2](pairs[1])});
      }
    }
  }

 private:
  RunReader<8, false> reader_;
  std::conditional_t<Traits::kScaleBytes == 1, ByteScales<Traits>, FloatScales<Traits, false>>
      scales_;
};

/// The same for E2M1. One multiplication both scales a pair and brings it up from `tiny_e2m1`.
template <class T, class Traits>
class E2M1Weights {
  static constexpr bool kIsMx = std::is_same_v<typename Traits::ScaleType, quant::E8M0>;
  static_assert(Traits::kBlockElements == (kIsMx ? 32 : 16));
  using Tiny = quant::TinyE2M1<T>;

 public:
  /// T cannot hold that product for the largest E4M3 scales, so the accumulators make up for this.
  static constexpr float kFactor = kIsMx ? 1 : Tiny::kE4M3Shortfall;

  INSTRIDE_DEVICE E2M1Weights(const Params& p, const Share& share)
      : reader_(p, share), scales_(p, share) {}

  INSTRIDE_DEVICE void dequantize(const Step& step, int part, Part<T, Traits>& fragment) {
    std::uint32_t words[2][4];
    reader_.load(step.stage, part, words);
    if (part == 0) {
      scales_.advance(step.next_slice, 0);
      is_extreme_ = kIsMx && warp_any(!Tiny::holds_e8m0(scales_.bits(0), scales_.bits(1)));
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      std::uint32_t factors[2];
      if constexpr (kIsMx) {
        factors[0] = factors[1] = Tiny::with_e8m0(is_extreme_ ? 0x7f7f : scales_.bits(i), part);
      } else {
        Tiny::with_e4m3(scales_.bits(i) >> 16 * part, factors);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        std::uint32_t pairs[4];
        Tiny::interleaved(words[i][j], factors[j / 2], pairs);
        put(fragment, i, 4 * j, pairs);
      }
    }
    if (kIsMx && is_extreme_) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const std::uint8_t bits = scales_.bits(i) >> 8 * part;
        const quant::PairScale<T, Traits> scaled(bits, bits);
#pragma unroll
        for (int j = 0; j < 16; ++j) {
          std::uint32_t& pair = fragment.slices[j / 2][j % 2 * 2 + i];
          pair = scaled(pair);
        }
      }
    }
  }

 private:
  RunReader<4, false> reader_;
  ByteScales<Traits> scales_;
  bool is_extreme_;
};

/// Stands in for a format that `is_usual_int4`.
template <bool KMajor>
struct UsualInt4 : quant::Int4 {};

template <class T, class Traits>
class Int4Weights {
  static constexpr bool kIsUsual = !std::is_same_v<Traits, quant::Int4>;

 public:
  static constexpr float kFactor = 1;

  INSTRIDE_DEVICE Int4Weights(const Params& p, const Share& share)
      : reader_(p, share), scales_(p, share) {}

  INSTRIDE_DEVICE void dequantize(const Step& step, int part, Part<T, Traits>& fragment) {
    std::uint32_t words[2][4];
    reader_.load(step.stage, part, words);
    scales_.advance(step.next_slice, part);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto map = [&] {
        if constexpr (kIsUsual) {
          return quant::PairMap<T>(scales_.bits(i), scales_.zero(i));
        } else {
          return quant::QuantMap<>::with_zero(scales_.scale(i), scales_.zero(i));
        }
      }();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        std::uint32_t pairs[4];
        quant::interleaved_int4<T>(words[i][j], map, pairs);
        put(fragment, i, 4 * j, pairs);
      }
    }
  }

 private:
  RunReader<4, true, std::is_same_v<Traits, UsualInt4<true>>> reader_;
  FloatScales<Traits, kIsUsual> scales_;
};

/// Lies after the stages.
INSTRIDE_DEVICE std::uint32_t* shared_codebook(const Params& p) {
  return reinterpret_cast<std::uint32_t*>(stage_at(p, p.stages));
}

/// Of a format whose blocks hold their own scales.
template <class T, class Traits>
class BlockWeights {
 public:
  static constexpr float kFactor = 1;

  INSTRIDE_DEVICE BlockWeights(const Params& p, const Share& /*share*/)
      : codebook_(shared_codebook(p)) {
    const unsigned thread = consumer_index();
    quarter_ = thread % 4;
    offset_ = Boxes{}.first_line(thread / 4) * kPitch +
              quarter_ * kRun<Traits> / Traits::kBlockElements * Traits::kBlockBytes;
  }

  INSTRIDE_DEVICE void dequantize(const Step& step, int part, Part<T, Traits>& fragment) const {
    constexpr int kElements = Traits::kBlockElements;
    const unsigned char* first =
        decode::SharedBlock<Traits>::at(step.stage + offset_ +
                                        step.slice * slice_bytes_of(kBlockOf<Traits>) % 16U +
                                        32 * part / kElements * Traits::kBlockBytes)
            .first;
    const unsigned quarter = kElements > 64 ? unhoisted(quarter_) % 4 : 0;
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      std::uint32_t pairs[4];
      decode::dequantize_eight<T, Traits>(Block{{first + at / 4 * 8 * kPitch}, codebook_}, quarter,
                                          (32 * part + at % 4 * 8) % kElements, pairs);
      put(fragment, at / 4, at % 4 * 4, pairs);
    }
  }

 private:
  static constexpr int kPitch = gguf_pitch(kBlockOf<Traits>);

  struct Block : decode::SharedBlock<Traits> {
    const std::uint32_t* codebook;
  };

  const std::uint32_t* const codebook_;
  unsigned quarter_;
  int offset_;
};

template <class T, class Traits>
INSTRIDE_DEVICE auto weights_of(const Params& p, const Share& share) {
  if constexpr (Traits::kIsGguf) {
    return BlockWeights<T, Traits>(p, share);
  } else if constexpr (Traits::kIsInt4) {
    return Int4Weights<T, Traits>(p, share);
  } else if constexpr (Traits::kScaleBytes == 0) {
    return PlainWeights<T>(p, share);
  } else if constexpr (Traits::Element::kBits == 4) {
    return E2M1Weights<T, Traits>(p, share);
  } else {
    return EightBitWeights<T, Traits>(p, share);
  }
}

}  // namespace instride::gemm::stream_k
