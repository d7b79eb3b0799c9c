// The decode GEMM's epilogue. Its results are few, so it takes them one at a time, in any layout.
#pragma once

#include "gemm/decode/gpu/params.cuh"
#include "gemm/epilogue/activation.cuh"

namespace instride::gemm::decode {

/// The consumers call this while their first stage is on its way.
template <class T>
INSTRIDE_DEVICE void fetch_for_epilogue(const Params& p, const BlockTile& tile, int thread) {
  const EpilogueParams& e = p.epilogue;
  Header& header = shared_storage<Header>();
  if (thread < p.columns.width) {
    const int column = p.columns.existing(tile.column, thread);
    header.bias[thread] = e.bias.present() ? read_entry<T>(e.bias, tile.group, 0, column) : 0;
    header.factors[thread] = p.tensor_scale.applied_to(e.alpha, tile.group, column);
  }
  if (thread < tile.rows) header.probs[thread] = read_prob<T>(e.probs, tile.first_row + thread);
}

/// The whole block adds up its warps' accumulators, which lie over the stages, and writes the tile.
/// A tile with no steps is filled instead.
template <class T>
INSTRIDE_DEVICE void write_tile(const Params& p, const BlockTile& tile) {
  const EpilogueParams& e = p.epilogue;
  const Header& header = shared_storage<Header>();
  const bool activates = e.epilogue_kind == Epilogue::glu, gated = activates && e.glu.gated;
  const int width = p.columns.width / (gated ? 2 : 1), shift = floor_log2(width);
  const int own = threadIdx.x & (width - 1), column = tile.column * width + own;
  if (column >= e.out.columns || threadIdx.x >> shift == blockDim.x >> shift) return;

  const int gate = gated && !p.columns.spread ? e.glu.gate_column(own) : own;
  const int up = gate + (p.columns.spread ? width : e.glu.run.value());
  const int pitch = p.shape.sums_pitch();
  const bool fills = tile.steps.size() == 0;
  const float filler = fills ? filling<float>(p.faulty[p.groups])[0] : 0;
#pragma unroll 1
  for (int i = threadIdx.x >> shift; i < tile.rows; i += blockDim.x >> shift) {
    const auto gemm = [&](int index) {
      const float* sums = reinterpret_cast<const float*>(first_stage()) + i * pitch + index;
      float sum = 0;
#pragma unroll 2
      for (int warp = 0; warp < p.shape.warps_k; ++warp) sum += sums[warp * p.shape.rows * pitch];
      return sum * header.factors[index];
    };
    const int row = tile.first_row + i;
    const float prob = header.probs[i];
    float result = filler;
    if (activates) {
      const auto rounded = [&](int index) {
        const T c{fills ? filler : gemm(index) + header.bias[index]};
        if (e.c.present()) *e.c.at<T>(0, row, p.columns.at(tile.column, index)) = c;
        return float{c};
      };
      const float h =
          Activated::of<GluForm::any>(e.glu, rounded(gate), gated ? rounded(up) : 0).value;
      if (!fills) result = prob * h;
    } else if (!fills) {
      result = gemm(own);
      if (e.bias.present()) result = fmaf(e.probs_scale_all ? 1 : prob, header.bias[own], result);
      if (e.probs_scale_all) result *= prob;
      if (e.beta != 0) result = fmaf(e.beta, read_entry<T>(e.out, 0, row, column), result);
    }
    write_entry<T>(e.out, blockIdx.z, row, column, result);
  }
}

}  // namespace instride::gemm::decode
