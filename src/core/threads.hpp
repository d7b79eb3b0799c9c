// The threads that the `cpu` engines share.
#pragma once

namespace instride {

/// `INSTRIDE_NUM_THREADS` if that is a positive integer, else the CPUs that the process may run
/// on; at most 256. Fixed at the first call, because workspace sizes depend on it.
int thread_count();

/// Calls `work(context, 0)` on this thread and `work(context, 1)`, `work(context, 2)`, ... on up
/// to `threads - 1` others, and returns when those calls have. A thread that is not ready by the
/// time call 0 returns is left out, so each call must take tasks from a shared queue until it is
/// empty. Concurrent callers take turns, and a forked child starts threads of its own. Nothing is
/// allocated once the threads exist. `work` must not throw or call this function.
void share_work(int threads, void (*work)(const void* context, int worker), const void* context);

template <class Work>
void share_work(int threads, const Work& work) {
  share_work(
      threads,
      [](const void* context, int worker) { (*static_cast<const Work*>(context))(worker); }, &work);
}

}  // namespace instride
