// Cuts the queries or the keys of a call into numbered tasks.
#pragma once

#include <optional>

#include "attention/common/schedule.hpp"
#include "attention/cpu/task.hpp"

namespace instride::attention::cpu {

enum class Axis : std::uint8_t { queries, keys };

/// Finds tasks by number: by sequence, then KV head, then from those that take longest under a
/// causal mask, which are the last queries and the first keys. Each thread walks its own copy, so
/// no list is stored.
class TaskScheduler {
 public:
  TaskScheduler(const Problem& problem, Axis axis, int task_size)
      : problem_(problem),
        on_queries_(axis == Axis::queries),
        side_(on_queries_ ? problem.queries : problem.keys),
        group_(problem.heads / problem.kv_heads),
        task_size_(task_size) {}

  /// `number` must not fall from one call to the next. Empty past the last task.
  std::optional<Task> seek(std::int64_t number) {
    while (tasks_per_head_ == 0 || number >= end_) {
      if (sequence_ + 1 == problem_.batch + (side_.varlen() ? 2 : 0)) return {};
      enter_next_sequence();
    }
    const auto kv_head = static_cast<int>((number - begin_) / tasks_per_head_);
    const std::int64_t index = (number - begin_) % tasks_per_head_;
    const std::int64_t first = (on_queries_ ? tasks_per_head_ - 1 - index : index) * task_size_;
    return Task{
        .stack = {static_cast<int>(sequence_), queries_, keys_, kv_head, kv_head * group_, group_},
        .first = first,
        .count = static_cast<int>(min(task_size_, size_ - first)),
    };
  }

 private:
  /// A varlen batch ends with two sequences of no used rows: what lies before its first offset,
  /// and what lies after its last.
  void enter_next_sequence() {
    if (++sequence_ < problem_.batch) {
      queries_ = problem_.queries.sequence(static_cast<int>(sequence_));
      keys_ = problem_.keys.sequence(static_cast<int>(sequence_));
    } else {
      const Range gap = Gap::of(side_, problem_.batch, static_cast<int>(sequence_)).rows;
      queries_ = keys_ = {.outer = gap.begin, .length = 0, .span = gap.size()};
    }
    size_ = on_queries_ ? std::int64_t{queries_.span} * group_ : keys_.span;
    tasks_per_head_ = ceil_div(size_, task_size_);
    begin_ = end_;
    end_ += tasks_per_head_ * problem_.kv_heads;
  }

  const Problem& problem_;
  bool on_queries_;
  const Side& side_;
  int group_;
  std::int64_t task_size_;
  std::int64_t sequence_ = -1;
  Sequence queries_{}, keys_{};
  std::int64_t size_ = 0, tasks_per_head_ = 0;
  std::int64_t begin_ = 0, end_ = 0;  // The numbers of this sequence's tasks.
};

}  // namespace instride::attention::cpu
