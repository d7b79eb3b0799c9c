// The indexer's gradients with mma.sync, a block to a row.
//
// For each 64 heads, the row's keys pass through two stages of shared memory, 64 at a time, with
// one barrier a step. A step computes u = q . k both ways round, which spares an exchange between
// warps:
//   a warp's 16 heads by 64 keys:  dq += (dI [u > 0]) k, and dweights += dI max(u, 0)
//   a warp's 16 keys by 64 heads:  dk += dI (w [u > 0]) q
// Only what stands in round brackets is rounded. All other factors are applied in float32.
// A u of NaN counts as positive, as in PyTorch, and reaches dweights.
#include "sparse/indexer/gpu/backward.cuh"

#include "device/launch.cuh"
#include "device/mma.cuh"
#include "sparse/gpu/access.cuh"
#include "sparse/launchers.hpp"

namespace instride::sparse {
namespace {

using namespace device;

constexpr int kThreads = kIndexSize, kKeys = 64, kHeads = 64;

struct Params {
  IndexerBackward problem;
  Strided<2> dscores;  ///< Row `blockIdx.x` is the block's.
  int first_row = 0;
  KeyGrads key_grads;

  INSTRIDE_DEVICE float factor() const {
    const float on_device = problem.device_factor != nullptr ? *problem.device_factor : 1;
    return problem.indexer.scale * problem.host_factor * on_device;
  }

  INSTRIDE_DEVICE float dscore(int column) const {
    return *dscores.at<const float>(static_cast<int>(blockIdx.x), column);
  }
};

/// Powers of two that take numbers to the top of float16's range, and back. bfloat16 needs none.
template <class T>
struct Normaliser {
  float there = 1, back = 1;

  INSTRIDE_DEVICE explicit Normaliser(float largest) {
    if (!kIsBFloat16<T> && isfinite(largest)) {
      const int biased = clamp(__float_as_int(largest) >> 23 & 0xff, 15, 254) - 14;
      back = __int_as_float(biased << 23);
      there = __int_as_float((254 - biased) << 23);
    }
  }
};

struct Slot {
  int key;       ///< Negative if there is none.
  float dscore;  ///< Normalised. 0 without a key.
};

struct alignas(16) TileSlots {
  int keys[kKeys];
  float dscores[kKeys];

  INSTRIDE_DEVICE void set(int index, const Slot& slot) {
    keys[index] = slot.key;
    dscores[index] = slot.dscore;
  }
};

template <class T>
struct Storage {
  SharedTile<T, kHeads, kIndexSize> q;
  SharedTile<T, kKeys, kIndexSize> k[2];
  TileSlots slots[3];     ///< Of the tile in use, the one being copied, and the one after.
  float weights[kHeads];  ///< Normalised. 0 past the last head.
  BlockReduce reduce;
};

/// Of a warp's 16 heads, but for their factors.
struct HeadGradients {
  Accumulator<kIndexSize> dq = {};
  float dweights[2] = {};  ///< The thread's share.

