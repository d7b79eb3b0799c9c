// The ways in which a warpgroup fills a stage with 64 of a's depth in 16 bits, where TMA cannot.
#pragma once

#include "device/chunk.cuh"
#include "gemm/gpu/expand.cuh"
#include "gemm/sm90/codes.cuh"

namespace instride::gemm::sm90 {

/// A step of a quantised a.
struct CodeStage {
  alignas(1024) unsigned char slabs[kMostRows * kScaledStepDepth];
};

/// Expands half of a step. `acquire()` waits until the squares are free.
template <class T, class Codec>
struct Expander {
  using Scale = PairScale<T, Codec>;

  const unsigned char* slabs;
  const StepScales* scales;  ///< For each 128 lines.
  unsigned char* squares;
  int rows;
  unsigned warp, lane, half;

  /// In a round a thread takes 32 elements of a line, and the warpgroup a slab.
  template <class Acquire>
  INSTRIDE_DEVICE void expand_along(Acquire acquire) const {
    constexpr int kChunks = Scale::kBits / 4, kRowBytes = 16 * Scale::kBits;
    const unsigned line = 16 * warp + lane % 16, block = lane / 16;
    const unsigned swizzle = Scale::kBits == 8 ? line % 8 : line / 2 % 4;
    struct Loaded {
      Chunk<T> codes[kChunks];
      typename Codec::Scale scales[2];
    };
    const auto load = [&](int slab) {
      Loaded loaded;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const unsigned chunk = ((2 * half + block) * kChunks + i) ^ swizzle;
        loaded.codes[i] = Chunk<T>::load(slabs + (slab * kSlabLines + line) * kRowBytes + 16 * chunk);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        loaded.scales[i] = scales[slab / 2].template at<Codec>(slab % 2 * kSlabLines + line,
                                                               2 * half + block, i);
      }
      return loaded;
    };
    Loaded next = load(0);
    acquire();
#pragma unroll
    for (int slab = 0; slab < kMostRows / kSlabLines; ++slab) {
      if (slab % 2 == 0 && slab * kSlabLines >= rows) break;
      const Loaded loaded = next;
      if (slab + 1 < kMostRows / kSlabLines) next = load(slab + 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Scale scale(loaded.scales[i / 2], loaded.scales[i / 2]);
        store(slab, line, 4 * block + i, loaded.codes[i * kChunks / 4].words + i * kChunks % 4,
                     [&](int /*pair*/) { return scale; });
      }
    }
  }

  /// A warp takes a slab, four rows at a time, and a thread 8 lines. Only for 8-bit formats.
  template <class Acquire>
  INSTRIDE_DEVICE void expand_across(Acquire acquire) const {
    const unsigned chunk = lane % 8;
    const auto load = [&](unsigned row) {
      const unsigned swizzled = chunk ^ row / 2 % 4 * 2;
      return *reinterpret_cast<const uint2*>(
          slabs + (warp * kScaledStepDepth + 64 * half + row) * kSlabLines + 8 * swizzled);
    };
    constexpr int kBatch = 4, kBatches = 64 / 4 / kBatch;
    uint2 codes[kBatches][kBatch];
    const auto load_batch = [&](int batch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) codes[batch][i] = load(4 * (kBatch * batch + i) + lane / 8 % 4);
    };
    load_batch(0);
    const std::uint32_t* words = scales[warp / 2].words[0] + warp % 2 * kSlabLines + 8 * chunk;
    const Chunk<float> of_lines[2] = {Chunk<float>::load(words), Chunk<float>::load(words + 4)};
    acquire();
    Scale of_pairs[4];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (batch + 1 < kBatches) load_batch(batch + 1);
      const auto scale = [&](int line) -> typename Codec::Scale {
        if constexpr (Codec::kFormat == Format::fp8_block) return of_lines[line / 4][line % 4];
        return __byte_perm(of_lines[line / 4].words[line % 4], 0, 0x4440 + 2 * half + batch / 2);
      };
#pragma unroll
      for (int pair = 0; pair < 4 && batch % 2 == 0; ++pair) {
        of_pairs[pair] = Scale(scale(2 * pair), scale(2 * pair + 1));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const std::uint32_t two[2] = {codes[batch][i].x, codes[batch][i].y};
        store(warp, 4 * (kBatch * batch + i) + lane / 8 % 4, chunk, two,
                     [&](int pair) { return of_pairs[pair]; });
      }
    }
  }

 private:
  /// Eight elements.
  template <class ScaleOf>
  INSTRIDE_DEVICE void store(unsigned square, unsigned row, unsigned chunk, const std::uint32_t* codes,
                             ScaleOf scale_of) const {
    std::uint32_t pairs[4 / Scale::kPairs][Scale::kPairs];
#pragma unroll
    for (int i = 0; i < 4 / Scale::kPairs; ++i) Scale::unscaled(codes[i], pairs[i]);
    const auto word = [&](int i) { return scale_of(i)(pairs[i / Scale::kPairs][i % Scale::kPairs]); };
    *reinterpret_cast<uint4*>(squares + square * sizeof(Square<T>) + row * kPanelRowBytes + (chunk ^ row % 8) * 16) =
        {word(0), word(1), word(2), word(3)};
  }
};

/// Copies the rows of a that are one tile's tokens. In a pass a thread takes a chunk of a row.
template <class T>
class TokenCopier {
 public:
  INSTRIDE_DEVICE TokenCopier(const Operand& a, const Tile& tile, int thread)
      : row_(thread / 8), chunk_(thread % 8), rows_(tile.rows), left_(a.matrix.columns - 8 * chunk_) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = a.tokens[tile.first_row + lesser(16 * pass + row_, tile.rows - 1)];
      sources_[pass] = a.matrix.at<T>(0, token, 0) + 8 * chunk_;
    }
  }

  /// The next 64 of the depth.
  INSTRIDE_DEVICE void copy(const Square<T>* squares) {
    const std::uint32_t target = squares->address() + squares->offset(row_, chunk_);
    const int bytes = 2 * clamped(left_, 0, 8);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass % 2 == 0 && 16 * pass >= rows_) break;
      copy_async(target + 16 * pass * kPanelRowBytes, sources_[pass], bytes);
    }
#pragma unroll
    for (const T*& source : sources_) source = unhoisted(source + 64);
    left_ -= 64;
  }

 private:
  static constexpr int kPasses = kMostRows / 16;

  const int row_, chunk_, rows_;
  int left_;
  const T* sources_[kPasses];
};

}  // namespace instride::gemm::sm90
