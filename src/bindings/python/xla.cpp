// What the extension offers to the adapter for JAX.
#include <memory>
#include <vector>

#include "bindings/xla/handler.hpp"
#include "dlpack.hpp"
#include "errors.hpp"
#include "module.hpp"

namespace instride::python {
namespace {

nb::dict handlers(int minor_version) {
  xla::set_minor_version(minor_version);
  nb::dict by_platform;
  by_platform["cpu"] = nb::capsule(reinterpret_cast<void*>(&xla::handle_on_cpu));
  by_platform["CUDA"] = nb::capsule(reinterpret_cast<void*>(&xla::handle_on_cuda));
  return by_platform;
}

struct Description : dlpack::Tensor {
  std::vector<std::int64_t> sizes;  ///< The shape, then the strides.
};

/// A DLPack capsule of a tensor that does not exist yet, for calls that read no memory.
nb::capsule describe_tensor(bool is_cuda, std::uintptr_t address, std::uint8_t code,
                            std::uint8_t bits, const nb::tuple& shape, const nb::tuple& strides) {
  if (shape.size() != strides.size()) throw nb::value_error("shape and strides differ in length");
  auto tensor = std::make_unique<Description>();
  for (const nb::handle size : shape) tensor->sizes.push_back(nb::cast<std::int64_t>(size));
  for (const nb::handle size : strides) tensor->sizes.push_back(nb::cast<std::int64_t>(size));
  tensor->data = reinterpret_cast<void*>(address);
  tensor->device_type = is_cuda ? dlpack::DeviceType::cuda : dlpack::DeviceType::cpu;
  tensor->rank = static_cast<std::int32_t>(shape.size());
  tensor->dtype = {static_cast<dlpack::TypeCode>(code), bits, 1};
  tensor->shape = tensor->sizes.data();
  tensor->strides = tensor->shape + tensor->rank;
  const auto destroy = [](void* held) noexcept {
    delete static_cast<Description*>(static_cast<dlpack::Tensor*>(held));
  };
  return {static_cast<dlpack::Tensor*>(tensor.release()), dlpack::kUnversionedCapsule, destroy};
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("xla_handlers", &handlers);
  module.def("describe_tensor", &describe_tensor);
}

}  // namespace instride::python
