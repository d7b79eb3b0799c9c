// The threads that the `cpu` engines share.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

namespace instride {

/// `INSTRIDE_NUM_THREADS` if that is a positive integer, else the CPUs that the process may run
/// on; at most 256. Fixed at the first call, because workspace sizes depend on it.
int thread_count();

/// Thrown out of a `cpu` engine's call that was asked to stop, once all its threads have.
struct Interrupted {};

/// While one exists, this thread's `cpu` calls ask `requested` a few times a second, on this
/// thread, whether to stop. `requested` may itself make such calls.
class Interruption {
 public:
  explicit Interruption(bool (*requested)());
  ~Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  /// From any thread of the call.
  bool is_requested();

 private:
  bool (*requested_)();
  Interruption* outer_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::optional<std::chrono::steady_clock::time_point> next_question_;
  std::atomic<bool> stopping_ = false;
};

/// For any loop of an engine that can run for long. Cheap, and idle without an `Interruption`.
void stop_if_interrupted();

/// Calls `work(context, 0)` on this thread and `work(context, 1)`, `work(context, 2)`, ... on up
/// to `threads - 1` others, and returns when those calls have. A thread that is not ready by the
/// time call 0 returns is left out, so each call must take tasks from a shared queue until it is
/// empty. Concurrent callers take turns, and a forked child starts threads of its own. Nothing is
/// allocated once the threads exist. `work` may throw only `Interrupted`.
void share_work(int threads, void (*work)(const void* context, int worker), const void* context);

template <class Work>
void share_work(int threads, const Work& work) {
  share_work(
      threads,
      [](const void* context, int worker) { (*static_cast<const Work*>(context))(worker); }, &work);
}

}  // namespace instride
