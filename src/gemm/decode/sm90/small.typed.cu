// `gemm_small`: dense GEMMs on Hopper whose time is mostly that of starting, such as those of few
// rows. The code is short, since each line of it is a miss in every cache.
//
// Warp roles. A block for each tile and split of K. One or two consumer warpgroups multiply and
// store, and one more warp is the TMA producer.
//
// Tiles. 64 rows a warpgroup by 64 to 256 columns, 128 bytes of K at a step. The splits of a tile
// are a cluster. They leave their accumulators over their stages, and share out the adding by
// warps. Splits too many for a cluster leave their accumulators in the workspace.
//
// Barriers. A full and an empty barrier for each stage. With split-K, one for the block and two for
// the cluster.
#include "device/launch.cuh"
#include "device/store.cuh"
#include "device/tma.cuh"
#include "gemm/decode/small.hpp"
#include "gemm/sm90/k_step.cuh"

namespace instride::gemm::small {
namespace {

using namespace device;

constexpr int kPanels = 24, kMaxStages = 8;

struct OperandBoxes {
  bool mn_major;
  int panels;
  bool is_read_once;
  int box_rows;  ///< Of a panel. The others keep what they held, and reach no stored result.
};

struct Params {
  CUtensorMap a_map, b_map;
  OperandBoxes a, b;
  int stages, steps, longer_splits;  ///< Each split has `steps`, and the first ones one more.
  int step_k;
  int cluster;
  float alpha;
  Matrix out;  ///< In float32, it has a group for each split.
  RowFormat format;
  quant::Lines a_scales, b_scales;  ///< Null unless the operands are in fp8_block.
};

template <class T, int Columns>
struct Storage {
  union {
    Tile64<T> panels[kPanels];
    float4 acc[8][Columns / 8][32];
  };
  Pipeline<kMaxStages> pipeline;
};

struct Place {
  int row, column, split;
  Range steps;

  static INSTRIDE_DEVICE Place of(const Params& p) {
    const int split = blockIdx.x, first = split * p.steps + min(split, p.longer_splits);
    return {static_cast<int>(64 * p.a.panels * blockIdx.z),
            static_cast<int>(64 * p.b.panels * blockIdx.y),
            split,
            {first, first + p.steps + (split < p.longer_splits ? 1 : 0)}};
  }
};

template <class Shared>
INSTRIDE_DEVICE void produce(const Params& p, Shared& shared, const Place& place) {
  const int bytes = (p.a.panels * p.a.box_rows + p.b.panels * p.b.box_rows) * kPanelRowBytes;
  PipelineState<kMaxStages> state;
#pragma unroll 1
  for (int step = place.steps.begin; step < place.steps.end; ++step) {
    Barrier& full = shared.pipeline.acquire(state);
    full.arrive_expecting(bytes);
    const auto* panel = shared.panels + state.stage() * (p.a.panels + p.b.panels);
    const auto load_operand = [&](const CUtensorMap& map, const OperandBoxes& boxes, int first) {
#pragma unroll 1
      for (int line = first; line < first + 64 * boxes.panels; line += 64) {
        const int k = step * p.step_k;
        stream_box(panel++->address(), map, boxes.mn_major ? line : k,
                   {boxes.mn_major ? k : line, 0, 0}, full, boxes.is_read_once);
      }
    };
    load_operand(p.b_map, p.b, place.column);
    load_operand(p.a_map, p.a, place.row);
    state.advance_within(p.stages);
  }
}

template <bool MMajorA, bool NMajorB, class T, int Columns>
INSTRIDE_DEVICE void main_loop(Accumulator<Columns> (&acc)[2], const Params& p,
                               Storage<T, Columns>& shared, int steps, int warpgroup) {
  PipelineState<kMaxStages> state, previous;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // Wait for the stage, and issue its wgmma.
    shared.pipeline.wait(state);
    const Tile64<T>* b = shared.panels + state.stage() * (p.a.panels + Columns / 64);
    const Tile64<T>* a = b + Columns / 64 + warpgroup;
    sm90::start_k_step<Columns, 0, MMajorA, NMajorB, T>(acc, {a, a}, {b, b}, step > 0);
    // Wait for the step before, and release its stage.
    wgmma_wait<1>();
    if (step > 0 && lane_index() == 0) shared.pipeline.release(previous);
    previous = state;
    state.advance_within(p.stages);
  }
  wgmma_wait<0>(acc[0]);
}

/// For operands in fp8_block. Each thread of a quad loads the scales of one step in four, four
/// steps ahead.
template <class T, int Columns>
INSTRIDE_DEVICE void fp8_main_loop(Accumulator<Columns> (&acc)[2], const Params& p,
                                   Storage<T, Columns>& shared, const Place& place, int warp) {
  float a_next[2], b_next, scales[2];
  const auto fetch = [&](int first) {
    const int step = min(first + lane_index() % 4, place.steps.end - 1);
    const auto read = [&](const quant::Lines& lines, int line) {
      return static_cast<const float*>(lines.data)[lines.index(0, line, step)];
    };
    b_next = read(p.b_scales, place.column / quant::kTile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      a_next[half] = read(p.a_scales, min(place.row + 16 * warp + acc->row(half), p.out.rows - 1));
    }
  };
  fetch(place.steps.begin);
  acc[0] = {};
  PipelineState<kMaxStages> state;
#pragma unroll 1
  for (int step = 0; step < place.steps.size(); ++step) {
    // Wait for the stage, and issue its wgmma.
    shared.pipeline.wait(state);
    const Tile64<T>* b = shared.panels + state.stage() * (p.a.panels + Columns / 64);
    wgmma_start(acc[1], k_major(reinterpret_cast<const Tile64<Fp8>&>(b[Columns / 64 + warp / 4])),
                k_major(reinterpret_cast<const Tile64<Fp8>&>(*b)), false);
    if (step % 4 == 0) {
      scales[0] = a_next[0] * b_next, scales[1] = a_next[1] * b_next;
      fetch(place.steps.begin + step + 4);
    }
    const float own[2] = {__shfl_sync(kWholeWarp, scales[0], step, 4),
                          __shfl_sync(kWholeWarp, scales[1], step, 4)};
    // Wait for it, release the stage, and promote.
    wgmma_wait<0>(acc[1]);
    shared.pipeline.empty(state.stage()).warp_arrive();
    state.advance_within(p.stages);
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) acc[0].values[i] += acc[1].values[i] * own[i / 2 % 2];
  }
}

