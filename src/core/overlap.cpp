// Both questions reduce to one: is there a solution of
//   step[0] * x[0] + step[1] * x[1] + ... = target,  with integers 0 <= x[i] <= last[i]?
#include "core/overlap.hpp"

#include <cstdlib>
#include <numeric>

#include "core/portable.hpp"

namespace instride {
namespace {

/// A few milliseconds of search.
constexpr int kMaxSearchSteps = 1 << 18;

struct Term {
  std::int64_t step;
  std::int64_t last;
};

/// The left side of the equation, with distinct positive steps, largest first.
class Sum {
 public:
  void add(std::int64_t step, std::int64_t last) {
    if (step == 0 || last == 0) return;
    int place = 0;
    while (place < size_ && terms_[place].step > step) ++place;
    if (place < size_ && terms_[place].step == step) {
      terms_[place].last += last;
      return;
    }
    for (int i = size_++; i > place; --i) terms_[i] = terms_[i - 1];
    terms_[place] = {step, last};
  }

  /// Adds the offsets of the tensor's elements from its lowest, each stride times `scale`.
  void add_axes(const Tensor& tensor, std::int64_t scale) {
    for (int axis = -tensor.rank; axis < 0; ++axis) {
      add(std::abs(stride_at(tensor, axis)) * scale, size_at(tensor, axis) - 1);
    }
  }

  Overlap reaches(std::int64_t target) {
    join_gapless_terms();
    reach_[size_] = 0;
    divisor_[size_] = 0;
    for (int i = size_ - 1; i >= 0; --i) {
      reach_[i] = reach_[i + 1] + terms_[i].step * terms_[i].last;
      divisor_[i] = std::gcd(divisor_[i + 1], terms_[i].step);
    }
    // The leading terms add up to a multiple of their common divisor, so the others must supply
    // the remainder. This settles most slices, however long their axes.
    std::int64_t period = 0;
    for (int i = 0; i < size_; ++i) {
      period = std::gcd(period, terms_[i].step);
      if (target % period > reach_[i + 1]) return Overlap::no;
    }
    return search(0, target);
  }

 private:
  /// Two tensors' axes, and the units within an element.
  static constexpr int kMaxTerms = 2 * Tensor::kMaxRank + 1;

  /// A term that fills the gaps between the values of the next larger one makes one term with it.
  void join_gapless_terms() {
    for (int i = size_ - 1; i > 0; --i) {
      const Term fine = terms_[i];
      const Term coarse = terms_[i - 1];
      if (fine.step * (fine.last + 1) < coarse.step || coarse.step % fine.step != 0) continue;
      terms_[i - 1] = {fine.step, fine.last + coarse.step / fine.step * coarse.last};
      std::copy(terms_.begin() + i + 1, terms_.begin() + size_, terms_.begin() + i);
      --size_;
    }
  }

  /// Tries each x[first] that leaves a remainder which the later terms can reach.
  Overlap search(int first, std::int64_t target) {
    if (target == 0) return Overlap::yes;
    if (target < 0 || target > reach_[first] || target % divisor_[first] != 0) return Overlap::no;
    const auto [step, last] = terms_[first];
    const std::int64_t lowest =
        ceil_div(std::max<std::int64_t>(target - reach_[first + 1], 0), step);
    for (std::int64_t x = std::min(target / step, last); x >= lowest; --x) {
      if (++steps_taken_ > kMaxSearchSteps) return Overlap::undecided;
      const Overlap found = search(first + 1, target - x * step);
      if (found != Overlap::no) return found;
    }
    return Overlap::no;
  }

