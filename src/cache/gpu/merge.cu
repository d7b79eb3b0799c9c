// Merging, and its gradients. Eight threads share a line, and take turns at its runs of columns.
#include "cache/common/arithmetic.hpp"
#include "cache/common/engines.hpp"
#include "cache/gpu/access.cuh"
#include "device/launch.cuh"

namespace instride::cache::gpu {
namespace {

using namespace device;

constexpr int kThreads = 256;
constexpr int kLanes = 8;  // Of a line.
constexpr int kBlockLines = kThreads / kLanes;
constexpr int kRun = 8;

using Values = float[kRun];

/// A run of an array of T or float32, as it lies in memory. Expanding it is a step of its own, so
/// that the loads from several arrays are in flight together.
template <class T, bool Whole>
class Run {
 public:
  /// Zeros, unless it is `wanted`.
  INSTRIDE_DEVICE Run(bool wanted, const Array& array, Line line, int first, int size)
      : wide_(array.dtype == DType::float32) {
    if (!wanted) return;
    if (wide_) {
      low_ = load_chunk<float, Whole>(array, line, first, size);
      high_ = load_chunk<float, Whole>(array, line, first + kRun / 2, size);
    } else {
      low_ = recast<float>(load_chunk<T, Whole>(array, line, first, size));
    }
  }

  INSTRIDE_DEVICE float operator[](int i) const {
    if (!wide_) return recast<T>(low_)[i];
    return i < kRun / 2 ? low_[i] : high_[i - kRun / 2];
  }

 private:
  template <class To, class From>
  static INSTRIDE_DEVICE Chunk<To> recast(const Chunk<From>& chunk) {
    return {{chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]}};
  }

  Chunk<float> low_{}, high_{};
  bool wide_;
};

template <class T, bool Whole>
INSTRIDE_DEVICE void store_run(const Values& x, const Array& array, Line line, int first,
                               int size) {
  if (array.dtype == DType::float32) {
    store_chunk<float, Whole>(Chunk<float>::round({x[0], x[1], x[2], x[3]}), array, line, first,
                              size);
    store_chunk<float, Whole>(Chunk<float>::round({x[4], x[5], x[6], x[7]}), array, line,
                              first + kRun / 2, size);
  } else {
    store_chunk<T, Whole>(Chunk<T>::round(x), array, line, first, size);
  }
}

INSTRIDE_DEVICE int line_number() { return blockIdx.x * kBlockLines + threadIdx.x / kLanes; }
INSTRIDE_DEVICE int first_column() { return threadIdx.x % kLanes * kRun; }

template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Merge p) {
  if (line_number() >= p.lines) return;
  const Line line = p.line(line_number());
  const Weights weights = Weights::of(p, line);
#pragma unroll 1
  for (int first = first_column(); first < p.size; first += kLanes * kRun) {
    const Run<T, Whole> a(!weights.a.empty, p.a.out, line, first, p.size);
    const Run<T, Whole> b(!weights.b.empty, p.b.out, line, first, p.size);
    Values out;
#pragma unroll
    for (int i = 0; i < kRun; ++i) out[i] = weights.mix(a[i], b[i]);
    store_run<T, Whole>(out, p.merged.out, line, first, p.size);
  }
  if (first_column() == 0) *line.in<float>(p.merged.lse) = weights.lse;
}

template <class T, bool Whole>
__global__ void __launch_bounds__(kThreads)
    merge_backward_kernel(const __grid_constant__ MergeBackward problem) {
  const Merge& p = problem.forward;
  // Threads past the last line stay for the warp's sum.
  const bool used = line_number() < p.lines;
  const Line line = p.line(used ? line_number() : 0);
  const Weights weights = Weights::of(p, line);
  float contrast = 0;
#pragma unroll 1
  for (int first = first_column(); used && first < p.size; first += kLanes * kRun) {
    const Run<T, Whole> dout(true, problem.dout, line, first, p.size);
    const Run<T, Whole> a(weights.has_both(), p.a.out, line, first, p.size);
    const Run<T, Whole> b(weights.has_both(), p.b.out, line, first, p.size);
    Values da, db;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (weights.has_both()) contrast += dout[i] * (a[i] - b[i]);
      da[i] = weights.a.gradient(dout[i]);
      db[i] = weights.b.gradient(dout[i]);
    }
    store_run<T, Whole>(da, problem.da.out, line, first, p.size);
    store_run<T, Whole>(db, problem.db.out, line, first, p.size);
  }
  contrast = warp_sum<kLanes>(contrast);
  if (used && first_column() == 0) write_lse_gradients(problem, line, weights, contrast);
}

/// Calls `function<T, Whole>(grid)`. Without the code for single elements, a kernel needs fewer
/// registers, and so has more loads in flight.
template <class Function>
Status with_variant(const Merge& p, bool others_aligned, Function function) {
  const bool whole = others_aligned && p.a.out.aligned && p.b.out.aligned && p.size % kRun == 0;
  const Grid grid{dim3(ceil_div(p.lines, kBlockLines)), kThreads};
  return with_element_type(p.narrow, [&]<class T>() {
    return whole ? function.template operator()<T, true>(grid)
                 : function.template operator()<T, false>(grid);
  });
}

}  // namespace

Status merge(const Merge& problem, const Launch& launch) {
  return with_variant(problem, problem.merged.out.aligned, [&]<class T, bool Whole>(Grid grid) {
    return launch_kernel<merge_kernel<T, Whole>>(grid, problem, launch);
  });
}

Status merge_backward(const MergeBackward& problem, const Launch& launch) {
  const bool aligned = problem.dout.aligned && problem.da.out.aligned && problem.db.out.aligned;
  return with_variant(problem.forward, aligned, [&]<class T, bool Whole>(Grid grid) {
    return launch_kernel<merge_backward_kernel<T, Whole>>(grid, problem, launch);
  });
}

}  // namespace instride::cache::gpu
