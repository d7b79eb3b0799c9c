// Sparse attention's forward on Hopper.
//
// Warp roles. One block a multiprocessor takes items in turn, each 64 heads of one row. Warpgroup 0
// holds q in registers, and turns keys into weights. Warpgroups 1 and 2 each hold half of the
// output's columns. They multiply weights by values, and refill each stage that they finish with.
//
// Tiles. Three stages of 64 by 576 carry an item's q, and then its keys. A tile's weights overwrite
// its last panel, which holds no values.
//
// Barriers. For each stage `loaded`, which the scorer waits for, and `weighed`, which the others
// do. A named barrier for the scorer and one for the others, before either overwrites a stage.
//
// Up to 32 heads. Each of the scorer's warps has eight, which halves its softmax. Its product stays
// padded, since with keys as the rows q would take the third stage and more of shared memory's
// bandwidth. Warpgroup 1 holds the whole output, transposed and so unpadded. Warpgroups 2 and 3
// only refill, once a stage is `freed`.
#include "device/pipeline.cuh"
#include "device/store.cuh"
#include "device/wgmma.cuh"
#include "sparse/engines.hpp"
#include "sparse/sm90/gather.cuh"

#ifndef FEWHEADS
#define FEWHEADS 16
#endif

namespace instride::sparse::sm90 {
namespace {

constexpr int kHeads = 64, kStages = 3, kLoaderWarps = 8;
/// Of q, in the scorer's registers. wgmma reads none of the first 24, so no more fit.
constexpr int kHeldColumns = 496;

struct Params {
  Attention p;
  Divisor head_blocks;
  int items;

  INSTRIDE_DEVICE int row_of(int item) const { return head_blocks.divide(item); }
  INSTRIDE_DEVICE int first_head_of(int item) const {
    return (item - row_of(item) * head_blocks.value()) * kHeads;
  }
};

template <class T, int D>
struct Storage {
  SharedTile<T, kTileKeys, kMostHeadSize> stages[kStages];
  SharedTile<T, D - kHeldColumns, kHeads> q_rest;  ///< Transposed, since that needs no padding.
  /// On each head's output so far. Those that come with a q finish the item before.
  float factors[kStages][kHeads];
  alignas(8) std::uint8_t valid[kStages][kLoaderWarps];  ///< A bit for each key.
  int is_last[kStages];
  Barrier loaded[kStages], weighed[kStages], freed[kStages];

  INSTRIDE_DEVICE void block_initialize() {
    if (threadIdx.x < kStages) {
      loaded[threadIdx.x].initialize((32 + 1) * kLoaderWarps);
      weighed[threadIdx.x].initialize(kWarpgroupThreads);
      freed[threadIdx.x].initialize(kWarpgroupThreads);
    }
    __syncthreads();
  }

  INSTRIDE_DEVICE Square<T>& weights(int stage) {
    return reinterpret_cast<Square<T>*>(stages[stage].bytes)[kValueSize / kPanelColumns];
  }
};

/// Walks through the block's tiles, three ahead of the products.
template <class T, int D, bool Few = false>
class Loader {
 public:
  INSTRIDE_DEVICE Loader(const Params& params, Storage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE bool done() const { return item_ >= params_.items; }

  /// An item has at least one tile of keys.
  INSTRIDE_DEVICE void fill(int stage) {
    if (done()) {
      // The scorer still needs a stage for the last item's factors.
      shared_.loaded[stage].arrive();
      shared_.loaded[stage].warp_arrive();
      return;
    }
    const Attention& p = params_.p;
    const int row = params_.row_of(item_);
    const bool is_q = next_slot_ == 0;
    if (is_q) length_ = p.slots.length(row);
    const int index = is_q ? head() : key_.get(p.slots);
    const bool is_last = !is_q && next_slot_ >= length_;
    // Loads return in order, so this one must not queue behind the copies.
    key_.fetch(p.slots, row, next_slot_, length_, warp_);
    warp_gather<D>(shared_.stages[stage], warp_, is_q ? p.q.at<const T>(row) : p.kv.at<const T>(0),
                   is_q ? p.q.head : p.kv.row, index);
    shared_.loaded[stage].arrive_after_copies();
    const unsigned valid = __ballot_sync(kWholeWarp, index >= 0);
    if (lane_index() == 0) {
      shared_.valid[stage][warp_] = static_cast<std::uint8_t>(valid);
      if (warp_ == 0) shared_.is_last[stage] = is_last;
      shared_.loaded[stage].arrive();
    }
    __syncwarp();
    next_slot_ = is_last ? 0 : next_slot_ + kTileKeys;
    if (is_last) item_ += static_cast<int>(gridDim.x);
  }

 private:
  INSTRIDE_DEVICE int head() const {
    if (Few) return warp_ % 2 == 0 ? head_to_gather(params_.p, 0, warp_ / 2) : -1;
    return head_to_gather(params_.p, params_.first_head_of(item_), warp_);
  }

  const Params& params_;
  Storage<T, D>& shared_;
  const int warp_;
  int item_ = static_cast<int>(blockIdx.x), length_ = 0;
  int next_slot_ = 0;  ///< The first after the tile that comes next.
  PendingKey key_;
};

template <class T, int D, bool Few = false>
class Scorer {
 public:
  INSTRIDE_DEVICE Scorer(const Params& params, Storage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    shared_.loaded[0].wait(0);
    for (int item = blockIdx.x; item < params_.items; item += gridDim.x) {
      take_q();
      OnlineSoftmax softmax;
#pragma unroll 1
      for (bool is_last = false; !is_last;) {
        Accumulator<kTileKeys> scores;
        score(scores);
        is_last = shared_.is_last[cursor_.stage()] != 0;
        weigh(scores, softmax);
      }
      next_stage().arrive();
      float factors[2];
#pragma unroll
      for (int half = 0; half < kWarpHeads / 8; ++half) {
        const int head = kWarpHeads * warp_ + Accumulator<kTileKeys>::row(half);
        factors[half] = finish_row<T>(params_.p, softmax, half, params_.row_of(item),
                                      params_.first_head_of(item) + head);
      }
      shared_.loaded[cursor_.stage()].wait(cursor_.parity());
      put(factors);
    }
    next_stage().arrive();
  }

