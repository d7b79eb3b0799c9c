// DLPack 1.3's tensor, as it lies in memory.
#pragma once

#include <cstdint>

namespace instride::dlpack {

enum class DeviceType : std::int32_t { cpu = 1, cuda = 2, pinned_host = 3, cuda_managed = 13 };

enum class TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  boolean = 6,
  float8_e4m3fn = 10,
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

}  // namespace instride::dlpack
