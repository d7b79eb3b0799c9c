// Synchronisation: mbarriers and pipelines, and Hopper's clusters and warp specialisation.
#pragma once

#include "device/tile.cuh"

namespace instride::device {

inline constexpr int kWarpgroupThreads = 128;

/// True in one thread of a converged warp.
INSTRIDE_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// In a cluster of two blocks.
INSTRIDE_DEVICE int cluster_rank() { return static_cast<int>(blockIdx.x % 2); }

/// Where `address` of shared memory lies in the block of that rank.
INSTRIDE_DEVICE std::uint32_t in_block(int rank, std::uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// The two halves of a barrier for every thread of a cluster. It orders no memory access.
INSTRIDE_DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
INSTRIDE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// A barrier for every thread of a cluster, which orders their accesses to memory.
INSTRIDE_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

INSTRIDE_DEVICE float4 load_from_block(int rank, const float4& source) {
  float4 four;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(in_block(rank, shared_address(&source))));
  return four;
}

/// An mbarrier in shared memory.
class Barrier {
 public:
  INSTRIDE_DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  INSTRIDE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// One arrival for a warp, if `wanted`, at this barrier of the cluster's block of that rank. A
  /// branch around it could make the compiler take the rest of a loop for divergent.
  INSTRIDE_DEVICE void warp_arrive_in(int rank, bool wanted = true) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(in_block(rank, address())),
        "r"(int{wanted})
        : "memory");
  }

  /// The same in this block.
  INSTRIDE_DEVICE void warp_arrive(bool wanted = true) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p;"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address()),
        "r"(int{wanted})
        : "memory");
  }

  /// Writes `value` over `target` in the block of that rank, and arrives at this barrier there.
  template <class Value>
  INSTRIDE_DEVICE void send_to(int rank, Value& target, const Value& value) {
    static_assert(sizeof(Value) % 16 == 0 && alignof(Value) == 16);
    const std::uint32_t barrier = in_block(rank, address());
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                 "n"(sizeof(Value))
                 : "memory");
    uint4 chunks[sizeof(Value) / 16];
    memcpy(chunks, &value, sizeof(Value));
#pragma unroll
    for (unsigned i = 0; i < sizeof(Value) / 16; ++i) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_block(rank, shared_address(&target)) + 16 * i),
          "r"(chunks[i].x), "r"(chunks[i].y), "r"(chunks[i].z), "r"(chunks[i].w), "r"(barrier)
          : "memory");
    }
  }

  /// Arrives once this thread's earlier `cp.async` copies are complete.
  INSTRIDE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  /// Arrives, and keeps the phase open until copies have delivered `bytes`.
  INSTRIDE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits until the phase of this parity is complete.
  INSTRIDE_DEVICE void wait(int parity) const {
    const Timeout timeout{};
    while (!try_wait(parity)) timeout.check();
  }

  /// For long waits beside working warps, whose issue slots a spin would take.
  INSTRIDE_DEVICE void wait_idly(int parity, unsigned nap_nanoseconds = 256) const {
    const Timeout timeout{};
    while (!try_wait(parity)) {
      timeout.check();
      __nanosleep(nap_nanoseconds);
    }
  }

  /// Whether `wait` would return at once.
  INSTRIDE_DEVICE bool is_complete(int parity) const {
    std::uint32_t done;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.b32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  INSTRIDE_DEVICE std::uint32_t address() const { return shared_address(&state_); }

 private:
  struct Timeout {
#ifdef INSTRIDE_BOUNDED_WAITS
    long long start;
    INSTRIDE_DEVICE Timeout() { start = clock64(); }
    INSTRIDE_DEVICE void check() const {
      if (clock64() - start > 2'000'000'000) __trap();
    }
#else
    INSTRIDE_DEVICE void check() const {}
#endif
  };

  INSTRIDE_DEVICE bool try_wait(int parity) const {
#if __CUDA_ARCH__ < 900
    return is_complete(parity);
#else
    std::uint32_t done;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.b32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
#endif
  }

  std::uint64_t state_;
};

/// Makes initialised barriers visible to TMA. A block-wide barrier must follow.
INSTRIDE_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Orders the ordinary writes to shared memory that this thread has seen before its later wgmma
/// and TMA work.
INSTRIDE_DEVICE void fence_for_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Makes the warp's stores to shared memory visible to the wgmma and TMA work that it goes on to
/// start or to signal.
INSTRIDE_DEVICE void warp_publish_stores() {
  fence_for_async_reads();
  __syncwarp();
}

/// A stage of a `Pipeline`, and the parity of its phase.
template <int Stages>
class PipelineState {
 public:
  PipelineState() = default;
  INSTRIDE_DEVICE explicit PipelineState(unsigned count) : count_(count % (2 * Stages)) {}

  INSTRIDE_DEVICE int stage() const { return static_cast<int>(count_ % Stages); }
  INSTRIDE_DEVICE int parity() const { return static_cast<int>(count_ / Stages % 2); }

  INSTRIDE_DEVICE PipelineState next() const {
    PipelineState state = *this;
    state.advance();
    return state;
  }

  INSTRIDE_DEVICE void advance() {
    ++count_;
    if ((Stages & (Stages - 1)) != 0 && count_ == 2 * Stages) count_ = 0;
  }

  /// In a pipeline that uses only its first `stages`.
  INSTRIDE_DEVICE void advance_within(int stages) {
    static_assert((Stages & (Stages - 1)) == 0);
    count_ += stage() + 1 == stages ? Stages - stage() : 1;
  }

 private:
  unsigned count_ = 0;
};

/// The full and empty barriers of `Stages` buffers, which producers fill and consumers read in
/// turn.
template <int Stages>
class Pipeline {
 public:
  INSTRIDE_DEVICE void initialize(int consumer_arrivals, int producer_arrivals = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full_[stage].initialize(producer_arrivals);
      empty_[stage].initialize(consumer_arrivals);
    }
  }

  /// Waits until the stage is free, and returns its full barrier.
  INSTRIDE_DEVICE Barrier& acquire(PipelineState<Stages> state) {
    empty_[state.stage()].wait(state.parity() ^ 1);
    return full_[state.stage()];
  }

  INSTRIDE_DEVICE void acquire_idly(PipelineState<Stages> state) const {
    empty_[state.stage()].wait_idly(state.parity() ^ 1);
  }

  /// Waits until all `stages` are free. A block must outlive the other's last signal to it.
  INSTRIDE_DEVICE void drain(PipelineState<Stages> state, int stages) {
    for (int left = stages; left > 0; --left, state.advance_within(stages)) acquire(state);
  }

  INSTRIDE_DEVICE bool is_free(PipelineState<Stages> state) const {
    return empty_[state.stage()].is_complete(state.parity() ^ 1);
  }

  INSTRIDE_DEVICE bool is_full(PipelineState<Stages> state) const {
    return full_[state.stage()].is_complete(state.parity());
  }

  INSTRIDE_DEVICE void wait(PipelineState<Stages> state) const {
    full_[state.stage()].wait(state.parity());
  }

  INSTRIDE_DEVICE void wait_idly(PipelineState<Stages> state, unsigned nap_nanoseconds) const {
    full_[state.stage()].wait_idly(state.parity(), nap_nanoseconds);
  }

  INSTRIDE_DEVICE void commit(PipelineState<Stages> state) { full_[state.stage()].arrive(); }
  /// A whole warp makes 33 arrivals: for each thread's `cp.async` copies, and for ordinary stores.
  INSTRIDE_DEVICE void commit_copies_and_stores(PipelineState<Stages> state) {
    full_[state.stage()].arrive_after_copies();
    __syncwarp();
    if (lane_index() == 0) commit(state);
  }
  INSTRIDE_DEVICE void warp_commit(PipelineState<Stages> state) {
    full_[state.stage()].warp_arrive();
  }
  INSTRIDE_DEVICE void release(PipelineState<Stages> state) { empty_[state.stage()].arrive(); }

  INSTRIDE_DEVICE Barrier& full(int stage) { return full_[stage]; }
  INSTRIDE_DEVICE Barrier& empty(int stage) { return empty_[stage]; }

  /// These two make one arrival for a warp: in the block of that rank, and in `blocks` of the
  /// cluster, its own first.
  INSTRIDE_DEVICE void warp_release_in(int rank, PipelineState<Stages> state) {
    empty_[state.stage()].warp_arrive_in(rank);
  }

  INSTRIDE_DEVICE void warp_release_in_cluster(PipelineState<Stages> state, int blocks = 2) {
    empty_[state.stage()].warp_arrive(blocks > 0);
    empty_[state.stage()].warp_arrive_in(1 - cluster_rank(), blocks > 1);
  }

  /// Also advances the state. `EveryLane` makes 32 arrivals, for a stage that the lanes read with
  /// ordinary loads: racecheck does not let one lane speak for the others.
  template <bool EveryLane = false>
  INSTRIDE_DEVICE void warp_release(PipelineState<Stages>& state) {
    if (EveryLane || lane_index() == 0) release(state);
    state.advance();
  }

 private:
  Barrier full_[Stages];
  Barrier empty_[Stages];
};

