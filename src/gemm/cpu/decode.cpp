#include "gemm/cpu/decode.hpp"

#include "quant/decode.hpp"

namespace instride::gemm::cpu {
namespace {

/// The elements that share a scale.
template <class Decoder>
constexpr int kRun = quant::is_gguf(Decoder::kFormat) ? 16
                                                      : quant::blocks_of(Decoder::kFormat).elements;

/// `count` elements of one run, from `at` on.
template <class Decoder>
void decode_run(const quant::Place& at, int count, float* __restrict to) {
  constexpr quant::Blocks kBlocks = quant::blocks_of(Decoder::kFormat);
  const int block = at.position / kBlocks.elements;
  if constexpr (quant::is_gguf(Decoder::kFormat)) {
    const quant::Bytes bytes = at.bytes().from(std::int64_t{block} * kBlocks.bytes);
    const unsigned first = at.position % kBlocks.elements;
    const quant::Steps steps = Decoder::steps(bytes, first);
    for (int i = 0; i < count; ++i) {
      to[i] = quant::gguf_value<Decoder>(steps, Decoder::codes(bytes, first + i), 0);
    }
  } else {
    const quant::Problem& p = at.problem;
    const auto scale = quant::read_scale<typename Decoder::Scale>(p, at.stretch, at.line, block);
    const float tensor_scale = Decoder::kFormat == Format::nvfp4 ? *p.tensor_scale : 1;
    const quant::Bytes bytes = at.bytes();
    for (int i = 0; i < count; ++i) {
      const unsigned position = at.stretch.first + at.position + i;
      const std::uint32_t code = Decoder::Element::kBits == 8
                                     ? bytes[position]
                                     : bytes[position / 2] >> position % 2 * 4 & 0xf;
      to[i] = Decoder::decode(code, scale, tensor_scale);
    }
  }
}

}  // namespace

void decode(const quant::Problem& problem, const quant::Stretch& stretch, int line, Range positions,
            const int* list, float* to) {
  quant::with_decoder(problem.format, [&]<class Decoder>() {
    for (int next = positions.begin; next < positions.end;) {
      const int position = (list != nullptr ? list[next] : next) - stretch.origin;
      const int left_in_run = list != nullptr ? 1 : kRun<Decoder> - position % kRun<Decoder>;
      const int count = lesser(left_in_run, positions.end - next);
      decode_run<Decoder>({problem, stretch, line, position}, count, to + (next - positions.begin));
      next += count;
    }
  });
}

}  // namespace instride::gemm::cpu