  template <class T>
  INSTRIDE_DEVICE void add(const Storage<T>& storage, int stage, const TileSlots& slots,
                           int first_head) {
    Accumulator<kKeys> dots[1] = {};
    warp_mma_nt(dots, storage.q, first_head, storage.k[stage]);
    // The zeros of a slot without a key give NaN with an infinite query.
    if (warp_any((slots.keys[lane_index()] | slots.keys[32 + lane_index()]) < 0)) {
#pragma unroll
      for (int entry = 0; entry < kKeys / 4; ++entry) {
        if (slots.keys[dots[0].column(entry)] >= 0) continue;
        dots[0].at(0, entry) = dots[0].at(1, entry) = 0;
      }
    }
#pragma unroll
    for (int entry = 0; entry < kKeys / 4; ++entry) {
      const float dscore = slots.dscores[dots[0].column(entry)];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float& dot = dots[0].at(half, entry);
        dweights[half] = fmaf(dscore, at_least(dot, 0), dweights[half]);
        dot = dot <= 0 ? 0 : dscore;
      }
    }
    Fragment<T, kKeys> a;
    a.round_from(dots[0]);
    warp_mma_nn<1>(&dq, &a, storage.k[stage]);
  }
};

/// Adds to dk of the 16 keys from the tile's `first_key`.
template <class T>
INSTRIDE_DEVICE void add_key_gradients(const KeyGrads& key_grads, const Storage<T>& storage,
                                       int stage, const TileSlots& slots, int first_key,
                                       float factor) {
  Accumulator<kHeads> dots[1] = {};
  warp_mma_nt(dots, storage.k[stage], first_key, storage.q);
#pragma unroll
  for (int entry = 0; entry < kHeads / 4; ++entry) {
    const float weight = storage.weights[dots[0].column(entry)];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& dot = dots[0].at(half, entry);
      dot = dot <= 0 ? 0 : weight;
    }
  }
  Fragment<T, kHeads> a;
  a.round_from(dots[0]);
  const int own = first_key + dots[0].row(0);
  const int keys[2] = {slots.keys[own], slots.keys[own + 8]};
  const float factors[2] = {factor * slots.dscores[own], factor * slots.dscores[own + 8]};
#pragma unroll 1
  for (int panel = 0; panel < kIndexSize / kPanelColumns; ++panel) {
    Accumulator<kPanelColumns> dk = {};
    warp_mma_nn<1>(&dk, &a, storage.q.template part<kPanelColumns>(panel));
    dk.scale_rows(factors);
    key_grads.warp_add(dk, keys, panel * kPanelColumns);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    indexer_backward_kernel(const __grid_constant__ Params params) {
  auto& storage = shared_storage<Storage<T>>();
  const Indexer& p = params.problem.indexer;
  const Columns& columns = params.problem.columns;
  const IndexerGradients& out = params.problem.gradients;
  const int row = params.first_row + static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x), warp_row = thread / 32 * 16;

  // Find the row's largest dI and weight, which set float16's normalisation.
  float largest_dscore = 0;
  const bool bad_column = columns.block_each(row, [&](int column) {
    largest_dscore = at_least(largest_dscore, fabsf(params.dscore(column)));
  });
  largest_dscore = storage.reduce.maximum(largest_dscore);
  const bool bad = columns.block_is_bad(row, bad_column);
  // A row without a gradient may be padding, so nothing else of it is used.
  const int used_heads = largest_dscore == 0 && !bad ? 0 : p.heads;
  const Range range = used_heads == 0 ? Range{} : columns.of(row);
  const auto weight = [&](int head) {
    return head < used_heads ? read_number<T>(p.weights, row, head) : 0;
  };
  float largest_weight = 0;
  for (int head = thread; head < used_heads; head += kThreads) {
    largest_weight = at_least(largest_weight, fabsf(weight(head)));
  }
  const Normaliser<T> dscores(largest_dscore), weights(storage.reduce.maximum(largest_weight));
  const float factor = bad ? kNotANumber : used_heads == 0 ? 0 : params.factor() * dscores.back;
  // Beside one that is not finite, the other gradients were not normalised.
  const bool spoils_heads = !isfinite(largest_dscore);

  const auto read_slot = [&](unsigned offset) {
    const int key = columns.key(row, range, offset);
    return Slot{key, key >= 0 ? dscores.there * params.dscore(range.begin + offset) : 0};
  };
  const auto copy_keys = [&](int stage, const TileSlots& slots) {
    block_copy<kThreads>(storage.k[stage], row_format(p.k, kIndexSize), [&](int i) {
      return GlobalRow<const T>{p.k.at<const T>(max(slots.keys[i], 0)), slots.keys[i] >= 0};
    });
  };
  const unsigned tiles = ceil_div<unsigned>(range.size(), kKeys);

  for (int first_head = 0; first_head < p.heads; first_head += kHeads) {
    const int heads = p.heads - first_head;
    if (tiles > 0) {
      __syncthreads();
      block_copy_heads<kThreads>(storage.q, p.q, kIndexSize, row, first_head,
                                 [&](int head) { return head < p.heads; });
      storage.slots[thread / kKeys].set(thread % kKeys, read_slot(thread));
      if (thread < kHeads) storage.weights[thread] = weights.there * weight(first_head + thread);
      __syncthreads();
      copy_keys(0, storage.slots[0]);
    }

    HeadGradients own;
#pragma unroll 1
    for (unsigned tile = 0; tile < tiles; ++tile) {
      const int stage = tile % 2;
      const TileSlots& slots = storage.slots[tile % 3];
      // Wait for this tile's keys, gather the next, and read the slots of the one after.
      block_wait_for_copies();
      if (tile + 1 < tiles) copy_keys(stage ^ 1, storage.slots[(tile + 1) % 3]);
      if (thread >= kKeys) {
        storage.slots[(tile + 2) % 3].set(thread - kKeys, read_slot((tile + 1) * kKeys + thread));
      }
      __syncwarp();
      // dq and dweights, then dk.
      if (warp_row < heads) own.add(storage, stage, slots, warp_row);
      add_key_gradients(params.key_grads, storage, stage, slots, warp_row, factor * weights.back);
    }

    // Epilogue.
    const auto head_of = [&](int half) { return first_head + warp_row + own.dq.row(half); };
    const float of_dq = spoils_heads ? kNotANumber : factor;
    const float factors[2] = {of_dq * weight(head_of(0)), of_dq * weight(head_of(1))};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float dweight = factor * quad_sum(own.dweights[half]);
      if (head_of(half) < p.heads && thread % 4 == 0) {
        write_number<T>(dweight, out.dweights, row, head_of(half));
      }
    }
    warp_store_heads<T>(own.dq, factors, out.dq, row, {first_head + warp_row, p.heads}, 0);
  }
}

}  // namespace

Status IndexerBackward::add(const KeyGrads& key_grads, const Strided<2>& dscores, Range rows,
                            const Launch& launch) const {
  if (rows.size() == 0 || indexer.heads == 0) return {};
  const Params params{*this, dscores, rows.begin, key_grads};
  return with_element_type(indexer.dtype, [&]<class T>() {
    const Grid grid{dim3(rows.size()), kThreads, kPortableBytes<Storage<T>>};
    return launch_kernel<indexer_backward_kernel<T>>(grid, params, launch);
  });
}

Status gpu::scores_backward(const ScoresBackward& problem, const Launch& launch) {
  const IndexerBackward backward{problem.indexer, {{}, problem.indexer.ranges}, problem.gradients};
  return backward.run(launch, [&](const KeyGrads& key_grads) {
    return backward.add(key_grads, problem.dscores, {0, problem.indexer.rows}, launch);
  });
}

}  // namespace instride::sparse
