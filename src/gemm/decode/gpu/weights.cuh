// A consumer thread's weights of one step: 32 of K in each of four columns, read from a stage and
// dequantised eight at a time.
#pragma once

#include "device/chunk.cuh"
#include "gemm/decode/gguf_block.cuh"
#include "gemm/decode/gpu/scales.cuh"

namespace instride::gemm::decode {

/// What a thread makes its weights from.
template <class Traits>
struct Step {
  const Layout& layout;
  const Offsets& offsets;
  const ScalesAhead<Traits>& scales;
  const unsigned char* stage;
  int number;
};

/// Of a format whose elements are floats or int8, and whose scales lie apart from its data.
template <class T, class Traits>
class ScaledWeights {
 public:
  INSTRIDE_DEVICE explicit ScaledWeights(const Step<Traits>& step)
      : data_(step.layout.data), first_(step.stage + step.offsets.data) {
#pragma unroll
    for (int i = 0; i < 4 * kScales; ++i) {
      typename Traits::Scale scale;
      if constexpr (Traits::kScaleBytes == 1) {
        scale = step.stage[step.offsets.of_column[i / kScales] +
                           i % kScales * step.layout.block_stride];
      } else {
        scale = step.scales.scale(i);
      }
      scales_[i / kScales][i % kScales] = {scale, scale};
    }
  }

  /// The pairs of each column from `8 * eighth` on. It is called for each eighth in turn.
  INSTRIDE_DEVICE void dequantize(int eighth, std::uint32_t (&pairs)[4][4]) {
    constexpr int kWords = Pairs::kBits / 4;
    if (eighth * kWords % 4 == 0) load(4 * eighth * kWords);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        std::uint32_t unscaled[Pairs::kPairs];
        Pairs::unscaled(chunks_[i].words[(eighth * kWords + j) % 4], unscaled);
#pragma unroll
        for (int l = 0; l < Pairs::kPairs; ++l) {
          pairs[i][j * Pairs::kPairs + l] = scales_[i][eighth * kScales / 4](unscaled[l]);
        }
      }
    }
  }

 private:
  using Pairs = quant::PairScale<T, Traits>;
  static constexpr int kScales = max(kThreadK / Traits::kBlockElements, 1);

  /// Sixteen bytes of each column.
  INSTRIDE_DEVICE void load(int byte) {
    if (data_.path == Path::n_major)
      return load_transposed(first_ + byte * data_.pitch, unhoisted(data_.pitch));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      chunks_[i] = Chunk<T>::load(first_ + i * (Pairs::kBits == 4 ? 1 : 8) * data_.pitch + byte);
    }
  }

  /// Each word has one byte of the thread's four columns, which are adjacent.
  INSTRIDE_DEVICE void load_transposed(const unsigned char* first, int pitch) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      std::uint32_t in[4];
#pragma unroll
      for (int l = 0; l < 4; ++l) {
        in[l] = *reinterpret_cast<const std::uint32_t*>(first + (4 * j + l) * pitch);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t low = __byte_perm(in[0], in[1], half == 0 ? 0x5140 : 0x7362);
        const std::uint32_t high = __byte_perm(in[2], in[3], half == 0 ? 0x5140 : 0x7362);
        chunks_[2 * half].words[j] = __byte_perm(low, high, 0x5410);
        chunks_[2 * half + 1].words[j] = __byte_perm(low, high, 0x7632);
      }
    }
  }

  const Source& data_;
  const unsigned char* const first_;
  Chunk<T> chunks_[4];
  Pairs scales_[4][kScales];
};

template <class T, class Traits>
class Int4Weights {
 public:
  INSTRIDE_DEVICE explicit Int4Weights(const Step<Traits>& step)
      : first_(step.stage + step.offsets.data), pitch_(unhoisted(step.layout.data.pitch)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      maps_[i] = quant::QuantMap<>::with_zero(step.scales.scale(i), step.scales.zero(i));
      if constexpr (!Traits::kPacksLines) chunks_[i] = Chunk<T>::load(first_ + i * pitch_);
    }
    if (!Traits::kPacksLines && step.layout.data.is_n_major()) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (i / 4 < i % 4) std::swap(chunks_[i / 4].words[i % 4], chunks_[i % 4].words[i / 4]);
      }
    }
  }

  INSTRIDE_DEVICE void dequantize(int eighth, std::uint32_t (&pairs)[4][4]) const {
    const std::uint32_t base = quant::as_table(maps_->kBaseBits);
    const auto row = [&](int k) -> std::uint32_t {
      return *reinterpret_cast<const std::uint16_t*>(first_ + (8 * eighth + k) * pitch_);
    };
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (Traits::kPacksLines) {
        // Each half has a nibble of each column.
        const std::uint32_t word = row(2 * j) + row(2 * j + 1) * 0x10000U;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const std::uint32_t quants = word >> i % 2 * 4 & 0x0f0f0f0f;
          pairs[i][j] = pack<T>(maps_[i](quants, i / 2, base), maps_[i](quants, i / 2 + 2, base));
        }
      } else {
        quant::pairs_of_int4<T>(chunks_[j].words[eighth], maps_[j], pairs[j]);
      }
    }
  }

 private:
  const unsigned char* const first_;
  const int pitch_;
  Chunk<T> chunks_[4];
  quant::QuantMap<> maps_[4];
};

template <class T>
class PlainWeights {
 public:
  INSTRIDE_DEVICE explicit PlainWeights(const Step<SixteenBit>& step)
      : stage_(step.stage), offset_(step.offsets.data), pitch_(step.layout.data.pitch) {}

  INSTRIDE_DEVICE void dequantize(int eighth, std::uint32_t (&pairs)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto chunk = Chunk<T>::load(stage_ + (offset_ ^ 16 * eighth) + 8 * i * pitch_);
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[i][j] = chunk.words[j];
    }
  }

 private:
  const unsigned char* const stage_;
  const int offset_, pitch_;
};

/// Of a format whose blocks hold their own scales.
template <class T, class Traits>
class BlockWeights {
 public:
  INSTRIDE_DEVICE explicit BlockWeights(const Step<Traits>& step)
      : run_(unhoisted(step.offsets.run) % kRuns) {
    const Source& data = step.layout.data;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      blocks_[i] = SharedBlock<Traits>::at(
          step.stage + step.offsets.data + 8 * i * data.pitch +
          (kAligned ? 0 : skew_of(data, step.offsets.of_column[i], step.number)));
    }
  }

  INSTRIDE_DEVICE void dequantize(int eighth, std::uint32_t (&pairs)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      dequantize_eight<T, Traits>(blocks_[i], run_ / 2, run_ % 2 * 32 + 8 * eighth, pairs[i]);
    }
  }

 private:
  static constexpr unsigned kRuns = Traits::kBlockElements / kThreadK;
  static constexpr bool kAligned = alignment_of(Traits::kBlockBytes) == 16;

  const unsigned run_;
  SharedBlock<Traits> blocks_[4];
};

template <class T, class Traits>
INSTRIDE_DEVICE auto weights_of(const Step<Traits>& step) {
  if constexpr (Traits::kIsGguf) {
    return BlockWeights<T, Traits>(step);
  } else if constexpr (Traits::kIsInt4) {
    return Int4Weights<T, Traits>(step);
  } else if constexpr (Traits::kScaleBytes > 0) {
    return ScaledWeights<T, Traits>(step);
  } else {
    return PlainWeights<T>(step);
  }
}

}  // namespace instride::gemm::decode
