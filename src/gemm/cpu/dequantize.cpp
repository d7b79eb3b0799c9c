#include "gemm/cpu/dequantize.hpp"

#include "quant/dequantize.hpp"

namespace instride::gemm::cpu {
namespace {

/// The elements that share a scale.
template <class Traits>
constexpr int kRun = quant::is_gguf(Traits::kFormat) ? 16
                                                     : quant::blocks_of(Traits::kFormat).elements;

}  // namespace

void decode(const quant::Problem& problem, const quant::Segment& segment, int line, Range positions,
            const int* list, float* to) {
  const float tensor_scale = problem.format == Format::nvfp4 ? *problem.tensor_scale : 1;
  quant::with_format(problem.format, [&]<class Traits>() {
    for (int next = positions.begin; next < positions.end;) {
      const int position = (list != nullptr ? list[next] : next) - segment.origin;
      const int left_in_run = list != nullptr ? 1 : kRun<Traits> - position % kRun<Traits>;
      const int count = min(left_in_run, positions.end - next);
      quant::dequantize_in_block<Traits>({problem, segment, line, position}, count, tensor_scale,
                                         to + (next - positions.begin));
      next += count;
    }
  });
}

}  // namespace instride::gemm::cpu
