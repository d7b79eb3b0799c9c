// Small dense products on Hopper, whose time is mostly that of starting. The code is short, since
// each line of it is a miss in every cache.
//
// Warp roles. A block for each tile and part of the depth. One or two warpgroups multiply and
// store, and one more warp loads.
//
// Tiles. 64 rows a warpgroup by 64 or 128 columns, 64 of the depth at a step. The parts of a tile
// are a cluster. They leave their sums over their stages, and share out the adding by warps.
//
// Barriers. A full and an empty barrier for each stage. With parts, one for the block and two for
// the cluster.
#include "device/launch.cuh"
#include "device/store.cuh"
#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "gemm/sm90/small_plan.hpp"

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
  int stages, steps, parts;
  float alpha;
  Matrix out;
  RowFormat format;
};

template <class T, int Columns>
struct Storage {
  union {
    Square<T> squares[kSquares];
    float4 sums[8][Columns / 8][32];
  };
  Ring<kMostStages> ring;
};

struct Place {
  int row, column, part;
  Range steps;

  static INSTRIDE_DEVICE Place of(const Params& p) {
    const int part = blockIdx.x, shift = floor_log2(p.parts);
    return {static_cast<int>(64 * p.a.squares * blockIdx.z),
            static_cast<int>(64 * p.b.squares * blockIdx.y),
            part,
            {p.steps * part >> shift, p.steps * (part + 1) >> shift}};
  }
};

template <class Shared>
INSTRIDE_DEVICE void load(const Params& p, Shared& shared, const Place& place) {
  const int bytes = (p.a.squares * p.a.box_rows + p.b.squares * p.b.box_rows) * kPanelRowBytes;
  Cursor<kMostStages> cursor;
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
  Cursor<kMostStages> cursor, previous;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    shared.ring.wait(cursor);
    const Square<T>* b = shared.squares + cursor.stage() * (p.a.squares + Columns / 64);
    const Square<T>* a = b + Columns / 64 + warpgroup;
    warpgroup_multiply_squares<Columns, 0, TransposedA, TransposedB, T>(sums, {a, a}, {b, b},
                                                                        step > 0);
    warpgroup_wait<1>();
    if (step > 0 && lane_index() == 0) shared.ring.release(previous);
    previous = cursor;
    cursor.advance_within(p.stages);
  }
  warpgroup_wait<0>(sums[0]);
}

/// Leaves the total in the warps that are `summing`.
template <class T, int Columns>
INSTRIDE_DEVICE void add_parts(Accumulator<Columns>& sums, Storage<T, Columns>& shared, int parts,
                               int warp, bool used, bool summing) {
  auto* own = reinterpret_cast<float4*>(sums.values);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Columns / 8; ++i) {
    if (used) shared.sums[warp][i][lane_index()] = own[i];
  }
  cluster_meet();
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
  const bool stores = used && (warp & (p.parts - 1)) == place.part;
  if (p.parts > 1) add_parts(sums[0], shared, p.parts, warp, used, stores);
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
  if (p.parts > 1) pair_arrive(), pair_wait();
}

/// `matrix` is (lines, depth).
Status map_side(CUtensorMap& map, Side& side, const Matrix& matrix, int lines) {
  const Operand operand = operand_of(matrix, Split::none, nullptr);
  const Matrix& m = operand.matrix;
  side = {operand.depth_outer, lines / 64, operand.depth_outer ? 64 : lesser(m.rows, 64)};
  return make_tensor_map(map, m.data, {m.columns},
                         {{{m.rows, m.row, side.box_rows}, {1, 0, 1}, {1, 0, 1}}}, true);
}

}  // namespace

template <class T>
Status multiply(const Plan& plan, const Product& given, const Launch& launch) {
  const Product product = with_rows_contiguous(given);
  Params p;
  INSTRIDE_TRY(map_side(p.a_map, p.a, product.a, plan.rows));
  INSTRIDE_TRY(map_side(p.b_map, p.b, product.b.transposed(), plan.columns));
  p.stages = lesser(kSquares / (p.a.squares + p.b.squares), kMostStages);
  p.steps = ceil_div(product.depth, kStepDepth);
  p.parts = plan.parts;
  p.alpha = product.alpha;
  p.out = product.out;
  p.format = {p.out.columns, p.out.column, p.out.has_aligned_rows()};
  const Grid grid{
      dim3(plan.parts, ceil_div(product.columns, plan.columns), ceil_div(product.rows, plan.rows)),
      2 * plan.rows + 32, kHopperBytes<Storage<T, 128>>, true, plan.parts};
  return plan.columns == 64 ? launch_kernel<product_kernel<T, 64>>(grid, p, launch)
                            : launch_kernel<product_kernel<T, 128>>(grid, p, launch);
}

template Status multiply<BFloat16>(const Plan&, const Product&, const Launch&);
template Status multiply<Float16>(const Plan&, const Product&, const Launch&);

}  // namespace instride::gemm::sm90::small
