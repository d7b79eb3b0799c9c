#include "core/text.hpp"

namespace instride {
namespace {

/// `names` are in the order of the enum, whose values never move.
template <class Enum>
const char* name_among(std::initializer_list<const char*> names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace

const char* name(DType dtype) {
  return name_among({"bfloat16", "float16", "float32", "int32", "int64", "bool", "uint8"}, dtype);
}

const char* name(Engine engine) { return name_among({"sm90", "sm80", "cpu"}, engine); }

void append(std::string& message, Device device) {
  const bool on_cpu = device.kind == Device::Kind::cpu;
  message += on_cpu ? "cpu" : "cuda";
  if (!on_cpu || device.index != 0) message += text(":", device.index);
}

void append(std::string& message, Sizes sizes) {
  message += text("(", listed(sizes), sizes.size() == 1 ? ",)" : ")");
}

}  // namespace instride
