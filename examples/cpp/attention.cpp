// Causal attention on three slices of one fused QKV buffer: on a GPU if there is one, else the CPU.
#include <cmath>
#include <instride/attention.hpp>

#include "example.hpp"

namespace {

using namespace example;
using instride::DType;
using instride::Tensor;

constexpr std::int64_t kRows = 200, kHeads = 4, kHeadSize = 64;
constexpr std::int64_t kRowElements = kHeads * kHeadSize;

void attend(const instride::DeviceInfo& info) {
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

int main() { return example::run(attend); }
