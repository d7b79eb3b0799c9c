// The warps of `gemm_stream_k` that bring the rows of a, in the order in which the consumers hold
// K.
//
// A lone warp takes several clocks for each instruction, so the usual path has few, and a loop for
// each length of a slice.
#pragma once

#include "device/copy.cuh"
#include "device/store.cuh"
#include "gemm/decode/sm90/stream_k/params.cuh"

namespace instride::gemm::stream_k {

/// A slice of eight of the tile's rows. A stage has them in panels of 64 elements a row.
template <class T, int MostRows>
struct EightRows {
  const Params& p;
  std::uint32_t first;  ///< Of its first panel.
  const std::uint8_t* const* addresses;
  int count, first_k;

  /// As loaded, in the order of K. The chunks that two quads then read meet no bank twice.
  INSTRIDE_DEVICE std::uint32_t loaded(unsigned row, unsigned panel, unsigned chunk) const {
    return first + panel * kPanelBytes<MostRows> + row * kPanelRowBytes +
           (chunk ^ (2 * panel + row % 2)) * 16;
  }

  /// Of rows that are aligned, and do not end in this slice.
  template <int Panels>
  INSTRIDE_DEVICE void warp_copy() const {
    const unsigned own = lane_index() / 8, chunk = lane_index() % 8;
    const std::uint8_t* sources[2] = {addresses[own], addresses[own + 4]};
#pragma unroll
    for (int i = 0; i < 2 * Panels; ++i) {
      if (own + i / Panels * 4 >= count) continue;
      copy_async(loaded(own, i % Panels, chunk) + i / Panels * 4 * kPanelRowBytes,
                 sources[i / Panels] + (2U * first_k + 16 * chunk) + i % Panels * kPanelRowBytes);
    }
  }

  /// Of any rows, with zeros past K.
  INSTRIDE_DEVICE void warp_copy_any() const {
    const unsigned shift = floor_log2(p.slice_k / 8), chunk = lane_index() & ((1 << shift) - 1);
    const int left = clamp<int>(p.k - first_k - 8 * chunk, 0, 8);
    const std::int64_t offset = (left > 0 ? first_k + 8 * chunk : 0) * p.a.k_stride;
#pragma unroll 1
    for (int row = lane_index() >> shift; row < count; row += 32 >> shift) {
      const std::uint32_t target = loaded(row, chunk / 8, chunk % 8);
      const std::uint8_t* source = addresses[row] + offset;
      if (p.a.aligned) {
        copy_async(target, source, 2 * left);
      } else {
        *static_cast<Chunk<T>*>(__cvta_shared_to_generic(target)) =
            Chunk<T>::gather(left, [&](int i) { return source + i * p.a.k_stride; });
      }
    }
  }

  /// wgmma takes pair j of each of a quad's runs from chunk j of a row, which is how stmatrix
  /// stores a register. `Interleaved` is as in `Rows`.
  template <int Panels, bool Interleaved>
  INSTRIDE_DEVICE void warp_permute() const {
    constexpr int kChunks = 2 * Panels;
    const unsigned lane = lane_index(), own = lane % 4 * kChunks;
    const std::uint32_t source = loaded(lane / 4, own / 8, own % 8);
    uint4 chunks[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = *static_cast<const uint4*>(__cvta_shared_to_generic(source ^ 16 * i));
    }
    __syncwarp();
    const std::uint32_t target = first + Tile64<T>::offset(lane % 8, lane / 8);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const auto [a, b, c, d] = chunks[i];
      const std::uint32_t address = (target ^ i % 2 * 64) + i / 2 * kPanelBytes<MostRows>;
      if constexpr (Interleaved) {
        store_matrices(address, {__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632),
                                 __byte_perm(b, d, 0x5410), __byte_perm(b, d, 0x7632)});
      } else {
        store_matrices(address, {a, b, c, d});
      }
    }
  }
};

/// A step, and the warp's first turn in it. A turn is eight rows of a slice. The first of a step
/// goes to each warp in rotation, as there may be no other.
struct RowsCursor {
  PipelineState<kMostStages> state;
  int step, turn;

  INSTRIDE_DEVICE void advance(const Params& p) {
    ++step;
    state.advance_within(p.stages);
    turn = turn == 0 ? kRowWarps - 1 : turn - 1;
  }
};

template <class T, int MostRows, int Panels, bool Interleaved>
INSTRIDE_DEVICE void produce_rows(const Params& p, int warp) {
  using Eight = EightRows<T, MostRows>;
  Header& header = shared_storage<Header>();
  PipelineState<kQueuedTiles> queued;
  RowsCursor copied{{}, 0, warp}, permuted = copied;
  wait_for_previous_kernel();
#pragma unroll 1
  for (QueuedTile tile; (tile = warp_take_tile(queued)).rows > 0;) {
    if (tile.steps.size() == 0) continue;
#pragma unroll 1
    for (int i = lane_index(); i < tile.rows; i += 32) {
      const unsigned row = tile.first_row + i;
      header.rows[warp][i] =
          p.a.data + (p.a.tokens != nullptr ? p.a.tokens[row] : row) * p.a.row_stride;
    }
    __syncwarp();
    const auto each_turn = [&](const RowsCursor& at, const auto& function) {
#pragma unroll 1
      for (int turn = at.turn; (turn >> p.slice_shift) * 8 < tile.rows; turn += kRowWarps) {
        const int row = (turn >> p.slice_shift) * 8, slice = turn & ((1 << p.slice_shift) - 1);
        function(Eight{p,
                       shared_address(stage_at(p, at.state.stage())) + slice * p.rows_pitch +
                           row * kPanelRowBytes,
                       header.rows[warp] + row, min(tile.rows - row, 8),
                       ((at.step << p.slice_shift) + slice) * 64 * Panels});
      }
    };
    copied.step = permuted.step = tile.steps.begin;
#pragma unroll 1
    while (permuted.step < tile.steps.end) {
      // Copy a step, and the one after if its stage is free already.
      const int ahead = copied.step - permuted.step;
      if (ahead == 0 || (ahead == 1 && copied.step < tile.steps.end &&
                         __all_sync(kWholeWarp, header.pipeline.is_free(copied.state)))) {
        if (ahead == 0) header.pipeline.acquire_idly(copied.state);
        if (copied.step < p.a.plain_slices >> p.slice_shift) {
          each_turn(copied, [](const Eight& rows) { rows.template warp_copy<Panels>(); });
        } else {
          each_turn(copied, [](const Eight& rows) { rows.warp_copy_any(); });
        }
        wait_for_earlier_copies<1>();
        copied.advance(p);
        continue;
      }
      // Permute the first.
      if (ahead == 1) wait_for_copies();
      __syncwarp();
      each_turn(permuted,
                [](const Eight& rows) { rows.template warp_permute<Panels, Interleaved>(); });
      warp_publish_stores();
      header.pipeline.warp_commit(permuted.state);
      permuted.advance(p);
    }
  }
}

template <class T, int MostRows>
INSTRIDE_DEVICE void produce_rows(const Params& p, int warp) {
  if (p.a.interleaved) return produce_rows<T, MostRows, 4, true>(p, warp);
  if (p.slice_k == 256) return produce_rows<T, MostRows, 4, false>(p, warp);
  p.slice_k == 128 ? produce_rows<T, MostRows, 2, false>(p, warp)
                   : produce_rows<T, MostRows, 1, false>(p, warp);
}

}  // namespace instride::gemm::stream_k
