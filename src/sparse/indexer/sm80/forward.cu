// The indexer's scores with mma.sync.
//
// A block has 256 keys and up to 32 rows. Each warp keeps 32 keys in registers, as
// operand A. The queries pass through two stages of shared memory, 64 heads of one row at a time,
// with one barrier a step. E4M3 becomes float16 on the way, which is exact.

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "quant/gpu/convert.cuh"
#include "sparse/gpu/access.cuh"
#include "sparse/gpu/head_reduction.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse::sm80 {
namespace {

using namespace device;

constexpr int kThreads = 256, kKeys = kThreads, kHeads = 64, kMaxRows = 32;

/// `Stored` is a 16-bit type, or a byte of E4M3.
template <class Stored>
constexpr bool kIsE4m3 = sizeof(Stored) == 1;

template <class Stored>
using Operand = std::conditional_t<kIsE4m3<Stored>, Float16, Stored>;

struct Params {
  Scores problem;
  int key_tiles = 0, block_rows = 0;
};

template <class Stored>
struct Storage {
  SharedTile<Operand<Stored>, kHeads, kIndexSize> q[2];
  float weights[2][kHeads];
};

struct Step {
  unsigned rows;  ///< A bit for each of the block's rows that is left. The lowest is this step's.
  int first_head;

  INSTRIDE_DEVICE int row() const { return __ffs(static_cast<int>(rows)) - 1; }

  INSTRIDE_DEVICE Step next(int heads) const {
    return heads - first_head > kHeads ? Step{rows, first_head + kHeads}
                                       : Step{rows & (rows - 1), 0};
  }
};

/// Fills a stage, from the whole block. What passes through registers waits there until `finish`.
template <class Stored>
class StageLoad {
 public:
  INSTRIDE_DEVICE void start(const Indexer& p, int row, int first_head, Storage<Stored>& storage,
                             int stage) {
    const int heads = p.heads - first_head, thread = static_cast<int>(threadIdx.x);
    if constexpr (kIsE4m3<Stored>) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        e4m3_[i] = own_head(i) < heads ? load_e4m3(p.q, row, first_head + own_head(i)) : uint4{};
      }
    } else {
      block_copy<kThreads>(storage.q[stage], row_format(p.q, kIndexSize), [&](int head) {
        return GlobalRow<const Stored>{p.q.at<const Stored>(row, first_head + head), head < heads};
      });
    }
    weight_ = 0;
    if (thread < min(heads, kHeads)) {
      const int head = first_head + thread;
      const float factor =
          p.q_scales.present() ? checked_scale(*p.q_scales.at<const float>(row, head)) : 1;
      weight_ = factor * (p.dtype == DType::bfloat16 ? read_number<BFloat16>(p.weights, row, head)
                                                     : read_number<Float16>(p.weights, row, head));
    }
    __syncwarp();
  }

  INSTRIDE_DEVICE void finish(Storage<Stored>& storage, int stage) const {
    if (threadIdx.x < kHeads) storage.weights[stage][threadIdx.x] = weight_;
    if constexpr (kIsE4m3<Stored>) {
      auto& tile = storage.q[stage];
      const auto store = [&](int head, int chunk, std::uint32_t low, std::uint32_t high) {
        *reinterpret_cast<uint4*>(tile.bytes + tile.offset(head, chunk)) =
            quant::convert_e4m3<Float16>(low, high);
      };
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        store(own_head(i), own_column() / 8, e4m3_[i].x, e4m3_[i].y);
        store(own_head(i), own_column() / 8 + 1, e4m3_[i].z, e4m3_[i].w);
      }
    }
  }

 private:
  static constexpr int kChunks = kHeads * kIndexSize / 16 / kThreads;

  static INSTRIDE_DEVICE int own_head(int chunk) { return (chunk * kThreads + threadIdx.x) / 8; }
  static INSTRIDE_DEVICE int own_column() { return threadIdx.x % 8 * 16; }

  static INSTRIDE_DEVICE uint4 load_e4m3(const Strided<3>& q, int row, int head) {
    const std::uint8_t* byte = q.at<const std::uint8_t>(row, head, own_column());
    if (q.has_aligned_rows(1)) return __ldg(reinterpret_cast<const uint4*>(byte));
    uint4 words{};
#pragma unroll 1
    for (int word = 0; word < 4; ++word) {
      words = {words.y, words.z, words.w, 0};
#pragma unroll
      for (int i = 0; i < 4; ++i, byte += q.stride[2]) words.w |= unsigned{__ldg(byte)} << 8 * i;
    }
    return words;
  }

  uint4 e4m3_[kChunks];
  float weight_;
};

/// The 16 keys from `first_key`. The last key stands in for any past it.
template <class Stored>
INSTRIDE_DEVICE void load_keys(Fragment<Operand<Stored>, kIndexSize>& keys, const Indexer& p,
                               unsigned first_key) {
  using Bits = std::conditional_t<kIsE4m3<Stored>, std::uint8_t, std::uint16_t>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = ::min(first_key + Accumulator<16>::row(half), p.ranges.keys - 1U);
    const Bits* pair = p.k.at<const Bits>(key, Accumulator<16>::column(0));
#pragma unroll
    for (int i = 0; i < kIndexSize / 8; ++i, pair += 8 * p.k.stride[1]) {
      const std::uint32_t bits = __ldg(pair) | std::uint32_t{__ldg(pair + p.k.stride[1])}
                                                   << 8 * sizeof(Bits);
      keys.slices[i / 2][i % 2 * 2 + half] =
          kIsE4m3<Stored> ? quant::halves_of<quant::E4M3>(bits) : bits;
    }
  }
}