 private:
  static constexpr int kWarpHeads = Few ? 8 : 16;

  /// Returns the barrier that hands over the stage before.
  INSTRIDE_DEVICE Barrier& next_stage() {
    return shared_.weighed[std::exchange(cursor_, cursor_.next()).stage()];
  }

  INSTRIDE_DEVICE void put(const float (&factors)[2]) {
    float* own = shared_.factors[cursor_.stage()] + kWarpHeads * warp_ + lane_index() / 4;
    if (lane_index() % 4 == 0) own[0] = factors[0];
    if (lane_index() % 4 == 0 && !Few) own[8] = factors[1];
  }

  INSTRIDE_DEVICE void take_q() {
    const auto& stage = shared_.stages[cursor_.stage()];
#pragma unroll
    for (int slice = kHeldColumns / 16; slice < D / 16; ++slice) {
      std::uint32_t words[4];
      warp_load_block<Role::left>(words, stage, 16 * warp_, slice);
      store_matrices<true>(
          block_address<Role::left_stored_k_by_m>(shared_.q_rest, 16 * slice - kHeldColumns, warp_),
          words);
    }
#pragma unroll
    for (int slice = 0; slice < q_.kSlices; ++slice) {
      warp_load_block<Role::left>(q_.slices[slice], stage, 16 * warp_, slice);
    }
    fence_for_async_reads();
    meet<kWarpgroupThreads>();
  }

  /// The weights before are handed over only once this product is under way. Theirs then runs
  /// beside the next softmax, which would otherwise leave the tensor cores idle. With few heads
  /// the copies set the pace, so the weights do not wait for keys that are late.
  INSTRIDE_DEVICE void score(Accumulator<kTileKeys>& scores) {
    Barrier& before = next_stage();
    const auto& keys = shared_.stages[cursor_.stage()];
    Barrier& loaded = shared_.loaded[cursor_.stage()];
    const bool late = Few && warp_any(!loaded.is_complete(cursor_.parity()));
    if (late) before.arrive();
    loaded.wait(cursor_.parity());
    fence_for_async_reads();
    const WarpgroupBatch batch;
    batch.multiply_transposed<kHeldColumns / 16>(scores, q_, keys, false);
    if (!late) before.arrive();
    batch.add_both_transposed<kHeldColumns / 16>(scores, shared_.q_rest, keys);
  }

