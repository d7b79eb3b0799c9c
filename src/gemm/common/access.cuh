// Reads and writes a Matrix by entries and by chunks.
#pragma once

#include "device/chunk.cuh"
#include "gemm/common/program.hpp"

namespace instride::gemm {

using namespace device;

/// Of a matrix that is float32 or of type T.
template <class T>
INSTRIDE_DEVICE float read_entry(const Matrix& matrix, int group, int row, int column) {
  return matrix.dtype == DType::float32 ? *matrix.at<float>(group, row, column)
                                        : float{*matrix.at<T>(group, row, column)};
}

template <class T>
INSTRIDE_DEVICE void write_entry(const Matrix& matrix, int group, int row, int column,
                                 float value) {
  if (matrix.dtype == DType::float32) {
    *matrix.at<float>(group, row, column) = value;
  } else {
    *matrix.at<T>(group, row, column) = T{value};
  }
}

template <class T>
INSTRIDE_DEVICE float read_prob(const Matrix& probs, int row) {
  return probs.present() ? read_entry<T>(probs, 0, row, 0) : 1.0f;
}

/// A chunk's worth of a matrix's columns, from one that exists. `Whole` says that the rows are
/// aligned and that the chunk does not cross their end.
template <class Element, bool Whole>
class Strip {
 public:
  INSTRIDE_DEVICE Strip(const Matrix& matrix, int group, int column)
      : matrix_(matrix),
        top_(Whole ? matrix.at<Element>(group, 0, 0) + column
                   : matrix.at<Element>(group, 0, column)),
        count_(matrix.columns - column) {}

  INSTRIDE_DEVICE Element* at(int row) const {
    const std::int64_t row_bytes = matrix_.row_stride() * sizeof(Element);
    return reinterpret_cast<Element*>(reinterpret_cast<char*>(top_) +
                                      static_cast<unsigned>(row) * row_bytes);
  }

  INSTRIDE_DEVICE Chunk<Element> load(int row) const {
    if constexpr (Whole) return Chunk<Element>::load(at(row));
    return Chunk<Element>::gather(count_, places(row));
  }

  INSTRIDE_DEVICE void store_if(bool wanted, int row, const Chunk<Element>& chunk) const {
    if constexpr (Whole) {
      chunk.store_global_if(wanted, at(row));
    } else {
      chunk.scatter(wanted ? count_ : 0, places(row));
    }
  }

 private:
  INSTRIDE_DEVICE auto places(int row) const {
    return [first = at(row), step = unhoisted(matrix_.column_stride())](int i) {
      return first + i * step;
    };
  }

  const Matrix& matrix_;
  Element* const top_;
  const int count_;
};

/// These three are for code that meets every layout and is too cold to be compiled twice.
template <class T>
INSTRIDE_DEVICE bool is_whole(const Matrix& matrix, int column) {
  return matrix.has_aligned_rows() && column + Chunk<T>::kCount <= matrix.columns;
}

template <class T>
INSTRIDE_DEVICE Chunk<T> load_chunk(const Matrix& matrix, int row, int column) {
  return is_whole<T>(matrix, column) ? Strip<T, true>(matrix, 0, column).load(row)
                                     : Strip<T, false>(matrix, 0, column).load(row);
}

template <class T>
INSTRIDE_DEVICE void store_chunk(const Matrix& matrix, int row, int column, const Chunk<T>& chunk,
                                 int group = 0) {
  is_whole<T>(matrix, column) ? Strip<T, true>(matrix, group, column).store_if(true, row, chunk)
                              : Strip<T, false>(matrix, group, column).store_if(true, row, chunk);
}

/// What stands for the results of the rest or of a faulty group: 0, or NaN in any type.
template <class T>
INSTRIDE_DEVICE Chunk<T> filling(bool faulty) {
  const std::uint32_t word = faulty ? 0x7fff7fffU : 0;
  return {{word, word, word, word}};
}

/// A chunk's worth of `Out`, still in float32.
template <class Out>
struct Unrounded {
  static constexpr int kParts = Chunk<Out>::kCount / 4;

  Chunk<float> parts[kParts];

  static INSTRIDE_DEVICE Unrounded load(const float* source) {
    Unrounded loaded;
#pragma unroll
    for (int i = 0; i < kParts; ++i) loaded.parts[i] = Chunk<float>::load(source + 4 * i);
    return loaded;
  }

  INSTRIDE_DEVICE float operator[](int index) const { return parts[index / 4][index % 4]; }
};

}  // namespace instride::gemm