/// Waits for `Threads` of the block's threads, in whole warps. Takes named barrier 1 + `which`.
template <int Threads>
INSTRIDE_DEVICE void named_sync(int which = 0) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + which), "n"(Threads) : "memory");
}

INSTRIDE_DEVICE void named_sync(int which, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + which), "r"(threads) : "memory");
}

/// Warpgroups that use the tensor cores in rotation, so that one's GEMMs run under the others'
/// softmax. Takes the named barriers from 1 to `Warpgroups`.
template <int Warpgroups>
class PingPong {
 public:
  /// Unless `kept`, the warpgroups run freely.
  INSTRIDE_DEVICE explicit PingPong(int warpgroup, bool kept = true)
      : own_(1 + warpgroup), next_(1 + (warpgroup + 1) % Warpgroups), kept_(kept) {
    if (warpgroup == Warpgroups - 1) pass();
  }

  INSTRIDE_DEVICE void wait() const {
    if (kept_) asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kWarpgroupThreads) : "memory");
  }

  INSTRIDE_DEVICE void pass() const {
    if (!kept_) return;
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kWarpgroupThreads) : "memory");
  }

 private:
  int own_, next_;
  bool kept_;
};

/// Changes each thread's registers, in a whole warpgroup, from the `AtLaunch` that all begin with.
/// The block must be launched as one an SM, and each role be one branch of a single if.
template <int Count, int AtLaunch>
INSTRIDE_DEVICE void set_registers() {
  if constexpr (Count < AtLaunch) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
  }
}

/// A block of one producer warpgroup, which gives its registers up to `Consumers` others.
template <int Consumers, int LeastForProducer = 24>
struct Roles {
  static constexpr int kThreads = (Consumers + 1) * kWarpgroupThreads;
  static constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
  static constexpr int kPool = kAtLaunch * (Consumers + 1);
  static constexpr int kConsumerRegisters = (kPool - LeastForProducer) / Consumers / 8 * 8;
  static constexpr int kProducerRegisters = kPool - Consumers * kConsumerRegisters;

  static INSTRIDE_DEVICE void become_producer() { set_registers<kProducerRegisters, kAtLaunch>(); }
  static INSTRIDE_DEVICE void become_consumer() { set_registers<kConsumerRegisters, kAtLaunch>(); }
};

}  // namespace instride::device
