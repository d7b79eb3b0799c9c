#include "gemm/host/sm90_operands.hpp"

#include "core/aligned_lines.hpp"
#include "gemm/sm90/tiling.hpp"
#include "quant/host/validate.hpp"

namespace instride::gemm {
namespace {

/// Which lines of a matrix have to be aligned.
enum class Need : std::uint8_t { rows, columns, either };

/// `matrix` is in its caller's orientation. One of integers is a quantised operand's data.
bool addresses(const char* name, const Matrix& matrix, Need need, std::int64_t max_stride,
               Decline decline) {
  const int bytes = element_bytes(matrix.dtype);
  const char* member = bytes != 2 ? ".data" : "";
  // A line of one element is contiguous.
  const std::int64_t along_rows = matrix.columns > 1 ? matrix.column_stride() : 1;
  const std::int64_t along_columns = matrix.rows > 1 ? matrix.row_stride() : 1;
  const auto has = [&](Need lines, Decline say) {
    const bool rows = lines == Need::rows;
    return are_aligned({.tensor = name,
                        .data = matrix.data,
                        .kind = rows ? "rows" : "columns",
                        .along = {rows ? "last" : "second-last", rows ? along_rows : along_columns},
                        .across = {{rows ? "row" : "column", matrix.stride[rows ? 1 : 2]},
                                   {"group", matrix.group_stride()}},
                        .element_bytes = bytes,
                        .member = member},
                       max_stride, say);
  };
  if (need != Need::either) return has(need, decline);

  if (has(Need::rows, decline.silently()) || has(Need::columns, decline.silently())) return true;
  if (along_rows != 1 && along_columns != 1) {
    return decline.layout(name, name, member, " has strides ", matrix.row_stride(), " and ",
                          matrix.column_stride(),
                          " along its last two axes; the engine needs 1 along either");
  }
  // The reason concerns the order in which the caller stored it.
  const bool by_columns = matrix.row_stride() == 1 && matrix.column_stride() != 1;
  return has(by_columns ? Need::columns : Need::rows, decline);
}

/// a or b, in the orientation of the tensor that it is named after.
struct CallerOperand {
  const char* name;
  Matrix matrix;
  const std::optional<QuantizedOperand>& quantized;
  bool gathered;
  bool k_is_last;  ///< Of the two axes.

  Need along_k() const { return k_is_last ? Need::rows : Need::columns; }
  Need across_k() const { return k_is_last ? Need::columns : Need::rows; }

  /// The data of an operand that is quantised along K.
  Matrix data() const {
    const quant::Problem& p = quantized->problem;
    const auto bytes = static_cast<int>(quant::line_bytes(p.format, p.length));
    Matrix lines{
        {p.data.data, DType::uint8, {p.data.stack, p.data.line, p.data.along}}, p.lines, bytes};
    if (const quant::FormatInfo& format = quant::info_of(p.format); format.is_int4) {
      lines.dtype = DType::int32;
      lines.rows = format.packs_lines ? p.lines / 8 : p.lines;
      lines.columns = format.packs_lines ? p.length : ceil_div(p.length, 8);
    }
    return k_is_last ? lines : lines.transposed();
  }

