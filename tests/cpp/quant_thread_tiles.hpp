// The GPU quantiser's work on one tile of float32, with its exchanges between threads made through
// arrays.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "quant/gpu/coalesced_stores.hpp"

namespace instride::quant {

template <class Encoder>
void quantize_by_thread_tiles(const Problem& p, const Tile& tile) {
  constexpr int kBlock = Encoder::kBlockElements;
  std::vector<gpu::ThreadTile> thread_tiles;
  gpu::SharedScales<Encoder> shared_scales{};
  gpu::SharedData shared_data{};
  const bool stages = Encoder::kSuitsFp8Wgmma && gpu::SharedData::suits(p, tile);
  float x[gpu::kThreads][kVector][kVector] = {}, maxima[kTile][kTile / kBlock] = {};
  for (int thread = 0; thread < gpu::kThreads; ++thread) {
    const gpu::ThreadTile thread_tile = thread_tiles.emplace_back(p, tile, thread);
    for (const int bit : {1, 2}) {
      const gpu::ThreadTile other(p, tile, thread ^ bit * gpu::ThreadTile::lane_bit_along(p));
      ASSERT_EQ(other.own_line, thread_tile.own_line);
      ASSERT_EQ(other.own_position, thread_tile.own_position ^ bit * kVector);
    }
    const gpu::Source from = thread_tile.source(p, tile, p.sources);
    for (int o = 0; o < from.outer_count; ++o) {
      for (int i = 0; i < from.inner_count; ++i) {
        const int line = p.lengthwise ? o : i;
        const float value =
            static_cast<const float*>(p.values.data)[from.vector(o) + from.in_vector(i)];
        x[thread][line][p.lengthwise ? i : o] = value;
        float& amax =
            maxima[p.squares ? 0 : thread_tile.own_line + line][thread_tile.own_position / kBlock];
        amax = std::max(amax, std::fabs(value));
      }
    }
  }
  for (int thread = 0; thread < gpu::kThreads; ++thread) {
    const gpu::ThreadTile& thread_tile = thread_tiles[thread];
    typename Encoder::Scale scales[kVector];
    std::uint64_t quants[kVector];
    for (int i = 0; i < kVector; ++i) {
      const float amax =
          maxima[p.squares ? 0 : thread_tile.own_line + i][thread_tile.own_position / kBlock];
      const Encoder encoder(thread_tile.line + i < tile.nan_line ? amax : INFINITY,
                            p.tensor_scale.data != nullptr ? *p.tensor_scale.data : 1);
      scales[i] = encoder.scale;
      quants[i] = encode_vector(encoder, x[thread][i]);
    }
    if (stages) {
      shared_data.put(p, thread_tile, quants);
    } else {
      gpu::store_data<Encoder::Element::kBits>(p, tile, thread_tile, quants);
    }
    shared_scales.put(thread_tile, scales);
  }
  for (int thread = 0; thread < gpu::kThreads; ++thread) {
    if (stages) shared_data.store(p, tile, thread);
    shared_scales.store(p, tile, thread);
  }
}

}  // namespace instride::quant
