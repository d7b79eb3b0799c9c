#include "gemm/host/lower_quantized.hpp"

#include "quant/host/lower.hpp"

namespace instride::gemm {
namespace {

using quant::kTile;
using quant::Problem;

quant::Groups groups_of(Program& program, Carver& carver) {
  const Groups& groups = program.groups;
  if (program.group_ends == nullptr) {
    program.group_ends = carver.array<quant::GroupEnd>(groups.count + 1);
  }
  return {groups.offsets, groups.count, program.group_ends};
}

void set_values(Problem& p, const Matrix& values, BlockAxis axis) {
  const Matrix lines = axis == BlockAxis::row ? values : values.transposed();
  quant::set_values(
      p, values.dtype,
      {values.data, values.group_stride(), lines.row_stride(), lines.column_stride()});
}

/// Exchanges the two axes of a problem in squares.
void turn(Problem& p) {
  std::swap(p.lines, p.length);
  std::swap(p.data.line, p.data.along);
  std::swap(p.scales.line, p.scales.along);
  p.scale_count = std::exchange(p.scale_lines, static_cast<int>(p.scale_count));
  std::swap(p.tiles_along, p.tiles_across);
}

std::int64_t aligned(std::int64_t bytes) {
  return static_cast<std::int64_t>(intermediate_pitch(bytes));
}

}  // namespace

QuantizedOperand lower_operand(const Quantized& q, BlockAxis k_axis, Program& program,
                               Carver& carver) {
  QuantizedOperand quantized{quant::lower(q, nullptr),
                             q.axis == k_axis || q.axis == BlockAxis::both};
  Problem& p = quantized.problem;
  p.dtype = program.dtype;
  if (p.squares && k_axis == BlockAxis::column) turn(p);
  if (p.grouped) p.groups = groups_of(program, carver);
  if (is_empty(q.data)) p.data = {.data = stand_in(), .along = 1};
  return quantized;
}

Copies lower_copies(const QuantizedCopies& copies, const Matrix& values, Program& program,
                    Carver& carver) {
  const auto lowered = [&](const std::optional<Quantized>& q) -> std::optional<Problem> {
    if (!q) return {};
    Problem p = quant::lower(*q, nullptr);
    set_values(p, values, q->axis);
    p.groups = groups_of(program, carver);
    p.lines_in_groups = !p.grouped;
    return p;
  };
  Copies made;
  made.rows = lowered(copies.rows);
  made.columns = lowered(copies.columns);
  made.complete = true;
  return made;
}

Problem CopyMaker::dense(const Matrix& values) const {
  Problem p = blocked(values, BlockAxis::row);
  place(p, 1, Order::lengthwise);
  return p;
}

Problem CopyMaker::grouped(const Matrix& values, BlockAxis axis, bool gathered) const {
  Matrix entries = values;
  entries.rows = program_.groups.rows;
  Problem p = blocked(entries, axis);
  p.groups = groups_of(program_, carver_);
  p.grouped = axis == BlockAxis::column;
  p.lines_in_groups = !p.grouped;
  p.padded = p.grouped && quant::info_of(format_).suits_fp8_wgmma;
  if (gathered && program_.routing) p.sources = program_.routing->token_of_row;
  place(p, 1, p.grouped && !p.padded ? Order::across : Order::lengthwise);
  return p;
}

Problem CopyMaker::weight(const Matrix& values, int matrices, BlockAxis axis) const {
  Problem p = blocked(values, axis);
  p.squares = quant::info_of(format_).allows_squares;
  place(p, matrices, p.squares ? Order::lengthwise : Order::as_values);
  return p;
}

Problem CopyMaker::blocked(const Matrix& values, BlockAxis axis) const {
  Problem p;
  p.format = format_;
  p.packed = quant::info_of(format_).allows_packed_scales;
  p.lines = axis == BlockAxis::row ? values.rows : values.columns;
  p.length = axis == BlockAxis::row ? values.columns : values.rows;
  p.block = Divisor(quant::info_of(format_).block.elements);
  set_values(p, values, axis);
  return p;
}

void CopyMaker::place(Problem& p, int matrices, Order order) const {
  place_data(p, matrices, order);
  place_scales(p, matrices);
  if (quant::has_tensor_scale(format_)) p.tensor_scale.data = carver_.array<float>(1);
  quant::cut_into_tiles(p, matrices);
}

void CopyMaker::place_data(Problem& p, int matrices, Order order) const {
  const std::int64_t bytes = p.line_bytes();
  const std::int64_t line = aligned(bytes), along = aligned(p.lines);
  // The workspace must not depend on a stride, so `as_values` has room for either order.
  const std::int64_t stack = max<std::int64_t>(order == Order::across ? 0 : p.lines * line,
                                               order == Order::lengthwise ? 0 : bytes * along);
  const bool lengthwise = order == Order::as_values ? p.lengthwise : order == Order::lengthwise;
  p.data = {carver_.array<std::uint8_t>(matrices * stack), matrices > 1 ? stack : 0,
            lengthwise ? line : 1, lengthwise ? 1 : along};
}

void CopyMaker::place_scales(Problem& p, int matrices) const {
  const std::int64_t blocks =
      p.grouped ? quant::tiles_for_groups(p.length, p.groups.count) * p.blocks_in(kTile)
                : p.blocks_in(p.length);
  if (p.packed) {
    const std::int64_t stack = quant::packed_bytes(p.lines, blocks);
    p.scale_lines = 1;
    p.scale_count = matrices * stack;
    p.scales = {carver_.array<std::uint8_t>(p.scale_count), stack, 0, 1};
    return;
  }
  constexpr std::int64_t kBytes = sizeof(float);
  p.scale_lines = p.squares ? ceil_div(p.lines, kTile) : p.lines;
  p.scale_count = blocks;
  const std::int64_t along = aligned(p.scale_lines * kBytes) / kBytes, stack = blocks * along;
  p.scales = {carver_.array<float>(matrices * stack), matrices > 1 ? stack : 0, 1, along};
}

}  // namespace instride::gemm