  INSTRIDE_DEVICE void weigh(Accumulator<kTileKeys>& scores, OnlineSoftmax& softmax) {
    const int stage = cursor_.stage();
    const auto valid = reinterpret_cast<const uint2&>(shared_.valid[stage]);
    warpgroup_wait<0>(scores);
    if ((valid.x & valid.y) != ~0U) {
      const unsigned own[2] = {valid.x >> scores.column(0), valid.y >> scores.column(0)};
#pragma unroll
      for (int i = 0; i < 2 * scores.kPerRow; ++i) {
        const int column = scores.column_step(i / 2);
        keep_if_bit(scores.at(i % 2, i / 2), own[column / 32], column % 32, -kInfinity);
      }
    }
    // Constants in the padding let the compiler drop its share of the softmax.
#pragma unroll
    for (int entry = 0; Few && entry < scores.kPerRow; ++entry) scores.at(1, entry) = 0;
    put(softmax.survey<false>(scores, params_.p.scale).factors);
    Fragment<T, kTileKeys> weights;
    StepSums sums;
    softmax.weigh<0, weights.kSlices>(weights, sums, scores, params_.p.scale);
    softmax.accept(sums);
    if constexpr (D > kValueSize) meet<kWarpgroupThreads>();
    Square<T>& target = shared_.weights(stage);
    if constexpr (Few) {
#pragma unroll
      for (int i = 0; i < weights.kSlices; i += 2) {
        const auto &low = weights.slices[i], &high = weights.slices[i + 1];
        const int own = target.offset(8 * warp_ + lane_index() % 8, 2 * i + lane_index() / 8);
        store_matrices(target.address() + own, {low[0], low[2], high[0], high[2]});
      }
    } else {
      warp_store(target, 16 * warp_, weights);
    }
    fence_for_async_reads();
  }

  const Params& params_;
  Storage<T, D>& shared_;
  const int warp_;
  Cursor<kStages> cursor_;
  Fragment<T, kHeldColumns> q_;
};

/// `warp` is one of the eight of warpgroups 1 and 2.
template <class T, int D>
INSTRIDE_DEVICE void add_values(const Params& params, Storage<T, D>& shared, int warp) {
  constexpr int kColumns = kValueSize / 2;
  const Attention& p = params.p;
  Loader<T, D> loader(params, shared, warp);
  Cursor<kStages> cursor;
  float factors[2];
  const auto wait_for_stage = [&] {
    shared.weighed[cursor.stage()].wait(cursor.parity());
    const float* own =
        shared.factors[cursor.stage()] + warp % 4 * 16 + (unhoisted(lane_index()) & 31) / 4;
    factors[0] = own[0], factors[1] = own[8];
  };
  const auto refill = [&] {
    loader.fill(cursor.stage());
    cursor.advance();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) loader.fill(stage);
  shared.weighed[0].wait(0);
  refill();
  for (int item = blockIdx.x; item < params.items; item += gridDim.x) {
    Accumulator<kColumns> out = {};
#pragma unroll 1
    for (bool is_last = false; !is_last;) {
      const int stage = cursor.stage();
      wait_for_stage();
      if (warp_any(factors[0] != 1 || factors[1] != 1)) out.scale_rows(factors);
      pin(out);
      warpgroup_multiply<0, kTileKeys / 16>(
          out, shared.weights(stage), shared.stages[stage].template part<kColumns>(warp / 4), true);
      is_last = shared.is_last[stage] != 0;
      warpgroup_wait<0>(out);
      meet<32 * kLoaderWarps>(1);
      refill();
    }
    wait_for_stage();
    __syncwarp();
    refill();
    const auto target = [&](int half) {
      const int head = params.first_head_of(item) + warp % 4 * 16 + out.row(half);
      return GlobalRow<T>{p.out.at<T>(params.row_of(item), head, warp / 4 * kColumns),
                          head < p.heads};
    };
    warp_store<T>(out, factors, row_format(p.out, kColumns), target, ShuffleTranspose{});
  }
}

template <class T, int D>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    forward_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 168, kScorerRegisters = 184, kAdderRegisters = 160;
  auto& shared = shared_storage<Storage<T, D>>();
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kScorerRegisters, kAtLaunch>();
    Scorer<T, D>(params, shared, warp).run();
  } else {
    set_registers<kAdderRegisters, kAtLaunch>();
    add_values<T, D>(params, shared, warp - 4);
  }
}

/// Holds the transpose of up to 32 heads' output.
template <class T, int D, int Heads>
class FewAdder {
 public:
  INSTRIDE_DEVICE FewAdder(const Params& params, Storage<T, D>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  INSTRIDE_DEVICE void run() {
    shared_.weighed[0].wait(0);
    release();
    for (int row = blockIdx.x; row < params_.items; row += gridDim.x) {
      Output out = {};
#pragma unroll 1
      for (bool is_last = false; !is_last; release()) {
        wait_and_scale(out);
        add(out);
        is_last = shared_.is_last[cursor_.stage()] != 0;
        warpgroup_wait<0>();
#pragma unroll
        for (auto& part : out) pin(part);
      }
      wait_and_scale(out);
      store(out, row);
      release();
    }
  }

 private:
  static constexpr int kPanels = kValueSize / kPanelColumns;
  using Output = Accumulator<Heads>[kPanels];

  INSTRIDE_DEVICE void release() {
    shared_.freed[cursor_.stage()].arrive();
    cursor_.advance();
  }

  INSTRIDE_DEVICE void wait_and_scale(Output& out) {
    shared_.weighed[cursor_.stage()].wait(cursor_.parity());
    const float* factors = shared_.factors[cursor_.stage()];
    if (!warp_any(factors[lane_index() % Heads] != 1)) return;
#pragma unroll
    for (int entry = 0; entry < out[0].kPerRow; ++entry) {
      const float factor = factors[out[0].column(entry)];
#pragma unroll
      for (auto& part : out) part.at(0, entry) *= factor, part.at(1, entry) *= factor;
    }
  }

  INSTRIDE_DEVICE void add(Output& out) {
    const auto& values = shared_.stages[cursor_.stage()];
#pragma unroll
    for (auto& part : out) pin(part);
    const WarpgroupBatch batch;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      batch.add_both_transposed(out[panel], values.template part<kPanelColumns>(panel),
                                shared_.weights(cursor_.stage()));
    }
  }

