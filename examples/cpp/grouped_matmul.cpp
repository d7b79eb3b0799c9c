// A grouped GEMM with uneven groups and padded rows: on a GPU if there is one, else the CPU.
#include <algorithm>
#include <instride/gemm.hpp>

#include "example.hpp"

namespace {

using namespace example;
using instride::DType;
using instride::Tensor;

constexpr std::int64_t kGroups = 3, kRows = 200, kDepth = 40, kColumns = 64;

template <class T>
std::shared_ptr<void> upload(Device device, const std::vector<T>& values) {
  std::shared_ptr<void> buffer = allocate(device, values.size() * sizeof(T));
  copy(device, buffer.get(), values.data(), values.size() * sizeof(T));
  return buffer;
}

void multiply(const instride::DeviceInfo& info) {
  const Device device = info.device;
  const auto stride = instride::preferred_row_stride(device, DType::bfloat16, kDepth);
  check(stride.status());

  // a is all 1 and group g's weight all g + 1. The second group is empty.
  const std::vector<std::int32_t> ends{77, 77, kRows};
  std::vector<std::uint16_t> weights;
  for (int group = 0; group < kGroups; ++group) {
    weights.insert(weights.end(), kDepth * kColumns, to_bfloat16(static_cast<float>(group + 1)));
  }
  std::vector<float> result(kRows * kColumns);
  const auto a = upload(device, std::vector(kRows * *stride, to_bfloat16(1)));
  const auto b = upload(device, weights);
  const auto offsets = upload(device, ends);
  const auto out = allocate(device, result.size() * sizeof(float));

  Tensor padded = Tensor::compact(a.get(), DType::bfloat16, device, {kRows, kDepth});
  padded.strides[0] = *stride;
  const instride::MatmulTensors tensors{
      .a = padded,
      .b = Tensor::compact(b.get(), DType::bfloat16, device, {kGroups, kDepth, kColumns}),
      .out = Tensor::compact(out.get(), DType::float32, device, {kRows, kColumns}),
      .offsets = Tensor::compact(offsets.get(), DType::int32, device, {kGroups})};

  // The plan holds no size: keep it for every GEMM of this type.
  const auto plan = instride::MatmulPlan::create({.device = device, .dtype = DType::bfloat16});
  check(plan.status());
  const std::size_t bytes = plan->workspace_bytes(tensors);
  const auto workspace = allocate(device, bytes);
  instride::Choice choice;
  check(plan->run(tensors, {workspace.get(), bytes}, /*stream=*/nullptr, &choice));

  copy(device, result.data(), out.get(), result.size() * sizeof(float));
  for (std::int64_t i = 0; i < kRows * kColumns; ++i) {
    const std::int64_t row = i / kColumns;
    const std::int64_t group = std::upper_bound(ends.begin(), ends.end(), row) - ends.begin();
    if (result[i] != static_cast<float>(kDepth * (group + 1))) {
      throw std::runtime_error("wrong value in row " + std::to_string(row));
    }
  }
  std::cout << "engine " << name(choice.engine) << " on " << info.name << ": all " << kRows
            << " rows are right\n";
}

}  // namespace

int main() { return example::run(multiply); }
