// The MLP's epilogues, for a product whose results are also wanted in mxfp8.
//
// A warp takes a block of 32 rows by 32 of the activation's columns, and a thread a chunk in each of
// four rows. The maxima along rows and down columns then come from shuffles alone.
#pragma once

#include "gemm/gpu/copies.hpp"
#include "gemm/gpu/piece.cuh"
#include "quant/codecs.hpp"

namespace instride::gemm {

/// One thread's share of a piece, whose rows start a whole number of blocks into their group.
template <class T, int PieceRows>
class CopyingFinisher {
 public:
  using Staged = Piece<T, PieceRows>;

  /// `tile` has the piece's rows alone.
  INSTRIDE_DEVICE CopyingFinisher(const Finish& finish, const CopyTargets (&targets)[2],
                                  const Tile& tile, int block, unsigned thread)
      : f_(finish), targets_(targets), tile_(tile), block_(block), warp_(thread / 32), lane_(thread % 32) {}

  /// `meet()` waits for the piece's 128 threads.
  template <class Meet>
  INSTRIDE_DEVICE void finish(Staged& piece, Meet meet) const {
    with_form(f_.glu, true, [&]<GluForm Form>() {
      f_.kind == Epilogue::glu ? activate<Form>(piece) : differentiate<Form>(piece);
    });
    if (f_.dprob_parts == nullptr || f_.kind == Epilogue::glu) return;
    meet();
    const int row = 32 * warp_ + lane_, chunks = (f_.glu.width - block_ * kBlockColumns) / 8;
    if (row >= tile_.rows || chunks <= 0) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const auto share = [&](int j) { return i < chunks ? share_of(piece, row, i + j) : 0.0f; };
      sum += (share(0) + share(1)) + (share(2) + share(3));
    }
    f_.dprob_parts[std::int64_t{block_} * f_.out.rows + tile_.first_row + row] = sum;
  }

  /// For a tile of the rest.
  INSTRIDE_DEVICE void clear() const {
    const bool backward = f_.kind == Epilogue::glu_backward;
    const int width = f_.glu.gated && !backward ? kBlockColumns / 2 : kBlockColumns;
    clear(targets_[0], f_.out.columns, f_.glu.gated && backward ? 2 * width : width);
    clear(targets_[1], f_.glu.width, width);
  }

 private:
  using Codec = quant::Mxfp8;
  static constexpr int kPasses = 4;

  /// The thread's chunks of a result. `Width` of them lie side by side in each row.
  template <int Width>
  struct Patch {
    Chunk<T> chunks[kPasses][Width];
  };

  /// In the block. Neighbours are four rows apart, and so meet different banks.
  INSTRIDE_DEVICE int own_row(int pass) const { return 8 * pass + lane_ / 8 + lane_ / 4 % 2 * 4; }

  INSTRIDE_DEVICE int existing(int row) const { return tile_.first_row + lesser(row, tile_.rows - 1); }

  /// A thread leaves its share of dprob where its chunk was staged.
  static INSTRIDE_DEVICE float& share_of(Staged& piece, int row, int chunk) {
    return *reinterpret_cast<float*>(piece.narrow.bytes + piece.narrow.offset(row, chunk));
  }

