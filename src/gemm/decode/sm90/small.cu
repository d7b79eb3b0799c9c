// Small dense products on Hopper, whose time is mostly that of starting. The code is short, since
// each line of it is a miss in every cache.
//
// Warp roles. A block for each tile and part of the depth. One or two warpgroups multiply and
// store, and one more warp loads.
//
// Tiles. 64 rows a warpgroup by 64 or 128 columns, 64 of the depth at a step. The parts of a tile
// are a cluster. They leave their sums over their stages, and share out the adding by warps.
// Parts too many for a cluster leave their sums in the workspace.
//
// Barriers. A full and an empty barrier for each stage. With parts, one for the block and two for
// the cluster.
#include "device/launch.cuh"
#include "device/store.cuh"
#include "device/tma.cuh"
#include "gemm/common/auxiliary_kernels.hpp"
#include "gemm/decode/small.hpp"
#include "gemm/sm90/k_step.cuh"

namespace instride::gemm::sm90::small {
namespace {

using namespace device;

constexpr int kSquares = 24, kMostStages = 8;

struct Side {
  bool depth_outer;
  int squares;
  int box_rows;  ///< Of a square. The others keep what they held, and reach no stored result.
};

struct Params {
  CUtensorMap a_map, b_map;
  Side a, b;
  int stages, steps, larger_parts;  ///< Each part has `steps`, and the first ones one more.
  int cluster;
  float alpha;
  Matrix out;  ///< In float32, it has a group for each part.
  RowFormat format;
};

template <class T, int Columns>
struct Storage {
  union {
    Tile64<T> squares[kSquares];
    float4 sums[8][Columns / 8][32];
  };
  Pipeline<kMostStages> ring;
};

struct Place {
  int row, column, part;
  Range steps;

  static INSTRIDE_DEVICE Place of(const Params& p) {
    const int part = blockIdx.x, first = part * p.steps + min(part, p.larger_parts);
    return {static_cast<int>(64 * p.a.squares * blockIdx.z),
            static_cast<int>(64 * p.b.squares * blockIdx.y),
            part,
            {first, first + p.steps + (part < p.larger_parts ? 1 : 0)}};
  }
};

template <class Shared>
INSTRIDE_DEVICE void load(const Params& p, Shared& shared, const Place& place) {
  const int bytes = (p.a.squares * p.a.box_rows + p.b.squares * p.b.box_rows) * kPanelRowBytes;
  PipelineState<kMostStages> cursor;
#pragma unroll 1
  for (int step = place.steps.begin; step < place.steps.end; ++step) {
    Barrier& full = shared.ring.acquire(cursor);
    full.arrive_expecting(bytes);
    const auto* square = shared.squares + cursor.stage() * (p.a.squares + p.b.squares);
    const auto load_side = [&](const CUtensorMap& map, const Side& side, int first) {
#pragma unroll 1
      for (int line = first; line < first + 64 * side.squares; line += 64) {
        const int depth = step * kStepDepth;
        load_box(square++->address(), map, side.depth_outer ? line : depth,
                 {side.depth_outer ? depth : line, 0, 0}, full);
      }
    };
    load_side(p.b_map, p.b, place.column);
    load_side(p.a_map, p.a, place.row);
    cursor.advance_within(p.stages);
  }
}

template <bool TransposedA, bool TransposedB, class T, int Columns>
INSTRIDE_DEVICE void take_steps(Accumulator<Columns> (&sums)[2], const Params& p,
                                Storage<T, Columns>& shared, int steps, int warpgroup) {
  PipelineState<kMostStages> cursor, previous;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    shared.ring.wait(cursor);
    const Tile64<T>* b = shared.squares + cursor.stage() * (p.a.squares + Columns / 64);
    const Tile64<T>* a = b + Columns / 64 + warpgroup;
    start_k_step<Columns, 0, TransposedA, TransposedB, T>(sums, {a, a}, {b, b}, step > 0);
    wgmma_wait<1>();
    if (step > 0 && lane_index() == 0) shared.ring.release(previous);
    previous = cursor;
    cursor.advance_within(p.stages);
  }
  wgmma_wait<0>(sums[0]);
}

/// Leaves the total in the warps that are `summing`.
template <class T, int Columns>
INSTRIDE_DEVICE void add_in_cluster(Accumulator<Columns>& sums, Storage<T, Columns>& shared,
                                    int parts, int warp, bool used, bool summing) {
  auto* own = reinterpret_cast<float4*>(sums.values);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i) {
    if (used) shared.sums[warp][i][lane_index()] = own[i];
  }
  cluster_sync();
  sums = {};
#pragma unroll 1
  for (int part = 0; summing && part < parts; ++part) {
#pragma unroll
    for (int i = 0; i < Columns / 8; ++i) {
      const float4 four = load_from_block(part, shared.sums[warp][i][lane_index()]);
      own[i] = {own[i].x + four.x, own[i].y + four.y, own[i].z + four.z, own[i].w + four.w};
    }
  }
}