template <class Stored>
__global__ void __launch_bounds__(kThreads, 2)
    scores_kernel(const __grid_constant__ Params params) {
  using T = Operand<Stored>;
  auto& storage = shared_storage<Storage<Stored>>();
  const Indexer& p = params.problem.indexer;
  const int first_key = static_cast<int>(blockIdx.x % params.key_tiles) * kKeys;
  const int first_row = static_cast<int>(blockIdx.x / params.key_tiles) * params.block_rows;
  const int rows = min(params.block_rows, p.rows - first_row);
  const int warp_key = first_key + static_cast<int>(threadIdx.x / 32) * 32;
  const int key = warp_key + HeadReduction::own_key();
  const auto write = [&](int row, float score) {
    if (key < p.ranges.keys) *params.problem.scores.at<float>(first_row + row, key) = score;
  };

  // Lane i has the range of row i.
  const Range range = lane_index() < rows ? p.ranges.of(first_row + lane_index()) : Range{};
  const bool bad = lane_index() < rows && p.ranges.is_bad(first_row + lane_index());
  const unsigned bad_rows = __ballot_sync(kWholeWarp, bad);
  const bool meets =
      !bad && range.size() > 0 && range.end > first_key && range.begin - first_key < kKeys;
  Step step{__ballot_sync(kWholeWarp, meets), 0};
  if (params.problem.fills) {
    for (int row = 0; row < rows; ++row) {
      if ((step.rows >> row & 1) == 0) write(row, bad_rows >> row & 1 ? kNotANumber : -kInfinity);
    }
  }
  if (step.rows == 0) return;

  StageLoad<Stored> load;
  load.start(p, first_row + step.row(), 0, storage, 0);
  Fragment<T, kIndexSize> keys[2];
  load_keys<Stored>(keys[0], p, warp_key);
  load_keys<Stored>(keys[1], p, warp_key + 16);
  const bool scaled = p.k_scales.present() && key < p.ranges.keys;
  const float factor = scaled ? p.scale * checked_scale(*p.k_scales.at<const float>(key)) : p.scale;

  HeadReduction sums;
  for (int stage = 0; step.rows != 0; stage ^= 1) {
    // Wait for this step's heads, and start to load the next.
    load.finish(storage, stage);
    block_wait_for_copies();
    const Step next = step.next(p.heads);
    if (next.rows != 0) load.start(p, first_row + next.row(), next.first_head, storage, stage ^ 1);

    // K Q^T, ReLU and the weighted sum, 16 heads at a time.
    const int heads = min(p.heads - step.first_head, kHeads);
#pragma unroll 1
    for (int first = 0; first < heads; first += 16) {
      Accumulator<16> dots[2] = {};
#pragma unroll
      for (int slice = 0; slice < kIndexSize / 16; ++slice) {
        std::uint32_t queries[4];
        warp_load_block<Role::b_k_major>(queries, storage.q[stage], first, slice);
        device::mma_16x16<T>(dots[0], 0, keys[0].slices[slice], queries);
        device::mma_16x16<T>(dots[1], 0, keys[1].slices[slice], queries);
      }
      sums.add(dots, heads - first,
               [&](int head) { return ScoreTerm{storage.weights[stage][first + head]}; });
    }

    // After a row's last heads: mask and store.
    if (next.rows != step.rows) {
      const int begin = __shfl_sync(kWholeWarp, range.begin, step.row());
      const int end = __shfl_sync(kWholeWarp, range.end, step.row());
      const float score = factor * sums.finish();
      write(step.row(), key >= begin && key < end ? score : -kInfinity);
      sums = {};
    }
    step = next;
  }
}

}  // namespace

template <bool E4m3>
Status scores(const Scores& problem, const Launch& launch) {
  const Indexer& p = problem.indexer;
  Params params{problem, (p.ranges.keys - 1) / kKeys + 1, kMaxRows};
  const auto blocks = [&] {
    return params.key_tiles * ceil_div<std::int64_t>(p.rows, params.block_rows);
  };
  while (params.block_rows > 1 && blocks() < 2 * launch.device.sm_count) {
    params.block_rows /= 2;
  }
  const auto run = [&]<class Stored>() {
    const Grid grid{dim3(blocks()), kThreads, kPortableBytes<Storage<Stored>>};
    return launch_kernel<scores_kernel<Stored>>(grid, params, launch);
  };
  if constexpr (E4m3) {
    return run.template operator()<std::uint8_t>();
  } else {
    return with_element_type(p.dtype, run);
  }
}

template Status scores<false>(const Scores&, const Launch&);
template Status scores<true>(const Scores&, const Launch&);

}  // namespace instride::sparse::sm80
