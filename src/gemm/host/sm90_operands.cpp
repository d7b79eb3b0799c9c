#include "gemm/host/sm90_operands.hpp"

#include "core/aligned_lines.hpp"
#include "quant/validate.hpp"

namespace instride::gemm {
namespace {

/// Which lines of a matrix have to be aligned.
enum class Need : std::uint8_t { rows, columns, either };

/// `matrix` is in its caller's orientation. One of bytes is the data of a quantised factor.
bool addresses(const char* name, const Matrix& matrix, Need need, std::int64_t max_stride,
               Decline decline) {
  const int bytes = element_bytes(matrix.dtype);
  const char* member = bytes == 1 ? ".data" : "";
  // A line of one element is contiguous.
  const std::int64_t along_rows = matrix.columns > 1 ? matrix.column : 1;
  const std::int64_t along_columns = matrix.rows > 1 ? matrix.row : 1;
  const auto has_rows = [&](Decline say) {
    return are_aligned({.tensor = name,
                        .data = matrix.data,
                        .kind = "rows",
                        .along = {"last", along_rows},
                        .across = {{"row", matrix.row}, {"group", matrix.group}},
                        .element_bytes = bytes,
                        .member = member},
                       max_stride, say);
  };
  const auto has_columns = [&](Decline say) {
    return are_aligned({.tensor = name,
                        .data = matrix.data,
                        .kind = "columns",
                        .along = {"second-last", along_columns},
                        .across = {{"column", matrix.column}, {"group", matrix.group}},
                        .element_bytes = bytes,
                        .member = member},
                       max_stride, say);
  };
  if (need != Need::either) return need == Need::rows ? has_rows(decline) : has_columns(decline);

  if (has_rows(decline.silently()) || has_columns(decline.silently())) return true;
  if (along_rows != 1 && along_columns != 1) {
    return decline.layout(name, name, member, " has strides ", matrix.row, " and ", matrix.column,
                          " along its last two axes; the engine needs 1 along either");
  }
  // The reason concerns the order in which the caller stored it.
  return matrix.row == 1 && matrix.column != 1 ? has_columns(decline) : has_rows(decline);
}

/// One side of a product, in the orientation of the tensor that it is named after.
struct Side {
  const char* name;
  Matrix matrix;
  const std::optional<Codes>& codes;
  bool gathered;
  bool depth_is_last;  ///< Of the two axes.

  Need along_depth() const { return depth_is_last ? Need::rows : Need::columns; }
  Need across_depth() const { return depth_is_last ? Need::columns : Need::rows; }

  /// The bytes of a factor that is quantised along the depth.
  Matrix data() const {
    const quant::Problem& p = codes->problem;
    const auto bytes = static_cast<int>(quant::line_bytes(p.format, p.length));
    const Matrix lines{p.data.data,  DType::uint8, p.lines,     bytes,
                       p.data.stack, p.data.line,  p.data.along};
    return depth_is_last ? lines : lines.transposed();
  }

  template <class... Parts>
  bool refuse(Decline decline, const Parts&... reason) const {
    return decline.layout(name, name, reason...);
  }
};

/// What concerns one quantised side alone, but for its strides.
bool has_usable_blocks(const Product& product, const Side& side, Decline decline) {
  const quant::Problem& p = side.codes->problem;
  if (!side.codes->along_depth) {
    return side.refuse(decline, " has blocks along its ",
                       side.depth_is_last ? "second-last" : "last",
                       " axis; the engine needs them along the summed one, the ",
                       side.depth_is_last ? "last" : "second-last");
  }
  if (side.gathered) {
    return side.refuse(decline, " is quantised; with expert_ids the engine needs a plain tensor, ",
                       "which precision can quantise");
  }
  if (product.split == Split::depth && !p.grouped) {
    return side.refuse(decline, " has blocks that do not restart at each group; the engine needs ",
                       "it in an 8-bit format with the call's offsets");
  }
  if (product.depth % 2 != 0 && !quant::has_8_bits(p.format)) {
    return side.refuse(decline, " has ", product.depth, " elements along the summed axis; in ",
                       name(p.format), " the engine needs an even number");
  }
  return true;
}

bool has_gguf_a(const Product& product) {
  return product.a_codes && quant::is_gguf(product.a_codes->problem.format);
}

bool are_usable_together(const Product& product, const Side& a, const Side& b, Decline decline) {
  if (!a.codes && !b.codes) return true;
  if (!b.codes || (!a.codes && product.split == Split::depth)) {
    return (a.codes ? a : b)
        .refuse(decline, " is quantised but ", (a.codes ? b : a).name,
                " is not; the engine needs both to be, as precision makes them");
  }
  if (has_gguf_a(product)) {
    return a.refuse(decline, " is in ", name(a.codes->problem.format),
                    "; the engine takes GGUF's formats for the second factor alone");
  }
  if ((a.codes && !has_usable_blocks(product, a, decline)) ||
      !has_usable_blocks(product, b, decline)) {
    return false;
  }
  if (!a.codes || a.codes->problem.padded == b.codes->problem.padded) return true;
  return (a.codes->problem.padded ? b : a)
      .refuse(decline, " is already quantised; where precision fp8_block quantises the other ",
              "factor of a weight's gradient, the engine needs a plain tensor");
}

Need need_of(const Product& product, const Side& side, bool is_a) {
  if (product.split == Split::depth) {
    return side.codes && side.codes->problem.padded ? side.along_depth() : side.across_depth();
  }
  if (is_a && product.split == Split::rows) return side.along_depth();
  if (!side.codes) return Need::either;
  const quant::Problem& p = side.codes->problem;
  // Kernels take data with both strides 0 for contiguous along the depth.
  const bool is_one_byte = p.data.along == 0 && p.data.line == 0;
  const bool lengthwise = quant::is_gguf(p.format) || (is_a && !quant::has_8_bits(p.format));
  return lengthwise || is_one_byte ? side.along_depth() : Need::either;
}

}  // namespace

bool has_aligned_factors(const Lowered& call, std::int64_t max_stride, Decline decline) {
  for (int index = 0; index < call.program.product_count; ++index) {
    const Product& p = call.program.product_slots[index];
    // With no depth nothing is read, but the kernel for a quantised b still has a role for a's
    // format.
    if (p.rows == 0 || p.columns == 0 || (p.depth == 0 && !has_gguf_a(p))) continue;
    const Lowered::Transposed turned = call.transposed[index];
    const Side a{p.a_name, turned.a ? p.a.transposed() : p.a, p.a_codes, p.gather == Gather::a,
                 !turned.a};
    const Side b{p.b_name, turned.b ? p.b.transposed() : p.b, p.b_codes, p.gather == Gather::b,
                 turned.b};
    if (!are_usable_together(p, a, b, decline)) return false;
    for (const Side* side : {&a, &b}) {
      if (!addresses(side->name, side->codes ? side->data() : side->matrix,
                     need_of(p, *side, side == &a), max_stride, decline)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace instride::gemm
