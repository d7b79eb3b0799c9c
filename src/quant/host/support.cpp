#include "quant/host/support.hpp"

#include "core/compiled.hpp"
#include "quant/launchers.hpp"

namespace instride::quant {
namespace {

std::size_t dequantize_workspace(const Problem& p, const DeviceFacts& /*facts*/) {
  return p.grouped ? (p.groups.count + 1) * sizeof(GroupEnd) : 0;
}

/// No format has both groups and a tensor scale, whose amax takes a word.
std::size_t quantize_workspace(const Problem& p, const DeviceFacts& facts) {
  return has_tensor_scale(p.format) ? sizeof(float) : dequantize_workspace(p, facts);
}

static_assert(std::ranges::none_of(kFormats, [](const FormatInfo& info) {
  return info.can_quantize && info.allows_groups && has_tensor_scale(info.format);
}));

template <Engine E, auto Launcher>
constexpr Support row(const char* name, decltype(Support::workspace_bytes) workspace) {
  return {name, E, {}, {}, workspace, if_compiled<is_compiled(Family::gemm, E), Launcher>};
}

// sm90 runs the portable kernels.
constexpr std::array kQuantize{
    row<Engine::sm90, gpu::quantize>("quantize_tiled", quantize_workspace),
    row<Engine::sm80, gpu::quantize>("quantize_tiled", quantize_workspace),
    row<Engine::cpu, cpu::quantize>("quantize_cpu", quantize_workspace)};

constexpr std::array kDequantize{
    row<Engine::sm90, gpu::dequantize>("dequantize_tiled", dequantize_workspace),
    row<Engine::sm80, gpu::dequantize>("dequantize_tiled", dequantize_workspace),
    row<Engine::cpu, cpu::dequantize>("dequantize_cpu", dequantize_workspace)};

}  // namespace

std::span<const Support> quantize_table() { return kQuantize; }
std::span<const Support> dequantize_table() { return kDequantize; }

std::string summary(const Support& /*support*/) {
  return "quantisers: bfloat16, float16, float32; any layout";
}

}  // namespace instride::quant
