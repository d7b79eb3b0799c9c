// The part of the DLPack 1.3 binary interface that the extension reads.
#pragma once

#include <cstdint>

namespace instride::python::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::uint64_t kReadOnlyFlag = 1;

inline constexpr const char* kExchangeCapsule = "dlpack_exchange_api";
inline constexpr const char* kVersionedCapsule = "dltensor_versioned";
/// Holds a struct that begins with a `Tensor`.
inline constexpr const char* kUnversionedCapsule = "dltensor";

enum class DeviceType : std::int32_t { cpu = 1, cuda = 2, pinned_host = 3 };

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  boolean = 6,
};

struct Version {
  std::uint32_t major, minor;
};

struct DataType {
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;

  friend bool operator==(const DataType&, const DataType&) = default;
};

struct Tensor {
  void* data;
  DeviceType device_type;
  std::int32_t device_index;
  std::int32_t rank;
  DataType dtype;
  std::int64_t* shape;
  std::int64_t* strides;  ///< In elements. Before DLPack 1.2, null meant row-major.
  std::uint64_t byte_offset;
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

}  // namespace instride::python::dlpack
