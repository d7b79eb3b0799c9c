// Hopper's synchronisation: transaction barriers, rings of buffers, and warp roles.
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

/// An mbarrier in shared memory.
class Barrier {
 public:
  INSTRIDE_DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  INSTRIDE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Arrives once this thread's earlier `copy_word_async` calls are complete.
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
#ifdef INSTRIDE_BOUNDED_WAITS
    constexpr long long kPatienceCycles = 2'000'000'000;
    const long long start = clock64();
    while (!try_wait(parity)) {
      if (clock64() - start > kPatienceCycles) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

  /// For long waits beside working warps, whose issue slots a spin would take.
  INSTRIDE_DEVICE void wait_idly(int parity) const {
    constexpr unsigned kNapNanoseconds = 256;
    while (!try_wait(parity)) __nanosleep(kNapNanoseconds);
  }

  INSTRIDE_DEVICE std::uint32_t address() const { return shared_address(&state_); }

 private:
  INSTRIDE_DEVICE bool try_wait(int parity) const {
    std::uint32_t done;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.b32 %0, 1, 0, p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  std::uint64_t state_;
};

/// Makes initialised barriers visible to the copy engine. A block-wide barrier must follow.
INSTRIDE_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/// Makes the warp's stores to shared memory visible to the wgmma and TMA work that it goes on to
/// start or to signal.
INSTRIDE_DEVICE void warp_publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

/// A place in a ring of `Stages` buffers.
template <int Stages>
class Cursor {
 public:
  Cursor() = default;
  INSTRIDE_DEVICE explicit Cursor(unsigned count) : count_(count % (2 * Stages)) {}

  INSTRIDE_DEVICE int stage() const { return static_cast<int>(count_ % Stages); }
  INSTRIDE_DEVICE int parity() const { return static_cast<int>(count_ / Stages % 2); }

  INSTRIDE_DEVICE Cursor next() const {
    Cursor cursor = *this;
    cursor.advance();
    return cursor;
  }

  INSTRIDE_DEVICE void advance() {
    ++count_;
    if ((Stages & (Stages - 1)) != 0 && count_ == 2 * Stages) count_ = 0;
  }

 private:
  unsigned count_ = 0;
};

/// The barriers of a ring of buffers that some threads fill and some warps read.
template <int Stages>
class Ring {
 public:
  INSTRIDE_DEVICE void initialize(int reading_warps, int writer_arrivals = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full_[stage].initialize(writer_arrivals);
      empty_[stage].initialize(reading_warps);
    }
  }

  /// Waits until the stage is free, and returns the barrier that announces its new contents.
  INSTRIDE_DEVICE Barrier& acquire(Cursor<Stages> cursor) {
    empty_[cursor.stage()].wait(cursor.parity() ^ 1);
    return full_[cursor.stage()];
  }

  INSTRIDE_DEVICE void acquire_idly(Cursor<Stages> cursor) const {
    empty_[cursor.stage()].wait_idly(cursor.parity() ^ 1);
  }

  INSTRIDE_DEVICE void wait(Cursor<Stages> cursor) const {
    full_[cursor.stage()].wait(cursor.parity());
  }

  INSTRIDE_DEVICE void announce(Cursor<Stages> cursor) { full_[cursor.stage()].arrive(); }
  INSTRIDE_DEVICE void release(Cursor<Stages> cursor) { empty_[cursor.stage()].arrive(); }

  /// Also advances the cursor.
  INSTRIDE_DEVICE void warp_release(Cursor<Stages>& cursor) {
    if (lane_index() == 0) release(cursor);
    cursor.advance();
  }

 private:
  Barrier full_[Stages];
  Barrier empty_[Stages];
};

/// Warpgroups that use the tensor cores in rotation, so that one's products run under the others'
/// arithmetic. Takes the named barriers from 1 to `Warpgroups`.
template <int Warpgroups>
class Turns {
 public:
  INSTRIDE_DEVICE explicit Turns(int warpgroup)
      : own_(1 + warpgroup), next_(1 + (warpgroup + 1) % Warpgroups) {
    if (warpgroup == Warpgroups - 1) pass();
  }

  INSTRIDE_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kWarpgroupThreads) : "memory");
  }

  INSTRIDE_DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kWarpgroupThreads) : "memory");
  }

 private:
  int own_, next_;
};

/// A block of one producing warpgroup, which gives its registers up to `Consumers` others. The
/// block must be launched as one a multiprocessor, and each role be one branch of a single if.
template <int Consumers>
struct Roles {
  static constexpr int kThreads = (Consumers + 1) * kWarpgroupThreads;
  static constexpr int kPool = 65536 / kThreads / 8 * 8 * (Consumers + 1);
  static constexpr int kConsumerRegisters = (kPool - 24) / Consumers / 8 * 8;
  static constexpr int kProducerRegisters = kPool - Consumers * kConsumerRegisters;

  static INSTRIDE_DEVICE void become_producer() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
  }

  static INSTRIDE_DEVICE void become_consumer() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
  }
};

}  // namespace instride::device
