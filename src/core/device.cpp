#include "core/device.hpp"

#include <cstring>
#include <fstream>

#include "build_config.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"

#if INSTRIDE_WITH_CUDA
#include <nvtx3/nvToolsExt.h>

#include "core/cuda_status.hpp"
#endif

namespace instride {
namespace {

using Cards = std::vector<DeviceFacts>;

#if INSTRIDE_WITH_CUDA

Result<Cards> query_cards() {
  int count = 0;
  INSTRIDE_TRY(cuda_status(cudaGetDeviceCount(&count), "find a device"));
  Cards cards(count);
  for (int index = 0; index < count; ++index) {
    const auto read = [index](cudaDeviceAttr attribute, int& value) {
      return cuda_status(cudaDeviceGetAttribute(&value, attribute, index), "query a device");
    };
    DeviceFacts& card = cards[index];
    int major = 0;
    int minor = 0;
    INSTRIDE_TRY(read(cudaDevAttrComputeCapabilityMajor, major));
    INSTRIDE_TRY(read(cudaDevAttrComputeCapabilityMinor, minor));
    INSTRIDE_TRY(read(cudaDevAttrMultiProcessorCount, card.multiprocessors));
    INSTRIDE_TRY(read(cudaDevAttrL2CacheSize, card.l2_bytes));
    card.index = index;
    card.compute_capability = 10 * major + minor;
  }
  return cards;
}

std::string card_name(int index) {
  cudaDeviceProp properties{};
  const Status status = cuda_status(cudaGetDeviceProperties(&properties, index), "name a device");
  return status.ok() ? properties.name : status.message();
}

/// Sets `displaced` to the device that was current, if that was another.
Status enter_card(int index, std::optional<int>& displaced) {
  // A new thread reports device 0 but has no context, and driver calls do not make one.
  thread_local bool has_context = false;
  int current = 0;
  INSTRIDE_TRY(cuda_status(cudaGetDevice(&current), "read the current device"));
  if (current == index && has_context) return {};
  INSTRIDE_TRY(cuda_status(cudaSetDevice(index), "select the tensors' device"));
  has_context = true;
  if (current != index) displaced = current;
  return {};
}

Status copy_on_card(void* target, const void* source, std::size_t bytes, Stream stream) {
  return cuda_status(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream),
                     "copy a buffer");
}

void restore_card(int index) { cudaSetDevice(index); }
void push_range(const char* name) { nvtxRangePushA(name); }
void pop_range() { nvtxRangePop(); }

#else

Result<Cards> query_cards() {
  return unsupported("the tensors are on a CUDA device, and this build has the cpu engine alone; ",
                     "install the CUDA toolkit and build instride again");
}

std::string card_name(int /*index*/) { return {}; }
Status enter_card(int /*index*/, std::optional<int>& /*displaced*/) {
  return query_cards().status();
}
Status copy_on_card(void* /*target*/, const void* /*source*/, std::size_t /*bytes*/,
                    Stream /*stream*/) {
  return query_cards().status();
}
void restore_card(int /*index*/) {}
void push_range(const char* /*name*/) {}
void pop_range() {}

#endif

const Result<Cards>& visible_cards() {
  static const Result<Cards> cards = query_cards();
  return cards;
}

std::string cpu_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace

Result<DeviceFacts> facts_of(Device device) {
  if (device == Device::cpu()) return DeviceFacts{};
  if (device.kind != Device::Kind::cuda || device.index < 0) {
    return invalid_value("device has kind ", static_cast<int>(device.kind), " and index ",
                         device.index, "; it must be Device::cpu() or Device::cuda(0 or more)");
  }
  const Result<Cards>& cards = visible_cards();
  if (!cards.ok()) return cards.status();
  if (device.index >= std::ssize(*cards)) {
    return invalid_value("device is ", device, "; the number of visible CUDA devices is ",
                         cards->size());
  }
  return (*cards)[device.index];
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found{{Device::cpu(), cpu_name(), 0, thread_count()}};
  if (const Result<Cards>& cards = visible_cards(); cards.ok()) {
    for (const DeviceFacts& card : *cards) {
      found.push_back({Device::cuda(card.index), card_name(card.index), card.compute_capability,
                       card.multiprocessors});
    }
  }
  return found;
}

DeviceGuard::DeviceGuard(Device device) {
  if (device.kind == Device::Kind::cuda) status_ = enter_card(device.index, displaced_);
}

DeviceGuard::~DeviceGuard() {
  if (displaced_) restore_card(*displaced_);
}

Status copy_bytes(Device device, void* target, const void* source, std::size_t bytes,
                  Stream stream) {
  if (device.kind == Device::Kind::cpu) {
    std::memcpy(target, source, bytes);
    return {};
  }
  const DeviceGuard guard(device);
  return guard.status().ok() ? copy_on_card(target, source, bytes, stream) : guard.status();
}

ProfilerRange::ProfilerRange(const char* name) { push_range(name); }
ProfilerRange::~ProfilerRange() { pop_range(); }

}  // namespace instride
