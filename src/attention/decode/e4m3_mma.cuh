// A warp's GEMMs with K and V that lie in shared memory as E4M3, and are dequantised in registers.
//
// ldmatrix moves two bytes as one element, so a thread gets 4 neighbours out of 16 columns where
// mma.sync expects two pairs. Instead of moving the bytes, Q and O are reordered, once.
#pragma once

#include "attention/common/row_format.cuh"
#include "device/mma.cuh"
#include "quant/gpu/convert.cuh"

namespace instride::attention::decode {

/// Of every 16 columns, puts the even pairs first.
template <class T, int Rows, int Size>
INSTRIDE_DEVICE void warp_reorder_queries(SharedTile<T, Rows, Size>& q) {
  const int row = lane_index() % Rows;
#pragma unroll 2
  for (int slice = lane_index() / Rows; slice < Size / 16; slice += 32 / Rows) {
    auto& first = reinterpret_cast<uint4&>(q.bytes[q.offset(row, 2 * slice)]);
    auto& second = reinterpret_cast<uint4&>(q.bytes[q.offset(row, 2 * slice + 1)]);
    const uint4 a = first, b = second;
    first = {a.x, a.z, b.x, b.z};
    second = {a.y, a.w, b.y, b.w};
  }
}

/// S += Q Kᵀ, for Q after `warp_reorder_queries`.
template <int MmaTiles, class T, int Rows, int Keys, int Size>
INSTRIDE_DEVICE void warp_qk_e4m3(Accumulator<Keys> (&scores)[MmaTiles],
                                  const SharedTile<T, Rows, Size>& q,
                                  const SharedTile<T, Keys, Size / 2>& keys) {
  // Without an instruction for the conversion, 32 rows leave no registers for looking ahead.
#if __CUDA_ARCH__ >= 890
#pragma unroll
#else
#pragma unroll(MmaTiles == 1 ? Size / 32 : 1)
#endif
  for (int pair = 0; pair < Size / 32; ++pair) {
    std::uint32_t e4m3[Keys / 16][4];
#pragma unroll
    for (int block = 0; block < Keys / 16; ++block) {
      warp_load_block<Role::b_k_major>(e4m3[block], keys, 16 * block, pair);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      std::uint32_t a[MmaTiles][4];
#pragma unroll
      for (int m = 0; m < MmaTiles; ++m) {
        warp_load_block<Role::a_k_major>(a[m], q, 16 * m, 2 * pair + side);
      }
#pragma unroll
      for (int block = 0; block < Keys / 16; ++block) {
        const uint4 eight = quant::convert_e4m3<T>(e4m3[block][side], e4m3[block][2 + side]);
        const std::uint32_t b[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
        for (int m = 0; m < MmaTiles; ++m) {
          mma_16x16<T>(scores[m], block, a[m], b);
        }
      }
    }
  }
}

/// O += P V, with the even columns of every 16 first. P is float16 whatever Q is, since E4M3
/// reaches that type soonest.
template <int MmaTiles, class T, int Keys, int Size>
INSTRIDE_DEVICE void warp_pv_e4m3(Accumulator<Size>* out,
                                  const Fragment<Float16, Keys> (&p)[MmaTiles],
                                  const SharedTile<T, Keys, Size / 2>& values) {
  using quant::halves_of, quant::E4M3;
#pragma unroll
  for (int slice = 0; slice < Keys / 16; ++slice) {
#pragma unroll
    for (int pair = 0; pair < Size / 32; ++pair) {
      std::uint32_t e4m3[4];
      warp_load_block<Role::b_n_major>(e4m3, values, 16 * slice, pair);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        // A word holds two columns of one key and then of the next.
        const std::uint32_t early = __byte_perm(e4m3[2 * side], 0, 0x3120);
        const std::uint32_t late = __byte_perm(e4m3[2 * side + 1], 0, 0x3120);
        const std::uint32_t b[4] = {halves_of<E4M3>(early), halves_of<E4M3>(late),
                                    halves_of<E4M3, 1>(early), halves_of<E4M3, 1>(late)};
#pragma unroll
        for (int m = 0; m < MmaTiles; ++m) {
          mma_16x16<Float16>(out[m], 2 * pair + side, p[m].slices[slice], b);
        }
      }
    }
  }
}

/// Puts the columns from `warp_pv_e4m3` in order. Of every 16, a quad's thread t has
/// the pairs 2t and 2t + 1, and needs t and t + 4.
template <int Size>
INSTRIDE_DEVICE void warp_reorder_output(Accumulator<Size>& out) {
  const int lane = lane_index();
  const bool is_odd = lane % 2 == 1, is_upper = lane % 4 >= 2;
  const int partner = lane / 4 * 4 + lane % 4 / 2 + lane % 2 * 2;
#pragma unroll
  for (int first = 0; first < out.kPerRow; first += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own[4] = {out.at(half, first), out.at(half, first + 1), out.at(half, first + 2),
                            out.at(half, first + 3)};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float a = __shfl_sync(kWholeWarp, is_upper ? own[2 * i + 1] : own[2 * i], partner);
        const float b =
            __shfl_sync(kWholeWarp, is_upper ? own[2 * i] : own[2 * i + 1], partner ^ 2);
        out.at(half, first + i) = is_odd ? b : a;
        out.at(half, first + 2 + i) = is_odd ? a : b;
      }
    }
  }
}

}  // namespace instride::attention::decode
