// MLA on Hopper, where v is a view of k's first columns, so that one copy serves both GEMMs. It
// takes the decode kernel's place between the plan and the combine. consumers.cuh has its warp
// roles, tiles and barriers.
//
// A block takes its tasks one at a time. Named barrier 3 lies between two of them.
#pragma once

#include "attention/common/kv_copy.cuh"
#include "attention/decode/task.cuh"
#include "attention/sm90/mla/consumers.cuh"

namespace instride::attention::sm90::mla {

using decode::Params, decode::Task, decode::TaskId;

struct Work {
  Task task;
  int steps;  ///< 0 for no task. One with no key takes a step in which all is masked.
};

template <class Config>
using StorageOf = Storage<typename Config::Element, Config::kHeadSize, Config::kValueSize, Work>;

/// Leaves out the key blocks that no row of the tile sees, and masks what lies past the split.
INSTRIDE_DEVICE Work warp_find_work(const Params& params, TaskId id) {
  Task task = Task::warp_find<kBlockM>(params, id);
  if (task.mma_tiles == 0) return {};
  Tile& tile = task.tile;
  const Range queries{max(tile.first_query, 0),
                      tile.first_query + (1 << params.packing.query_shift)};
  const Range seen = tile.mask.seen_by_any(params.problem.window, queries);
  task.keys.begin += max(seen.begin - task.keys.begin, 0) / kBlockN * kBlockN;
  task.keys.end = tile.mask.keys = min(task.keys.end, seen.end);
  tile.unmasked.end = min(tile.unmasked.end, task.keys.end);
  return {task, max(ceil_div(task.keys.size(), kBlockN), 1)};
}

/// Copies a task's Q and then its keys, eight rows of each tile in a warp.
template <class Config>
class Producer {
 public:
  INSTRIDE_DEVICE Producer(const Params& params, StorageOf<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        keys_{uniform(task().keys.begin), uniform(task().keys.end)},
        outer_(uniform(task().tile.key_outer)),
        kv_head_(uniform(task().tile.kv_head)),
        steps_(uniform(shared.own.steps)) {}

  INSTRIDE_DEVICE void prepare(int stage) {
    const char* own = step_ < 0 ? query_row() : key_row(step_);
    fetch_entry(step_ + 1);
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i) rows_[i] = row_of_lane(own, 4 * i + lane() / 8);
    // E4M3 is dequantised in place a step later, when its copies have had their time.
    if (!copier(step_ > 0 && step_ <= steps_).e4m3) return;
    const int before = (stage + kStages - 1) % kStages;
    wait_for_copies();
    copier(true).dequantize(shared_.stages[before]);
    shared_.full[before].arrive();
    publish(before, step_ == steps_);
  }

  /// After the keys comes one empty stage, for the last factors.
  INSTRIDE_DEVICE void fill(int stage) {
    const int step = step_++;
    const auto own = copier(step >= 0 && step < steps_);
    if (step < steps_) {
      own.copy(shared_.stages[stage], {{}, Config::kHeadSize, true},
               [&](int i) { return rows_[i]; });
    }
    if (step > steps_ || own.e4m3) return;
    shared_.full[stage].arrive_after_copies();
    publish(stage, step == steps_ - 1);
  }

 private:
  static constexpr int kWarpRows = kBlockN / kProducerWarps;

  static INSTRIDE_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
  static INSTRIDE_DEVICE int lane() { return unhoisted(lane_index()) & 31; }
  INSTRIDE_DEVICE int own_row() const { return kWarpRows * warp_ + lane() % kWarpRows; }
  INSTRIDE_DEVICE const Task& task() const { return shared_.own.task; }
  INSTRIDE_DEVICE int own_key(int step) const { return keys_.begin + step * kBlockN + own_row(); }

  INSTRIDE_DEVICE WarpKvCopy<kWarpRows, false> copier(bool of_keys) const {
    return {Config::kGeneral && params_.problem.e4m3 && of_keys, kWarpRows * warp_};
  }

  INSTRIDE_DEVICE const char* query_row() const {
    const QueryRow row = params_.schedule.row(task().tile, own_row());
    const auto* data = params_.problem.q.at<typename Config::Element>(task().tile.query_outer,
                                                                      row.query, row.head);
    return row.used ? reinterpret_cast<const char*>(data) : nullptr;
  }

  INSTRIDE_DEVICE const char* key_row(int step) const {
    const Pages& pages = params_.problem.pages;
    const int key = own_key(step);
    const Pages::Place place = pages.present() ? PageEntry::place(pages, entry_[0], entry_[1], key)
                                               : Pages::Place{outer_, key};
    const char* data = params_.k.row(place, kv_head_);
    return key < keys_.end ? data : nullptr;
  }

