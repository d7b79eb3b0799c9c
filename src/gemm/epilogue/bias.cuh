// The part of an epilogue that works on the accumulators, before anything is rounded.
#pragma once

#include "device/tile.cuh"
#include "gemm/common/access.cuh"
#include "gemm/common/work.hpp"
#include "quant/elements.hpp"

namespace instride::gemm {

/// What the accumulators of a group are multiplied by, besides `EpilogueParams::alpha`.
template <class T>
INSTRIDE_DEVICE float group_scale(const EpilogueParams& epilogue, int group) {
  const bool scales = !kIsBFloat16<T> && epilogue.prob_scales != nullptr &&
                      has<&EpilogueTraits::is_linear>(epilogue);
  return scales ? quant::E8M0::decode(epilogue.prob_scales[group]) : 1;
}

/// Where a thread's part of an accumulator lies in a tile: in which block of its columns, in which
/// two rows, and from which of that block's columns on. In a transposed GEMM the last two are
/// columns of the block and a row.
struct AccumulatorPlace {
  int block;
  int2 own;
  int first;
};

/// Entries of a bias or of the probs. Nothing waits for their loads until one is used.
template <class T, int Count>
class Entries {
 public:
  /// `offset(i)` is that of entry i. All are `otherwise` if the matrix is not `wanted`.
  template <class Offset>
  INSTRIDE_DEVICE Entries(const Matrix& matrix, bool wanted, float otherwise, Offset offset)
      : narrow_(wanted && matrix.dtype != DType::float32) {
#pragma unroll
    for (std::uint32_t& bits : bits_) bits = __float_as_uint(otherwise);
    if (narrow_) {
      load(static_cast<const std::uint16_t*>(matrix.data), offset);
    } else if (wanted) {
      load(static_cast<const std::uint32_t*>(matrix.data), offset);
    }
  }

  INSTRIDE_DEVICE float operator[](int i) const {
    return narrow_ ? unpack<T>(bits_[i]).x : __uint_as_float(bits_[i]);
  }

 private:
  template <class Bits, class Offset>
  INSTRIDE_DEVICE void load(const Bits* data, Offset offset) {
#pragma unroll
    for (int i = 0; i < Count; ++i) bits_[i] = data[offset(i)];
  }

  const bool narrow_;
  std::uint32_t bits_[Count];
};

/// A whole warp. Adds any bias to its accumulators of a tile that has rows, and applies the probs
/// of a linear epilogue. `place_of(i, lane)` is the `AccumulatorPlace` of accumulator i. Rows and
/// columns that do not exist take the prob and the bias of the last.
template <class T, bool Transposed, int Columns, int Count, class PlaceOf>
INSTRIDE_DEVICE void add_bias(Accumulator<Columns> (&acc)[Count], const EpilogueParams& params,
                              const Tile& tile, PlaceOf place_of) {
  const bool probs_scale_all = !kIsBFloat16<T> && params.probs_scale_all;
  if (!params.bias.present() && !probs_scale_all) return;

  // A thread loads what its two rows need, and what every 32nd column needs for the whole warp.
  constexpr int kAcross = Columns / 32;
  constexpr int kBiases = Transposed ? 2 : kAcross, kProbs = Transposed ? kAcross : 2;
  // The shuffle keeps the addresses from being hoisted over the main loop.
  const int lane = __shfl_sync(kWholeWarp, threadIdx.x, lane_index()) % 32;
  const auto place = [&](int i) { return place_of(i, lane); };
  const auto down = [&](int i) { return i % 2 == 0 ? place(i / 2).own.x : place(i / 2).own.y; };
  const auto across = [&](int i) { return place(i / kAcross).first + i % kAcross * 32 + lane; };
  unsigned columns[Count * kBiases];
#pragma unroll
  for (int i = 0; i < Count * kBiases; ++i) {
    const unsigned own = Transposed ? down(i) : across(i);
    const int column = params.b_column(place(i / kBiases).block, own / 64) + own % 64;
    columns[i] = min(column, params.bias.columns - 1);
  }
  const Entries<T, Count * kBiases> biases(params.bias, params.bias.present(), 0, [&](int i) {
    return params.bias.offset(tile.group, 0, columns[i]);
  });
  const Entries<T, Count * kProbs> probs(
      params.probs, params.probs.present() && has<&EpilogueTraits::is_linear>(params), 1,
      [&](int i) {
        const int row = min(Transposed ? across(i) : down(i), tile.rows - 1);
        return params.probs.offset(0, tile.first_row + row, 0);
      });
  __syncwarp();

#pragma unroll
  for (int entry = 0; entry < acc->kPerRow; ++entry) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int index = i * kAcross + entry / 8;
      const float of_column = __shfl_sync(kWholeWarp, Transposed ? probs[index] : biases[index],
                                          lane % 4 * 2 + acc->column_step(entry % 8));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float bias = Transposed ? biases[2 * i + half] : of_column;
        const float prob = Transposed ? of_column : probs[2 * i + half];
        float& sum = acc[i].at(half, entry);
        sum = fmaf(probs_scale_all ? 1 : prob, bias, sum) * (probs_scale_all ? prob : 1);
      }
    }
  }
}

/// What Hopper's consumers do to their two halves of a tile: `scale`, and then `add_bias`.
template <class T, bool Transposed, class PlaceOf>
INSTRIDE_DEVICE void scale_and_add_bias(Accumulator<128> (&acc)[2], float scale,
                                        const EpilogueParams& params, const Tile& tile,
                                        PlaceOf place_of) {
  scale *= group_scale<T>(params, tile.group);
  if (warp_any(scale != 1)) {
    acc[0].scale_rows({scale, scale});
    acc[1].scale_rows({scale, scale});
  }
  add_bias<T, Transposed>(acc, params, tile, place_of);
}

}  // namespace instride::gemm