/// Leaves the total in the warps that are `summing`.
template <class T, int Columns>
INSTRIDE_DEVICE void add_in_cluster(Accumulator<Columns>& acc, Storage<T, Columns>& shared,
                                    int splits, int warp, bool used, bool summing) {
  auto* own = reinterpret_cast<float4*>(acc.values);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i) {
    if (used) shared.acc[warp][i][lane_index()] = own[i];
  }
  cluster_sync();
  acc = {};
#pragma unroll 1
  for (int split = 0; summing && split < splits; ++split) {
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) {
      const float4 four = load_from_block(split, shared.acc[warp][i][lane_index()]);
      own[i] = {own[i].x + four.x, own[i].y + four.y, own[i].z + four.z, own[i].w + four.w};
    }
  }
}

template <int Columns>
INSTRIDE_DEVICE void store_split(const Accumulator<Columns>& acc, const Matrix& splits,
                                 const Place& place, int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + acc.row(half);
    float* target = splits.at<float>(place.split, row, place.column);
#pragma unroll
    for (int entry = 0; entry < acc.kPerRow; entry += 2) {
      if (row >= splits.rows || place.column + acc.column(entry) >= splits.columns) continue;
      reinterpret_cast<float2&>(target[acc.column(entry)]) = {acc.at(half, entry),
                                                              acc.at(half, entry + 1)};
    }
  }
}