  template <GluForm Form>
  INSTRIDE_DEVICE void activate(Staged& piece) const {
    constexpr bool kGated = Form != GluForm::ungated;
    constexpr int kAcross = kGated ? 2 : 4;
    const int chunk = warp_ % kAcross * 4 + lane_ % 4, column = (block_ * 4 * kAcross + chunk) * 8;
    if (column >= f_.glu.width) return;
    const GluEpilogue<T, Form> epilogue(f_, tile_.group, column);
    const StagedGates<T, Form> gates(f_, chunk);
#pragma unroll 1
    for (int first = warp_ / kAcross * kCopyBlock; first < tile_.rows;
         first += 4 / kAcross * kCopyBlock) {
      Patch<1> out;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first + own_row(pass);
        out.chunks[pass][0] =
            epilogue.finish(tile_.first_row + row, row < tile_.rows, gates.read(piece, row), {},
                            read_prob<T>(f_.probs, existing(row)), !targets_[0].only);
      }
      copy(targets_[0], out, first, column);
    }
  }

  template <GluForm Form>
  INSTRIDE_DEVICE void differentiate(Staged& piece) const {
    const int chunk = 4 * warp_ + lane_ % 4, column = block_ * kBlockColumns + 8 * chunk;
    if (column >= f_.glu.width) return;
    const GluBackwardEpilogue<T, Form> epilogue(f_, column);
#pragma unroll 1
    for (int first = 0; first < tile_.rows; first += kCopyBlock) {
      Gated<T> fetched[kPasses];
      float probs[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        fetched[pass] = epilogue.fetch(existing(first + own_row(pass)));
        probs[pass] = read_prob<T>(f_.probs, existing(first + own_row(pass)));
      }
      Patch<1> gates, ups, activations;
      Patch<2> both;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first + own_row(pass);
        const auto got = epilogue.finish(tile_.first_row + row, row < tile_.rows,
                                         piece.template chunk<T>(row, chunk), fetched[pass],
                                         probs[pass], !targets_[0].only, !targets_[1].only);
        share_of(piece, row, chunk) = got.dprob;
        gates.chunks[pass][0] = got.dc.gate;
        ups.chunks[pass][0] = got.dc.up;
        activations.chunks[pass][0] = got.activations;
        both.chunks[pass][0] = got.dc.alternated().gate;
        both.chunks[pass][1] = got.dc.alternated().up;
      }
      if constexpr (Form == GluForm::alternating) copy(targets_[0], both, first, 2 * column);
      // One loop, so that the code is there once.
      const int gate = f_.glu.gate_column(column);
#pragma unroll 1
      for (int i = Form == GluForm::alternating ? 2 : Form == GluForm::ungated ? 1 : 0; i < 3; ++i) {
        const Patch<1> patch = i == 2 ? activations : i == 1 ? gates : ups;
        copy(targets_[i / 2], patch, first, i == 2 ? column : i == 1 ? gate : gate + f_.glu.run.value());
      }
    }
  }

  using Pair = std::conditional_t<kIsBFloat16<T>, __nv_bfloat162, __half2>;

  /// Of magnitudes, for each half. It ignores NaN.
  static INSTRIDE_DEVICE std::uint32_t larger(std::uint32_t a, std::uint32_t b) {
    const Pair pair =
        __hmax2(__habs2(reinterpret_cast<Pair&>(a)), __habs2(reinterpret_cast<Pair&>(b)));
    return reinterpret_cast<const std::uint32_t&>(pair);
  }

  template <int FirstBit, int EndBit>
  static INSTRIDE_DEVICE float2 largest_of_lanes(std::uint32_t pair) {
#pragma unroll
    for (int bit = FirstBit; bit < EndBit; bit *= 2) {
      pair = larger(pair, __shfl_xor_sync(kWholeWarp, pair, bit));
    }
    return unpack<T>(pair);
  }

  /// `codec_of(i)` is that of element i.
  template <class CodecOf>
  static INSTRIDE_DEVICE void store_codes(std::uint8_t* target, const Chunk<T>& chunk,
                                          CodecOf codec_of) {
    const auto pair = [&](int i) {
      return Codec::Element::encode_pair(codec_of(i).scaled(chunk[i]),
                                         codec_of(i + 1).scaled(chunk[i + 1]));
    };
    *reinterpret_cast<uint2*>(target) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  template <int Width>
  INSTRIDE_DEVICE void copy(const CopyTargets& to, const Patch<Width>& patch, int first,
                            int column) const {
    if (to.rows.data.data != nullptr) copy_by_rows(to.rows, patch, first, column);
    if (to.columns.data.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < Width; ++i) copy_by_columns(to.columns, patch, i, first, column + 8 * i);
  }

  template <int Width>
  INSTRIDE_DEVICE void copy_by_rows(const quant::Problem& to, const Patch<Width>& patch, int first,
                                    int column) const {
    const quant::ScaleMatrix scales = to.stretch(0).scales;
#pragma unroll
    for (int pass = 0; pass < kPasses; pass += 2) {
      std::uint32_t own[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * 4 * Width; ++i) {
        own[i % 2] = larger(own[i % 2], patch.chunks[pass + i % 2][i / 8].words[i / 2 % 4]);
      }
      const float2 maxima = largest_of_lanes<1, 4 / Width>(
          larger(__byte_perm(own[0], own[1], 0x5410), __byte_perm(own[0], own[1], 0x7632)));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Codec codec(i == 0 ? maxima.x : maxima.y, 1);
        const int row = first + own_row(pass + i);
        if (row >= tile_.rows) continue;
        const unsigned line = tile_.first_row + row;
        auto* codes = static_cast<std::uint8_t*>(to.data.data) + line * to.data.line + column;
#pragma unroll
        for (int j = 0; j < Width; ++j) {
          store_codes(codes + 8 * j, patch.chunks[pass + i][j], [&](int /*i*/) { return codec; });
        }
        if (column % kCopyBlock != 0) continue;
        static_cast<std::uint8_t*>(to.scales.data)[scales.index(line, column / kCopyBlock)] =
            codec.scale;
      }
      __syncwarp();
    }
  }

  template <int Width>
  INSTRIDE_DEVICE void copy_by_columns(const quant::Problem& to, const Patch<Width>& patch,
                                       int which, int first, int column) const {
    const quant::Stretch group = to.stretch(tile_.group);
    float2 maxima[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t own = 0;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first + own_row(pass) < tile_.rows) own = larger(own, patch.chunks[pass][which].words[i]);
      }
      maxima[i] = largest_of_lanes<4, 32>(own);
    }
    const auto codec_of = [&](int i) { return Codec(i % 2 == 0 ? maxima[i / 2].x : maxima[i / 2].y, 1); };
    const Codec codecs[8] = {codec_of(0), codec_of(1), codec_of(2), codec_of(3),
                             codec_of(4), codec_of(5), codec_of(6), codec_of(7)};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + own_row(pass);
      if (row >= tile_.rows) continue;
      store_codes(static_cast<std::uint8_t*>(to.data.data) +
                      static_cast<unsigned>(tile_.first_row + row) * to.data.along + column,
                  patch.chunks[pass][which], [&](int i) { return codecs[i]; });
    }
    // The eight lanes that hold the same columns store one scale each.
    std::uint32_t scales[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) scales[i / 4] += std::uint32_t{codecs[i].scale} << i % 4 * 8;
    const unsigned block = tile_.first_row + first - group.origin;
    static_cast<std::uint8_t*>(to.scales.data)[group.scales.index(column + lane_ / 4, block / kCopyBlock)] =
        static_cast<std::uint8_t>(__byte_perm(scales[0], scales[1], lane_ / 4));
    __syncwarp();
  }

  /// This block's `width` of a result's `columns`.
  INSTRIDE_DEVICE void clear(const CopyTargets& to, int columns, int width) const {
    const int column = block_ * width + 8 * lane_;
    if (8 * lane_ >= width || column >= columns) return;
    const quant::ScaleMatrix scales = to.rows.stretch(0).scales;
#pragma unroll 1
    for (int row = tile_.first_row + warp_; row < tile_.first_row + tile_.rows; row += 4) {
      const auto clear_codes = [&](void* data, std::int64_t stride) {
        *reinterpret_cast<uint2*>(static_cast<std::uint8_t*>(data) + row * stride + column) = {};
      };
      if (to.columns.data.data != nullptr) clear_codes(to.columns.data.data, to.columns.data.along);
      if (to.rows.data.data == nullptr) continue;
      clear_codes(to.rows.data.data, to.rows.data.line);
      static_cast<std::uint8_t*>(to.rows.scales.data)[scales.index(row, column / kCopyBlock)] = 0;
    }
  }

  const Finish& f_;
  const CopyTargets (&targets_)[2];  ///< Of `out`, and of `activations`.
  const Tile& tile_;
  const int block_;
  const int warp_, lane_;
};

}  // namespace instride::gemm