  template <class... Parts>
  bool refuse(Decline decline, const Parts&... reason) const {
    return decline.layout(name, name, reason...);
  }
};

/// What concerns one quantised operand alone, but for its strides.
bool has_usable_blocks(const Gemm& gemm, const CallerOperand& operand, Decline decline) {
  const quant::Problem& p = operand.quantized->problem;
  if (!operand.quantized->along_k) {
    return operand.refuse(
        decline, " has blocks along its ", operand.k_is_last ? "second-last" : "last",
        " axis; the engine needs them along K, the ", operand.k_is_last ? "last" : "second-last");
  }
  if (operand.gathered) {
    return operand.refuse(decline,
                          " is quantised; with expert_ids the engine needs a plain tensor, ",
                          "which precision can quantise");
  }
  if (gemm.grouping == Grouping::k && !p.grouped) {
    return operand.refuse(decline,
                          " has blocks that do not restart at each group; the engine needs ",
                          "it in an 8-bit format with the call's offsets");
  }
  if (gemm.k % 2 != 0 && !quant::has_8_bits(p.format)) {
    return operand.refuse(decline, " has ", gemm.k, " elements along K; in ", name(p.format),
                          " the engine needs an even number");
  }
  if (p.tensor_scale.has_halves() && p.tensor_scale.second_half % 16 != 0) {
    return operand.refuse(decline, " has a tensor scale for each half of ", p.lines,
                          " lines; the engine needs a multiple of 32");
  }
  constexpr int kMaxLines = 1 << 28;  // A row of words has fewer than 2^31 bytes.
  return !quant::is_int4(p.format) || p.lines <= kMaxLines ||
         decline(operand.name, " has ", p.lines, " lines; in int4 the limit is ", kMaxLines);
}

/// Whether a is stored as only weights are.
bool has_weight_as_a(const Gemm& gemm) {
  if (!gemm.a_quant) return false;
  const quant::Problem& p = gemm.a_quant->problem;
  return !quant::info_of(p.format).can_quantize || p.converts_scales() ||
         p.tensor_scale.has_halves();
}

bool has_lean_kernel(const Gemm& gemm) {
  return gemm.b_quant && sm90::is_lean(sm90::kernel_of(gemm.b_quant->problem.format));
}

bool are_usable_together(const Gemm& gemm, const CallerOperand& a, const CallerOperand& b,
                         Decline decline) {
  if (!a.quantized && !b.quantized) return true;
  if (!b.quantized || (!a.quantized && gemm.grouping == Grouping::k)) {
    return (a.quantized ? a : b)
        .refuse(decline, " is quantised but ", (a.quantized ? b : a).name,
                " is not; the engine needs both to be, as precision makes them");
  }
  if (has_weight_as_a(gemm)) {
    const Format format = a.quantized->problem.format;
    return a.refuse(decline, " is in ", name(format), "; the engine takes ",
                    quant::is_gguf(format) ? "GGUF's formats" : "its data and scales",
                    " for the second operand alone");
  }
  if (a.quantized && has_lean_kernel(gemm)) {
    return a.refuse(decline, " is quantised; against ", name(b.quantized->problem.format),
                    " the engine needs a plain tensor");
  }
  if ((a.quantized && !has_usable_blocks(gemm, a, decline)) ||
      !has_usable_blocks(gemm, b, decline)) {
    return false;
  }
  if (!a.quantized || a.quantized->problem.padded == b.quantized->problem.padded) return true;
  return (a.quantized->problem.padded ? b : a)
      .refuse(decline, " is already quantised; where precision fp8_block quantises the other ",
              "operand of a wgrad, the engine needs a plain tensor");
}

Need need_of(const Gemm& gemm, const CallerOperand& operand, bool is_a) {
  if (gemm.grouping == Grouping::k) {
    return operand.quantized && operand.quantized->problem.padded ? operand.along_k()
                                                                  : operand.across_k();
  }
  if (is_a && (gemm.grouping == Grouping::m || has_lean_kernel(gemm))) return operand.along_k();
  if (!operand.quantized) return Need::either;
  const quant::Problem& p = operand.quantized->problem;
  if (quant::info_of(p.format).packs_lines) return operand.across_k();
  // Kernels take data with both strides 0 for contiguous along K.
  const bool is_one_byte = p.data.along == 0 && p.data.line == 0;
  const bool lengthwise = quant::is_gguf(p.format) || (is_a && !quant::has_8_bits(p.format));
  return lengthwise || is_one_byte ? operand.along_k() : Need::either;
}

}  // namespace

bool sm90_takes_operands(const Lowered& call, std::int64_t max_stride, Decline decline) {
  for (int index = 0; index < call.program.gemm_count; ++index) {
    const Gemm& p = call.program.gemm_slots[index];
    // With K = 0 nothing is read, but the kernel for a quantised b still has a role for a's format.
    const bool has_role = !has_weight_as_a(p) && !(p.a_quant && has_lean_kernel(p));
    if (p.rows == 0 || p.columns == 0 || (p.k == 0 && has_role)) continue;
    const Lowered::Transposed turned = call.transposed[index];
    const CallerOperand a{p.a_name, turned.a ? p.a.transposed() : p.a, p.a_quant,
                          p.gather == Gather::a, !turned.a};
    const CallerOperand b{p.b_name, turned.b ? p.b.transposed() : p.b, p.b_quant,
                          p.gather == Gather::b, turned.b};
    if (!are_usable_together(p, a, b, decline)) return false;
    for (const CallerOperand* operand : {&a, &b}) {
      if (!addresses(operand->name, operand->quantized ? operand->data() : operand->matrix,
                     need_of(p, *operand, operand == &a), max_stride, decline)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace instride::gemm
