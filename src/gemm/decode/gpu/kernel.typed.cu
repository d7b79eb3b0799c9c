// `gemm_decode`: a few rows by weights in any format, on both GPU engines.
//
// A block has one tile. Two producer warps copy bytes with cp.async, and know no format. The
// consumer warps split the tile along N and K: each dequantises its 32 columns by 128 of K in
// registers, as the wide operand of mma.sync. A stage has a full and an empty mbarrier. At the end
// the warps' accumulators meet in shared memory, and are added in the order of K.
#include "device/mma.cuh"
#include "gemm/decode/decode.hpp"
#include "gemm/decode/gpu/producer.cuh"
#include "gemm/decode/gpu/weights.cuh"

namespace instride::gemm::decode {
namespace {

/// Every warp finds it for itself.
INSTRIDE_DEVICE BlockTile own_tile(const Params& p) {
  const int row_tile = p.column_tiles.divide(blockIdx.x), split = blockIdx.z;
  Range steps{0, p.steps};
  if (p.splits > 1) steps = {split * p.steps / p.splits, (split + 1) * p.steps / p.splits};
  return p.row_tiles.warp_find(row_tile, blockIdx.x - row_tile * p.column_tiles.value(), steps);
}

/// A consumer thread's four columns of the tile, and its run of 32 in each step.
struct Share {
  int first_column, column_step;
  int run;

  /// `Traits` only spares tests.
  template <class Traits = quant::DefaultTraits>
  static INSTRIDE_DEVICE Share own(const Params& p) {
    const int thread = unhoisted(threadIdx.x) - kProducerThreads;
    const int warp = thread / 32, quad = thread / 4 % 8;
    // Either order of the columns gives the same sums. This one meets no bank twice.
    const bool adjacent =
        !Traits::kIsGguf &&
        (p.layout.data.is_n_major() ||
         (p.layout.thread_bytes == 16 && p.layout.scales_place != Scales::in_blocks));
    const bool as_awq = !Traits::kIsGguf && p.layout.data.line_bits == 4;
    const int first = as_awq ? quad / 2 * 8 + quad % 2 : adjacent ? 4 * quad : quad;
    return {(warp & (p.shape.warps_n - 1)) * kWarpColumns + first,
            as_awq     ? 2
            : adjacent ? 1
                       : 8,
            (warp >> floor_log2(p.shape.warps_n)) * 4 + thread % 4};
  }

