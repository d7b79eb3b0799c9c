// `gemm_stream_k`: a few rows by large weights in any format, on Hopper.
//
// Warp roles. Warp 0 finds the tiles and loads the weights with TMA. Warps 1 to 3 copy the rows of
// a, and permute them along K. Four consumer warpgroups each dequantise 64 columns in registers, as
// wgmma's left operand, and run the epilogue.
//
// Tiles. Up to 64 rows by 256 columns. A step is 128 bytes of a column, or 256 elements in GGUF.
// The blocks share the steps evenly, and the one that ends a tile adds the others' accumulators.
//
// Barriers. A full and an empty one for each stage and for each queued tile. A named barrier for
// the consumers' epilogue. In the workspace, a flag for each consumer warp.
#include "device/wgmma.cuh"
#include "gemm/decode/sm90/stream_k/partials.cuh"
#include "gemm/decode/sm90/stream_k/producer.cuh"
#include "gemm/decode/sm90/stream_k/rows.cuh"
#include "gemm/decode/sm90/stream_k/weights.cuh"
#include "gemm/decode/stream_k.hpp"

namespace instride::gemm::stream_k {
namespace {

using Warps = Roles<kConsumerWarps / 4, 64>;

/// Rows that the tile lacks hold anything, and reach only their own accumulators.
template <int Rows, int MostRows, class T, int K>
INSTRIDE_DEVICE void multiply(Accumulator<MostRows>& sums, const Fragment<T, K>& weights,
                              std::uint32_t rows) {
  Accumulator<Rows>& own = sums.template first_columns<Rows>();
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < K / 16; ++i) {
    WgmmaInstruction<Rows>::template run<T, false, false>(
        own.values, weights.slices[i], rows + (i / 4 * kPanelBytes<MostRows> + i % 4 * 32) / 16,
        true);
  }
  wgmma_commit();
  wgmma_wait<0>(own);
}

/// What a consumer keeps from one tile to the next.
struct Consumer {
  int line, offset, slice;
  std::uint32_t rows;  ///< The descriptor of its slice's rows in the first stage.
  /// Counting these itself takes half of the instructions that a `PipelineState` does.
  int stage = 0, parity = 0;

  INSTRIDE_DEVICE explicit Consumer(const Params& p)
      : line(unhoisted(p.boxes.first_line(consumer_index() / 4))),
        offset(unhoisted(p.boxes.reader_offset(consumer_index()))),
        slice(slice_of(p, 16 * (warp_index() - 4))),
        rows(__shfl_sync(kWholeWarp, shared_address(stage_at(p, 0)) + slice * p.rows_pitch, 0) /
             16) {}

  INSTRIDE_DEVICE Share share_of(const Params& p, const QueuedTile& tile) const {
    const int column = column_of(p, tile, line), last = p.epilogue.columns.count - 1;
    return {tile.group,
            {min(column, last), min(column + p.boxes.line_step(), last)},
            (tile.steps.begin << p.slice_shift) + slice,
            offset};
  }
};

/// A warpgroup waits for its own wgmma, while the three others dequantise.
template <class T, class Traits, int MostRows>
INSTRIDE_DEVICE void main_loop(Accumulator<MostRows>& sums, const Params& p, const BlockTile& tile,
                               const Share& share, Consumer& own) {
  auto& pipeline = shared_storage<Header>().pipeline;
  auto weights = weights_of<T, Traits>(p, share);
  const unsigned char* first = stage_at(p, 0) + p.rows_bytes;
  int slice = share.slice;
#pragma unroll 1
  for (int left = tile.steps.size(); left > 0; --left, slice += p.slices) {
    pipeline.full(own.stage).wait(own.parity);
    const Step step{first + own.stage * p.stage_bytes, slice, slice + p.slices};
    const std::uint32_t rows = own.rows + own.stage * p.stage_chunks;
#pragma unroll
    for (int part = 0; part < kRun<Traits> / kPart<Traits>; ++part) {
      Part<T, Traits> fragment;
      weights.dequantize(step, part, fragment);
      const std::uint32_t panels = rows + 2 * part * kPanelBytes<MostRows> / 16;
      tile.rows <= MostRows / 2 ? multiply<MostRows / 2>(sums, fragment, panels)
                                : multiply<MostRows>(sums, fragment, panels);
    }
    pipeline.empty(own.stage).warp_arrive();
    if (++own.stage == p.stages) own.stage = 0, own.parity ^= 1;
  }
  if constexpr (decltype(weights)::kFactor != 1)
    sums.scale_rows({weights.kFactor, weights.kFactor});
}

/// Sixteen rows at a time, through shared memory.
template <class T, int MostRows>
INSTRIDE_DEVICE void write_tile(Accumulator<MostRows>& sums, const Params& p,
                                const QueuedTile& tile, Range all, int line) {
  Header& header = shared_storage<Header>();
  const int thread = consumer_index();
  float* own = &header.sums[thread % 4 * 2][line];
  const int line_step = p.boxes.line_step();
  const decode::SharedSums staged{header.sums[0], Header::kSumsPitch, p.slices,
                                  kLines >> p.slice_shift};
#pragma unroll 1
  for (int first = all.begin; first < min(all.end, all.begin + MostRows); first += kFewRows) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      own[(i / 4 * 8 + i % 2) * Header::kSumsPitch + i / 2 % 2 * line_step] = sums.values[i];
    }
#pragma unroll
    for (int i = 8; i < MostRows / 2; ++i) sums.values[i - 8] = sums.values[i];
    named_sync<kConsumerThreads>();
    const Range rows{first, min(first + kFewRows, all.end)};
    if (p.epilogue.by_chunks && tile.steps.size() > 0) {
      header.inputs.write_chunk<T>(p.epilogue, tile, rows, staged, thread);
    } else {
      header.inputs.write<T>(p.epilogue, tile, rows, staged, p.in_cluster ? 0 : tile.split, thread,
                             kConsumerThreads);
    }
    named_sync<kConsumerThreads>();
  }
}

