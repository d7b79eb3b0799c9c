// Loads part of a matrix, in any type and layout, as vectors for the arithmetic. Nothing else reads
// the operands, so neither the main loop nor its results depend on how they are stored.
#pragma once

#include <cstring>
#include <utility>

#include "core/simd.hpp"
#include "gemm/cpu/task.hpp"

#if INSTRIDE_ISA_BYTES > 16
#include <immintrin.h>
#endif

namespace instride::gemm::cpu::INSTRIDE_ISA {

using simd::INSTRIDE_ISA::kVectorBytes;
using simd::INSTRIDE_ISA::Simd;

inline constexpr int kPanelVectors = 2;

/// One group's matrix. An index goes through its axis's list, if there is one.
struct Source {
  Matrix matrix;
  int group = 0;
  const int* rows = nullptr;
  const int* columns = nullptr;

  Source transposed() const { return {matrix.transposed(), group, columns, rows}; }

  bool has_dense_rows() const { return matrix.column_stride() == 1 && columns == nullptr; }

  template <class T>
  const T* at(int row, int column) const {
    return matrix.at<const T>(group, rows != nullptr ? rows[row] : row,
                              columns != nullptr ? columns[column] : column);
  }
};

/// A matrix in scratch memory, whose columns are cut into panels. Pitches count vectors.
template <class Real>
struct Panels {
  using Vector = typename Simd<Real>::Vector;
  static constexpr int kColumns = kPanelVectors * Simd<Real>::kLanes;

  Vector* data;
  std::ptrdiff_t row_pitch, panel_pitch;

  /// A panel after the other, each of `rows` rows.
  static Panels stacked(void* memory, int rows) {
    return {static_cast<Vector*>(memory), kPanelVectors, std::ptrdiff_t{rows | 1} * kPanelVectors};
  }

  static Panels row_major(void* memory, std::ptrdiff_t row_pitch) {
    return {static_cast<Vector*>(memory), row_pitch, kPanelVectors};
  }

  static int count(int columns) { return ceil_div(columns, kColumns); }

  Panels from_panel(int panel) const {
    return {data + panel * panel_pitch, row_pitch, panel_pitch};
  }

  Panels from_row(int row) const { return {at(row, 0), row_pitch, panel_pitch}; }

  Vector* at(int row, unsigned vector) const {
    return data + row * row_pitch + vector / kPanelVectors * panel_pitch + vector % kPanelVectors;
  }
};

template <class T, class Real>
class Loader {
  using Vector = typename Simd<Real>::Vector;
  static constexpr int kLanes = Simd<Real>::kLanes;

 public:
  /// Fills whole panels, with 0 past the last column.
  INSTRIDE_ISA_TARGET static void load(const Source source, Range rows, Range columns,
                                       const Panels<Real> to) {
    int rows_done = 0;
    const int vectors_done = columns.size() / kLanes;
    if (source.has_dense_rows()) {
      rows_done = rows.size();
      load_by_rows(source, rows, columns, to);
    } else if (source.transposed().has_dense_rows()) {
      rows_done = rows.size() / kLanes * kLanes;
      load_by_columns(source, first_of(rows, rows_done), columns, to);
    }
    const int vectors = Panels<Real>::count(columns.size()) * kPanelVectors;
    for (int row = vectors_done == vectors ? rows_done : 0; row < rows.size(); ++row) {
      for (int vector = row < rows_done ? vectors_done : 0; vector < vectors; ++vector) {
        *to.at(row, vector) = Vector{};
        auto* lanes = reinterpret_cast<Real*>(to.at(row, vector));
        const int count = min(kLanes, columns.size() - vector * kLanes);
#pragma GCC unroll 1
        for (int lane = 0; lane < count; ++lane) {
          lanes[lane] = static_cast<float>(
              *source.at<T>(rows.begin + row, columns.begin + vector * kLanes + lane));
        }
      }
    }
  }

