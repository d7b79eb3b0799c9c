// A made-up GPU, for tests of the GEMMs' lowering and support table.
#pragma once

#include "gemm/host/operands.hpp"
#include "gemm/host/support.hpp"
#include "gemm_call.hpp"

namespace instride::test {

inline constexpr std::array kTargets{80, 90};

/// bfloat16 calls with no memory, on an H100.
class GemmSupport : public testing::Test {
 protected:
  Tensor compact(std::initializer_list<std::int64_t> shape, DType dtype = DType::bfloat16) const {
    return Tensor::compact(nullptr, dtype, site.device, shape);
  }

  Tensor strided(std::initializer_list<std::int64_t> shape,
                 std::initializer_list<std::int64_t> strides) const {
    Tensor tensor = compact(shape);
    std::copy(strides.begin(), strides.end(), tensor.strides.begin());
    return tensor;
  }

  gemm::Lowered matmul(const Factor& a, const Factor& b,
                       const std::optional<Tensor>& offsets = {}) const {
    // Any layout of `out` is served.
    const Tensor out = strided({size_at(gemm::values_of(a, DType::bfloat16), -2),
                                size_at(gemm::values_of(b, DType::bfloat16), -1)},
                               {-3, 7});
    return gemm::lower(MatmulDescription{.device = site.device, .precision = precision}, nullptr,
                       {a, b, out, offsets});
  }

  MlpTensors moe(std::int64_t experts, std::int64_t width) const {
    return {.x = compact({100, 64}),
            .w1 = transposed(compact({experts, 2 * width, 64})),
            .w2 = compact({experts, width, 64}),
            .out = compact({100, 64}),
            .expert_ids = compact({100, 2}, DType::int32),
            .c = compact({200, 2 * width})};
  }

  gemm::Lowered forward(const MlpTensors& t) const {
    return gemm::lower(MlpDescription{.device = site.device, .precision = precision}, nullptr, t);
  }

  gemm::Lowered backward(const MlpTensors& t, const MlpGradients& g) const {
    return gemm::lower(MlpDescription{.device = site.device, .precision = precision}, nullptr, t,
                       g);
  }

  /// "sm90", or sm90's reason if sm80 serves the call, or the error.
  std::string answer(const gemm::Lowered& call) {
    declined.clear();
    const auto support = gemm::choose(site, request, &call, &declined);
    if (!support.ok()) return support.status().message();
    return (*support)->engine == Engine::sm80 ? declined.at(0).reason : name((*support)->engine);
  }

  Site site{Device::cuda(),
            {.compute_capability = 90, .sm_count = 132, .shared_bytes = 228 * 1024},
            {kTargets, {}}};
  gemm::Request request{"a", DType::bfloat16, {}};
  std::optional<Format> precision;
  const Tensor offsets = compact({4}, DType::int32);
  std::vector<Choice::Declined> declined;
};

}  // namespace instride::test
