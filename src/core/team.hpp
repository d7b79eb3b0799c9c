// The threads of one call to a `cpu` engine, each with its part of the workspace.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>

#include "core/portable.hpp"
#include "core/threads.hpp"

namespace instride {

inline constexpr int kCacheLine = 64;

/// The cursor whose tasks are the numbers below `count`.
struct Numbers {
  std::int64_t count;

  std::optional<std::int64_t> seek(std::int64_t number) const {
    return number < count ? std::optional(number) : std::nullopt;
  }
};

class Team {
 public:
  /// Fewer than all when a thread's share would take less time than waking it.
  static int threads_for(double multiplies) {
    constexpr double kMultipliesPerThread = 1 << 21;
    return static_cast<int>(clamp<double>(multiplies / kMultipliesPerThread, 1, thread_count()));
  }

  static std::size_t workspace_bytes(int threads, std::size_t scratch_bytes) {
    return kCacheLine + scratch_bytes * threads;
  }

  /// The first thread's scratch starts a cache line.
  Team(int threads, void* workspace, std::size_t scratch_bytes)
      : threads_(threads), scratch_bytes_(scratch_bytes) {
    std::size_t room = kCacheLine;
    scratch_ = static_cast<std::byte*>(std::align(kCacheLine, 0, workspace, room));
  }

  int threads() const { return threads_; }

  /// Calls `work(task, scratch)` for each task. Every thread has a copy of `tasks`, and calls its
  /// `seek` with rising numbers until the result is empty.
  template <class Cursor, class Work>
  void share(const Cursor& tasks, const Work& work) const {
    std::atomic<std::int64_t> next = 0;
    share_work(threads_, [&](int worker) {
      Cursor cursor = tasks;
      void* scratch = scratch_ + worker * scratch_bytes_;
      while (const auto task = cursor.seek(next++)) {
        stop_if_interrupted();
        work(*task, scratch);
      }
    });
  }

 private:
  int threads_;
  std::size_t scratch_bytes_;
  std::byte* scratch_;
};

}  // namespace instride
