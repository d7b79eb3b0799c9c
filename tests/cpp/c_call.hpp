// Builds calls to the C API from the C++ API's tensors.
#pragma once

#include <instride/instride.h>

#include <instride/quant.hpp>
#include <memory>

#include "bindings/calls/views.hpp"
#include "memory.hpp"

namespace instride::test {

inline instride_option integer(const char* name, std::int64_t value) {
  return {name, INSTRIDE_INTEGER, value, 0, nullptr};
}

inline instride_option real(const char* name, double value) {
  return {name, INSTRIDE_REAL, 0, value, nullptr};
}

inline instride_option word(const char* name, const char* value) {
  return {name, INSTRIDE_TEXT, 0, 0, value};
}

/// Whether `status` is `expected`, and the last error then holds `words`.
inline testing::AssertionResult gave(instride_status status, instride_status expected,
                                     std::string_view words = "") {
  const std::string_view message = status == INSTRIDE_OK ? "" : instride_last_error();
  if (status == expected && message.find(words) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << message;
}

using Named = std::vector<std::pair<const char*, Tensor>>;
using COptions = std::vector<instride_option>;

class CCall {
 public:
  explicit CCall(const char* operation, const COptions& options = {}, const Named& tensors = {}) {
    instride_plan* made = nullptr;
    EXPECT_TRUE(
        gave(instride_plan_create(operation, options.data(), options.size(), &made), INSTRIDE_OK));
    plan_.reset(made);
    for (const auto& [name, tensor] : tensors) give(name, tensor);
  }

  /// Gives the DLPack tensor, for a test to change.
  dlpack::Tensor& give(const char* name, const Tensor& tensor) {
    dlpack::Tensor& shared = share(tensor);
    arguments.push_back({name, &shared, nullptr});
    return shared;
  }

  instride_quantized& give(const char* name, const Quantized& q) {
    const auto part = [&](const std::optional<Tensor>& t) { return t ? &share(*t) : nullptr; };
    constexpr std::array kAxes{"row", "column", "both"};
    instride_quantized& shared = quantized_.emplace_back(instride_quantized{
        instride::name(q.format), kAxes.at(static_cast<int>(q.axis)),
        q.scale_layout == ScaleLayout::packed ? "packed" : nullptr, nullptr, q.length, part(q.data),
        part(q.scales), part(q.tensor_scale), part(q.offsets), part(q.zeros), q.group_size});
    arguments.push_back({name, nullptr, &shared});
    return shared;
  }

  void want(const char* name) { arguments.push_back({name, nullptr, nullptr}); }

  const instride_plan* plan() const { return plan_.get(); }

  instride_status explain(instride_explanation& explanation) const {
    return instride_explain(plan(), arguments.data(), arguments.size(), &explanation);
  }

  instride_status bound(std::size_t& bytes) const {
    return instride_workspace_bound(plan(), arguments.data(), arguments.size(), &bytes);
  }

  instride_status run(Workspace workspace) const {
    return instride_run(plan(), arguments.data(), arguments.size(), workspace.data, workspace.bytes,
                        nullptr);
  }

  /// In a workspace of the bound's size, if there is a bound.
  instride_status run() const {
    std::size_t bytes = 0;
    bound(bytes);
    Memory scratch;
    return run(scratch.garbage(bytes));
  }

  std::vector<instride_argument> arguments;

 private:
  dlpack::Tensor& share(const Tensor& tensor) {
    Tensor& kept = views_.emplace_back(tensor);
    return shared_.emplace_back(dlpack::Tensor{kept.data, dlpack::DeviceType::cpu, 0, kept.rank,
                                               calls::to_dlpack(kept.dtype), kept.shape.data(),
                                               kept.strides.data(), 0});
  }

  std::unique_ptr<instride_plan, decltype(&instride_plan_destroy)> plan_{nullptr,
                                                                         instride_plan_destroy};
  std::list<Tensor> views_;
  std::list<dlpack::Tensor> shared_;
  std::list<instride_quantized> quantized_;
};

}  // namespace instride::test
