// The part of DLPack 1.3 by which Python's frameworks share tensors.
#pragma once

#include "bindings/calls/dlpack.hpp"

namespace instride::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::uint64_t kReadOnlyFlag = 1;

inline constexpr const char* kExchangeCapsule = "dlpack_exchange_api";
inline constexpr const char* kVersionedCapsule = "dltensor_versioned";
/// Holds a struct that begins with a `Tensor`.
inline constexpr const char* kUnversionedCapsule = "dltensor";

struct Version {
  std::uint32_t major, minor;
};

struct ManagedTensor {
  Version version;
  void* manager;
  void (*deleter)(ManagedTensor* self);
  std::uint64_t flags;
  Tensor tensor;
};

/// The table behind a tensor type's `__dlpack_c_exchange_api__`. Each function returns 0 on
/// success; on failure all but `allocate` leave a Python exception set.
struct Exchange {
  using ReportError = void (*)(void* context, const char* kind, const char* message);

  Version version;
  const Exchange* older;
  int (*allocate)(Tensor* prototype, ManagedTensor** result, void* context, ReportError report);
  int (*managed_from_object)(void* object, ManagedTensor** result);
  int (*managed_to_object)(ManagedTensor* tensor, void** result);
  int (*view_object)(void* object, Tensor* result);  ///< May be null.
  int (*current_stream)(DeviceType device_type, std::int32_t device_index, void** result);
};

}  // namespace instride::dlpack
