// Launches the MLA kernel, between split-KV decode's plan and combine.
#include "attention/common/variant.cuh"
#include "attention/sm90/mla/kernel.cuh"

namespace instride::attention::sm90 {

template <>
Status mla_forward<kCompiledType>(const NamedKernel& kernel, const Problem& problem,
                                  const Launch& launch) {
  return with_variant<kCompiledType, table::kSm90Mla>(kernel, [&]<class Config>() {
    static_assert(Config::kBlockM == mla::kBlockM && Config::kBlockN == mla::kBlockN);
    const decode::TaskKernel tasks{kernel.tile,
                                   /*start_keys=*/256,
                                   launch.device.sm_count,
                                   mla::kThreads,
                                   kHopperBytes<mla::StorageOf<Config>>,
                                   launch_kernel<mla::mla_kernel<Config>, decode::Params>};
    return decode::run<kCompiledType>(tasks, problem, nullptr, launch);
  });
}

}  // namespace instride::attention::sm90