template <class T, int Columns, bool IsFp8>
__global__ void __launch_bounds__((Columns > 128 ? 1 : 2) * kWarpgroupThreads + 32, 1)
    gemm_kernel(const __grid_constant__ Params p) {
  auto& shared = shared_storage<Storage<T, Columns>>();
  const int warp = warp_index();
  const bool loads = warp == 4 * p.a.panels;
  const Place place = Place::of(p);
  if (loads && elect_one()) {
    prefetch_tensor_map(p.b_map);
    prefetch_tensor_map(p.a_map);
    shared.pipeline.initialize(4 * p.a.panels);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();

  Accumulator<Columns> acc[2];
  if (loads) {
    if (elect_one()) produce(p, shared, place);
    __syncwarp();
  } else if constexpr (IsFp8) {
    fp8_main_loop(acc, p, shared, place, warp);
  } else {
    const auto take = [&]<bool A, bool B>() {
      main_loop<A, B>(acc, p, shared, place.steps.size(), warp / 4);
    };
    if (p.a.mn_major) {
      p.b.mn_major ? take.template operator()<true, true>()
                   : take.template operator()<true, false>();
    } else {
      p.b.mn_major ? take.template operator()<false, true>()
                   : take.template operator()<false, false>();
    }
  }
  // Epilogue: to the workspace, or through the cluster's sum to out.
  const int first_row = place.row + 16 * warp;
  const bool used = !loads && first_row < p.out.rows;
  if (p.out.dtype == DType::float32) {
    if (used) store_split(acc[0], p.out, place, first_row);
    return;
  }
  const bool stores = used && (warp & (p.cluster - 1)) == place.split;
  if (p.cluster > 1) add_in_cluster(acc[0], shared, p.cluster, warp, used, stores);
  if (stores) {
    RowFormat format = p.format;
    format.columns -= place.column;
    const auto target = [&](int half) {
      const int row = first_row + acc->row(half);
      return GlobalRow<T>{p.out.at<T>(0, row, place.column), row < p.out.rows};
    };
    warp_store<T>(acc[0], {p.alpha, p.alpha}, format, target, ShuffleTranspose{});
  }
  // A block's accumulators must outlive the others' reading.
  if (p.cluster > 1) cluster_arrive(), cluster_wait();
}

Status map_operand(CUtensorMap& map, OperandBoxes& boxes, const Operand& operand,
                   const std::optional<QuantizedOperand>& quantized, int lines) {
  const Matrix& m = operand.matrix;
  boxes = {operand.mn_major, lines / 64, false, operand.mn_major ? 64 : min(m.rows, 64)};
  const int bytes = quantized ? 1 : 2;
  const std::int64_t stride = quantized ? quantized->problem.data.line : m.row_stride();
  return make_tensor_map(map, quantized ? quantized->problem.data.data : m.data,
                         {m.columns, bytes, kPanelRowBytes / bytes},
                         {{{m.rows, stride, boxes.box_rows}, {1, 0, 1}, {1, 0, 1}}}, true);
}

template <class T, bool IsFp8>
Status launch_for(int columns, const Grid& grid, const Params& p, const Launch& launch) {
  if constexpr (!IsFp8) {
    if (columns == 192) return launch_kernel<gemm_kernel<T, 192, false>>(grid, p, launch);
    if (columns == 256) return launch_kernel<gemm_kernel<T, 256, false>>(grid, p, launch);
  }
  return columns == 64 ? launch_kernel<gemm_kernel<T, 64, IsFp8>>(grid, p, launch)
                       : launch_kernel<gemm_kernel<T, 128, IsFp8>>(grid, p, launch);
}

}  // namespace

template <DType Type>
Status launch_gemm(const KernelCall& call, const Launch& launch) {
  using T = ElementOf<Type>;
  const auto& [work, gemm, config] = call;
  const int rows = config.tiling.max_rows, columns = config.tiling.columns;
  const int splits = config.splits * config.cluster_splits;
  Params p;
  INSTRIDE_TRY(map_operand(p.a_map, p.a, work.a, gemm.a_quant, rows));
  INSTRIDE_TRY(map_operand(p.b_map, p.b, work.b, gemm.b_quant, columns));
  p.b.is_read_once = gemm.rows <= rows && gemm.columns > columns;
  p.stages = min(kPanels / (p.a.panels + p.b.panels), kMaxStages);
  p.step_k = config.tiling.step_k;
  if (gemm.b_quant)
    p.a_scales = gemm.a_quant->problem.scales, p.b_scales = gemm.b_quant->problem.scales;
  p.steps = ceil_div(gemm.k, p.step_k) / splits;
  p.longer_splits = ceil_div(gemm.k, p.step_k) % splits;
  p.cluster = config.cluster_splits;
  p.alpha = work.epilogue.alpha;
  p.out = work.epilogue.out;
  p.format = {p.out.columns, p.out.column_stride(), p.out.has_aligned_rows()};
  const Grid grid{dim3(splits, ceil_div(gemm.columns, columns), ceil_div(gemm.rows, rows)),
                  2 * rows + 32, kHopperBytes<Storage<T, 128>>, true, p.cluster};
  Status launched = gemm.b_quant ? launch_for<T, true>(columns, grid, p, launch)
                                 : launch_for<T, false>(columns, grid, p, launch);
  if (launched.ok() || p.cluster <= 2) return launched;
  // A partition of the GPU, such as a green context's, may have no room for a large cluster.
  return launch_gemm<Type>({work, gemm, {config.tiling, 1, p.cluster / 2}}, launch);
}

template Launcher launch_gemm<kCompiledType>;

}  // namespace instride::gemm::small
