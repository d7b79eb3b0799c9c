#include "attention/decode/kernel.cuh"

namespace instride::attention::split {

Attender attender_bfloat16(const Params& params) { return attender_in<BFloat16>(params); }

}  // namespace instride::attention::split