  /// Each round interleaves the first half of the vectors with the second. That rotates the bits of
  /// an element's index by one, until those of the vector and of the lane have changed places.
  template <std::size_t... kLane>
  INSTRIDE_SIMD static void transpose(Vector* square, std::index_sequence<kLane...> /*lanes*/) {
    constexpr int kHalf = kLanes / 2;
    constexpr int kRounds = std::countr_zero(unsigned{kLanes});
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      Vector mixed[kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kHalf; ++i) {
        const Vector a = square[i], b = square[i + kHalf];
        mixed[2 * i] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kLanes)...);
        mixed[2 * i + 1] =
            __builtin_shufflevector(a, b, (kHalf + kLane / 2 + kLane % 2 * kLanes)...);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
    }
  }

 private:
  INSTRIDE_SIMD static Vector widen(const T* from) {
    if constexpr (std::is_same_v<T, float>) {
      using Narrow [[gnu::vector_size(kLanes * sizeof(float))]] = float;
      Narrow values;
      std::memcpy(&values, from, sizeof values);
      return __builtin_convertvector(values, Vector);
    } else {
      [[maybe_unused]] constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
#if INSTRIDE_ISA_BYTES == 64
      // GCC 12 warns of an uninitialised variable inside the forms without a mask.
      const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
      if constexpr (kIsFloat16) return _mm512_maskz_cvtph_ps(0xffff, bits);
      return Vector(typename Simd<Real>::Bits(_mm512_maskz_cvtepu16_epi32(0xffff, bits)) << 16);
#elif INSTRIDE_ISA_BYTES == 32
      const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
      if constexpr (kIsFloat16) return _mm256_cvtph_ps(bits);
      return Vector(typename Simd<Real>::Bits(_mm256_cvtepu16_epi32(bits)) << 16);
#else
      return Vector{static_cast<float>(from[0]), static_cast<float>(from[1]),
                    static_cast<float>(from[2]), static_cast<float>(from[3])};
#endif
    }
  }

  /// The parts of rows that a step needs are too short for the hardware to fetch ahead.
  INSTRIDE_SIMD static void load_by_rows(const Source& source, Range rows, Range columns,
                                         const Panels<Real>& to) {
    constexpr int kAhead = 8;
    for (int row = 0; row < rows.size(); ++row) {
      const T* from = source.at<T>(rows.begin + row, columns.begin);
      const T* later = source.at<T>(rows.begin + min(row + kAhead, rows.size() - 1), columns.begin);
      for (int vector = 0; vector < columns.size() / kLanes; ++vector) {
        __builtin_prefetch(later + vector * kLanes);
        *to.at(row, vector) = widen(from + vector * kLanes);
      }
    }
  }

  /// Transposes `kLanes` by `kLanes` in registers. `rows` holds a whole number of them.
  INSTRIDE_SIMD static void load_by_columns(const Source& source, Range rows, Range columns,
                                            const Panels<Real>& to) {
    const int vectors = columns.size() / kLanes;
    for (int vector = 0; vector < vectors; ++vector) {
      const T* from[kLanes];
      const T* later[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int first = columns.begin + lane;
        from[lane] = source.at<T>(rows.begin, first + vector * kLanes);
        later[lane] = source.at<T>(rows.begin, first + min(vector + 1, vectors - 1) * kLanes);
      }
      for (int row = 0; row < rows.size(); row += kLanes) {
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          __builtin_prefetch(later[i] + row);
          square[i] = widen(from[i] + row);
        }
        transpose(square, std::make_index_sequence<kLanes>());
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) *to.at(row + i, vector) = square[i];
      }
    }
  }
};

/// Double serves float32 matrices alone.
template <class Real>
void load(const Source& source, Range rows, Range columns, const Panels<Real>& to) {
  if constexpr (std::is_same_v<Real, float>) {
    if (source.matrix.dtype == DType::bfloat16) {
      return Loader<BFloat16, Real>::load(source, rows, columns, to);
    }
    if (source.matrix.dtype == DType::float16) {
      return Loader<Float16, Real>::load(source, rows, columns, to);
    }
  }
  Loader<float, Real>::load(source, rows, columns, to);
}

}  // namespace instride::gemm::cpu::INSTRIDE_ISA
