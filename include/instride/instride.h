// The C API. It serves every operation, under the names that the Python functions use.
//
// A plan is an operation with its options. It is immutable, and safe to share between threads and
// streams. Tensors are DLPack's: include your own dlpack.h, version 0.6 or later.
#ifndef INSTRIDE_INSTRIDE_H
#define INSTRIDE_INSTRIDE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, performance-enum-size)

#define INSTRIDE_API __attribute__((visibility("default")))
#define INSTRIDE_MAX_RANK 6
#define INSTRIDE_MAX_OUTPUTS 8

/// Pass the address of a `DLTensor`. It is untyped because dlpack.h gives that struct no tag.
typedef const void* instride_tensor;

typedef struct instride_plan instride_plan;

typedef enum instride_status {
  INSTRIDE_OK = 0,
  INSTRIDE_INVALID_VALUE = 1,  ///< A bad name, shape, stride, device or option.
  INSTRIDE_INVALID_TYPE = 2,   ///< A bad element type, or an option of the wrong kind.
  INSTRIDE_UNSUPPORTED = 3,    ///< A valid request that no engine serves.
  INSTRIDE_DEVICE_ERROR = 4,   ///< CUDA reported an error.
  INSTRIDE_HOST_ERROR = 5      ///< The host ran out of memory or threads.
} instride_status;

typedef enum instride_kind {
  INSTRIDE_INTEGER = 1,  ///< Also a flag, as 0 or 1, and a whole real number.
  INSTRIDE_REAL = 2,
  INSTRIDE_TEXT = 3  ///< Also an engine, a format, and a type such as "bfloat16".
} instride_kind;

/// `kind` says which of the values is read. An option that is left out has Python's default.
/// `window` comes as "window_left" and "window_right".
typedef struct instride_option {
  const char* name;
  int32_t kind;  ///< An `instride_kind`.
  int64_t integer;
  double real;
  const char* text;
} instride_option;

/// A matrix, or a stack of them, in a block-scaled format. What a format lacks is null.
typedef struct instride_quantized {
  const char* format;        ///< Such as "mxfp8" or "q4_k".
  const char* axis;          ///< The way that blocks run: "row" (or null), "column" or "both".
  const char* scale_layout;  ///< "plain" (or null) or "packed".
  const char* dtype;         ///< Of the values, for a GEMM with no plain operand. May be null.
  int64_t length;            ///< Of the blocked axis, in elements.
  instride_tensor data, scales, tensor_scale, offsets;
  instride_tensor zeros;  ///< These two are read for the int4 formats alone.
  int64_t group_size;
} instride_quantized;

/// An input or an output, with at most one of the two pointers set. An input with neither is
/// absent. An output with neither is wanted but not given, which `instride_run` refuses.
/// Quantised copies to write are named like "a_copies.rows" and "a_copies.columns".
typedef struct instride_argument {
  const char* name;
  instride_tensor tensor;
  const instride_quantized* quantized;
} instride_argument;

/// A row-major tensor for the caller to allocate. Quantised data and one-byte scales are uint8.
typedef struct instride_output {
  const char* name;
  const char* dtype;             ///< Such as "bfloat16".
  uint8_t type_code, type_bits;  ///< The same, for a `DLDataType` of one lane.
  int32_t ndim;
  int64_t shape[INSTRIDE_MAX_RANK];
} instride_output;

/// Its strings are static, except `declined`.
typedef struct instride_explanation {
  const char* engine;    ///< "sm90", "sm80" or "cpu".
  const char* declined;  ///< A line for each faster engine. Valid until this thread explains again.
  size_t workspace_bytes;
  size_t output_count;  ///< Of those that are not given, and are required or wanted.
  instride_output outputs[INSTRIDE_MAX_OUTPUTS];
} instride_explanation;

/// Its strings are valid until this thread asks for kernels again. A release may change the names.
typedef struct instride_kernels {
  const char* names;     ///< A line for each of the engine's main kernels, in the order of launch.
  const char* declined;  ///< A line "name: reason" for each faster kernel of that engine.
} instride_kernels;

/// Why this thread's last failed call failed. Valid until another fails on this thread.
INSTRIDE_API const char* instride_last_error(void);

/// Copies what it needs of `options`. `*plan` is null after a failure.
INSTRIDE_API instride_status instride_plan_create(const char* operation,
                                                  const instride_option* options,
                                                  size_t option_count, instride_plan** plan);

/// Accepts null.
INSTRIDE_API void instride_plan_destroy(instride_plan* plan);

/// What `instride_run` would do. It reads no tensor's memory, so data may be null, which counts as
/// aligned. Outputs that are not given count as row-major.
INSTRIDE_API instride_status instride_explain(const instride_plan* plan,
                                              const instride_argument* arguments,
                                              size_t argument_count,
                                              instride_explanation* explanation);

/// The kernels that `instride_run` would launch. It takes the arguments of `instride_explain`.
INSTRIDE_API instride_status instride_explain_kernels(const instride_plan* plan,
                                                      const instride_argument* arguments,
                                                      size_t argument_count,
                                                      instride_kernels* kernels);

/// Enough workspace for tensors of these types and shapes, whichever engine serves them. It takes
/// the arguments of `instride_explain`.
INSTRIDE_API instride_status instride_workspace_bound(const instride_plan* plan,
                                                      const instride_argument* arguments,
                                                      size_t argument_count, size_t* bytes);

/// Writes the given outputs, and allocates no device memory. `workspace` is 16-byte aligned, lies
/// on the tensors' device and may hold anything. `stream` is a `cudaStream_t`; on the CPU it is
/// ignored and the work is finished on return. A refused call leaves the outputs untouched.
INSTRIDE_API instride_status instride_run(const instride_plan* plan,
                                          const instride_argument* arguments, size_t argument_count,
                                          void* workspace, size_t workspace_bytes, void* stream);

// NOLINTEND(modernize-use-using, performance-enum-size)

#ifdef __cplusplus
}
#endif

#endif
