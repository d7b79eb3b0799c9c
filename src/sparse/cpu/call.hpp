// How a kernel gets its memory and its threads.
//
// A kernel is a class that is made anew for each task, from the problem and a `Memory`. It also
// has `multiplies(problem)`, an estimate of its work, and `run(problem, call)`.
#pragma once

#include "core/carver.hpp"
#include "core/team.hpp"
#include "sparse/cpu/selection.hpp"

namespace instride::sparse::cpu {

/// Hands out buffers of whole cache lines. With no memory it only measures them.
struct Memory {
  Carver own;     ///< The thread's.
  Carver shared;  ///< The same for every task of the call.

  explicit Memory(void* of_thread = nullptr, void* of_call = nullptr)
      : own(of_thread, kCacheLine), shared(of_call, kCacheLine) {}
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
        workspace_(static_cast<std::byte*>(workspace)) {
    const Kernel measured(problem, sizes_);
  }

  std::size_t workspace_bytes() const {
    return sizes_.shared.bytes() + Team::workspace_bytes(threads_, sizes_.own.bytes());
  }

  /// Calls `work(kernel, number)` for the numbers below `count`.
  template <class Number, class Work>
  void each(Number count, const Work& work) const {
    const Team team(static_cast<int>(min<Number>(threads_, count)),
                    workspace_ + sizes_.shared.bytes(), sizes_.own.bytes());
    team.share(Numbers{count}, [&](std::int64_t number, void* scratch) {
      Memory memory(scratch, workspace_);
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
      kernel.key_grads().clear(share);
      for (int row = 0; row < rows; ++row) {
        stop_if_interrupted();
        kernel.differentiate(row, {alone, true, share});
      }
      kernel.key_grads().write(share);
    });
  }

 private:
  const Problem& problem_;
  int threads_;
  std::byte* workspace_;
  Memory sizes_;
};

}  // namespace instride::sparse::cpu
