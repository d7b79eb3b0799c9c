#include "quant/formats/list.hpp"

namespace instride {

const char* name(Format format) {
  constexpr std::array<const char*, quant::kFormatCount> kNames{
      "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8_block", "q8_0",
      "q4_0",  "q4_k",       "q5_k",  "q6_k",  "iq4_nl"};
  const auto index = static_cast<std::size_t>(format);
  return index < kNames.size() ? kNames[index] : "unknown";
}

}  // namespace instride
