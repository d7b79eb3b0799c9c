// Cuts an attention call into tasks and shares them among threads.
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "attention/cpu/task.hpp"
#include "attention/engines.hpp"
#include "core/threads.hpp"

namespace instride::attention::cpu {
namespace {

/// The widest that this CPU runs. `INSTRIDE_CPU_ISA=baseline` or `avx2` sets a ceiling.
Kernel* widest_kernel() {
#ifdef __x86_64__
  const char* setting = std::getenv("INSTRIDE_CPU_ISA");
  const std::string_view ceiling = setting != nullptr ? setting : "";
  __builtin_cpu_init();
  if (ceiling != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide && ceiling != "avx2" ? avx512::attend : avx2::attend;
  }
#endif
  return baseline::attend;
}

std::size_t bytes_per_thread(int head_size, int value_size) {
  return greater(Scratch<float>(head_size, value_size).bytes,
                 Scratch<double>(head_size, value_size).bytes);
}

/// Query rows of all sequences and heads.
double total_rows(const Problem& problem) {
  const double entries = problem.queries.packed() ? 1 : problem.batch;
  return entries * problem.queries.rows * problem.heads;
}

/// Fewer than all when a thread's share would take less time than waking it.
int useful_threads(const Problem& problem) {
  constexpr double kMultipliesPerThread = 1 << 21;
  const double sequences = greater(problem.batch, 1);
  const double keys = problem.keys.rows / (problem.keys.packed() ? sequences : 1);
  // Loading a key costs about as much as using it in one small task.
  const double rows = total_rows(problem) + sequences * problem.kv_heads * kMinTaskRows;
  const double multiplies = rows * (keys + 1) * (problem.head_size + problem.value_size);
  return static_cast<int>(clamped<double>(multiplies / kMultipliesPerThread, 1, thread_count()));
}

/// Large tasks load each key less often; small ones keep every thread busy to the end.
int rows_per_task(const Problem& problem, int threads) {
  constexpr double kTasksPerThread = 8;
  int rows = kMaxTaskRows;
  while (rows > kMinTaskRows && total_rows(problem) / rows < kTasksPerThread * (threads - 1)) {
    rows /= 2;
  }
  return rows;
}

/// Finds tasks by number: by sequence, then KV head, then from the last rows, which under a causal
/// mask take longest, to the first. Each thread walks its own cursor, so no list is stored.
class TaskCursor {
 public:
  TaskCursor(const Problem& problem, int task_rows) : problem_(problem), task_rows_(task_rows) {}

  /// `number` must not fall from one call to the next. Empty past the last task.
  std::optional<Task> seek(std::int64_t number) {
    while (tasks_per_head_ == 0 || number >= end_) {
      if (sequence_ + 1 == problem_.batch + (problem_.queries.packed() ? 2 : 0)) return {};
      enter_next_sequence();
    }
    const std::int64_t index = number - begin_;
    const std::int64_t first_row = (tasks_per_head_ - 1 - index % tasks_per_head_) * task_rows_;
    return Task{
        .sequence = static_cast<int>(sequence_),
        .queries = queries_,
        .keys = keys_,
        .kv_head = static_cast<int>(index / tasks_per_head_),
        .first_row = first_row,
        .rows = static_cast<int>(lesser(task_rows_, rows_ - first_row)),
    };
  }

 private:
  /// A packed batch ends with two sequences of no used rows: what lies before its first offset,
  /// and what lies after its last.
  void enter_next_sequence() {
    const Side& side = problem_.queries;
    if (++sequence_ < problem_.batch) {
      queries_ = side.sequence(static_cast<int>(sequence_));
      keys_ = problem_.keys.sequence(static_cast<int>(sequence_));
    } else if (sequence_ == problem_.batch) {
      queries_ = {.outer = 0, .length = 0, .span = side.offset(0)};
    } else {
      const int last = side.offset(problem_.batch);
      queries_ = {.outer = last, .length = 0, .span = side.rows - last};
    }
    rows_ = std::int64_t{queries_.span} * (problem_.heads / problem_.kv_heads);
    tasks_per_head_ = ceil_div(rows_, task_rows_);
    begin_ = end_;
    end_ += tasks_per_head_ * problem_.kv_heads;
  }

  const Problem& problem_;
  std::int64_t task_rows_;
  std::int64_t sequence_ = -1;
  Sequence queries_{}, keys_{};
  std::int64_t rows_ = 0, tasks_per_head_ = 0;
  std::int64_t begin_ = 0, end_ = 0;  // The numbers of this sequence's tasks.
};

}  // namespace

std::size_t workspace_bytes(int head_size, int value_size) {
  return kCacheLine + bytes_per_thread(head_size, value_size) * thread_count();
}

Status forward(const Problem& problem, const Launch& launch) {
  static Kernel* const attend = widest_kernel();
  void* workspace = launch.workspace;
  std::size_t room = kCacheLine;
  auto* scratch = static_cast<std::byte*>(std::align(kCacheLine, 0, workspace, room));
  const std::size_t scratch_bytes = bytes_per_thread(problem.head_size, problem.value_size);

  const int threads = useful_threads(problem);
  const int task_rows = rows_per_task(problem, threads);
  std::atomic<std::int64_t> next = 0;
  share_work(threads, [&](int worker) {
    TaskCursor cursor(problem, task_rows);
    while (const std::optional<Task> task = cursor.seek(next++)) {
      attend(problem, *task, scratch + worker * scratch_bytes);
    }
  });
  return {};
}

}  // namespace instride::attention::cpu
