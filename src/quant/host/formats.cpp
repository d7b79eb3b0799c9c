#include <utility>

#include "quant/host/validate.hpp"

namespace instride {

const char* name(Format format) {
  return quant::is_valid(format) ? quant::info_of(format).name : "unknown";
}

std::string quant::names_with(bool FormatInfo::*property) {
  std::string names, last;
  for (const FormatInfo& info : kFormats) {
    if (!(info.*property)) continue;
    names += (names.empty() ? "" : ", ") + std::exchange(last, info.name);
  }
  return names.empty() ? last : names + " or " + last;
}

}  // namespace instride
