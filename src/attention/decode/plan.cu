// Decode's plan: splits each sequence's keys, and numbers the tasks of the two kernels that follow.
#include "attention/common/row_fill.cuh"
#include "attention/decode/params.cuh"
#include "device/scan.cuh"

namespace instride::attention::decode {
namespace {

constexpr int kMostPlanWarps = 32;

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

/// Sums in a fixed order, so that every run splits alike.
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
    if (problem.queries.sequence(batch).length <= problem.max_decode_queries) continue;
    atomicMin(&first, batch);
    atomicMax(&end, batch + 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) *remainder = {0, {min(first, end), end}};
}

/// The first block plans, and gives spoiled sequences no work. The others write the remainder, the
/// rows of no sequence and those sequences' NaN.
template <bool Faulty>
INSTRIDE_DEVICE void block_plan(const Params& params) {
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
  const auto read = [&](int batch) {
    const bool asks = batch < problem.batch && !(Faulty && faults.spoils(problem, batch));
    return asks ? Request::of(problem, batch) : Request{};
  };
  // The kernel's time is that of fetching its code, so most calls run only this copy of `read`.
  const Request first_request = read(static_cast<int>(threadIdx.x));
  const auto request_of = [&](int batch) {
    if (batch < blockDim.x) [[likely]]
      return first_request;
    return read(batch);
  };
  const Splitter& splitter = params.splitter;
  const int split_keys =
      problem.deterministic
          ? 0
          : splitter.split_keys(block_demand(params, request_of), params.wave_tiles);

  __shared__ BlockScan<BoundedSum>::Shared shared;
  BlockScan<BoundedSum> scan_slots(shared), scan_tiles(shared), scan_warps(shared);
  for (int first = 0; first < problem.batch; first += static_cast<int>(blockDim.x)) {
    const int batch = first + static_cast<int>(threadIdx.x);
    const Request request = request_of(batch);
    Splits splits = splitter.split(request, split_keys);
    const auto slots = scan_slots(splits.slots(request.queries));
    if (slots.through > splitter.slots()) splits = Splits::of(request.keys.size(), 1);
    const Placement own = Placement::after(splits, request.queries, params.packing, splitter);
    const auto tiles = scan_tiles(own.first_tile);
    const auto warps = scan_warps(own.first_warp);
    if (batch < problem.batch) {
      params.scratch.placements[batch] = {splits, slots.before, tiles.before, warps.before};
    }
    if (batch == problem.batch - 1) {
      *params.scratch.counts = {params.blocks,
                                bounded(std::int64_t{tiles.through} * params.packing.packs.value()),
                                bounded(std::int64_t{warps.through} * params.head_groups)};
    }
  }
}

__device__ __noinline__ void block_plan_with_faults(const Params& params) {
  block_plan<true>(params);
}

__global__ void __launch_bounds__(32 * kMostPlanWarps)
    plan_kernel(const __grid_constant__ Params params) {
  release_next_kernel();
  if (block_finds_fault(params.problem)) return block_plan_with_faults(params);
  block_plan<false>(params);
}

bool is_known(const Side& side) { return !side.varlen() && side.lengths.data == nullptr; }

bool plan_on_host(Params& params) {
  const Problem& p = params.problem;
  if (!is_known(p.keys)) return false;
  const Request request = Request::of(p, 0);
  Demand demand{};
  demand.add(request, params.packing, static_cast<float>(p.batch));
  const Splits splits = params.splitter.split(
      request, p.deterministic ? 0 : params.splitter.split_keys(demand, params.wave_tiles));
  const Placement second =
      Placement::after(splits, request.queries, params.packing, params.splitter);
  const std::int64_t batch = p.batch,
                     tasks = batch * second.first_tile * params.packing.packs.value();
  if (tasks > params.blocks || batch * second.first_slot > params.splitter.slots()) return false;
  params.planner = Planner::host;
  params.second = second;
  params.blocks = static_cast<int>(tasks);
  params.known_counts = {0, params.blocks, p.batch * second.first_warp * params.head_groups};
  return true;
}

bool leave_to_warps(Params& params, const TaskKernel& kernel, int sm_count) {
  const Problem& p = params.problem;
  if (p.deterministic || p.keys.lengths.data == nullptr || p.batch > Shares::kMostSequences ||
      std::int64_t{p.batch} * p.keys.rows > kMaxRows) {
    return false;
  }
  const int queries = p.queries.rows, tiles = params.packing.tiles(queries);
  const int wave = params.wave_tiles / tiles;
  // Each sequence after the first can add a split to those of the shares.
  const int shares = min(wave, params.splitter.slots() / queries - (p.batch - 1));
  // Shares are equal, so those that do not fill the wave leave SMs idle throughout.
  if (shares < clamp(wave, 1, p.batch) || 8 * wave * tiles < 7 * params.wave_tiles) return false;
  params.planner = Planner::warps;
  params.shares = Shares(shares, p.batch, max(kernel.tile.n, kKeyUnit), kernel.start_keys);
  params.blocks = shares * tiles * params.packing.packs.value();
  const int warps = CombineShape::most_warps(shares + p.batch, p.batch, params.splitter.columns());
  // Finding a sequence is slow here, so a block of the combine should do it about once.
  const int likely =
      ceil_div(params.splitter.columns(), 128) * queries * max(min(p.batch, shares), shares / 8);
  params.head_groups = clamp(kResidentCombineBlocks * sm_count / likely, 1, params.head_groups);
  params.known_counts = {0, params.blocks, warps * queries * params.head_groups};
  return true;
}

}  // namespace

Status plan(Params& params, const TaskKernel& kernel, const Launch& launch) {
  const Problem& p = params.problem;
  const bool takes_all =
      params.remainder == nullptr && is_known(p.queries) && p.queries.rows <= p.max_decode_queries;
  if (takes_all && (plan_on_host(params) || leave_to_warps(params, kernel, launch.device.sm_count)))
    return {};
  params.planner = Planner::kernel;
  const int warps = min(ceil_div(params.problem.batch, 32), kMostPlanWarps);
  const bool has_gaps = RowFill::of_forward(params.problem).has_gaps();
  const int gap_blocks = has_gaps ? ceil_div(4 * launch.device.sm_count, warps) : 1;
  return launch_kernel<plan_kernel>({dim3(1 + gap_blocks), 32 * warps}, params, launch);
}

}  // namespace instride::attention::decode