template <int Columns>
INSTRIDE_DEVICE void store_part(const Accumulator<Columns>& sums, const Matrix& parts,
                                const Place& place, int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + sums.row(half);
    float* target = parts.at<float>(place.part, row, place.column);
#pragma unroll
    for (int entry = 0; entry < sums.kPerRow; entry += 2) {
      if (row >= parts.rows || place.column + sums.column(entry) >= parts.columns) continue;
      reinterpret_cast<float2&>(target[sums.column(entry)]) = {sums.at(half, entry),
                                                               sums.at(half, entry + 1)};
    }
  }
}

template <class T, int Columns>
__global__ void __launch_bounds__(2 * kWarpgroupThreads + 32, 1)
    product_kernel(const __grid_constant__ Params p) {
  auto& shared = shared_storage<Storage<T, Columns>>();
  const int warp = warp_index();
  const bool loads = warp == 4 * p.a.squares;
  const Place place = Place::of(p);
  if (loads && elect_one()) {
    prefetch_tensor_map(p.b_map);
    prefetch_tensor_map(p.a_map);
    shared.ring.initialize(4 * p.a.squares);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();
  release_next_kernel();

  Accumulator<Columns> sums[2];
  if (loads) {
    if (elect_one()) load(p, shared, place);
    __syncwarp();
  } else {
    const auto take = [&]<bool A, bool B>() {
      take_steps<A, B>(sums, p, shared, place.steps.size(), warp / 4);
    };
    if (p.a.depth_outer) {
      p.b.depth_outer ? take.template operator()<true, true>()
                      : take.template operator()<true, false>();
    } else {
      p.b.depth_outer ? take.template operator()<false, true>()
                      : take.template operator()<false, false>();
    }
  }
  const int first_row = place.row + 16 * warp;
  const bool used = !loads && first_row < p.out.rows;
  if (p.out.dtype == DType::float32) {
    if (used) store_part(sums[0], p.out, place, first_row);
    return;
  }
  const bool stores = used && (warp & (p.cluster - 1)) == place.part;
  if (p.cluster > 1) add_in_cluster(sums[0], shared, p.cluster, warp, used, stores);
  if (stores) {
    RowFormat format = p.format;
    format.columns -= place.column;
    const auto target = [&](int half) {
      const int row = first_row + sums->row(half);
      return GlobalRow<T>{p.out.at<T>(0, row, place.column), row < p.out.rows};
    };
    warp_store<T>(sums[0], {p.alpha, p.alpha}, format, target, ShuffleTranspose{});
  }
  // A block's sums must outlive the others' reading.
  if (p.cluster > 1) cluster_arrive(), cluster_wait();
}

/// `matrix` is (lines, depth).
Status map_side(CUtensorMap& map, Side& side, const Matrix& matrix, int lines) {
  const Operand operand = operand_of(matrix, Split::none, nullptr);
  const Matrix& m = operand.matrix;
  side = {operand.depth_outer, lines / 64, operand.depth_outer ? 64 : min(m.rows, 64)};
  return make_tensor_map(map, m.data, {m.columns},
                         {{{m.rows, m.row, side.box_rows}, {1, 0, 1}, {1, 0, 1}}}, true);
}

}  // namespace

std::size_t workspace_bytes(const Plan& plan, const Product& product) {
  return plan.in_cluster() ? 0 : plan.parts * result_count(product) * sizeof(float);
}

template <class T>
Status multiply(const Plan& plan, const Program& program, const Launch& launch) {
  const Product product = with_rows_contiguous(program.product_slots[0]);
  Params p;
  INSTRIDE_TRY(map_side(p.a_map, p.a, product.a, plan.rows));
  INSTRIDE_TRY(map_side(p.b_map, p.b, product.b.transposed(), plan.columns));
  p.stages = min(kSquares / (p.a.squares + p.b.squares), kMostStages);
  p.steps = ceil_div(product.depth, kStepDepth) / plan.parts;
  p.larger_parts = ceil_div(product.depth, kStepDepth) % plan.parts;
  p.cluster = plan.in_cluster() ? plan.parts : 1;
  p.alpha = product.alpha;
  p.out = plan.in_cluster() ? product.out
                            : results_of(product, launch.workspace, DType::float32, plan.parts);
  p.format = {p.out.columns, p.out.column, p.out.has_aligned_rows()};
  const Grid grid{
      dim3(plan.parts, ceil_div(product.columns, plan.columns), ceil_div(product.rows, plan.rows)),
      2 * plan.rows + 32, kHopperBytes<Storage<T, 128>>, true, p.cluster};
  Status launched = plan.columns == 64 ? launch_kernel<product_kernel<T, 64>>(grid, p, launch)
                                       : launch_kernel<product_kernel<T, 128>>(grid, p, launch);
  if (!launched.ok()) {
    // A partition of the GPU, such as a green context's, may have no room for a large cluster.
    Plan narrower = plan;
    narrower.parts /= 2;
    return p.cluster > 2 ? multiply<T>(narrower, program, launch) : launched;
  }
  if (plan.in_cluster()) return {};
  return add_parts(p.out, plan.parts, Finish::of(product, program), program.dtype, {launch, true});
}

template Status multiply<BFloat16>(const Plan&, const Program&, const Launch&);
template Status multiply<Float16>(const Plan&, const Program&, const Launch&);

}  // namespace instride::gemm::sm90::small
