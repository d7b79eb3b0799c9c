// Picks the kernels, and shares a call's tasks among threads.
#include "attention/common/engines.hpp"
#include "attention/common/faults.hpp"
#include "attention/cpu/scratch.hpp"
#include "attention/cpu/task_scheduler.hpp"
#include "core/carver.hpp"
#include "core/elements.hpp"
#include "core/isa.hpp"
#include "core/team.hpp"

namespace instride::attention::cpu {
namespace {

const Kernels& kernels() { return INSTRIDE_WIDEST(kKernels); }

/// Rows of all sequences and heads.
double total_rows(const Problem& problem, Axis axis) {
  const bool queries = axis == Axis::queries;
  const Side& side = queries ? problem.queries : problem.keys;
  return static_cast<double>(side.total_rows(problem.batch)) *
         (queries ? problem.heads : problem.kv_heads);
}

int useful_threads(const Problem& problem) {
  const double sequences = max(problem.batch, 1);
  const double keys = problem.keys.rows / (problem.keys.varlen() ? sequences : 1);
  // Loading a key costs about as much as using it in one small task.
  const double rows =
      total_rows(problem, Axis::queries) + sequences * problem.kv_heads * kMinTaskRows;
  return Team::threads_for(rows * (keys + 1) * (problem.head_size + problem.value_size));
}

/// Large tasks load the other side less often; small ones keep every thread busy to the end.
int task_size(const Problem& problem, Axis axis, int threads) {
  constexpr double kTasksPerThread = 8;
  const int least = axis == Axis::queries ? kMinTaskRows : kTileKeys;
  int size = axis == Axis::queries ? kMaxTaskRows : kMaxTaskKeys;
  while (size > least && total_rows(problem, axis) / size < kTasksPerThread * (threads - 1)) {
    size /= 2;
  }
  return size;
}

TaskScheduler tasks_along(Axis axis, const Problem& problem, const Team& team) {
  return {problem, axis, task_size(problem, axis, team.threads())};
}

/// Cuts dbias into numbered tasks.
class BiasTasks {
 public:
  explicit BiasTasks(const BackwardProblem& problem)
      : sequences_{problem.forward.batch, problem.dbias.stride[kBatch] != 0 ? 1 : kWhole},
        heads_{problem.forward.heads, problem.dbias.stride[kHead] != 0 ? 1 : kWhole},
        queries_{problem.dbias.last_query + 1, kBiasTaskQueries},
        keys_{problem.dbias.last_key + 1, kBiasTaskKeys} {}

  std::int64_t count() const {
    return sequences_.count() * heads_.count() * queries_.count() * keys_.count();
  }

  BiasTask operator[](std::int64_t number) const {
    return {sequences_.take(number), heads_.take(number), queries_.take(number),
            keys_.take(number)};
  }

 private:
  static constexpr int kWhole = 0;

  struct Span {
    int size, step;

    std::int64_t count() const { return step == kWhole ? 1 : ceil_div<std::int64_t>(size, step); }

    /// Takes the range that the lowest digit of `number` names, and shifts that digit out.
    Range take(std::int64_t& number) const {
      const auto begin = static_cast<int>(number % count()) * step;
      number /= count();
      return {begin, step == kWhole ? size : min(begin + step, size)};
    }
  };

  Span sequences_, heads_, queries_, keys_;
};

template <template <class> class Layout>
std::size_t bytes_per_thread(const Problem& problem) {
  return scratch_bytes<Layout>(problem.head_size, problem.value_size);
}

struct BackwardWorkspace {
  Operand normalizers;
  void* threads;
  std::size_t bytes;

  static BackwardWorkspace carve(const Problem& p, void* workspace) {
    Carver carver(workspace);
    const std::int64_t rows = p.queries.total_rows(p.batch);
    const Operand normalizers{carver.array<Normalizer>(rows * p.heads),
                              DType::float32,
                              {p.queries.varlen() ? 1 : p.queries.rows, 1, rows, 1}};
    void* threads = carver.array<std::byte>(
        Team::workspace_bytes(useful_threads(p), bytes_per_thread<BackwardScratch>(p)));
    return {normalizers, threads, carver.bytes()};
  }
};

void write_nan(const Operand& result, std::int64_t index) {
  write_element(result.dtype, result.data, index, std::numeric_limits<float>::quiet_NaN());
}

/// Writes NaN over the rows of a result that bad offsets or lengths govern.
void spoil_rows(const Problem& p, const Faults& faults, bool of_keys, const Operand& result,
                int columns) {
  if (result.data == nullptr) return;
  faults.for_each_gap(p, of_keys, [&](const Gap& gap, bool is_nan) {
    for (int row = gap.rows.begin; row < gap.rows.end && is_nan; ++row) {
      for (int head = 0; head < (of_keys ? p.kv_heads : p.heads); ++head) {
        for (int column = 0; column < columns; ++column) {
          write_nan(result, result.offset(gap.outer, row, head, column));
        }
      }
    }
  });
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem) {
  return Team::workspace_bytes(thread_count(), bytes_per_thread<ForwardScratch>(problem));
}

Status forward(const Problem& problem, const Launch& launch) {
  const Team team(useful_threads(problem), launch.workspace,
                  bytes_per_thread<ForwardScratch>(problem));
  team.share(tasks_along(Axis::queries, problem, team),
             [&](const Task& task, void* scratch) { kernels().out(problem, task, scratch); });
  if (Faults::any_among(problem, 0, 1)) {
    const Faults faults = Faults::of(problem);
    spoil_rows(problem, faults, false, problem.out, problem.value_size);
    spoil_rows(problem, faults, false, problem.lse, 1);
  }
  return {};
}

std::size_t workspace_bytes(const BackwardProblem& problem) {
  return BackwardWorkspace::carve(problem.forward, nullptr).bytes;
}

Status backward(const BackwardProblem& problem, const Launch& launch) {
  const auto workspace = BackwardWorkspace::carve(problem.forward, launch.workspace);
  const BackwardCall call{problem, workspace.normalizers};
  const Team team(useful_threads(call.forward), workspace.threads,
                  bytes_per_thread<BackwardScratch>(call.forward));
  team.share(tasks_along(Axis::queries, call.forward, team),
             [&](const Task& task, void* scratch) { kernels().dq(call, task, scratch); });
  team.share(tasks_along(Axis::keys, call.forward, team),
             [&](const Task& task, void* scratch) { kernels().dk_and_dv(call, task, scratch); });
  if (call.dbias.present()) {
    const BiasTasks tasks(call);
    team.share(Numbers{tasks.count()}, [&](std::int64_t number, void* scratch) {
      kernels().dbias(call, tasks[number], scratch);
    });
  }
  if (call.dsinks.present()) {
    team.share(Numbers{call.forward.heads}, [&](std::int64_t head, void* /*scratch*/) {
      kernels().dsink(call, static_cast<int>(head));
    });
  }
  if (const Problem& p = call.forward; Faults::any_among(p, 0, 1)) {
    const Faults faults = Faults::of(p);
    spoil_rows(p, faults, false, call.dq, p.head_size);
    spoil_rows(p, faults, true, call.dk, p.head_size);
    spoil_rows(p, faults, true, call.dv, p.value_size);
    faults.for_each_reduced(p, call.dsinks, call.dbias, 0, 1, write_nan);
  }
  return {};
}

}  // namespace instride::attention::cpu
