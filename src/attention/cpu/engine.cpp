// Picks the kernels, and shares a call's tasks among threads.
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "attention/cpu/cursor.hpp"
#include "attention/cpu/scratch.hpp"
#include "attention/engines.hpp"
#include "core/threads.hpp"

namespace instride::attention::cpu {
namespace {

/// The widest that this CPU runs. `INSTRIDE_CPU_ISA=baseline` or `avx2` sets a ceiling.
const Kernels& widest_kernels() {
#ifdef __x86_64__
  const char* setting = std::getenv("INSTRIDE_CPU_ISA");
  const std::string_view ceiling = setting != nullptr ? setting : "";
  __builtin_cpu_init();
  if (ceiling != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide && ceiling != "avx2" ? avx512::kKernels : avx2::kKernels;
  }
#endif
  return baseline::kKernels;
}

const Kernels& kernels() {
  static const Kernels& widest = widest_kernels();
  return widest;
}

/// Rows of all sequences and heads.
double total_rows(const Problem& problem, Axis axis) {
  const bool queries = axis == Axis::queries;
  const Side& side = queries ? problem.queries : problem.keys;
  return static_cast<double>(side.total_rows(problem.batch)) *
         (queries ? problem.heads : problem.kv_heads);
}

/// Fewer than all when a thread's share would take less time than waking it.
int useful_threads(const Problem& problem) {
  constexpr double kMultipliesPerThread = 1 << 21;
  const double sequences = greater(problem.batch, 1);
  const double keys = problem.keys.rows / (problem.keys.packed() ? sequences : 1);
  // Loading a key costs about as much as using it in one small task.
  const double rows =
      total_rows(problem, Axis::queries) + sequences * problem.kv_heads * kMinTaskRows;
  const double multiplies = rows * (keys + 1) * (problem.head_size + problem.value_size);
  return static_cast<int>(clamped<double>(multiplies / kMultipliesPerThread, 1, thread_count()));
}

/// The threads of one call, each with its part of the workspace.
class Team {
 public:
  static std::size_t workspace_bytes(int threads, std::size_t scratch_bytes) {
    return kCacheLine + scratch_bytes * threads;
  }

  Team(const Problem& problem, void* workspace, std::size_t scratch_bytes)
      : problem_(problem), threads_(useful_threads(problem)), scratch_bytes_(scratch_bytes) {
    std::size_t room = kCacheLine;
    scratch_ = static_cast<std::byte*>(std::align(kCacheLine, 0, workspace, room));
  }

  /// Calls `work(task, scratch)` for each task along `axis`.
  template <class Work>
  void share(Axis axis, const Work& work) const {
    const int size = task_size(axis);
    std::atomic<std::int64_t> next = 0;
    share_work(threads_, [&](int worker) {
      TaskCursor cursor(problem_, axis, size);
      while (const std::optional<Task> task = cursor.seek(next++)) work(*task, scratch(worker));
    });
  }

  /// Calls `work(number, scratch)` for each number below `count`.
  template <class Work>
  void share(std::int64_t count, const Work& work) const {
    std::atomic<std::int64_t> next = 0;
    share_work(threads_, [&](int worker) {
      for (std::int64_t number = next++; number < count; number = next++) {
        work(number, scratch(worker));
      }
    });
  }

 private:
  /// Large tasks load the other side less often; small ones keep every thread busy to the end.
  int task_size(Axis axis) const {
    constexpr double kTasksPerThread = 8;
    const int least = axis == Axis::queries ? kMinTaskRows : kTileKeys;
    int size = axis == Axis::queries ? kMaxTaskRows : kMaxTaskKeys;
    while (size > least && total_rows(problem_, axis) / size < kTasksPerThread * (threads_ - 1)) {
      size /= 2;
    }
    return size;
  }

  void* scratch(int worker) const { return scratch_ + worker * scratch_bytes_; }

  const Problem& problem_;
  int threads_;
  std::size_t scratch_bytes_;
  std::byte* scratch_;
};

/// Cuts dbias into numbered tasks.
class BiasTasks {
 public:
  explicit BiasTasks(const BackwardProblem& problem)
      : sequences_{problem.forward.batch, problem.dbias.batch != 0 ? 1 : kWhole},
        heads_{problem.forward.heads, problem.dbias.head != 0 ? 1 : kWhole},
        queries_{problem.dbias.last_query + 1, kBiasTaskQueries},
        keys_{problem.dbias.last_key + 1, kBiasTaskKeys} {}

  std::int64_t count() const {
    return sequences_.parts() * heads_.parts() * queries_.parts() * keys_.parts();
  }

  BiasTask operator[](std::int64_t number) const {
    return {sequences_.take(number), heads_.take(number), queries_.take(number),
            keys_.take(number)};
  }

 private:
  static constexpr int kWhole = 0;

  struct Cut {
    int size, step;

    std::int64_t parts() const { return step == kWhole ? 1 : ceil_div<std::int64_t>(size, step); }

    /// Takes the part that the lowest digit of `number` names, and shifts that digit out.
    Range take(std::int64_t& number) const {
      const auto begin = static_cast<int>(number % parts()) * step;
      number /= parts();
      return {begin, step == kWhole ? size : lesser(begin + step, size)};
    }
  };

  Cut sequences_, heads_, queries_, keys_;
};

template <template <class> class Layout>
std::size_t bytes_per_thread(const Problem& problem) {
  return scratch_bytes<Layout>(problem.head_size, problem.value_size);
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem, const DeviceFacts& /*device*/) {
  return Team::workspace_bytes(thread_count(), bytes_per_thread<ForwardScratch>(problem));
}

Status forward(const Problem& problem, const Launch& launch) {
  const Team team(problem, launch.workspace, bytes_per_thread<ForwardScratch>(problem));
  team.share(Axis::queries,
             [&](const Task& task, void* scratch) { kernels().out(problem, task, scratch); });
  return {};
}

std::size_t backward_workspace_bytes(const BackwardProblem& problem,
                                     const DeviceFacts& /*device*/) {
  return Team::workspace_bytes(useful_threads(problem.forward),
                               bytes_per_thread<BackwardScratch>(problem.forward));
}

Status backward(const BackwardProblem& problem, const Launch& launch) {
  const Team team(problem.forward, launch.workspace,
                  bytes_per_thread<BackwardScratch>(problem.forward));
  team.share(Axis::queries,
             [&](const Task& task, void* scratch) { kernels().dq(problem, task, scratch); });
  team.share(Axis::keys,
             [&](const Task& task, void* scratch) { kernels().dk_and_dv(problem, task, scratch); });
  if (problem.dbias.data != nullptr) {
    const BiasTasks tasks(problem);
    team.share(tasks.count(), [&](std::int64_t number, void* scratch) {
      kernels().dbias(problem, tasks[number], scratch);
    });
  }
  if (problem.dsinks.data != nullptr) {
    team.share(problem.forward.heads, [&](std::int64_t head, void* /*scratch*/) {
      kernels().dsink(problem, static_cast<int>(head));
    });
  }
  return {};
}

}  // namespace instride::attention::cpu
