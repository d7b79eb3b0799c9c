#include "core/engine_choice.hpp"

#include <algorithm>

#include "build_config.hpp"
#include "core/device.hpp"
#include "core/kernel_choice.hpp"

namespace instride {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;

constexpr std::initializer_list<int> kSassTargets = {INSTRIDE_SASS_TARGETS};
constexpr std::initializer_list<int> kPtxTargets = {INSTRIDE_PTX_TARGETS};

std::vector<std::string> forced_kernels;

bool holds(std::span<const int> targets, int target) {
  return std::find(targets.begin(), targets.end(), target) != targets.end();
}

/// Machine code runs on later GPUs of its own major version; PTX runs on every later GPU.
bool has_code_for(int capability, const CudaTargets& targets) {
  return std::any_of(targets.sass.begin(), targets.sass.end(), [&](int target) {
    return target <= capability && (target / 10 == capability / 10 || holds(targets.ptx, target));
  });
}

bool suits(Engine engine, Device device) {
  return (engine == Engine::cpu) == (device.kind == Device::Kind::cpu);
}

}  // namespace

CudaTargets built_targets() { return {kSassTargets, kPtxTargets}; }

void append(std::string& message, const CudaTargets& targets) {
  std::vector<std::string> names;
  names.reserve(targets.sass.size());
  for (const int target : targets.sass) {
    names.push_back(text(target, holds(targets.ptx, target) ? "+PTX" : ""));
  }
  message += listed(names);
}

Result<Site> site_of(Device device) {
  const Result<DeviceFacts> facts = facts_of(device);
  if (!facts.ok()) return facts.status();
  return Site{device, *facts, built_targets(), forced_kernels};
}

void force_kernels(std::vector<std::string> names) { forced_kernels = std::move(names); }

Status check_engine(std::optional<Engine> forced) {
  if (forced <= Engine::cpu) return {};
  return invalid_value("engine is ", static_cast<int>(*forced), "; it must be sm90, sm80 or cpu");
}

bool is_built(Engine engine, const CudaTargets& targets) {
  if (engine == Engine::sm90) return holds(targets.sass, kHopper);
  return engine == Engine::cpu || !targets.sass.empty();
}

bool is_available(Engine engine, const Site& site, std::optional<Engine> forced, Decline decline) {
  if (!suits(engine, site.device)) return decline("the tensors are on ", site.device);
  if (forced && forced != engine) return decline("engine is set to ", *forced);
  if (engine == Engine::cpu) return true;

  const int capability = site.facts.compute_capability;
  const bool hopper_only = engine == Engine::sm90;
  if (hopper_only ? capability != kHopper : capability < kAmpere) {
    return decline(site.device, " has compute capability ", capability / 10, ".", capability % 10,
                   "; the engine needs ", hopper_only ? "9.0" : "8.0 or later");
  }
  if (!is_built(engine, site.targets) || !has_code_for(capability, site.targets)) {
    return decline("this build's CUDA targets are [", site.targets,
                   "]; build with INSTRIDE_CUDA_ARCHS=", capability, " for ", site.device);
  }
  return true;
}

bool has_faster_engine(Engine engine, const Site& site, std::optional<Engine> forced) {
  for (int index = 0; index < static_cast<int>(engine); ++index) {
    const auto faster = static_cast<Engine>(index);
    if (is_available(faster, site, forced, Decline(faster, nullptr))) return true;
  }
  return false;
}

bool is_16_bit(const char* name, DType dtype, Decline decline) {
  return dtype == DType::bfloat16 || dtype == DType::float16 ||
         decline(name, " has dtype ", dtype, "; the engine takes bfloat16 or float16");
}

Status unserved(Device device, std::optional<Engine> forced,
                const std::vector<Choice::Declined>& declined) {
  std::string reasons;
  for (const Choice::Declined& entry : declined) {
    if (forced ? entry.engine == forced : suits(entry.engine, device)) {
      reasons += text(" ", entry.engine, ": ", entry.reason, ".");
    }
  }
  if (!forced) return unsupported("no engine serves this call.", reasons);
  return unsupported("engine is set to ", *forced, ", which does not serve this call.", reasons);
}

}  // namespace instride
