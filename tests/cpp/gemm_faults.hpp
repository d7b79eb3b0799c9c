// Spoils valid calls of the GEMM family, and expects each to be refused.
#pragma once

#include "gemm/host/validate.hpp"
#include "gemm_call.hpp"

namespace instride::test {

inline constexpr auto kValue = Status::Code::invalid_value;
inline constexpr auto kType = Status::Code::invalid_type;
inline constexpr auto kUnsupported = Status::Code::unsupported;

template <class Call>
struct Fault {
  Status::Code code;
  const char* message;  ///< A part of it.
  void (*apply)(Call& c);
};

#define FAULT(code, message, ...)               \
  {                                             \
    code, message, [](auto& c) { __VA_ARGS__; } \
  }

/// Each of the five plans: how to run it, and on which tensors.
struct MatmulRun {
  using Call = Matmul;
  static auto arguments(const Call& c) { return gemm::arguments_of(c.tensors); }
  static constexpr auto kRun = &Call::run;
};

struct MlpRun {
  using Call = Mlp;
  static auto arguments(const Call& c) { return gemm::arguments_of(c.tensors); }
  static constexpr auto kRun = &Call::run;
};

struct MlpBackwardRun {
  using Call = Mlp;
  static auto arguments(const Call& c) { return gemm::arguments_of(c.tensors, c.gradients); }
  static constexpr auto kRun = &Call::run_backward;
};

struct GluRun {
  using Call = Mlp;
  static auto arguments(const Call& c) { return gemm::arguments_of(c.glu); }
  static constexpr auto kRun = &Call::run_glu;
};

struct GluBackwardRun {
  using Call = Mlp;
  static auto arguments(const Call& c) { return gemm::arguments_of(c.glu_backward); }
  static constexpr auto kRun = &Call::run_glu_backward;
};

/// `valid` owns the memory, and `spoiled` is a copy of it with a fault.
template <class Run>
void expect_refusal(const typename Run::Call& valid, typename Run::Call& spoiled, Status::Code code,
                    const std::string& message) {
  EXPECT_TRUE(refused((spoiled.*Run::kRun)(), code, {message.c_str()})) << "expected " << message;
  const auto list = Run::arguments(valid);
  for (const Argument output : std::span(list.all).last(list.outputs)) {
    if (output.tensor == nullptr) continue;
    EXPECT_TRUE(Memory::is_untouched(*output.tensor)) << message;
  }
}

template <class Run>
void expect_refusals(typename Run::Call valid,
                     std::initializer_list<Fault<typename Run::Call>> faults) {
  for (const auto& fault : faults) {
    auto spoiled = valid;
    fault.apply(spoiled);
    expect_refusal<Run>(valid, spoiled, fault.code, fault.message);
  }
  EXPECT_TRUE(succeeded((valid.*Run::kRun)()));
}

}  // namespace instride::test
