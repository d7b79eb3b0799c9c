// The one XLA custom call, which runs any operation through the C API.
//
// Its last result is the workspace. Its attributes hold no address, so an executable can be cached:
//
//     operation   The name.
//     options     By name: an int64, a float64 or a string.
//     arguments   By name: a view, or the members of an `instride_quantized`, with views for its
//                 tensors.
//     aliases     If there are any, an int64 array: for each of the first operands, the result that
//                 starts with its values.
//
// A view is an int64 array: the buffer's position among the operands and then the results, DLPack's
// type code and bits, the offset in elements, the shape, and the strides.
#pragma once

#include "bindings/xla/ffi.hpp"

namespace instride::xla {

/// The minor version of the interface that the handlers claim. XLA refuses one that is newer than
/// its own, and in time drops the oldest.
void set_minor_version(int minor);

ffi::Error* handle_on_cpu(ffi::CallFrame* frame);
ffi::Error* handle_on_cuda(ffi::CallFrame* frame);

}  // namespace instride::xla
