#include "gemm/cpu/dequantize.hpp"

#include "quant/decode.hpp"

namespace instride::gemm::cpu {
namespace {

/// The elements that share a scale.
template <class Decoder>
constexpr int kRun = quant::is_gguf(Decoder::kFormat) ? 16
                                                      : quant::blocks_of(Decoder::kFormat).elements;

}  // namespace

void decode(const quant::Problem& problem, const quant::Stretch& stretch, int line, Range positions,
            const int* list, float* to) {
  const float tensor_scale = problem.format == Format::nvfp4 ? *problem.tensor_scale : 1;
  quant::with_decoder(problem.format, [&]<class Decoder>() {
    for (int next = positions.begin; next < positions.end;) {
      const int position = (list != nullptr ? list[next] : next) - stretch.origin;
      const int left_in_run = list != nullptr ? 1 : kRun<Decoder> - position % kRun<Decoder>;
      const int count = min(left_in_run, positions.end - next);
      quant::expand<Decoder>({problem, stretch, line, position}, count, tensor_scale,
                             to + (next - positions.begin));
      next += count;
    }
  });
}

}  // namespace instride::gemm::cpu
