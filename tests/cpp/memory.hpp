// Tensors on the CPU for the tests of every family, and assertions about a status.
#pragma once

#include <gtest/gtest.h>

#include <list>
#include <random>

#include "core/tensor.hpp"

namespace instride::test {

/// Whether `status` has this code and its message holds every one of `words`.
inline testing::AssertionResult refused(const Status& status, Status::Code code,
                                        std::initializer_list<const char*> words) {
  const auto says = [&](const char* word) {
    return status.message().find(word) != std::string::npos;
  };
  if (status.code() == code && std::all_of(words.begin(), words.end(), says)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "code " << static_cast<int>(status.code()) << ": " << status.message();
}

inline testing::AssertionResult succeeded(const Status& status) {
  return refused(status, Status::Code::ok, {});
}

/// Makes compact tensors, and owns what they point to.
class Memory {
 public:
  static constexpr float kUntouched = 77;

  Tensor zeros(std::initializer_list<std::int64_t> shape, DType dtype = DType::float32) {
    Tensor tensor = Tensor::compact(nullptr, dtype, Device::cpu(), shape);
    tensor.data = memory_.emplace_back(count(tensor) * element_bytes(dtype)).data();
    return tensor;
  }

  Tensor filled(std::initializer_list<std::int64_t> shape, float value) {
    const Tensor tensor = zeros(shape);
    std::fill_n(static_cast<float*>(tensor.data), count(tensor), value);
    return tensor;
  }

  Tensor random(std::initializer_list<std::int64_t> shape) { return random_like(zeros(shape)); }

  /// `tensor` is compact, and float32 or uint8.
  Tensor untouched_like(Tensor tensor) {
    const auto byte = static_cast<std::byte>(static_cast<int>(kUntouched));
    tensor.data = memory_.emplace_back(count(tensor) * element_bytes(tensor.dtype), byte).data();
    if (tensor.dtype == DType::uint8) return tensor;
    std::fill_n(static_cast<float*>(tensor.data), count(tensor), kUntouched);
    return tensor;
  }

  Tensor random_like(const Tensor& like) {
    const Tensor tensor = untouched_like(like);
    std::generate_n(static_cast<float*>(tensor.data), count(tensor),
                    [&] { return std::normal_distribution<float>()(generator_); });
    return tensor;
  }

  Tensor integers(std::initializer_list<std::int32_t> values) {
    const Tensor tensor = zeros({std::ssize(values)}, DType::int32);
    std::copy(values.begin(), values.end(), static_cast<std::int32_t*>(tensor.data));
    return tensor;
  }

  /// Full of NaN.
  Workspace garbage(std::size_t bytes) {
    return {memory_.emplace_back(bytes, std::byte{0xff}).data(), bytes};
  }

  /// The elements of a compact float32 tensor.
  static std::vector<float> values(const Tensor& tensor) {
    const auto* first = static_cast<const float*>(tensor.data);
    return {first, first + count(tensor)};
  }

  /// The bytes of a compact tensor.
  static std::vector<std::uint8_t> bytes(const Tensor& tensor) {
    const auto* first = static_cast<const std::uint8_t*>(tensor.data);
    return {first, first + count(tensor) * element_bytes(tensor.dtype)};
  }

  static bool is_untouched(const Tensor& tensor) {
    if (tensor.dtype == DType::uint8) {
      return bytes(tensor) == std::vector(count(tensor), static_cast<std::uint8_t>(kUntouched));
    }
    return values(tensor) == std::vector<float>(count(tensor), kUntouched);
  }

 private:
  static std::size_t count(const Tensor& tensor) {
    std::size_t elements = 1;
    for (const std::int64_t size : shape_of(tensor)) elements *= size;
    return elements;
  }

  std::list<std::vector<std::byte>> memory_;
  std::mt19937 generator_{1};
};

}  // namespace instride::test
