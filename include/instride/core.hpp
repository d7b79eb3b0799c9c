// The types that every operation shares: tensor views, statuses and engines.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

struct CUstream_st;

namespace instride {

enum class DType : std::uint8_t { bfloat16, float16, float32, int32, int64, boolean, uint8 };

/// Fastest first.
enum class Engine : std::uint8_t { sm90, sm80, cpu };

const char* name(DType dtype);
const char* name(Engine engine);

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// A `cudaStream_t`. The `cpu` engine ignores it.
using Stream = CUstream_st*;

/// A view of memory that the caller owns. Strides count elements and may be zero or negative.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view.
  static Tensor compact(const void* data, DType dtype, Device device,
                        std::initializer_list<std::int64_t> shape);
};

/// Scratch memory on the plan's device, 16-byte aligned. It may hold anything on entry, and
/// belongs to one call until that call's work has finished.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

class [[nodiscard]] Status {
 public:
  enum class Code : std::uint8_t {
    ok,
    invalid_value,  ///< A bad shape, stride, device or option.
    invalid_type,   ///< A bad element type.
    unsupported,    ///< A valid request that no engine serves.
    device_error,   ///< CUDA reported an error.
  };

  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == Code::ok; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  Code code_ = Code::ok;
  std::string message_;
};

/// A value, or the status that says why there is none.
template <class T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status status) : status_(std::move(status)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }
  const T& operator*() const { return value_.value(); }
  const T* operator->() const { return &value_.value(); }

 private:
  std::optional<T> value_;
  Status status_;
};

/// The engine and the kernels that serve a call, and why each faster one does not.
struct Choice {
  struct Declined {
    Engine engine;
    /// The tensor whose layout the engine cannot address; empty when the cause is not a layout.
    std::string operand;
    std::string reason;
    std::string kernel = {};  ///< Empty where the whole engine declines.
  };

  struct Estimate {
    std::string algorithm;
    double microseconds;
  };

  Engine engine = Engine::cpu;
  std::size_t workspace_bytes = 0;
  std::vector<Declined> declined;
  /// For an engine that chooses an algorithm by cost: the chosen one first.
  std::vector<Estimate> estimates;
  /// The engine's main kernels, in the order of launch. A release may change their names.
  std::vector<std::string> kernels;
  std::vector<Declined> declined_kernels;
};

/// What this build of the library holds.
struct BuildInfo {
  struct BuiltEngine {
    Engine engine;
    std::string serves;
  };

  std::string version;
  std::string cuda_targets;  ///< Empty in a build without CUDA.
  std::vector<BuiltEngine> engines;
};

BuildInfo build_info();

struct DeviceInfo {
  Device device;
  std::string name;
  int compute_capability = 0;  ///< 90 for 9.0; 0 for the CPU.
  int processors = 0;          ///< SMs, or the threads of the `cpu` engine.
};

/// The CPU, then every CUDA device that this build can see.
std::vector<DeviceInfo> devices();

}  // namespace instride
