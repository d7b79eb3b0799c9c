#include "gemm/cpu/dequantize.hpp"

#include "quant/dequantize.hpp"

namespace instride::gemm::cpu {

void dequantize(const quant::Problem& problem, const quant::Segment& segment, int line,
                Range positions, const int* list, float* to) {
  quant::with_format(problem.format, [&]<class Traits>() {
    for (int next = positions.begin; next < positions.end;) {
      const int position = (list != nullptr ? list[next] : next) - segment.origin;
      const int left_in_span =
          list != nullptr ? 1 : quant::kScaleSpan<Traits> - position % quant::kScaleSpan<Traits>;
      const int count = min(left_in_span, positions.end - next);
      quant::dequantize_in_block<Traits>({problem, segment, line, position}, count,
                                         to + (next - positions.begin));
      next += count;
    }
  });
}

}  // namespace instride::gemm::cpu
