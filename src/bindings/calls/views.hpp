// Reads DLPack's tensors.
#pragma once

#include "bindings/calls/caller.hpp"
#include "bindings/calls/dlpack.hpp"

namespace instride::calls {

/// Tells a tensor's "dtype" or "device" in its owner's words.
struct Describer {
  std::string (*describe)(const void* object, const char* attribute);
  const void* object;

  std::string operator()(const char* attribute) const { return describe(object, attribute); }
};

/// Errors call the tensor `name`.
Tensor to_tensor(const dlpack::Tensor& source, Elements elements, const char* name,
                 Describer describe);

dlpack::DataType to_dlpack(DType dtype);

/// `tensor` with compact strides.
Tensor row_major(Tensor tensor);

}  // namespace instride::calls
