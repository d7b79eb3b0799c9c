// The arguments of a GEMM that may be quantised: their tensors, and what makes them valid.
#pragma once

#include <instride/gemm.hpp>

#include "core/arguments.hpp"

namespace instride::gemm {

/// The caller's words for such an argument and for its members.
struct Names {
  const char *whole, *data, *scales, *tensor_scale, *zeros;
};

struct CopyNames {
  Names rows, columns;
};

#define INSTRIDE_NAMES(whole) \
  { whole, whole ".data", whole ".scales", whole ".tensor_scale", whole ".zeros" }
inline constexpr Names kA = INSTRIDE_NAMES("a");
inline constexpr Names kB = INSTRIDE_NAMES("b");
inline constexpr Names kX = INSTRIDE_NAMES("x");
inline constexpr Names kW1 = INSTRIDE_NAMES("w1");
inline constexpr Names kW2 = INSTRIDE_NAMES("w2");
inline constexpr Names kDout = INSTRIDE_NAMES("dout");
inline constexpr CopyNames kACopies{INSTRIDE_NAMES("a_copies.rows"),
                                    INSTRIDE_NAMES("a_copies.columns")};
inline constexpr CopyNames kDcCopies{INSTRIDE_NAMES("dc_copies.rows"),
                                     INSTRIDE_NAMES("dc_copies.columns")};
#undef INSTRIDE_NAMES

inline const Quantized* quantized(const Factor& operand) {
  return std::get_if<Quantized>(&operand);
}

inline int rank_of(const Factor& operand) {
  const Quantized* q = quantized(operand);
  return q != nullptr ? q->data.rank : std::get<Tensor>(operand).rank;
}

inline bool any(const QuantizedCopies& copies) { return copies.rows || copies.columns; }

/// The tensors behind an argument, but for its offsets, which are the call's.
std::array<Argument, 4> tensors_of(const Names& names, const Factor& operand);
std::array<Argument, 4> tensors_of(const CopyNames& names, const QuantizedCopies& copies);

/// The shape and type of a valid operand's values. `dtype` is the call's.
Tensor values_of(const Factor& operand, DType dtype);

/// The rows of a valid view (..., C), or the largest int64 if there are more.
std::int64_t count_rows(const Tensor& tensor);

/// That view as a matrix, unless its rows are not evenly spaced. Its rank is 1 or more.
std::optional<Tensor> fold_rows(const Tensor& tensor);

/// An operand's K, where the call divides it into groups.
struct GroupedK {
  const Tensor* offsets = nullptr;  ///< Null if there is no such axis.
  BlockAxis axis = BlockAxis::column;
};

/// All of a quantised operand but how its shape fits the call. The call's views are valid.
Status check_operand(const Names& names, const Factor& operand, Device device,
                     GroupedK grouped_k = {});

/// Of a result that is `rows` by `columns`, which `axes` puts in words.
Status check_copies(const CopyNames& names, const QuantizedCopies& copies, const Tensor& offsets,
                    std::int64_t rows, std::int64_t columns, const char* axes);

}  // namespace instride::gemm
