// The kernels before and after the attending one, and the launch of all three.
#include "attention/common/row_fill.cuh"
#include "attention/common/warp_rows.cuh"
#include "attention/decode/decode.hpp"
#include "attention/decode/params.cuh"
#include "device/scan.cuh"

namespace instride::attention {
namespace split {
namespace {

constexpr int kMostPlanWarps = 32;
constexpr int kMergeWarps = 4;
/// That is 64 registers, which `Config::kRegisters` leaves free.
constexpr int kResidentMergeBlocks = 8;

/// Overlapping sequences can ask for any amount of work. Counts stop here, short of overflowing.
constexpr std::int64_t kMostCount = 0x7f000000;

INSTRIDE_DEVICE int bounded(std::int64_t count) {
  return static_cast<int>(min(count, std::int64_t{kMostCount}));
}

struct BoundedSum {
  INSTRIDE_DEVICE int operator()(int a, int b) const { return bounded(std::int64_t{a} + b); }
};

INSTRIDE_DEVICE Demand warp_total(const Demand& own) {
  return {warp_sum(own.tiles), warp_sum(own.queries), warp_sum(own.tile_keys),
          warp_sum(own.query_keys), __reduce_max_sync(kWholeWarp, own.longest)};
}

/// Sums in a fixed order, so that every run cuts alike.
template <class RequestOf>
INSTRIDE_DEVICE Demand block_demand(const Params& params, const RequestOf& request_of) {
  __shared__ Demand of_warps[kMostPlanWarps];
  Demand own{};
  for (unsigned batch = threadIdx.x; batch < params.problem.batch; batch += blockDim.x) {
    own.add(request_of(static_cast<int>(batch)), params.packing);
  }
  own = warp_total(own);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_total(lane_index() < blockDim.x / 32 ? of_warps[lane_index()] : Demand{});
}

INSTRIDE_DEVICE void block_write_remainder(const Problem& problem, Remainder* remainder) {
  __shared__ int first, end;
  if (threadIdx.x == 0) first = problem.batch, end = 0;
  __syncthreads();
  for (int batch = threadIdx.x; batch < problem.batch; batch += blockDim.x) {
    if (problem.queries.sequence(batch).length <= problem.most_split_queries) continue;
    atomicMin(&first, batch);
    atomicMax(&end, batch + 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) *remainder = {0, {min(first, end), end}};
}

/// The first block plans, and gives spoiled sequences no work. The others write the remainder, the
/// rows of no sequence and those sequences' NaN.
template <bool Faulty>
INSTRIDE_DEVICE void plan(const Params& params) {
  const Problem& problem = params.problem;
  const Faults faults = Faulty ? Faults::of(problem) : Faults{};
  if (blockIdx.x > 0) {
    if (blockIdx.x == 1 && params.remainder != nullptr)
      block_write_remainder(problem, params.remainder);
    const unsigned warp = (blockIdx.x - 1) * (blockDim.x / 32) + warp_index();
    const unsigned warps = (gridDim.x - 1) * (blockDim.x / 32);
    const auto output = GappedOutput::of_forward(problem);
    return Faulty ? warp_mark_faults(problem, faults, output, warp, warps)
                  : warp_clear_gaps(problem, output, warp, warps);
  }
  const auto request_of = [&](int batch) {
    const bool asks = batch < problem.batch && !(Faulty && faults.spoils(problem, batch));
    return asks ? Request::of(problem, batch) : Request{};
  };
  const Cutter& cutter = params.cutter;
  const int piece_keys =
      problem.deterministic ? 0 : cutter.piece_keys(block_demand(params, request_of), params.teams);

  __shared__ BlockScan<BoundedSum>::Shared shared;
  BlockScan<BoundedSum> scan_slots(shared), scan_tiles(shared), scan_parts(shared);
  for (int first = 0; first < problem.batch; first += static_cast<int>(blockDim.x)) {
    const int batch = first + static_cast<int>(threadIdx.x);
    const Request request = request_of(batch);
    Cut cut = cutter.cut(request, piece_keys);
    const auto slots = scan_slots(cut.slots(request.queries));
    if (slots.through > cutter.slots()) cut = Cut::of(request.keys.size(), 1);
    const Placement own = Placement::after(cut, request.queries, params.packing, cutter);
    const auto tiles = scan_tiles(own.first_tile);
    const auto parts = scan_parts(own.first_part);
    if (batch < problem.batch) {
      params.placements[batch] = {cut, slots.before, tiles.before, parts.before};
    }
    if (batch == problem.batch - 1) {
      *params.counts = {params.workers,
                        bounded(std::int64_t{tiles.through} * params.packing.lanes.value()),
                        bounded(std::int64_t{parts.through} * problem.heads)};
    }
  }
}

__global__ void __launch_bounds__(32 * kMostPlanWarps)
    plan_kernel(const __grid_constant__ Params params) {
  release_next_kernel();
  if (!block_finds_fault(params.problem)) return plan<false>(params);
  plan<true>(params);
}

/// Four columns of a result over some pieces, not yet divided by the total.
struct Partial {
  Weight weight{-kInfinity, 0.0f};
  float4 values{};

  INSTRIDE_DEVICE void add(const Partial& other) {
    const float top = fmaxf(weight.peak, other.weight.peak);
    const auto share = [&](float peak) {
      return peak == top ? 1.0f : fast_exp2((peak - top) * kLog2E);
    };
    const float own_share = share(weight.peak), other_share = share(other.weight.peak);
    const auto mix = [&](float a, float b) { return fmaf(a, own_share, b * other_share); };
    weight = {top, mix(weight.total, other.weight.total)};
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y),
              mix(values.z, other.values.z), mix(values.w, other.values.w)};
  }

