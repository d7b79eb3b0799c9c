// The extension module `instride._core`.
#include "module.hpp"

#include "core/device.hpp"
#include "core/kernel_choice.hpp"
#include "core/text.hpp"
#include "errors.hpp"

namespace instride::python {
namespace {

nb::dict describe_build() {
  const BuildInfo info = build_info();
  nb::dict engines;
  for (const BuildInfo::BuiltEngine& built : info.engines) {
    engines[name(built.engine)] = built.serves.c_str();
  }
  nb::dict result;
  result["version"] = info.version.c_str();
  result["cuda_targets"] = info.cuda_targets.c_str();
  result["engines"] = engines;
  return result;
}

nb::list describe_devices() {
  nb::list result;
  for (const DeviceInfo& info : devices()) {
    nb::dict entry;
    entry["device"] = text(info.device).c_str();
    entry["name"] = info.name.c_str();
    entry["compute_capability"] = info.compute_capability;
    entry["processors"] = info.processors;
    result.append(entry);
  }
  return result;
}

nb::object why_no_gpu() {
  const Status status = gpu_status();
  return status.ok() ? nb::none() : nb::object(nb::str(status.message().c_str()));
}

void force_named_kernels(const nb::args& names) {
  std::vector<std::string> list;
  for (const nb::handle name : names) list.emplace_back(nb::str(name).c_str());
  force_kernels(std::move(list));
}

}  // namespace
}  // namespace instride::python

NB_MODULE(_core, module) {
  using namespace instride::python;
  // Frameworks keep the adapters alive past the interpreter's end, which is no leak to print.
  nb::set_leak_warnings(false);
  module.def("build_info", &describe_build);
  module.def("devices", &describe_devices);
  module.def("why_no_gpu", &why_no_gpu);
  module.def("force_kernels", &force_named_kernels);
  bind_framework(module);
  bind_operations(module);
  bind_screen(module);
  bind_xla(module);
}
