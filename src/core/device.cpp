#include "core/device.hpp"

#include <cstring>
#include <fstream>

#include "build_config.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"

#if INSTRIDE_WITH_CUDA
#include <nvtx3/nvToolsExt.h>

#include "core/cuda_status.hpp"
#include "core/driver.hpp"
#endif

namespace instride {
namespace {

using Cards = std::vector<DeviceFacts>;

#if INSTRIDE_WITH_CUDA

/// The runtime has one error for a driver that is absent and one that is old.
Status check_driver() {
  int version = 0;
  INSTRIDE_TRY(cuda_status(cudaDriverGetVersion(&version), "read the driver's version"));
  if (version / 1000 >= CUDART_VERSION / 1000) return {};
  if (version == 0)
    return {Status::Code::device_error,
            "CUDA failed to find a device: no NVIDIA driver is installed"};
  return {
      Status::Code::device_error,
      text("CUDA failed to find a device: the NVIDIA driver is too old. It serves CUDA ",
           version / 1000, ".", version % 1000 / 10, ", and this build needs one for CUDA ",
           CUDART_VERSION / 1000, "; update the driver, or build instride with an older toolkit")};
}

Result<Cards> query_cards() {
  INSTRIDE_TRY(check_driver());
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
    INSTRIDE_TRY(read(cudaDevAttrMultiProcessorCount, card.sm_count));
    INSTRIDE_TRY(read(cudaDevAttrL2CacheSize, card.l2_bytes));
    INSTRIDE_TRY(read(cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.shared_bytes));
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

Status copy_on_card(void* target, const void* source, std::size_t bytes, Stream stream) {
  return cuda_status(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream),
                     "copy a buffer");
}

void push_range(const char* name) { nvtxRangePushA(name); }
void pop_range() { nvtxRangePop(); }

#else

Result<Cards> query_cards() {
  return unsupported("this build has the cpu engine alone; for a CUDA device, ",
                     "install the CUDA toolkit and build instride again");
}

std::string card_name(int /*index*/) { return {}; }
Status copy_on_card(void* /*target*/, const void* /*source*/, std::size_t /*bytes*/,
                    Stream /*stream*/) {
  return query_cards().status();
}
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
                       card.sm_count});
    }
  }
  return found;
}

Status gpu_status() { return visible_cards().status(); }

DeviceGuard::DeviceGuard(Device device) {
  if (device.kind == Device::Kind::cuda) status_ = enter(device.index);
}

#if INSTRIDE_WITH_CUDA

// The runtime's cudaSetDevice would replace a green context. And a thread without a context reports
// device 0, where going back to it would create one.
Status DeviceGuard::enter(int index) {
  INSTRIDE_TRY(gpu_status());
  const Driver& cuda = driver();
  CUdevice wanted{}, current{};
  INSTRIDE_TRY(cuda.status(cuda.device(&wanted, index), "find the tensors' device"));
  if (cuda.context_device(&current) != CUDA_SUCCESS || current != wanted) {
    CUcontext primary = nullptr;
    const char* action = "select the tensors' device";
    INSTRIDE_TRY(cuda.status(cuda.retain_primary_context(&primary, wanted), action));
    INSTRIDE_TRY(cuda.status(cuda.push_context(primary), action));
    borrowed_ = wanted;
  }
  unsigned long long id = 0;
  INSTRIDE_TRY(cuda.status(cuda.context_id(nullptr, &id), "identify the context"));
  context_id_ = id;
  return {};
}

DeviceGuard::~DeviceGuard() {
  if (!borrowed_) return;
  driver().pop_context(nullptr);
  driver().release_primary_context(*borrowed_);
}

#else

Status DeviceGuard::enter(int /*index*/) { return gpu_status(); }
DeviceGuard::~DeviceGuard() = default;

#endif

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