  INSTRIDE_DEVICE Partial of_lane(int lane) const {
    const auto get = [&](float value) { return __shfl_sync(kWholeWarp, value, lane); };
    return {{get(weight.peak), get(weight.total)},
            {get(values.x), get(values.y), get(values.z), get(values.w)}};
  }
};

/// Of the results from `first` on. The lanes below 2^`width_shift` receive the sum.
INSTRIDE_DEVICE Partial warp_add_pieces(const Params& params, std::int64_t first, int pieces,
                                        int width_shift, int column) {
  constexpr int kAtOnce = 4;
  const int columns = params.cutter.columns();
  const Weight* weights = params.weights + first;
  const float* values = params.values + first * columns + min(column, columns - 4);
  const int depth = 32 >> width_shift;
  Partial sum;
#pragma unroll 1
  for (int start = lane_index() >> width_shift; start < pieces; start += kAtOnce * depth) {
    Partial loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int piece = min(start + i * depth, pieces - 1);
      loaded[i] = {weights[piece], *reinterpret_cast<const float4*>(values + piece * columns)};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum.add(start + i * depth < pieces ? loaded[i] : Partial{});
  }
#pragma unroll 1
  for (int bit = 1 << width_shift; bit < 32; bit *= 2) sum.add(sum.of_lane(lane_index() ^ bit));
  return sum;
}

template <class T>
INSTRIDE_DEVICE void warp_merge(const Params& params, int number) {
  const Problem& p = params.problem;
  const int place = number / p.heads;
  const int head = number - place * p.heads;
  const int batch = params.warp_find_sequence<&Placement::first_part>(place);
  const Placement placement = params.placement(batch);
  const int outer = p.queries.sequence(batch).outer;
  const float gain = p.dropout.gain * p.v_scale.of(head / params.packing.group);
  const float sink = p.sinks.data != nullptr ? read_value<T>(p.sinks, batch, head) : -kInfinity;
  const Merging merging = Merging::of(placement.cut.pieces, params.cutter.columns());
  const int query = (place - placement.first_part) / merging.parts;
  const int part = place - placement.first_part - query * merging.parts;
  const int width = 1 << merging.width_shift;
  const int column = 4 * (part * width + (lane_index() & (width - 1)));

  wait_for_previous_kernel();
  release_next_kernel();
  Partial sum = warp_add_pieces(params, params.first_result(placement, query, head),
                                placement.cut.pieces, merging.width_shift, column);
  // An absent sink weighs nothing beside a key, and gives a row without keys a total of 1.
  sum.add({{sink, 1.0f}});
  if (lane_index() >= width) return;
  if (column == 0 && p.lse.data != nullptr) {
    *p.lse.at<float>(outer, query, head) = fmaf(fast_log2(sum.weight.total), kLn2, sum.weight.peak);
  }
  const float factor = gain * fast_reciprocal(sum.weight.total);
  const float4 four{sum.values.x * factor, sum.values.y * factor, sum.values.z * factor,
                    sum.values.w * factor};
  if (p.out.wide) {
    return Chunk<float>::round({four.x, four.y, four.z, four.w})
        .store_global(p.out.at<float>(outer, query, head) + column * p.out.column, p.out.column,
                      params.out.aligned, p.value_size - column);
  }
  const std::uint32_t words[4] = {pack<T>(four.x, four.y), pack<T>(four.z, four.w)};
  T* target = p.out.at<T>(outer, query, head) + column * p.out.column;
  if (params.out.aligned && column + 4 <= p.value_size) {
    *reinterpret_cast<uint2*>(target) = {words[0], words[1]};
  } else {
    store_elements(target, p.out.column, min(p.value_size - column, 4), words);
  }
}

/// It starts only once the plan is complete, so it finds its first result before it waits.
template <class T>
__global__ void __launch_bounds__(32 * kMergeWarps, kResidentMergeBlocks)
    merge_kernel(const __grid_constant__ Params params) {
  const int merges = params.read_counts().merges;
  const auto warps = static_cast<int>(gridDim.x * kMergeWarps);
#pragma unroll 1
  for (int number = blockIdx.x * kMergeWarps + warp_index(); number < merges; number += warps) {
    warp_merge<T>(params, number);
  }
  wait_for_previous_kernel();
}

/// The attending blocks that the card holds at once.
int resident_workers(const Attender& attender, const DeviceFacts& device) {
  const int capability = device.compute_capability;
  const int kilobytes = capability >= 90 && capability < 120   ? 228
                        : capability == 80 || capability == 87 ? 164
                                                               : 100;
  constexpr int kReservedBytes = 1024;
  return device.sm_count *
         min(kilobytes * 1024 / (attender.shared_bytes + kReservedBytes), kMostResident);
}

Params params_of(const Problem& p, void* workspace) {
  Params params{};
  params.problem = p;
  params.cutter = Cutter::of(p);
  params.q = format_of(p.q, p.head_size);
  params.out = ResultFormat::of(p.out, p.value_size);
  params.k = CachedOperand::of(p, p.k, p.head_size);
  params.v = CachedOperand::of(p, p.v, p.value_size);
  const Layout layout = Layout::of(p, params.cutter);
  char* bytes = static_cast<char*>(workspace);
  params.counts = reinterpret_cast<Counts*>(bytes);
  params.placements = reinterpret_cast<Placement*>(bytes + layout.placements);
  params.weights = reinterpret_cast<Weight*>(bytes + layout.weights);
  params.values = reinterpret_cast<float*>(bytes + layout.values);
  return params;
}

/// Plans here if the host knows the lengths, and one wave takes all the tasks, which then need no
/// counter. That saves a launch.
void try_to_plan(Params& params) {
  const Problem& p = params.problem;
  const auto is_known = [](const Side& side) {
    return !side.packed() && side.lengths.data == nullptr;
  };
  if (params.remainder != nullptr || !is_known(p.queries) || !is_known(p.keys)) return;
  const Request request = Request::of(p, 0);
  if (request.queries == 0) return;
  Demand demand{};
  demand.add(request, params.packing, static_cast<float>(p.batch));
  const Cut cut = params.cutter.cut(
      request, p.deterministic ? 0 : params.cutter.piece_keys(demand, params.teams));
  const Placement second = Placement::after(cut, request.queries, params.packing, params.cutter);
  const std::int64_t batch = p.batch,
                     tasks = batch * second.first_tile * params.packing.lanes.value();
  if (tasks > params.workers || batch * second.first_slot > params.cutter.slots()) return;
  params.counts = nullptr;
  params.second = second;
  params.workers = static_cast<int>(tasks);
  params.known_counts = {0, params.workers, p.batch * second.first_part * p.heads};
}

Status launch_plan(const Params& params, const Launch& launch) {
  const int warps = min(ceil_div(params.problem.batch, 32), kMostPlanWarps);
  const bool has_gaps = Leftovers::of_forward(params.problem).has_gaps();
  const int gap_blocks = has_gaps ? ceil_div(4 * launch.device.sm_count, warps) : 1;
  return launch_kernel<plan_kernel>({dim3(1 + gap_blocks), 32 * warps}, params, launch);
}

}  // namespace
}  // namespace split

