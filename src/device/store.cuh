// Writes accumulators to global memory.
#pragma once

#include "device/chunk.cuh"
#include "device/tile.cuh"

namespace instride::device {

/// Hopper: stores four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transposed = false>
INSTRIDE_DEVICE void store_matrices(std::uint32_t address, const std::uint32_t (&words)[4]) {
#define INSTRIDE_STMATRIX(form)                                      \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                  \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]))
  if constexpr (Transposed) {
    INSTRIDE_STMATRIX(".trans");
  } else {
    INSTRIDE_STMATRIX("");
  }
#undef INSTRIDE_STMATRIX
}

/// Hopper: stores a fragment as the 16 rows of `tile` from `first_row`.
template <class T, int Rows, int Columns>
INSTRIDE_DEVICE void warp_store(SharedTile<T, Rows, Columns>& tile, int first_row,
                                const Fragment<T, Columns>& fragment) {
#pragma unroll
  for (int slice = 0; slice < fragment.kSlices; ++slice) {
    store_matrices(block_address<Role::a_k_major>(tile, first_row, slice), fragment.slices[slice]);
  }
}

/// Exchanges word i of a quad's thread j with word j of its thread i, through shuffles.
struct ShuffleTranspose {
  INSTRIDE_DEVICE void operator()(std::uint32_t (&words)[4]) const {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = (lane_index() & bit) != 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if ((i & bit) != 0) continue;
        const auto got = __shfl_xor_sync(kWholeWarp, upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? got : words[i];
        words[i + bit] = upper ? words[i + bit] : got;
      }
    }
  }
};

/// The same in two instructions instead of sixteen, on Hopper, as one warp's piece of shared
/// memory.
struct alignas(128) SharedTranspose {
  uint4 chunks[32];

  INSTRIDE_DEVICE void operator()(std::uint32_t (&words)[4]) {
    const auto address = [&](int row, int chunk) {
      return shared_address(chunks) + row * 64 + (chunk ^ (row / 2)) * 16;
    };
    __syncwarp();
    store_matrices(address(lane_index() % 8, lane_index() / 8), words);
    __syncwarp();
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address(lane_index() / 4, lane_index() % 4)));
  }
};

/// Stores the first `count`, at most 8, of the 16-bit elements in `words`.
template <class T>
INSTRIDE_DEVICE void store_elements(T* target, std::int64_t stride, int count,
                                    const std::uint32_t (&words)[4]) {
  uint4 rest = make_uint4(words[0], words[1], words[2], words[3]);
#pragma unroll 1
  for (int left = min(count, 8); left > 0; --left, target += stride) {
    *reinterpret_cast<std::uint16_t*>(target) = static_cast<std::uint16_t>(rest.x);
    rest = make_uint4(__funnelshift_r(rest.x, rest.y, 16), __funnelshift_r(rest.y, rest.z, 16),
                      __funnelshift_r(rest.z, rest.w, 16), rest.w >> 16);
  }
}

/// Scales, rounds and stores a warp's 16 rows; `target(half)` gives a GlobalRow. A transpose inside
/// each quad gives every thread 16 contiguous bytes, so no block-wide barrier is needed.
template <class T, int Columns, class Target, class Transpose>
INSTRIDE_DEVICE void warp_store(const Accumulator<Columns>& source, const float (&factors)[2],
                                const RowFormat& format, Target target, Transpose&& transpose) {
  constexpr int kChunks = ceil_div(Columns, 32);
  const int own_column = lane_index() % 4 * 8;
  const auto gather = [&](std::uint32_t(&words)[4], int half, int chunk) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int entry = min(8 * chunk + 2 * i, source.kPerRow - 2);
      words[i] = pack<T>(source.at(half, entry) * factors[half],
                         source.at(half, entry + 1) * factors[half]);
    }
    transpose(words);
  };
  const int columns = min(format.columns, Columns) - own_column;
  if (format.aligned && format.columns % 8 == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const GlobalRow<T> row = target(half);
      auto* chunks = reinterpret_cast<uint4*>(row.data + own_column);
      // A store trails its transpose by this many chunks, which hides the transpose's latency.
      constexpr int kLag = 3;
      std::uint32_t words[kChunks][4];
#pragma unroll
      for (int next = 0; next < kChunks + kLag; ++next) {
        if (next < kChunks) gather(words[next], half, next);
        const int chunk = next - kLag;
        if (chunk < 0) continue;
        store_chunk_if(row.present && 32 * chunk < columns, chunks + 4 * chunk, words[chunk]);
      }
    }
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const GlobalRow<T> row = target(half);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      std::uint32_t words[4];
      gather(words, half, chunk);
      store_elements(row.data + (own_column + 32 * chunk) * format.column_stride,
                     format.column_stride, row.present ? columns - 32 * chunk : 0, words);
    }
  }
}

/// As `warp_store`, without rounding. A quad writes 32 contiguous bytes at a time. The stores are
/// predicated by hand: after a branch, ptxas may take the caller's whole loop for divergent.
template <int Columns, class Target>
INSTRIDE_DEVICE void warp_store_unrounded(const Accumulator<Columns>& source,
                                          const float (&factors)[2], const RowFormat& format,
                                          Target target) {
  const auto store = [&]<int Count>(std::int64_t stride) INSTRIDE_INLINED {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const GlobalRow<float> row = target(half);
      const int columns = row.present ? format.columns - source.column(0) : 0;
      float* own = row.data + source.column(0) * stride;
#pragma unroll
      for (int entry = 0; entry < source.kPerRow; entry += Count) {
        const int present = source.column_step(entry) < columns;
        const float value = source.at(half, entry) * factors[half];
        if constexpr (Count == 2) {
          asm volatile(
              "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(
                  present),
              "l"(own), "f"(value), "f"(source.at(half, entry + 1) * factors[half]));
        } else {
          asm volatile(
              "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}" ::"r"(present),
              "l"(own), "f"(value));
        }
        own += (source.column_step(entry + Count) - source.column_step(entry)) * stride;
      }
    }
  };
  if (format.aligned && format.columns % 2 == 0) {
    store.template operator()<2>(1);
  } else {
    store.template operator()<1>(unhoisted(format.column_stride));
  }
}

}  // namespace instride::device
