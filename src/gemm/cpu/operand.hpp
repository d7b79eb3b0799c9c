// Loads part of a factor, plain or quantised, for the main loop.
#pragma once

#include "gemm/cpu/dequantize.hpp"
#include "gemm/cpu/load.hpp"

namespace instride::gemm::cpu::INSTRIDE_ISA {

/// One side of a tile's product.
struct Side {
  Source source;
  const quant::Problem* codes = nullptr;  ///< If it is quantised, `source` has no memory.
  bool lines_are_rows = false;
  quant::Stretch stretch = {};

  /// `group` is the tile's.
  void set_codes(const Codes& given, bool is_a, int group) {
    codes = &given.problem;
    lines_are_rows = given.along_depth == is_a;
    stretch = codes->stretch(codes->grouped ? group : source.group);
  }
};

/// Decodes a few lines at a time, which then load as a float32 matrix does.
template <class Real>
void load_codes(const Side& side, Range rows, Range columns, const Panels<Real>& to) {
  constexpr int kLines = Panels<Real>::kColumns;
  constexpr int kLongest = max<int>(max(kTileRows, kTileColumns), kStepBytes / sizeof(Real));
  float values[kLines * kLongest];

  const Source source = side.lines_are_rows ? side.source : side.source.transposed();
  const Range all = side.lines_are_rows ? rows : columns;
  const Range positions = side.lines_are_rows ? columns : rows;
  for (Range lines = first_of(all, kLines); lines.size() > 0;
       lines = first_of({lines.end, all.end}, kLines)) {
    for (int line = lines.begin; line < lines.end; ++line) {
      decode(*side.codes, side.stretch, source.rows != nullptr ? source.rows[line] : line,
             positions, source.columns, values + (line - lines.begin) * kLongest);
    }
    const Source patch{{values, DType::float32, lines.size(), positions.size(), 0, kLongest, 1}};
    const Range height{0, lines.size()}, length{0, positions.size()};
    const int done = lines.begin - all.begin;
    if (side.lines_are_rows) {
      Loader<float, Real>::load(patch, height, length, to.from_row(done));
    } else {
      Loader<float, Real>::load(patch.transposed(), length, height, to.from_panel(done / kLines));
    }
  }
}

template <class Real>
void load_side(const Side& side, Range rows, Range columns, const Panels<Real>& to) {
  if (side.codes != nullptr) return load_codes(side, rows, columns, to);
  load(side.source, rows, columns, to);
}

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
