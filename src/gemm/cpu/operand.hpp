// Loads part of an operand, plain or quantised, for the main loop.
#pragma once

#include "gemm/cpu/dequantize.hpp"
#include "gemm/cpu/load.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// a or b, for one tile.
struct Operand {
  Source source;
  const quant::Problem* quantized = nullptr;  ///< If it is quantised, `source` has no memory.
  bool lines_are_rows = false;
  quant::Segment segment = {};

  /// `group` is the tile's.
  void set_quantized(const QuantizedOperand& given, bool is_a, int group) {
    quantized = &given.problem;
    lines_are_rows = given.along_k == is_a;
    segment = quantized->segment(quantized->grouped ? group : source.group);
  }
};

/// Decodes a few lines at a time, which then load as a float32 matrix does.
template <class Real>
void load_quantized(const Operand& operand, Range rows, Range columns, const Panels<Real>& to) {
  constexpr int kLines = Panels<Real>::kColumns;
  constexpr int kLongest = max<int>(max(kTileRows, kTileColumns), kStepBytes / sizeof(Real));
  float values[kLines * kLongest];

  const Source source = operand.lines_are_rows ? operand.source : operand.source.transposed();
  const Range all = operand.lines_are_rows ? rows : columns;
  const Range positions = operand.lines_are_rows ? columns : rows;
  for (Range lines = first_of(all, kLines); lines.size() > 0;
       lines = first_of({lines.end, all.end}, kLines)) {
    for (int line = lines.begin; line < lines.end; ++line) {
      dequantize(*operand.quantized, operand.segment,
                 source.rows != nullptr ? source.rows[line] : line, positions, source.columns,
                 values + (line - lines.begin) * kLongest);
    }
    const Source decoded{
        {{values, DType::float32, {0, kLongest, 1}}, lines.size(), positions.size()}};
    const Range height{0, lines.size()}, length{0, positions.size()};
    const int done = lines.begin - all.begin;
    if (operand.lines_are_rows) {
      Loader<float, Real>::load(decoded, height, length, to.from_row(done));
    } else {
      Loader<float, Real>::load(decoded.transposed(), length, height, to.from_panel(done / kLines));
    }
  }
}

template <class Real>
void load_operand(const Operand& operand, Range rows, Range columns, const Panels<Real>& to) {
  if (operand.quantized != nullptr) return load_quantized(operand, rows, columns, to);
  load(operand.source, rows, columns, to);
}

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
