// The `cpu` engine: plain loops, with a tile for each task.
#include "core/elements.hpp"
#include "core/team.hpp"
#include "quant/dequantize.hpp"
#include "quant/launchers.hpp"

namespace instride::quant::cpu {
namespace {

template <class Work>
void for_each_tile(const Problem& p, const Work& work) {
  constexpr double kMultipliesPerTile = 32.0 * kTile * kTile;  // That take as long.
  Team(Team::threads_for(kMultipliesPerTile * p.tiles), nullptr, 0)
      .share(Numbers{p.tiles}, [&](std::int64_t number, void* /*scratch*/) {
        work(p.tile(static_cast<int>(number)));
      });
}

/// 0 outside the tile.
float value_at(const Problem& p, const Tile& tile, int line, int position) {
  if (line >= tile.zero_line || position >= tile.zero_position) return 0;
  return read_element(p.dtype, p.values.data, p.value_index(tile.segment, line, position));
}

/// The largest `size(value)`. Magnitudes are ordered as their bits are, with NaN above all.
template <class Size>
float maximum_of(const Problem& p, const Tile& tile, Range lines, Range positions, Size size) {
  std::uint32_t amax = 0;
  for (int line = lines.begin; line < lines.end; ++line) {
    for (int position = positions.begin; position < positions.end; ++position) {
      amax = max(amax, bits_of(size(value_at(p, tile, line, position))));
    }
  }
  return float_of(amax);
}

float block_amax(const Problem& p, const Tile& tile, Range lines, Range positions) {
  if (lines.begin >= tile.nan_line) return float_of(kNanBits);
  return maximum_of(p, tile, lines, positions, [](float x) { return std::fabs(x); });
}

/// Of the finite values.
float tensor_amax(const Problem& p) {
  std::atomic<float> amax = 0;
  for_each_tile(p, [&](const Tile& tile) {
    const float own = maximum_of(p, tile, tile.lines, tile.positions,
                                 [](float x) { return std::isfinite(x) ? std::fabs(x) : 0; });
    float seen = amax;
    while (seen < own && !amax.compare_exchange_weak(seen, own)) {
    }
  });
  return amax;
}

template <class Encoder>
void encode(const Problem& p, const Tile& tile, const Encoder& encoder, int line, Range positions) {
  constexpr int kPerByte = 8 / Encoder::Element::kBits;
  auto* data = static_cast<std::uint8_t*>(p.data.data);
  for (int first = positions.begin; first < positions.end; first += kVector) {
    float x[kVector];
    for (int i = 0; i < kVector; ++i) x[i] = value_at(p, tile, line, first + i);
    if constexpr (Encoder::kHasLimit) {
      const float limit = Encoder::limit(p.dtype);
      for (float& value : x) value = min_number(max_number(value, -limit), limit);
    }
    const std::uint64_t quants = encode_vector(encoder, x);
    for (int i = 0; i < ceil_div(min(kVector, positions.end - first), kPerByte); ++i) {
      data[p.data.index(tile.segment.matrix, line, (tile.segment.first + first) / kPerByte + i)] =
          static_cast<std::uint8_t>(quants >> 8 * i);
    }
  }
}

template <class Encoder>
void quantize_tile(const Problem& p, const Tile& tile, float tensor_scale) {
  constexpr int kBlock = Encoder::kBlockElements;
  const int height = p.squares ? kTile : 1;
  for (int own_line = 0; own_line < tile.scale_lines; ++own_line) {
    const int top = tile.lines.begin + own_line;
    const Range lines{top, min(top + height, tile.lines.end)};
    for (int block = 0; block < kTile / kBlock; ++block) {
      const int first = tile.positions.begin + block * kBlock;
      const Range positions{first, min(first + kBlock, tile.positions.end)};
      const Encoder encoder(block_amax(p, tile, lines, positions), tensor_scale);
      if (block < tile.scale_blocks) {
        static_cast<typename Encoder::Scale*>(
            p.scales.data)[p.scale_index(tile.segment, top, first / kBlock)] = encoder.scale;
      }
      for (int line = lines.begin; line < lines.end; ++line)
        encode(p, tile, encoder, line, positions);
    }
  }
}

}  // namespace

void fill_group_ends(const Groups& groups, int length) {
  GroupEnd end;
  Group group;
  for (int index = 0; index <= groups.count; ++index) {
    group = next_group(group, groups.offsets, index, groups.count, length);
    const int size = group.owned.size();
    end = {group.owned.end, end.blocks + ceil_div(size, GroupEnd::kBlock),
           end.tiles + ceil_div(size, kTile), group.faulty};
    groups.ends[index] = end;
  }
}

void quantize_with_ends(const Problem& problem) {
  if (problem.grouped) {
    for (int line = 0; line < problem.scale_lines; ++line) {
      for (std::int64_t i = 0; i < problem.scale_count; ++i) problem.clear_scale(line, i);
    }
  }
  with_encoder(problem.format, [&]<class Encoder>() {
    float tensor_scale = 1;
    if constexpr (Encoder::kHasTensorScale) {
      tensor_scale = *problem.tensor_scale.data = Encoder::tensor_scale_for(tensor_amax(problem));
    }
    for_each_tile(problem,
                  [&](const Tile& tile) { quantize_tile<Encoder>(problem, tile, tensor_scale); });
  });
}

Status quantize(const Problem& problem, const Launch& /*launch*/) {
  if (problem.grouped) fill_group_ends(problem.groups, problem.length);
  quantize_with_ends(problem);
  return {};
}

Status dequantize(const Problem& problem, const Launch& /*launch*/) {
  if (problem.grouped) fill_group_ends(problem.groups, problem.length);
  for_each_tile(problem, [&](const Tile& tile) {
    for (int line = tile.lines.begin; line < tile.lines.end; ++line) {
      for (int position = tile.positions.begin; position < tile.positions.end; ++position) {
        write_element(problem.dtype, problem.values.data,
                      problem.value_index(tile.segment, line, position),
                      dequantized(problem, tile, line, position));
      }
    }
  });
  return {};
}

}  // namespace instride::quant::cpu