  std::array<Term, kMaxTerms> terms_;
  std::array<std::int64_t, kMaxTerms + 1> reach_;    ///< The largest sum of the terms from i on.
  std::array<std::int64_t, kMaxTerms + 1> divisor_;  ///< Divides every sum of the terms from i on.
  int size_ = 0;
  int steps_taken_ = 0;
};

/// The bytes from a tensor's lowest to its highest. None when it is empty or has no memory yet.
struct Extent {
  std::uintptr_t begin = 0;
  std::uintptr_t bytes = 0;
};

Extent extent_of(const Tensor& tensor) {
  if (tensor.data == nullptr || is_empty(tensor)) return {};
  std::int64_t below = 0;
  std::int64_t span = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const std::int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    below += std::max<std::int64_t>(-reach, 0);
    span += std::abs(reach);
  }
  const int bytes = element_bytes(tensor.dtype);
  return {
      reinterpret_cast<std::uintptr_t>(tensor.data) - static_cast<std::uintptr_t>(below * bytes),
      static_cast<std::uintptr_t>(span * bytes)};
}

Overlap overlap(const Tensor& a, Extent in_a, const Tensor& b, Extent in_b) {
  if (in_a.bytes == 0 || in_b.bytes == 0) return Overlap::no;
  // Counting a's bytes up from its lowest and b's down from its highest, a shared byte is one
  // whose two distances add up to this. It wraps to a huge value when b lies wholly below a.
  const std::uintptr_t distance = in_b.begin + in_b.bytes - 1 - in_a.begin;
  if (distance >= in_a.bytes + in_b.bytes - 1) return Overlap::no;

  // Elements are aligned, so the smaller one can be the unit.
  const int unit = std::min(element_bytes(a.dtype), element_bytes(b.dtype));
  Sum sum;
  for (const Tensor* tensor : {&a, &b}) {
    const int units = element_bytes(tensor->dtype) / unit;
    sum.add_axes(*tensor, units);
    sum.add(1, units - 1);
  }
  return sum.reaches(static_cast<std::int64_t>(distance) / unit);
}

/// "out (shape (2, 3), strides (3, 1))".
std::string layout_text(Argument argument) {
  return text(argument.name, " (shape ", shape_of(*argument.tensor), ", strides ",
              strides_of(*argument.tensor), ")");
}

[[gnu::cold]] Status refusal(Overlap found, Argument output, const std::string& other) {
  if (found == Overlap::undecided) {
    return invalid_value(layout_text(output), " may overlap ", other,
                         ": the strides are too irregular to rule it out");
  }
  return invalid_value(layout_text(output), " overlaps ", other,
                       "; memory that is written must not be shared");
}

}  // namespace

Overlap overlap(const Tensor& a, const Tensor& b) {
  return overlap(a, extent_of(a), b, extent_of(b));
}

Overlap self_overlap(const Tensor& tensor) {
  if (is_empty(tensor)) return Overlap::no;
  std::array<Term, Tensor::kMaxRank> axes;
  int count = 0;
  for (int axis = -1; axis >= -tensor.rank; --axis) {
    if (size_at(tensor, axis) == 1) continue;
    const Term term{std::abs(stride_at(tensor, axis)), size_at(tensor, axis) - 1};
    if (term.step == 0) return Overlap::yes;
    int place = count++;
    for (; place > 0 && axes[place - 1].step > term.step; --place) axes[place] = axes[place - 1];
    axes[place] = term;
  }
  // Take the largest-strided axis on which two colliding indices differ. They differ there by 1 to
  // `last`, and on each smaller-strided axis by -last to last. Shift these ranges to start at 0.
  std::int64_t inner_reach = 0;
  for (int i = 0; i < count; inner_reach += axes[i].step * axes[i].last, ++i) {
    if (axes[i].step > inner_reach) continue;
    Sum sum;
    sum.add(axes[i].step, axes[i].last - 1);
    for (int inner = 0; inner < i; ++inner) sum.add(axes[inner].step, 2 * axes[inner].last);
    const Overlap found = sum.reaches(inner_reach - axes[i].step);
    if (found != Overlap::no) return found;
  }
  return Overlap::no;
}

Status check_disjoint(std::span<const Argument> outputs, std::span<const Argument> inputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Argument output = outputs[i];
    if (output.tensor == nullptr) continue;
    if (const Overlap found = self_overlap(*output.tensor); found != Overlap::no) {
      return refusal(found, output, "itself");
    }
    const Extent extent = extent_of(*output.tensor);
    if (extent.bytes == 0) continue;
    for (const auto others : {inputs, outputs.first(i)}) {
      for (const Argument other : others) {
        if (other.tensor == nullptr) continue;
        const Overlap found =
            overlap(*output.tensor, extent, *other.tensor, extent_of(*other.tensor));
        if (found != Overlap::no) return refusal(found, output, layout_text(other));
      }
    }
  }
  return {};
}

}  // namespace instride
