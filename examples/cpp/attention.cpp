// Causal attention on three slices of one fused QKV buffer: on a GPU if there is one, else the CPU.
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <instride/attention.hpp>
#include <iostream>
#include <memory>
#include <stdexcept>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using instride::Device;
using instride::DType;
using instride::Tensor;

constexpr std::int64_t kRows = 200, kHeads = 4, kHeadSize = 64;
constexpr std::int64_t kRowElements = kHeads * kHeadSize;

void check(const instride::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

#ifdef WITH_CUDA
void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}
#endif

std::shared_ptr<void> allocate([[maybe_unused]] Device device, std::size_t bytes) {
#ifdef WITH_CUDA
  if (device.kind == Device::Kind::cuda) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
  }
#endif
  return {std::malloc(bytes), std::free};
}

/// Waits for the work on the default stream.
void copy([[maybe_unused]] Device device, void* to, const void* from, std::size_t bytes) {
#ifdef WITH_CUDA
  if (device.kind == Device::Kind::cuda)
    return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
  std::memcpy(to, from, bytes);
}

std::uint16_t to_bfloat16(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }
float to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

void run_example() {
  const std::vector<instride::DeviceInfo> found = instride::devices();
  const instride::DeviceInfo& info = found.size() > 1 ? found[1] : found[0];
  const Device device = info.device;

  // Stored (rows, 3, heads, head size). q and k are 0 and v holds its row's number, so row i of the
  // result is the mean of 0 to i.
  std::vector<std::uint16_t> host(kRows * 3 * kRowElements);
  for (std::int64_t row = 0; row < kRows; ++row) {
    std::fill_n(&host[(row * 3 + 2) * kRowElements], kRowElements,
                to_bfloat16(static_cast<float>(row)));
  }
  const auto qkv = allocate(device, host.size() * 2);
  const auto out = allocate(device, kRows * kRowElements * 2);
  copy(device, qkv.get(), host.data(), host.size() * 2);

  const Tensor result =
      Tensor::compact(out.get(), DType::bfloat16, device, {1, kRows, kHeads, kHeadSize});
  const auto slice = [&](int index) {
    Tensor view = result;
    view.data = static_cast<std::uint16_t*>(qkv.get()) + index * kRowElements;
    view.strides[1] = 3 * kRowElements;
    return view;
  };
  const instride::AttentionTensors tensors{
      .q = slice(0), .k = slice(1), .v = slice(2), .out = result};

  // The plan holds no length: keep it for every batch of this model.
  const auto plan = instride::AttentionPlan::create({.device = device,
                                                     .dtype = DType::bfloat16,
                                                     .heads = kHeads,
                                                     .kv_heads = kHeads,
                                                     .head_size = kHeadSize,
                                                     .causal = true});
  check(plan.status());
  const std::size_t bytes = plan->workspace_bytes(tensors);
  const auto workspace = allocate(device, bytes);
  instride::Choice choice;
  check(plan->run(tensors, {workspace.get(), bytes}, /*stream=*/nullptr, &choice));

  copy(device, host.data(), out.get(), kRows * kRowElements * 2);
  for (std::int64_t i = 0; i < kRows * kRowElements; ++i) {
    const std::int64_t row = i / kRowElements;
    const float expected = static_cast<float>(row) / 2;
    if (!(std::abs(to_float(host[i]) - expected) <= expected / 256)) {
      throw std::runtime_error("wrong value in row " + std::to_string(row));
    }
  }
  std::cout << "engine " << name(choice.engine) << " on " << info.name << ": all " << kRows
            << " rows are right\n";
}

}  // namespace

int main() {
  try {
    run_example();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
