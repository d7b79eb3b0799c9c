// The GPU quantiser's work on one tile of float32, with its exchanges between threads made through
// arrays.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "quant/gpu/staging.hpp"

namespace instride::quant {

template <class Codec>
void quantize_by_patches(const Problem& p, const Tile& tile) {
  constexpr int kBlock = blocks_of(Codec::kFormat).elements;
  std::vector<gpu::Patch> patches;
  gpu::TileScales<Codec> tile_scales{};
  gpu::TileCodes tile_codes{};
  const bool stages = Codec::kFormat == Format::fp8_block && gpu::TileCodes::suits(p, tile);
  float x[gpu::kThreads][kRun][kRun] = {}, maxima[kTile][kTile / kBlock] = {};
  for (int thread = 0; thread < gpu::kThreads; ++thread) {
    const gpu::Patch patch = patches.emplace_back(p, tile, thread);
    for (const int bit : {1, 2}) {
      const gpu::Patch other(p, tile, thread ^ bit * gpu::Patch::lane_bit_along(p));
      ASSERT_EQ(other.own_line, patch.own_line);
      ASSERT_EQ(other.own_position, patch.own_position ^ bit * kRun);
    }
    const gpu::Source from = patch.source(p, tile, p.sources);
    for (int o = 0; o < from.outer_count; ++o) {
      for (int i = 0; i < from.inner_count; ++i) {
        const int line = p.lengthwise ? o : i;
        const float value = static_cast<const float*>(p.values.data)[from.run(o) + from.in_run(i)];
        x[thread][line][p.lengthwise ? i : o] = value;
        float& maximum = maxima[p.squares ? 0 : patch.own_line + line][patch.own_position / kBlock];
        maximum = std::max(maximum, std::fabs(value));
      }
    }
  }
  for (int thread = 0; thread < gpu::kThreads; ++thread) {
    const gpu::Patch& patch = patches[thread];
    typename Codec::Scale scales[kRun];
    std::uint64_t codes[kRun];
    for (int i = 0; i < kRun; ++i) {
      const float maximum = maxima[p.squares ? 0 : patch.own_line + i][patch.own_position / kBlock];
      const Codec codec(patch.line + i < tile.nan_line ? maximum : INFINITY,
                        p.tensor_scale != nullptr ? *p.tensor_scale : 1);
      scales[i] = codec.scale;
      codes[i] = encode_run(codec, x[thread][i]);
    }
    if (stages) {
      tile_codes.put(p, patch, codes);
    } else {
      gpu::store_codes<Codec::Element::kBits>(p, tile, patch, codes);
    }
    tile_scales.put(patch, scales);
  }
  for (int thread = 0; thread < gpu::kThreads; ++thread) {
    if (stages) tile_codes.store(p, tile, thread);
    tile_scales.store(p, tile, thread);
  }
}

}  // namespace instride::quant
