// Sends each product to the Hopper kernel that serves it.
#include "device/numeric.cuh"
#include "gemm/decode/small.hpp"
#include "gemm/host/engines.hpp"
#include "gemm/host/run.hpp"
#include "gemm/sm90/tiling.hpp"

namespace instride::gemm::sm90 {

namespace plain {
template <class T>
Status multiply(const Work& work, const Product& product, const Launch& launch);
}
namespace fp8 {
template <class T>
Status multiply(const Work& work, const Product& product, const Launch& launch);
}
namespace expanding {
template <class T, bool Gguf>
Status multiply(const Work& work, const Product& product, const Launch& launch);
}

namespace {

bool suits_fp8(const Work& work, const Product& product) {
  return is_fp8_block(product) && !work.a.depth_outer && !work.b.depth_outer &&
         !product.a_codes->problem.squares;
}

template <class T>
Status multiply(const Work& work, const Product& product, const Launch& launch) {
  if (!product.b_codes) return plain::multiply<T>(work, product, launch);
  if (suits_fp8(work, product)) return fp8::multiply<T>(work, product, launch);
  return quant::is_gguf(product.b_codes->problem.format)
             ? expanding::multiply<T, true>(work, product, launch)
             : expanding::multiply<T, false>(work, product, launch);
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
    return small::workspace_bytes(*plan, program.product_slots[0]);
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
