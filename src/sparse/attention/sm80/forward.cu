// Sparse attention's forward with mma.sync. With few heads its speed is that of the gather.
//
// Warp roles. A block has one or two tiles of 16 heads, and two warps for each. A warp holds half
// of the columns of its heads' Q and O in registers. All warps load.
//
// Tiles. A step takes 16 keys from a cp.async pipeline, through which Q passes first. Each warp of
// a pair computes S over its own columns. They swap these, and both run the same softmax.
//
// Barriers. Two block-wide ones a step: after the wait for its keys, which also frees the previous
// stage, and in the swap.
#include "sparse/attention/gpu/epilogue.cuh"
#include "sparse/attention/sm80/blocks.cuh"

namespace instride::sparse::sm80 {
namespace {

constexpr int kOwnColumns = kValueSize / 2;
constexpr int kOwnSlices = kOwnColumns / 16;
constexpr int kOwnRopeSlices = (kMaxHeadSize - kValueSize) / 2 / 16;

struct Params {
  Attention problem;
  RowFormat kv;
};

/// Four blocks of 16 heads, or two of 32, fill a Hopper SM.
template <class T, int HeadTiles>
struct Storage {
  static constexpr int kStages = HeadTiles == 1 ? 3 : 5;

  WideTile<T> stages[kStages];
  float4 scores[2 * HeadTiles][2][32];
};

/// The warp's half of 16 heads of q.
template <class T>
struct Queries {
  Fragment<T, kOwnColumns> latent;
  Fragment<T, 16 * kOwnRopeSlices> rope;

  static INSTRIDE_DEVICE int rope_slice(int side, int slice) {
    return kValueSize / 16 + side * kOwnRopeSlices + slice;
  }

  INSTRIDE_DEVICE void load(const WideTile<T>& tile, int side) {
#pragma unroll
    for (int slice = 0; slice < kOwnSlices; ++slice) {
      warp_load_block<Role::a_k_major>(latent.slices[slice], tile.template part<kOwnColumns>(side),
                                       0, slice);
    }
#pragma unroll
    for (int slice = 0; slice < kOwnRopeSlices; ++slice) {
      warp_load_block<Role::a_k_major>(rope.slices[slice], tile, 0, rope_slice(side, slice));
    }
  }

  INSTRIDE_DEVICE Accumulator<kStepKeys> multiply(const WideTile<T>& keys, int side,
                                                  bool has_rope) const {
    constexpr Role kKeys = Role::b_k_major;
    Accumulator<kStepKeys> scores = {};
#pragma unroll
    for (int slice = 0; slice < kOwnSlices; ++slice) {
      multiply_slice<kKeys>(scores, latent.slices[slice], keys.template part<kOwnColumns>(side),
                            slice);
    }
    if (has_rope) {
#pragma unroll
      for (int slice = 0; slice < kOwnRopeSlices; ++slice) {
        multiply_slice<kKeys>(scores, rope.slices[slice], keys, rope_slice(side, slice));
      }
    }
    return scores;
  }
};

/// Both warps of a pair end with the same bits.
INSTRIDE_DEVICE void block_add_pairs(Accumulator<kStepKeys>& scores, float4 (*shared)[2][32],
                                     int warp) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float* own = scores.values + 4 * i;
    shared[warp][i][lane_index()] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto other = Chunk<float>::load(&shared[warp ^ 1][i][lane_index()]);
#pragma unroll
    for (int j = 0; j < 4; ++j) scores.values[4 * i + j] += other[j];
  }
}

INSTRIDE_DEVICE void mask(Accumulator<kStepKeys>& scores, float scale, unsigned valid) {
  if (scale <= 0) scores.scale_rows({scale, scale});
  const unsigned own = valid >> scores.column(0);
#pragma unroll
  for (int i = 0; i < 2 * scores.kPerRow; ++i) {
    keep_if_bit(scores.at(i % 2, i / 2), own, scores.column_step(i / 2), -kInfinity);
  }
}

