// The epilogue of the kernels for few rows. It takes accumulators from shared memory, and writes
// any layout.
#pragma once

#include "gemm/decode/tiles.hpp"
#include "gemm/epilogue/activation.cuh"

namespace instride::gemm::decode {

struct TileEpilogue : EpilogueParams {
  Columns columns;
  quant::TensorScale tensor_scale;
  const bool* rest_is_faulty;
  bool by_chunks;  ///< It is linear with no `beta`, into aligned 16-bit rows.

  static TileEpilogue of(const Work& work, const Gemm& gemm, int width) {
    const EpilogueParams& e = work.epilogue;
    return {e, Columns::of(gemm, e, width),
            gemm.b_quant ? gemm.b_quant->problem.tensor_scale : quant::TensorScale{},
            work.schedule.faulty == nullptr ? nullptr : work.schedule.faulty + work.schedule.groups,
            e.epilogue_kind == Epilogue::store && e.beta == 0 && e.out.dtype != DType::float32 &&
                e.out.has_aligned_rows() && e.out.columns % 8 == 0};
  }
};

/// A run of rows' accumulators in shared memory, in `parts` along K.
struct SharedSums {
  const float* first;
  int pitch, parts, part_stride;

  /// `Sum` is float, or float4 for four columns.
  template <class Sum>
  INSTRIDE_DEVICE Sum at(int row, int column) const {
    const float* part = first + row * pitch + column;
    Sum total = *reinterpret_cast<const Sum*>(part);
#pragma unroll 1
    for (int i = 1; i < parts; ++i) {
      const Sum more = *reinterpret_cast<const Sum*>(part += part_stride);
      if constexpr (std::is_same_v<Sum, float>) {
        total += more;
      } else {
        total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
      }
    }
    return total;
  }
};

/// What the epilogue reads of a tile's columns and rows, in shared memory.
template <int MostColumns>
struct alignas(16) EpilogueInputs {
  float bias[MostColumns], factors[MostColumns];
  float probs[kMostRows];

  /// Needs a thread for each column and row.
  template <class T>
  INSTRIDE_DEVICE void fetch(const TileEpilogue& e, const BlockTile& tile, int thread) {
    if (thread < e.columns.width) {
      const int column = e.columns.existing(tile.column, thread);
      bias[thread] = e.bias.present() ? read_entry<T>(e.bias, tile.group, 0, column) : 0;
      factors[thread] = e.tensor_scale.applied_to(e.alpha, tile.group, column);
    }
    if (thread < tile.rows) probs[thread] = read_prob<T>(e.probs, tile.first_row + thread);
  }

  /// Of a tile with steps, for an epilogue that goes `by_chunks`. Needs a thread for each chunk.
  template <class T>
  INSTRIDE_DEVICE void write_chunk(const TileEpilogue& e, const BlockTile& tile, Range rows,
                                   const SharedSums& sums, unsigned thread) const {
    const int own = 8 * thread & (e.columns.width - 1),
              column = tile.column * e.columns.width + own;
    const int i = rows.begin + (8 * thread >> floor_log2(e.columns.width));
    if (i >= rows.end || column >= e.out.columns) return;
    const float4 fours[2] = {sums.at<float4>(i - rows.begin, own),
                             sums.at<float4>(i - rows.begin, own + 4)};
    float results[8];
#pragma unroll
    for (int j = 0; j < 8; ++j)
      results[j] = linear(e, reinterpret_cast<const float*>(fours)[j], i, (own & ~7) + j);
    Chunk<T>::round(results).store_global_if(true, e.out.at<T>(0, tile.first_row + i, 0) + column);
  }

  /// `threads` write some `rows` of the tile, or fill them if it has no steps.
  template <class T>
  INSTRIDE_DEVICE void write(const TileEpilogue& e, const BlockTile& tile, Range rows,
                             const SharedSums& sums, int split, int thread, int threads) const {
    const bool fills = tile.steps.size() == 0;
    const bool activates = e.epilogue_kind == Epilogue::glu, gated = activates && e.glu.gated;
    const int width = e.columns.width >> (gated ? 1 : 0), shift = floor_log2(width);
    const int own = thread & (width - 1), column = tile.column * width + own;
    if (column >= e.out.columns || thread >> shift == threads >> shift) return;

    const int gate = gated && !e.columns.spread ? e.glu.gate_column(own) : own;
    const int up = gate + (e.columns.spread ? width : e.glu.run.value());
    const float filler = fills ? filling<float>(*e.rest_is_faulty)[0] : 0;
#pragma unroll 1
    for (int i = rows.begin + (thread >> shift); i < rows.end; i += threads >> shift) {
      const int row = tile.first_row + i;
      const auto sum = [&](int index) { return sums.at<float>(i - rows.begin, index); };
      float result = filler;
      if (activates) {
        const auto rounded = [&](int index) {
          const T c{fills ? filler : fmaf(sum(index), factors[index], bias[index])};
          if (e.c.present()) *e.c.at<T>(0, row, e.columns.at(tile.column, index)) = c;
          return float{c};
        };
        const float h =
            Activated::of<GluForm::any>(e.glu, rounded(gate), gated ? rounded(up) : 0).value;
        if (!fills) result = probs[i] * h;
      } else if (!fills) {
        result = linear(e, sum(own), i, own);
        if (e.beta != 0) result = fmaf(e.beta, read_entry<T>(e.out, 0, row, column), result);
      }
      write_entry<T>(e.out, split, row, column, result);
    }
  }

  INSTRIDE_DEVICE float linear(const TileEpilogue& e, float sum, int row, int column) const {
    const float scaled = __fmul_rn(sum, factors[column]), prob = probs[row];
    const float biased =
        e.bias.present() ? fmaf(e.probs_scale_all ? 1 : prob, bias[column], scaled) : scaled;
    return __fmul_rn(biased, e.probs_scale_all ? prob : 1);
  }
};

}  // namespace instride::gemm::decode
