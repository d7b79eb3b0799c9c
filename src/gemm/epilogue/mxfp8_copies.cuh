// The MLP's epilogues, for a GEMM whose results are also wanted in mxfp8.
//
// A warp takes a block of 32 rows by 32 of the activation's columns, and a thread a chunk in each
// of four rows. The maxima along rows and down columns then come from shuffles alone.
#pragma once

#include "gemm/epilogue/mxfp8_copies.hpp"
#include "gemm/epilogue/tile_epilogue.cuh"
#include "quant/gpu/convert.cuh"

namespace instride::gemm {

/// One thread's share of a subtile, whose rows start a whole number of blocks into their group.
template <class T, int SubtileRows>
class Mxfp8Epilogue {
 public:
  using Staged = Subtile<T, SubtileRows>;

  /// `tile` has the subtile's rows alone.
  INSTRIDE_DEVICE Mxfp8Epilogue(const EpilogueParams& epilogue, const CopyTargets (&targets)[2],
                                const Tile& tile, int block, unsigned thread)
      : params_(epilogue),
        targets_(targets),
        tile_(tile),
        block_(block),
        warp_(thread / 32),
        lane_(thread % 32) {}

  /// `sync()` waits for the subtile's 128 threads.
  template <class Sync>
  INSTRIDE_DEVICE void run(Staged& subtile, Sync sync) const {
    const bool forward = kWideBackward<T> || params_.epilogue_kind == Epilogue::glu;
    const int across = forward && params_.glu.gated ? 2 : 4;
    const int chunk = (warp_ & (across - 1)) * 4 + lane_ % 4,
              column = (block_ * 4 * across + chunk) * 8;
    // The same in the whole warp, as the shuffle tells the compiler.
    const int begin = __shfl_sync(kWholeWarp,
                                  column >= params_.glu.width ? SubtileRows
                                  : across == 2               ? warp_ / 2 * kCopyBlock
                                                              : 0,
                                  0);
#pragma unroll 1
    for (int first = begin; first < tile_.rows;
         first += across == 2 ? 2 * kCopyBlock : kCopyBlock) {
      ThreadChunks results[3];
      with_form(params_.glu, true, [&]<GluForm Form>() {
        if constexpr (!kWideBackward<T>) {
          if (!forward) return differentiate<Form>(subtile, first, chunk, column, results);
        }
        activate<Form>(subtile, first, chunk, column, results[0]);
      });
      // One loop, so that the code is there once.
      const int of_out = !forward && params_.glu.gated ? 2 : 1;
#pragma unroll 1
      for (int i = 0; i < of_out + (forward ? 0 : 1); ++i) {
        const CopyTargets& to = targets_[i < of_out ? 0 : 1];
        if (to.rows.data.data != nullptr) copy_by_rows(to.rows, results[0], first);
        if (to.columns.data.data != nullptr) copy_by_columns(to.columns, results[0], first);
        results[0] = results[1];
        results[1] = results[2];
      }
    }
    if (params_.dprob_partials == nullptr || forward) return;
    sync();
    const int row = 32 * warp_ + lane_, chunks = (params_.glu.width - block_ * kBlockColumns) / 8;
    if (row >= tile_.rows || chunks <= 0) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const auto share = [&](int j) { return i < chunks ? share_of(subtile, row, i + j) : 0.0f; };
      sum += (share(0) + share(1)) + (share(2) + share(3));
    }
    params_.dprob_partials[std::int64_t{block_} * params_.out.rows + tile_.first_row + row] = sum;
  }

  /// For a tile of the rest.
  INSTRIDE_DEVICE void clear() const {
    const bool backward = params_.epilogue_kind == Epilogue::glu_backward;
    const int width = params_.glu.gated && !backward ? kBlockColumns / 2 : kBlockColumns;
    clear(targets_[0], params_.out.columns, params_.glu.gated && backward ? 2 * width : width);
    clear(targets_[1], params_.glu.width, width);
  }

 private:
  using Codec = CopyFormat;
  static constexpr int kPasses = 4;

  /// The thread's chunks of a result.
  struct ThreadChunks {
    Chunk<T> chunks[kPasses];
    std::uint32_t row_maxima[kPasses / 2];  ///< Of their blocks, in pairs of T.
    int column;
  };

  /// In the block. Neighbours are four rows apart, and so meet different banks.
  INSTRIDE_DEVICE int own_row(int pass) const { return 8 * pass + lane_ / 8 + lane_ / 4 % 2 * 4; }

