#include "quant/host/support.hpp"

#include "build_config.hpp"

namespace instride::quant {
namespace {

constexpr std::array<Support, 3> kTable{{
    {.engine = Engine::sm90,
     .quantize = INSTRIDE_WITH_SM90 ? gpu::quantize : nullptr,
     .dequantize = INSTRIDE_WITH_SM90 ? gpu::dequantize : nullptr},
    {.engine = Engine::sm80,
     .quantize = INSTRIDE_WITH_CUDA ? gpu::quantize : nullptr,
     .dequantize = INSTRIDE_WITH_CUDA ? gpu::dequantize : nullptr},
    {.engine = Engine::cpu, .quantize = cpu::quantize, .dequantize = cpu::dequantize},
}};

}  // namespace

std::span<const Support> support_table() { return kTable; }

std::string summary(const Support& /*support*/) {
  return "quantisers: bfloat16, float16, float32; any layout";
}

}  // namespace instride::quant
