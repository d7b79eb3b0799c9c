// The `cpu` engine: plain loops, with a run of rows for each task.
#include <cstring>

#include "cache/common/arithmetic.hpp"
#include "core/elements.hpp"
#include "core/team.hpp"
#include "core/tensor.hpp"

namespace instride::cache::cpu {
namespace {

/// Calls `work(number)` for the numbers below `count`, each of which stands for some `elements`.
template <class Work>
void for_each(int count, std::int64_t elements, const Work& work) {
  constexpr std::int64_t kElementsPerTask = 1 << 14;
  constexpr double kMultipliesPerElement = 32;  // That take as long.
  const std::int64_t run = ceil_div(kElementsPerTask, elements + 1);
  Team(Team::threads_for(kMultipliesPerElement * count * (elements + 1)), nullptr, 0)
      .share(Numbers{ceil_div<std::int64_t>(count, run)},
             [&](std::int64_t task, void* /*scratch*/) {
               const auto end = static_cast<int>(min<std::int64_t>((task + 1) * run, count));
               for (auto number = static_cast<int>(task * run); number < end; ++number)
                 work(number);
             });
}

/// The elements of one head of a row.
struct Elements {
  const Array& array;
  HeadRow at;

  std::int64_t index(int column) const { return array.offset(at.outer, at.row, at.head, column); }
  float operator[](int column) const {
    return read_element(array.dtype, array.data, index(column));
  }
  void set(int column, float x) const { write_element(array.dtype, array.data, index(column), x); }

  std::uint8_t* address(int column) const {
    return static_cast<std::uint8_t*>(array.data) + index(column) * element_bytes(array.dtype);
  }
};

void transfer_head(const Transfer& t, const Append::Move& move, int head) {
  const Elements source{t.source, {move.from.outer, move.from.row, head}};
  const Elements cache{t.cache, {move.to.outer, move.to.row, head}};
  if (t.cache.dtype == DType::uint8) {
    const float scale = t.scale.of(head);
    for (int i = 0; i < t.size; i += 2) {
      const int next = min(i + 1, t.size - 1);
      const std::uint32_t pair = quantize_pair(source[i], source[next], scale);
      *cache.address(i) = static_cast<std::uint8_t>(pair);
      *cache.address(next) = static_cast<std::uint8_t>(pair >> 8);
    }
    return;
  }
  const int run = t.source.stride[kColumn] == 1 && t.cache.stride[kColumn] == 1 ? t.size : 1;
  const std::size_t bytes = static_cast<std::size_t>(run) * element_bytes(t.cache.dtype);
  for (int i = 0; i < t.size; i += run) std::memcpy(cache.address(i), source.address(i), bytes);
}

/// All ones are NaN in every type.
void spoil_head(const Transfer& t, const Append::Move& move, int head) {
  const Elements cache{t.cache, {move.to.outer, move.to.row, head}};
  for (int i = 0; i < t.size; ++i)
    std::memset(cache.address(i), 0xff, element_bytes(t.cache.dtype));
}

}  // namespace

Status append(const Append& problem, const Launch& /*launch*/) {
  const auto& [k, v] = problem.transfers;
  for_each(problem.rows, problem.heads * (std::int64_t{k.size} + v.size), [&](int row) {
    const Append::Move move = problem.move(row);
    if (!move.kept) return;
    const auto write = problem.is_spoiled(move.sequence) ? spoil_head : transfer_head;
    for (const Transfer& transfer : problem.transfers) {
      for (int head = 0; head < problem.heads; ++head) write(transfer, move, head);
    }
  });
  return {};
}

Status merge(const Merge& problem, const Launch& /*launch*/) {
  const Merge& p = problem;
  for_each(p.head_rows, p.size, [&](int number) {
    const HeadRow at = p.head_row(number);
    const Weights weights = Weights::of(p, at);
    const Elements a{p.a.out, at}, b{p.b.out, at}, out{p.merged.out, at};
    for (int i = 0; i < p.size; ++i) {
      out.set(i, weights.mix(weights.a.empty ? 0 : a[i], weights.b.empty ? 0 : b[i]));
    }
    *at.in<float>(p.merged.lse) = weights.lse;
  });
  return {};
}

Status merge_backward(const MergeBackward& problem, const Launch& /*launch*/) {
  const Merge& p = problem.forward;
  for_each(p.head_rows, p.size, [&](int number) {
    const HeadRow at = p.head_row(number);
    const Weights weights = Weights::of(p, at);
    const Elements a{p.a.out, at}, b{p.b.out, at}, dout{problem.dout, at};
    const Elements da{problem.da.out, at}, db{problem.db.out, at};
    float contrast = 0;
    for (int i = 0; i < p.size; ++i) {
      const float gradient = dout[i];
      if (weights.has_both()) contrast += gradient * (a[i] - b[i]);
      da.set(i, weights.a.gradient(gradient));
      db.set(i, weights.b.gradient(gradient));
    }
    write_lse_gradients(problem, at, weights, contrast);
  });
  return {};
}

}  // namespace instride::cache::cpu