  INSTRIDE_DEVICE int existing(int row) const { return tile_.first_row + min(row, tile_.rows - 1); }

  /// A thread leaves its share of dprob where its chunk was staged.
  static INSTRIDE_DEVICE float& share_of(Staged& subtile, int row, int chunk) {
    return *reinterpret_cast<float*>(subtile.narrow.bytes + subtile.narrow.offset(row, chunk));
  }

  template <GluForm Form>
  INSTRIDE_DEVICE void activate(Staged& subtile, int first, int chunk, int column,
                                ThreadChunks& out) const {
    const GluEpilogue<T, Form> op(params_, column);
    const StagedGates<T, Form> gates(params_, chunk);
    float probs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      probs[pass] = read_prob<T>(params_.probs, existing(first + own_row(pass)));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + own_row(pass);
      out.chunks[pass] = op.finish(tile_.first_row + row, row < tile_.rows,
                                   gates.read(subtile, row), {}, probs[pass], !targets_[0].only);
    }
    place(out, column);
  }

  /// Gives the chunks of dc, in one or two parts, and then the activation's.
  template <GluForm Form>
  INSTRIDE_DEVICE void differentiate(Staged& subtile, int first, int chunk, int column,
                                     ThreadChunks (&results)[3]) const {
    constexpr int kLast = Form == GluForm::ungated ? 1 : 2;
    const GluBackwardEpilogue<T, Form> op(params_, tile_.group, column);
    Gated<T> fetched[kPasses];
    float probs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      fetched[pass] = op.fetch(existing(first + own_row(pass)));
      probs[pass] = read_prob<T>(params_.probs, existing(first + own_row(pass)));
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = first + own_row(pass);
      const auto got =
          op.finish(tile_.first_row + row, row < tile_.rows, subtile.template chunk<T>(row, chunk),
                    fetched[pass], probs[pass], !targets_[0].only, !targets_[1].only);
      share_of(subtile, row, chunk) = got.dprob;
      const Gated<T> dc = Form == GluForm::alternating ? got.dc.alternated() : got.dc;
      results[0].chunks[pass] = dc.gate;
      results[1].chunks[pass] = dc.up;
      results[kLast].chunks[pass] = got.activations;
    }
    const int gate = params_.glu.gate_column(column);
    if constexpr (Form == GluForm::alternating) {
      // The two lie side by side, so that a block spans two lanes.
#pragma unroll
      for (int i = 0; i < kPasses / 2; ++i) {
        results[0].row_maxima[i] = results[1].row_maxima[i] =
            largest_of_lanes<1, 2>(larger(own_maxima(results[0], i), own_maxima(results[1], i)));
      }
      results[0].column = gate;
      results[1].column = gate + 8;
    } else {
      place(results[0], gate);
      if (kLast == 2) place(results[1], gate + params_.glu.run.value());
    }
    place(results[kLast], column);
  }

  static INSTRIDE_DEVICE void place(ThreadChunks& own, int column) {
    own.column = column;
#pragma unroll
    for (int i = 0; i < kPasses / 2; ++i)
      own.row_maxima[i] = largest_of_lanes<1, 4>(own_maxima(own, i));
  }

  /// Of the chunks of passes 2i and 2i + 1.
  static INSTRIDE_DEVICE std::uint32_t own_maxima(const ThreadChunks& own, int i) {
    const auto of = [](const Chunk<T>& chunk) {
      return larger(larger(chunk.words[0], chunk.words[1]), larger(chunk.words[2], chunk.words[3]));
    };
    const std::uint32_t even = of(own.chunks[2 * i]), odd = of(own.chunks[2 * i + 1]);
    return larger(__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632));
  }

  using Pair = device::PairOf<T>;

  /// Of magnitudes, for each half. It keeps a NaN.
  static INSTRIDE_DEVICE std::uint32_t larger(std::uint32_t a, std::uint32_t b) {
    const Pair pair =
        __hmax2_nan(__habs2(reinterpret_cast<Pair&>(a)), __habs2(reinterpret_cast<Pair&>(b)));
    return reinterpret_cast<const std::uint32_t&>(pair);
  }

  template <int FirstBit, int EndBit>
  static INSTRIDE_DEVICE std::uint32_t largest_of_lanes(std::uint32_t pair) {
#pragma unroll
    for (int bit = FirstBit; bit < EndBit; bit *= 2) {
      pair = larger(pair, __shfl_xor_sync(kWholeWarp, pair, bit));
    }
    return pair;
  }

  /// For one half of a pair of maxima.
  static INSTRIDE_DEVICE Codec codec_for(std::uint32_t maxima, int half) {
    const float2 two = unpack<T>(maxima);
    return {half == 0 ? two.x : two.y, 1};
  }

  /// `codec_of(i)` is that of element i.
  template <class CodecOf>
  static INSTRIDE_DEVICE uint2 quants_of(const Chunk<T>& chunk, CodecOf codec_of) {
    const auto pair = [&](int i) {
      const float2 two = unpack<T>(quant::clamped<Codec, T>(chunk.words[i / 2]));
      return Codec::Element::encode_pair(codec_of(i).scaled(two.x), codec_of(i + 1).scaled(two.y));
    };
    return {unhoisted(pair(0) | pair(2) << 16), unhoisted(pair(4) | pair(6) << 16)};
  }

  static INSTRIDE_DEVICE uint2& quants_at(void* data, std::int64_t stride, unsigned row,
                                          int column) {
    return *reinterpret_cast<uint2*>(static_cast<std::uint8_t*>(data) + row * stride + column);
  }

  static INSTRIDE_DEVICE std::uint8_t& scale_at(const quant::Problem& to, const quant::Segment& in,
                                                int line, unsigned position) {
    return static_cast<std::uint8_t*>(to.scales.data)[in.scales.index(line, position / kCopyBlock)];
  }

  INSTRIDE_DEVICE void copy_by_rows(const quant::Problem& to, const ThreadChunks& own,
                                    int first) const {
    std::uint32_t scales = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Codec codec = codec_for(own.row_maxima[pass / 2], pass % 2);
      const uint2 quants = quants_of(own.chunks[pass], [&](int /*i*/) { return codec; });
      const int row = first + own_row(pass);
      if (row < tile_.rows)
        quants_at(to.data.data, to.data.line, tile_.first_row + row, own.column) = quants;
      scales += std::uint32_t{codec.scale} << 8 * pass;
    }
    // Each of a block's four chunks stores the scale of one pass.
    const int pass = own.column / 8 % 4, row = first + own_row(pass);
    if (row < tile_.rows) {
      scale_at(to, to.segment(0), tile_.first_row + row, own.column) = scales >> 8 * pass;
    }
    __syncwarp();
  }

  INSTRIDE_DEVICE void copy_by_columns(const quant::Problem& to, const ThreadChunks& own,
                                       int first) const {
    const quant::Segment group = to.segment(tile_.group);
    std::uint32_t maxima[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first + own_row(pass) < tile_.rows)
          maxima[i] = larger(maxima[i], own.chunks[pass].words[i]);
      }
      maxima[i] = largest_of_lanes<4, 32>(maxima[i]);
    }
    const auto codec_of = [&](int i) { return codec_for(maxima[i / 2], i % 2); };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint2 quants = quants_of(own.chunks[pass], codec_of);
      const int row = first + own_row(pass);
      if (row < tile_.rows)
        quants_at(to.data.data, to.data.along, tile_.first_row + row, own.column) = quants;
    }
    // The eight lanes that hold the same columns store one scale each.
    std::uint32_t scales[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) scales[i / 4] += std::uint32_t{codec_of(i).scale} << i % 4 * 8;
    scale_at(to, group, own.column + lane_ / 4, tile_.first_row + first - group.origin) =
        __byte_perm(scales[0], scales[1], lane_ / 4);
    __syncwarp();
  }

  /// This block's `width` of a result's `columns`.
  INSTRIDE_DEVICE void clear(const CopyTargets& to, int columns, int width) const {
    const int column = block_ * width + 8 * lane_;
    if (8 * lane_ >= width || column >= columns) return;
    const std::uint32_t quants = tile_.is_faulty() ? 0x7f7f7f7fU : 0;
#pragma unroll 1
    for (int row = tile_.first_row + warp_; row < tile_.first_row + tile_.rows; row += 4) {
      const quant::Lines &by_columns = to.columns.data, &by_rows = to.rows.data;
      if (by_columns.data != nullptr)
        quants_at(by_columns.data, by_columns.along, row, column) = {quants, quants};
      if (by_rows.data == nullptr) continue;
      quants_at(by_rows.data, by_rows.line, row, column) = {quants, quants};
      scale_at(to.rows, to.rows.segment(0), row, column) = tile_.is_faulty() ? 0xff : 0;
    }
  }

  const EpilogueParams& params_;
  const CopyTargets (&targets_)[2];  ///< Of `out`, and of `activations`.
  const Tile& tile_;
  const int block_;
  const int warp_, lane_;
};

}  // namespace instride::gemm