Status forward_split(const Problem& problem, const Launch& launch, Remainder* remainder) {
  using namespace split;
  Params params = params_of(problem, launch.workspace);
  params.remainder = remainder;
  const Attender attender =
      problem.dtype == DType::bfloat16 ? attender_bfloat16(params) : attender_float16(params);
  params.packing = Packing::of(problem, attender.slabs);
  params.schedule.pack_shift = params.packing.head_shift;

  const int lanes = params.packing.lanes.value();
  const int resident = resident_workers(attender, launch.device);
  const std::int64_t slots = params.cutter.slots();
  const std::int64_t tiles =
      std::int64_t{problem.batch} *
      params.packing.tiles(min(problem.most_split_queries, problem.queries.rows));
  params.teams = max(resident / lanes, 1);
  params.workers = static_cast<int>(
      clamp<std::int64_t>(min<std::int64_t>(slots + tiles, resident) * lanes, 1, resident));

  try_to_plan(params);
  const bool planned = params.counts == nullptr;
  if (!planned) INSTRIDE_TRY(launch_plan(params, launch));
  INSTRIDE_TRY(
      attender.launch({dim3(params.workers), 32, attender.shared_bytes, !planned}, params, launch));
  const std::int64_t merges = planned ? params.known_counts.merges : slots * problem.heads;
  if (merges == 0) return {};
  const auto blocks = static_cast<unsigned>(min<std::int64_t>(
      ceil_div<std::int64_t>(merges, kMergeWarps), kResidentMergeBlocks * launch.device.sm_count));
  return with_element_type(problem.dtype, [&]<class T>() {
    return launch_kernel<merge_kernel<T>>({dim3(blocks), 32 * kMergeWarps, 0, true}, params,
                                          launch);
  });
}

}  // namespace instride::attention