template <class T, int HeadTiles>
__global__ void __launch_bounds__(64 * HeadTiles)
    forward_kernel(const __grid_constant__ Params params) {
  constexpr int kThreads = 64 * HeadTiles;
  constexpr int kStages = Storage<T, HeadTiles>::kStages;
  constexpr int kAhead = kStages - 1;
  const Attention& p = params.problem;
  auto& shared = shared_storage<Storage<T, HeadTiles>>();
  const BlockHeads<HeadTiles> block(p);
  const int warp = warp_index();
  const int side = warp % 2;

#pragma unroll 1
  for (int tile = 0; tile < HeadTiles; ++tile) {
    block_copy_heads<kThreads>(shared.stages[tile], p.q, p.head_size, block.row,
                               block.first + tile * kTileHeads,
                               [&](int head) { return head < p.heads; });
  }
  KeyStream stream(p.slots, block.row);
  block_wait_for_copies();
  Queries<T> q;
  q.load(shared.stages[warp / 2], side);

  OnlineSoftmax softmax;
  Accumulator<kOwnColumns> out = {};
  // The valid slots of the next kAhead steps, the nearest lowest. Steps below 0 have none: they
  // only fill the pipeline.
  std::conditional_t<kAhead <= 2, std::uint32_t, std::uint64_t> queue = 0;
  static_assert(kAhead * kStepKeys <= 8 * sizeof(queue));
  int stage = 0;
  bool has_keys = false;
#pragma unroll 1
  for (int step = -kAhead; step < stream.steps(); ++step) {
    // Wait for this step's keys, and gather those of kAhead steps later.
    wait_for_earlier_copies<kAhead - 1>();
    __syncthreads();
    const int key = stream.take(p.slots, block.row, step + kAhead);
    const unsigned coming = valid_slots(key);
    if (coming != 0) block_gather<kThreads>(shared.stages[stage], p.kv, params.kv, key);
    stage = stage == kStages - 1 ? 0 : stage + 1;
    const unsigned valid = queue & ((1u << kStepKeys) - 1);
    queue = queue >> kStepKeys | decltype(queue){coming} << (kAhead - 1) * kStepKeys;
    if (valid == 0) continue;
    has_keys = true;

    // S = Q K^T, over both warps' columns.
    const WideTile<T>& keys = shared.stages[stage];
    Accumulator<kStepKeys> scores = q.multiply(keys, side, p.head_size > kValueSize);
    block_add_pairs(scores, shared.scores, warp);
    // Mask, row max and rescale, exp.
    mask(scores, p.scale, valid);
    softmax.update_max<false>(scores, softmax_scale(p)).apply(out);
    Fragment<T, kStepKeys> probabilities;
    StepSums sums;
    softmax.exponentiate<0, 1>(probabilities, sums, scores, softmax_scale(p));
    softmax.add_sums(sums);
    // O += P V.
    warp_mma_nn<1>(&out, &probabilities, keys.template part<kOwnColumns>(side));
  }

  // Epilogue.
  const int first_head = block.first + warp / 2 * kTileHeads;
  if (stream.is_bad()) softmax.add_sums({{kNotANumber, kNotANumber}});
  const auto finish = [&](int half) {
    return finish_row<T>(p, softmax, half, block.row, first_head + out.row(half), has_keys);
  };
  const float factors[2] = {finish(0), finish(1)};
  warp_store_heads<T>(out, factors, p.out, block.row, {first_head, p.heads}, side * kOwnColumns);
}

}  // namespace

template <int Heads>
Status forward(const Attention& problem, const Launch& launch) {
  constexpr int kTiles = Heads / kTileHeads;
  const Params params{problem, row_format(problem.kv, problem.head_size)};
  return with_element_type(problem.dtype, [&]<class T>() {
    const Grid grid{BlockHeads<kTiles>::blocks(problem), 64 * kTiles,
                    kPortableBytes<Storage<T, kTiles>>};
    return launch_kernel<forward_kernel<T, kTiles>>(grid, params, launch);
  });
}

template Status forward<16>(const Attention&, const Launch&);
template Status forward<32>(const Attention&, const Launch&);

}  // namespace instride::sparse::sm80
