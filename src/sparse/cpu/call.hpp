// How a kernel gets its memory and its threads.
//
// A kernel is a class that is made anew for each task, from the problem and a `Memory`. It also
// has `multiplies(problem)`, an estimate of its work, and `run(problem, call)`.
#pragma once

#include "core/team.hpp"
#include "sparse/cpu/selection.hpp"

namespace instride::sparse::cpu {

/// Hands out consecutive buffers of whole cache lines. One that starts at 0 only measures them.
struct Arena {
  std::uintptr_t next = 0;

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t start = next;
    next += ceil_div<std::size_t>(count * sizeof(T), kCacheLine) * kCacheLine;
    return reinterpret_cast<T*>(start);
  }
};

struct Memory {
  Arena own;     ///< The thread's.
  Arena shared;  ///< The same for every task of the call.
};

/// Which gradients a pass over a row computes.
struct Pass {
  bool queries, keys;
  Share share;
};

template <class Kernel>
class Call {
 public:
  using Problem = typename Kernel::Problem;

  Call(const Problem& problem, void* workspace)
      : problem_(problem),
        threads_(Team::threads_for(Kernel::multiplies(problem))),
        start_(ceil_div<std::uintptr_t>(reinterpret_cast<std::uintptr_t>(workspace), kCacheLine) *
               kCacheLine) {
    const Kernel measured(problem, sizes_);
  }

  std::size_t workspace_bytes() const {
    return kCacheLine + sizes_.shared.next + Team::workspace_bytes(threads_, sizes_.own.next);
  }

  /// Calls `work(kernel, number)` for the numbers below `count`.
  template <class Number, class Work>
  void each(Number count, const Work& work) const {
    const Team team(static_cast<int>(lesser<Number>(threads_, count)),
                    reinterpret_cast<void*>(start_ + sizes_.shared.next), sizes_.own.next);
    team.share(Numbers{count}, [&](std::int64_t number, void* scratch) {
      Memory memory{{reinterpret_cast<std::uintptr_t>(scratch)}, {start_}};
      Kernel kernel(problem_, memory);
      work(kernel, static_cast<Number>(number));
    });
  }

  /// Threads share the rows for the queries' gradients, and then the keys for theirs. Each key's
  /// terms are added in the order of rows and slots, so the number of threads changes no bit. A
  /// single thread needs only one pass.
  void differentiate(int rows) const {
    const bool alone = threads_ == 1;
    if (!alone) {
      each(rows, [](Kernel& kernel, int row) { kernel.differentiate(row, {true, false, {}}); });
    }
    each(threads_, [&](Kernel& kernel, int part) {
      const Share share{part, threads_};
      kernel.key_sums().clear(share);
      for (int row = 0; row < rows; ++row) kernel.differentiate(row, {alone, true, share});
      kernel.key_sums().write(share);
    });
  }

 private:
  const Problem& problem_;
  int threads_;
  std::uintptr_t start_;
  Memory sizes_;
};

}  // namespace instride::sparse::cpu