  INSTRIDE_DEVICE int column(int i) const { return first_column + i * column_step; }
};

/// Each format's loop finds its own. Were they shared, one loop's spills would be every loop's.
template <class Traits>
INSTRIDE_DEVICE Offsets own_offsets(const Params& p) {
  const BlockTile& tile = shared_storage<Header>().tile;
  const Layout& layout = p.layout;
  const Source &data = layout.data, &scales = layout.scales;
  const Share share = Share::own<Traits>(p);
  const int block = share.run * kThreadK / Traits::kBlockElements;
  Offsets offsets{.run = static_cast<unsigned>(share.run),
                  .group = tile.group,
                  .first_column = p.columns.existing(tile.column, share.first_column)};
  if (Traits::kScaleBytes > 0 && data.is_n_major()) {
    // AWQ's odd columns are the upper half of a word.
    const int column = share.first_column, odd = Traits::kPacksLines ? column % 2 : 0;
    offsets.data = data.offset + share.run * (layout.thread_bytes * data.pitch + kGapBytes) +
                   (column - odd) * data.line_bits / 8 + 2 * odd;
  } else {
    offsets.data = data.offset + share.first_column * data.pitch +
                   (Traits::kIsGguf ? block * Traits::kBlockBytes
                    : Traits::kScaleBytes > 0
                        ? share.run * layout.thread_bytes
                        : Layout::swizzled(share.first_column, 2 * kThreadK * share.run));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = p.columns.existing(tile.column, share.column(i));
    if constexpr (Traits::kScaleBytes == 1) {
      offsets.of_column[i] =
          unhoisted(scales.offset + block * layout.block_stride +
                    share.column(i) * (scales.is_n_major() ? 1 : scales.pitch) +
                    skew_of(scales, low_bits(layout.scales_line(tile.group, column)), 0));
    } else if constexpr (Traits::kScaleBytes == 4) {
      offsets.of_column[i] = unhoisted((p.float_scales.squares ? column / quant::kTile : column) *
                                       static_cast<int>(p.float_scales.scales.line));
    } else {
      offsets.of_column[i] = low_bits(layout.data_line(tile.group, column));
    }
  }
  offsets.data = unhoisted(offsets.data);
  return offsets;
}

/// A warp's main loop, for a tile of up to `Rows` rows. Rows that the tile lacks hold anything, and
/// reach only their own accumulators.
template <class T, class Traits, int Rows, int MostRows>
INSTRIDE_DEVICE void consume(float (&sums)[MostRows / 8][8], const Params& p, Range steps,
                             const Offsets& offsets, unsigned a_offset) {
  const Layout& layout = p.layout;
  auto& pipeline = shared_storage<Header>().pipeline;
  PipelineState<kMostStages> state;
  ScalesAhead<Traits> scales(p, offsets, steps.begin);
#pragma unroll 1
  for (int step = steps.begin; step < steps.end; ++step) {
    pipeline.wait(state);
    const unsigned char* stage = first_stage() + state.stage() * layout.stage_bytes;
    auto weights = weights_of<T, Traits>({layout, offsets, scales, stage, step});
    scales.fetch(step + 1);
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      // Dequantise 8 of K in each column.
      std::uint32_t pairs[4][4];
      weights.dequantize(eighth, pairs);
      // Multiply them by the same 8 of K in each row.
#pragma unroll
      for (int n = 0; n < Rows / 8; ++n) {
        const auto a = Chunk<T>::load(stage + (a_offset ^ 16 * eighth) + 8 * n * layout.a.pitch);
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            mma_16x8<T>(sums[n] + 2 * i,
                        {pairs[i][j], pairs[i + 1][j], pairs[i][j + 1], pairs[i + 1][j + 1]},
                        a.words[j], a.words[j + 1]);
          }
        }
      }
    }
    __syncwarp();
    if (lane_index() == 0) pipeline.release(state);
    state.advance_within(p.stages);
  }
}

/// A consumer's whole part. It leaves its accumulators over the stages.
template <class T, int MostRows>
INSTRIDE_DEVICE void multiply_share(const Params& p, const BlockTile& tile) {
  float sums[MostRows / 8][8] = {};
  const auto consume_as = [&]<class Traits>() INSTRIDE_INLINED {
    const Offsets offsets = own_offsets<Traits>(p);
    const unsigned a_offset =
        unhoisted(lane_index() / 4 * p.layout.a.pitch +
                  Layout::swizzled(lane_index() / 4, 2 * kThreadK * offsets.run));
    // A warp whose share of the last step lies past K leaves that step out.
    const int first_k = __shfl_sync(kWholeWarp, offsets.run, 0) * kThreadK;
    Range steps = tile.steps;
    if ((steps.end - 1) * p.shape.step_k() + first_k >= p.k) --steps.end;
    if constexpr (MostRows > kFewRows) {
      if (tile.rows <= MostRows / 2) {
        return consume<T, Traits, MostRows / 2, MostRows>(sums, p, steps, offsets, a_offset);
      }
    }
    consume<T, Traits, MostRows, MostRows>(sums, p, steps, offsets, a_offset);
  };
  if (p.layout.scales_place == Scales::none) {
    consume_as.template operator()<SixteenBit>();
  } else {
    quant::with_format(p.format, consume_as);
  }

  named_sync(0, p.shape.consumer_threads());
  const Share share = Share::own(p);
  const int pitch = p.shape.sums_pitch();
  float* own = reinterpret_cast<float*>(first_stage()) +
               (share.run / 4 * p.shape.rows + share.run % 4 * 2) * pitch;
#pragma unroll
  for (int n = 0; n < MostRows / 8; ++n) {
    if (8 * n >= p.shape.rows) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) own[(8 * n + i % 2) * pitch + share.column(i / 2)] = sums[n][i];
  }
}