  INSTRIDE_DEVICE void fetch_entry(int step) {
    const Pages& pages = params_.problem.pages;
    const int key = own_key(step);
    if (!pages.present() || key >= keys_.end) return;
    const std::uint32_t* words = PageEntry::words(pages, outer_, key);
    entry_[0] = __ldg(words);
    if (pages.table.wide) entry_[1] = __ldg(words + 1);
  }

  INSTRIDE_DEVICE void publish(int stage, bool is_last) {
    if (lane_index() == 0) {
      if (warp_ == 0) shared_.is_last[stage] = is_last;
      shared_.full[stage].arrive();
    }
    __syncwarp();
  }

  const Params& params_;
  StorageOf<Config>& shared_;
  const int warp_;
  /// Copies from the task, as a load from shared memory is slow beside wgmma.
  const Range keys_;
  const int outer_, kv_head_, steps_;
  int step_ = -1;                         ///< Q is step -1.
  const char* rows_[kWarpRows / 4] = {};  ///< The lane's, in that step. Null gives zeros.
  std::uint32_t entry_[2] = {};           ///< Of the step after.
};

/// A warp's rows, for `QkConsumer::attend`.
template <class Config>
struct Rows {
  const Params& params;
  const Task& task;
  int first_row;
  KeyBlock<kBlockN> block{task.keys.begin};

  INSTRIDE_DEVICE WarpRows<typename Config::Element, Config::kGeneral> rows() const {
    return {params.problem, params.schedule, task.tile, first_row};
  }

  INSTRIDE_DEVICE float softmax_scale() const { return rows().softmax_scale(); }

  INSTRIDE_DEVICE bool next_mask(int /*stage*/) const {
    return block.is_unmasked(task.tile.unmasked);
  }

  INSTRIDE_DEVICE void make_logits(Accumulator<kBlockN>& scores, bool is_unmasked, int /*stage*/) {
    // With Q in its registers, a thread has no room to make a mask under the GEMM.
    rows().make_logits(scores, block, {.all = true});
    if (!is_unmasked) rows().mask_of(block, Range{}).fill_others(scores, -kInfinity);
    block.first_key += kBlockN;
  }

  INSTRIDE_DEVICE void finish(const OnlineSoftmax& softmax, float (&factors)[2]) const {
    factors[0] = factors[1] = 1;
    if (!task.is_split()) return rows().finish(softmax, factors);
    decode::warp_write_max_sums(params, task, first_row, softmax, softmax_scale());
  }
};

template <class Config, class Function>
INSTRIDE_DEVICE void for_each_task(const Params& params, StorageOf<Config>& shared, bool finds,
                                   const Function& run) {
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    if (finds) {
      const Work work = warp_find_work(
          params, is_first ? TaskId{} : TaskId::warp_next(params, shared.own.task.next_batch));
      __syncwarp();
      if (lane_index() == 0) shared.own = work;
    }
    named_sync<kThreads>(2);
    if (shared.own.steps == 0) return;
    run(shared.own.task);
    if (!TaskId::may_follow(params, shared.own.task.next_batch)) return;
    named_sync<kThreads>(2);
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, 1) mla_kernel(const __grid_constant__ Params params) {
  using Shared = StorageOf<Config>;
  auto& shared = shared_storage<Shared>();
  shared.block_initialize();
  wait_for_previous_kernel();
  release_next_kernel();
  const int warp = warp_index();
  if (warp < 4) {
    set_registers<kQkRegisters, kLaunchRegisters>();
    QkConsumer<Shared, false, true> consumer(shared, warp);
    for_each_task<Config>(params, shared, warp == 0, [&](const Task& task) INSTRIDE_INLINED {
      consumer.start();
      consumer.attend(Rows<Config>{params, task, 16 * warp});
      consumer.finish();
    });
  } else {
    set_registers<kPvRegisters, kLaunchRegisters>();
    PvConsumer<Shared> consumer(shared, warp - 4);
    for_each_task<Config>(params, shared, false, [&](const Task& task) INSTRIDE_INLINED {
      Producer<Config> producer(params, shared, warp - 4);
      consumer.start(producer);
      consumer.attend(producer, [&](const auto& out, const float(&factors)[2]) INSTRIDE_INLINED {
        const int first_row = warp % 4 * 16, first_column = (warp / 4 - 1) * consumer.kColumns;
        if (task.is_split()) {
          return decode::warp_write_partial_out(params, task, first_row, out, first_column);
        }
        Rows<Config>{params, task, first_row}.rows().store(
            out, factors, params.problem.out, params.out, ShuffleTranspose{}, first_column);
      });
    });
  }
}

}  // namespace instride::attention::sm90::mla
