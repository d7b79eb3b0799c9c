// Exact top-k: a radix search finds a row's k-th rank, and one more pass copies what reaches it.
#include <cmath>
#include <limits>

#include "core/half.hpp"
#include "core/team.hpp"
#include "sparse/cpu/engine.hpp"

namespace instride::sparse::cpu {
namespace {

/// Rises with the score. NaN has the highest, and both zeros have the same.
std::uint32_t rank_of(float score) {
  constexpr std::uint32_t kZero = 1U << 31;
  const auto bits = std::bit_cast<std::uint32_t>(score);
  return std::isnan(score) ? ~0U : bits < kZero ? kZero + bits : kZero - (bits - kZero);
}

/// A row keeps all above `rank`, and the first `ties` that have it.
struct Cut {
  std::uint32_t rank;
  int ties;
};

template <class T>
Cut find_cut(const Topk& p, int row, Range columns) {
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  Cut cut{0, p.count};
  if (columns.size() <= p.count) return cut;
  std::uint32_t known = 0;
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    int counts[kDigits] = {};
    for (int column = columns.begin; column < columns.end; ++column) {
      const std::uint32_t rank = rank_of(static_cast<float>(*p.scores.at<T>(row, column)));
      if ((rank & known) == cut.rank) ++counts[(rank >> shift) % kDigits];
    }
    std::uint32_t digit = kDigits - 1;
    for (; counts[digit] < cut.ties; --digit) cut.ties -= counts[digit];
    cut.rank |= digit << shift;
    if (counts[digit] == cut.ties) break;
    known |= (kDigits - 1U) << shift;
  }
  return cut;
}

template <class T>
void write_row(const Topk& p, int row) {
  const bool bad = p.ranges.is_bad(row);
  const Range columns = bad ? Range{} : p.ranges.of(row);
  Cut cut = find_cut<T>(p, row, columns);
  int written = 0;
  const auto append = [&](T value, int index) {
    *p.values.at<T>(row, written) = value;
    *p.indices.at<std::int32_t>(row, written++) = index;
  };
  for (int column = columns.begin; column < columns.end && written < p.count; ++column) {
    const T score = *p.scores.at<T>(row, column);
    const std::uint32_t rank = rank_of(static_cast<float>(score));
    if (rank > cut.rank || (rank == cut.rank && cut.ties-- > 0)) append(score, column);
  }
  const T filler(bad ? kNotANumber : -std::numeric_limits<float>::infinity());
  while (written < p.count) append(filler, bad ? kBadIndex : -1);
}

}  // namespace

Status topk(const Topk& problem, const Launch& /*launch*/) {
  constexpr double kMultipliesPerScore = 128;  // That take as long.
  const DType dtype = problem.values.dtype;
  const auto write = dtype == DType::bfloat16  ? write_row<BFloat16>
                     : dtype == DType::float16 ? write_row<Float16>
                                               : write_row<float>;
  Team(Team::threads_for(kMultipliesPerScore * problem.rows * problem.ranges.keys), nullptr, 0)
      .share(Numbers{problem.rows},
             [&](std::int64_t row, void* /*scratch*/) { write(problem, static_cast<int>(row)); });
  return {};
}

}  // namespace instride::sparse::cpu