  /// Through the stage that brought the last factors, whose q the scorer has taken.
  INSTRIDE_DEVICE void store(const Output& out, int row) {
    auto& stage = shared_.stages[cursor_.stage()];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Fragment<T, Heads> rounded;
      rounded.round_from(out[panel]);
#pragma unroll
      for (int i = 0; i < rounded.kSlices; ++i) {
        store_matrices<true>(block_address<Role::left_stored_k_by_m>(stage, 16 * i, warp_) +
                                 panel * stage.kPanelBytes,
                             rounded.slices[i]);
      }
    }
    meet<kWarpgroupThreads>(1);
    const Array& target = params_.p.out;
    const int own = warp_ % 2 * 32 + lane_index();
    const auto for_chunks = [&](auto write) {
#pragma unroll 4
      for (int head = warp_ / 2; head < params_.p.heads; head += 2) {
        write(Chunk<T>::load(stage.bytes + stage.offset(head, own)),
              target.at<T>(row, head, 8 * own));
      }
    };
    if (target.has_aligned_rows()) {
      for_chunks([](Chunk<T> chunk, T* first) { chunk.store_global_if(true, first); });
    } else {
      for_chunks(
          [&](Chunk<T> chunk, T* first) { store_elements(first, target.column, 8, chunk.words); });
    }
  }

  const Params& params_;
  Storage<T, D>& shared_;
  const int warp_;
  Cursor<kStages> cursor_;
};

template <class T, int D, int Heads>
__global__ void __launch_bounds__(4 * kWarpgroupThreads, 1)
    few_heads_kernel(const __grid_constant__ Params params) {
  constexpr int kAtLaunch = 128, kScorerRegisters = 200, kAdderRegisters = 184,
                kLoaderRegisters = 64;
  auto& shared = shared_storage<Storage<T, D>>();
  shared.block_initialize();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kScorerRegisters, kAtLaunch>();
    Scorer<T, D, true>(params, shared, warp).run();
  } else if (warp < 8) {
    set_registers<kAdderRegisters, kAtLaunch>();
    FewAdder<T, D, Heads>(params, shared, warp - 4).run();
  } else {
    set_registers<kLoaderRegisters, kAtLaunch>();
    Loader<T, D, true> loader(params, shared, warp - 8);
    Cursor<kStages> cursor;
#pragma unroll 1
    for (bool done = false; !done; cursor.advance()) {
      done = loader.done();
      shared.freed[cursor.stage()].wait_idly(cursor.parity() ^ 1, 32);
      loader.fill(cursor.stage());
    }
    wait_for_copies();
  }
}

}  // namespace

Status forward(const Attention& p, const Launch& launch) {
  // mma.sync keeps up with the gather for the fewest heads. It also takes any scale.
  if (p.heads <= FEWHEADS || p.scale <= 0) return sm80::forward(p, launch);
  const int head_blocks = ceil_div(p.heads, kHeads);
  const Params params{p, Divisor(head_blocks), p.rows * head_blocks};
  return with_shape(p, [&]<class T, int D>() {
    const int blocks = lesser(params.items, launch.device.multiprocessors);
    static_assert(sizeof(Storage<T, D>) <= 227 * 1024);
    const Grid grid{dim3(blocks), (p.heads <= 32 ? 4 : 3) * kWarpgroupThreads,
                    sizeof(Storage<T, D>)};
#if FEWHEADS < 16
    if (p.heads <= 16) return launch_kernel<few_heads_kernel<T, D, 16>>(grid, params, launch);
#endif
    if (p.heads <= 32) return launch_kernel<few_heads_kernel<T, D, 32>>(grid, params, launch);
    return launch_kernel<forward_kernel<T, D>>(grid, params, launch);
  });
}

}  // namespace instride::sparse::sm90
