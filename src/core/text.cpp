#include "core/text.hpp"

namespace instride {

const char* name(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
      return "bfloat16";
    case DType::float16:
      return "float16";
    case DType::float32:
      return "float32";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
    case DType::uint8:
      return "uint8";
    case DType::boolean:
      return "bool";
  }
  return "unknown";
}

const char* name(Engine engine) {
  switch (engine) {
    case Engine::sm90:
      return "sm90";
    case Engine::sm80:
      return "sm80";
    case Engine::cpu:
      return "cpu";
  }
  return "unknown";
}

void append(std::string& message, Device device) {
  const bool on_cpu = device.kind == Device::Kind::cpu;
  message += on_cpu ? "cpu" : "cuda";
  if (!on_cpu || device.index != 0) message += text(":", device.index);
}

void append(std::string& message, Sizes sizes) {
  message += text("(", listed(sizes), sizes.size() == 1 ? ",)" : ")");
}

}  // namespace instride
