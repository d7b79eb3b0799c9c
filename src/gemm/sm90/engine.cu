// Sends each GEMM to the Hopper kernel that serves it.
#include "device/numeric.cuh"
#include "gemm/decode/small.hpp"
#include "gemm/host/engines.hpp"
#include "gemm/host/run.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm::sm90 {

namespace bf16 {
template <class T>
Status multiply(const Work& work, const Gemm& gemm, const Launch& launch);
}
namespace fp8 {
template <class T>
Status multiply(const Work& work, const Gemm& gemm, const Launch& launch);
}
namespace dequant {
template <class T, bool Gguf>
Status multiply(const Work& work, const Gemm& gemm, const Launch& launch);
}

namespace {

bool suits_fp8(const Work& work, const Gemm& gemm) {
  return is_fp8_block(gemm) && !work.a.mn_major && !work.b.mn_major &&
         !gemm.a_quant->problem.squares;
}

template <class T>
Status multiply(const Work& work, const Gemm& gemm, const Launch& launch) {
  if (!gemm.b_quant) return bf16::multiply<T>(work, gemm, launch);
  if (suits_fp8(work, gemm)) return fp8::multiply<T>(work, gemm, launch);
  return quant::is_gguf(gemm.b_quant->problem.format)
             ? dequant::multiply<T, true>(work, gemm, launch)
             : dequant::multiply<T, false>(work, gemm, launch);
}

template <class T>
Status run_as(const Program& program, const Launch& launch) {
  if (const auto plan = small::Plan::of(program, launch.device)) {
    return small::multiply<T>(*plan, program, launch);
  }
  return run_on_gpu(program, {tiling, multiply<T>, true}, launch);
}

}  // namespace

std::size_t workspace_bytes(const Program& program, const DeviceFacts& device) {
  if (const auto plan = small::Plan::of(program, device)) {
    return small::workspace_bytes(*plan, program.gemm_slots[0]);
  }
  return gpu_workspace_bytes(program, tiling, device);
}

Status run_bfloat16(const Program& program, const Launch& launch) {
  return run_as<device::BFloat16>(program, launch);
}

Status run_float16(const Program& program, const Launch& launch) {
  return run_as<device::Float16>(program, launch);
}

}  // namespace instride::gemm::sm90