/// The whole block adds up its warps' accumulators, and writes the tile.
template <class T>
INSTRIDE_DEVICE void write_tile(const Params& p) {
  const Header& header = shared_storage<Header>();
  const BlockTile tile = header.tile;
  const int pitch = p.shape.sums_pitch();
  const SharedSums sums{reinterpret_cast<const float*>(first_stage()), pitch, p.shape.warps_k,
                        p.shape.rows * pitch};
  header.inputs.write<T>(p.epilogue, tile, {0, tile.rows}, sums, blockIdx.z, threadIdx.x,
                         blockDim.x);
}

template <class T, int MostRows>
__global__ void __launch_bounds__(most_threads(MostRows))
    decode_kernel(const __grid_constant__ Params p) {
  const int consumer = static_cast<int>(threadIdx.x) - kProducerThreads;
  if (consumer == 0) {
    shared_storage<Header>().pipeline.initialize(p.shape.consumer_threads() / 32,
                                                 kProducerThreads + kProducerThreads / 32);
  }
  if (!p.weights_are_ready) wait_for_previous_kernel();
  const BlockTile tile = own_tile(p);
  if (consumer == 0) shared_storage<Header>().tile = tile;
  __syncthreads();

  if (consumer < 0) {
    if (tile.rows > 0 && tile.steps.size() > 0) produce<MostRows>(p, tile);
    wait_for_previous_kernel();
  } else {
    // In this order: the next kernel may count on all that came before this one being complete.
    wait_for_previous_kernel();
    release_next_kernel();
    if (tile.rows > 0 && tile.steps.size() > 0) {
      shared_storage<Header>().inputs.fetch<T>(p.epilogue, tile, consumer);
      multiply_share<T, MostRows>(p, tile);
    }
  }
  __syncthreads();
  write_tile<T>(p);
}

}  // namespace

template <DType Type>
Status launch_gemm(const KernelCall& call, const Launch& launch) {
  using T = ElementOf<Type>;
  const auto& [work, gemm, config] = call;
  const Schedule& schedule = work.schedule;
  const TileShape shape = TileShape::of(config.tiling);
  const Layout layout = layout_of(gemm, shape);
  const int steps = ceil_div(gemm.k, shape.step_k());
  const Memory memory(shape, layout.stage_bytes, ceil_div(steps, config.splits),
                      Memory::share(launch.device, config.tiling.slots / launch.device.sm_count));
  const bool grouped = gemm.grouping == Grouping::m;
  const TileEpilogue epilogue = TileEpilogue::of(work, gemm, shape.columns());
  const quant::Problem b = gemm.b_quant ? gemm.b_quant->problem : quant::Problem{};
  const Params p{.shape = shape,
                 .stages = memory.stages,
                 .steps = steps,
                 .splits = config.splits,
                 .k = gemm.k,
                 .column_tiles = Divisor(schedule.column_tiles),
                 .format = b.format,
                 .weights_are_ready = grouped && work.scheduled,
                 .row_tiles = RowTiles::of(schedule, shape.rows),
                 .tokens = work.a.tokens,
                 .columns = epilogue.columns,
                 .layout = layout,
                 .float_scales = {b.scales, b.zeros, b.scale_dtype, b.squares, b.zero_offset,
                                  b.blocks_in_scale},
                 .epilogue = epilogue};
  const int row_tiles = grouped ? schedule.row_tiles : ceil_div(gemm.rows, shape.rows);
  const Grid grid{.blocks = dim3(schedule.column_tiles * row_tiles, 1, config.splits),
                  .threads = kProducerThreads + shape.consumer_threads(),
                  .shared_bytes = memory.bytes,
                  .overlap_previous = true,
                  .most_shared_bytes = Memory::share(launch.device, 1)};
  return shape.rows <= kFewRows ? launch_kernel<decode_kernel<T, kFewRows>>(grid, p, launch)
                                : launch_kernel<decode_kernel<T, kMostRows>>(grid, p, launch);
}

template Launcher launch_gemm<kCompiledType>;

}  // namespace instride::gemm::decode
