// Reaches the kernels that a build holds. docs/building.md has the switches that leave some out.
#pragma once

#include <algorithm>
#include <tuple>

#include "build_config.hpp"
#include "core/launch.hpp"
#include "core/text.hpp"

namespace instride {

/// Attention's includes the KV cache's operations, and GEMM's the quantisers.
enum class Family : std::uint8_t { attention, gemm, sparse };

template <class T>
constexpr bool is_among(T value, std::initializer_list<T> list) {
  return std::ranges::find(list, value) != list.end();
}

constexpr bool is_compiled(Family family, Engine engine) {
  return is_among(family, {INSTRIDE_FAMILIES}) && is_among(engine, {INSTRIDE_ENGINES});
}

/// These two bear on the GPU engines alone.
constexpr bool is_compiled(DType dtype) { return is_among(dtype, {INSTRIDE_DTYPES}); }
constexpr bool is_compiled_head_size(int size) { return is_among(size, {INSTRIDE_HEAD_SIZES}); }

/// No slower kernel steps in, which would mislead whoever is timing one.
inline Status left_out() {
  return unsupported("this partial build leaves out the kernel that the call needs");
}

/// Stands for `Function` in a table, so that a build without it still links.
template <bool Compiled, auto Function, class... Arguments>
Status if_compiled(const Arguments&... arguments) {
  if constexpr (Compiled) {
    return Function(arguments...);
  } else {
    return left_out();
  }
}

/// The same for the instances of a `*.typed.cu` file. One of the arguments is a `Launch`.
template <bool Compiled, auto ForBFloat16, auto ForFloat16, class... Arguments>
Status by_type(const Arguments&... arguments) {
  if (std::get<const Launch&>(std::tie(arguments...)).dtype == DType::bfloat16) {
    return if_compiled<(Compiled && is_compiled(DType::bfloat16)), ForBFloat16>(arguments...);
  }
  return if_compiled<(Compiled && is_compiled(DType::float16)), ForFloat16>(arguments...);
}

/// For a `template <DType> Status function(...)`.
#define INSTRIDE_BY_TYPE(compiled, function) \
  by_type<compiled, function<DType::bfloat16>, function<DType::float16>>  // NOLINT(bugprone-*)

}  // namespace instride
