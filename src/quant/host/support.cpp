#include "quant/host/support.hpp"

#include "core/compiled.hpp"
#include "core/tensor.hpp"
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

/// Whether `out` is whole 16-byte chunks, each within one block.
bool has_whole_chunks(const Problem& p, const DeviceFacts& /*facts*/, Decline decline) {
  const Lines& out = p.values;
  const int count = 16 / element_bytes(p.dtype);
  if (p.grouped) return decline("with offsets a block may start at any element");
  if (out.along != 1 || p.data.along != 1) {
    return decline(out.along != 1 ? "out" : "data", " is not contiguous along the blocked axis");
  }
  if (p.length % count != 0) return decline("length is ", p.length, ", no multiple of ", count);
  return (reinterpret_cast<std::uintptr_t>(out.data) % 16 == 0 &&
          (out.line | out.stack) % count == 0) ||
         decline("the lines of out do not all start on a multiple of 16 bytes");
}

template <Engine E, auto Launcher>
constexpr Kernel<Problem> row(const char* name, decltype(&quantize_workspace) workspace,
                              Kernel<Problem>::Rule serves = nullptr) {
  return {name, E, serves, nullptr, workspace, if_compiled<is_compiled(Family::gemm, E), Launcher>};
}

constexpr std::array<Support, 3> kEngines{{{Engine::sm90}, {Engine::sm80}, {Engine::cpu}}};

// sm90 runs the portable kernels.
constexpr std::array kQuantize{
    row<Engine::sm90, gpu::quantize>("quantize_tiled", quantize_workspace),
    row<Engine::sm80, gpu::quantize>("quantize_tiled", quantize_workspace),
    row<Engine::cpu, cpu::quantize>("quantize_cpu", quantize_workspace),
};

constexpr std::array kDequantize{
    row<Engine::sm90, gpu::dequantize_vectorized>("dequantize_vectorized", nullptr,
                                                  has_whole_chunks),
    row<Engine::sm90, gpu::dequantize_strided>("dequantize_strided", dequantize_workspace),
    row<Engine::sm80, gpu::dequantize_vectorized>("dequantize_vectorized", nullptr,
                                                  has_whole_chunks),
    row<Engine::sm80, gpu::dequantize_strided>("dequantize_strided", dequantize_workspace),
    row<Engine::cpu, cpu::dequantize>("dequantize_cpu", dequantize_workspace),
};

}  // namespace

std::span<const Support> support_table() { return kEngines; }
std::span<const Kernel<Problem>> quantize_kernels() { return kQuantize; }
std::span<const Kernel<Problem>> dequantize_kernels() { return kDequantize; }

std::string summary(const Support& /*support*/) {
  return "quantisers: bfloat16, float16, float32; any layout";
}

}  // namespace instride::quant