/// Each lookup in global memory would take a pass through L1 for each line that a warp meets.
INSTRIDE_DEVICE void copy_codebook(const Params& p) {
#pragma unroll
  for (int i = 0; i < quant::kLongestCodebook; i += kConsumerThreads) {
    const int index = i + consumer_index();
    shared_codebook(p)[index] = quant::kDeviceCodebooks[p.codebook + index];
  }
  named_sync<kConsumerThreads>();
}

template <class T, int MostRows>
INSTRIDE_DEVICE void consume(const Params& p) {
  Header& header = shared_storage<Header>();
  PipelineState<kQueuedTiles> queued;
  Consumer own(p);
  if (p.codebook >= 0) copy_codebook(p);
  // In this order: the next kernel may count on all that came before this one being complete.
  wait_for_previous_kernel();
  release_next_kernel();
#pragma unroll 1
  for (QueuedTile tile; (tile = warp_take_tile(queued)).rows > 0;) {
    Accumulator<MostRows> sums{};
    if (tile.steps.size() > 0) {
      if (tile.partners >= 0) header.inputs.fetch<T>(p.epilogue, tile, consumer_index());
      const Share share = own.share_of(p, tile);
      if (!p.is_quantized) {
        main_loop<T, decode::SixteenBit>(sums, p, tile, share, own);
      } else if (p.is_usual_int4 && p.boxes.line_bits == 0) {
        main_loop<T, UsualInt4<true>>(sums, p, tile, share, own);
      } else if (p.is_usual_int4) {
        main_loop<T, UsualInt4<false>>(sums, p, tile, share, own);
      } else {
        quant::with_format(p.format, [&]<class Traits>() INSTRIDE_INLINED {
          if constexpr (!Traits::kPacksLines) main_loop<T, Traits>(sums, p, tile, share, own);
        });
      }
    }
    if (tile.partners != 0) {
      const Partials<MostRows> partials(p, tile.rows);
      if (tile.partners < 0) {
        partials.pass_on(sums);
        continue;
      }
      partials.add(sums, tile.partners);
    }
    const Range rows =
        p.in_cluster ? add_in_cluster(sums, p, tile.rows, tile.split) : Range{0, tile.rows};
    write_tile<T>(sums, p, tile, rows, own.line);
    if (p.in_cluster) cluster_wait();
  }
}

template <class T, int MostRows>
__global__ void __launch_bounds__(Warps::kThreads, 1)
    stream_k_kernel(const __grid_constant__ Params p) {
  Header& header = shared_storage<Header>();
  const int warp = warp_index();
  if (warp == 0 && elect_one()) prefetch_tensor_map(p.weights);
  if (warp == 1 && elect_one()) header.pipeline.initialize(kConsumerWarps, 1 + kRowWarps);
  if (warp == 2 && elect_one()) header.queue.initialize(32 * (kConsumerWarps + kRowWarps));
  if (warp == 1 || warp == 2) publish_barriers();
  __syncthreads();
  if (warp < 4) {
    Warps::become_producer();
    warp == 0 ? produce_weights(p) : produce_rows<T, MostRows>(p, warp - 1);
  } else {
    Warps::become_consumer();
    consume<T, MostRows>(p);
  }
}

}  // namespace

template <DType Type>
Status launch_gemm(const KernelCall& call, const Launch& launch) {
  Params p;
  Grid grid{.blocks = {}, .threads = Warps::kThreads, .overlap_previous = true};
  INSTRIDE_TRY(prepare(call, launch.device, p, grid));
  using T = ElementOf<Type>;
  Status launched = p.row_tiles.height == kFewRows
                        ? launch_kernel<stream_k_kernel<T, kFewRows>>(grid, p, launch)
                        : launch_kernel<stream_k_kernel<T, kMostRows>>(grid, p, launch);
  if (launched.ok() || grid.cluster <= 2) return launched;
  // A partition of the GPU, such as a green context's, may have no room for a large cluster.
  return launch_gemm<Type>({call.work, call.gemm, {call.config.tiling, 1, 2}}, launch);
}

template Launcher launch_gemm<kCompiledType>;

}  // namespace instride::gemm::stream_k
