#include "attention/decode/kernel.cuh"

namespace instride::attention::split {

Attender attender_float16(const Params& params) { return attender_in<Float16>(params); }

}  // namespace instride::attention::split
