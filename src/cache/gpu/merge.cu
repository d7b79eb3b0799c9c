// The LSE merge, and its gradients. Eight threads share a head of a query, and alternate along its
// runs of columns. Without the code for single elements an `Aligned` kernel needs fewer registers,
// and so has more loads in flight.
#include "cache/common/arithmetic.hpp"
#include "cache/gpu/access.cuh"
#include "device/launch.cuh"

namespace instride::cache::gpu {
namespace {

using namespace device;

constexpr int kThreads = 256;
constexpr int kLanes = 8;  // Of a head.
constexpr int kBlockRows = kThreads / kLanes;
constexpr int kRun = 8;

using Values = float[kRun];

/// A run of an array of T or float32, as it lies in memory. Widening it is a step of its own, so
/// that the loads from several arrays are in flight together.
template <class T, bool Aligned>
class Run {
 public:
  /// Zeros, unless it is `wanted`.
  INSTRIDE_DEVICE Run(bool wanted, const Array& array, HeadRow at, int first, int size)
      : wide_(array.dtype == DType::float32) {
    if (!wanted) return;
    if (wide_) {
      low_ = load_chunk<float, Aligned>(array, at, first, size);
      high_ = load_chunk<float, Aligned>(array, at, first + kRun / 2, size);
    } else {
      low_ = recast<float>(load_chunk<T, Aligned>(array, at, first, size));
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

template <class T, bool Aligned>
INSTRIDE_DEVICE void store_run(const Values& x, const Array& array, HeadRow at, int first,
                               int size) {
  if (array.dtype == DType::float32) {
    store_chunk<float, Aligned>(Chunk<float>::round({x[0], x[1], x[2], x[3]}), array, at, first,
                                size);
    store_chunk<float, Aligned>(Chunk<float>::round({x[4], x[5], x[6], x[7]}), array, at,
                                first + kRun / 2, size);
  } else {
    store_chunk<T, Aligned>(Chunk<T>::round(x), array, at, first, size);
  }
}

INSTRIDE_DEVICE int head_row_number() { return blockIdx.x * kBlockRows + threadIdx.x / kLanes; }
INSTRIDE_DEVICE int first_column() { return threadIdx.x % kLanes * kRun; }

template <class T, bool Aligned>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Merge p) {
  if (head_row_number() >= p.head_rows) return;
  const HeadRow at = p.head_row(head_row_number());
  const Weights weights = Weights::of(p, at);
#pragma unroll 1
  for (int first = first_column(); first < p.size; first += kLanes * kRun) {
    const Run<T, Aligned> a(!weights.a.empty, p.a.out, at, first, p.size);
    const Run<T, Aligned> b(!weights.b.empty, p.b.out, at, first, p.size);
    Values out;
#pragma unroll
    for (int i = 0; i < kRun; ++i) out[i] = weights.mix(a[i], b[i]);
    store_run<T, Aligned>(out, p.merged.out, at, first, p.size);
  }
  if (first_column() == 0) *at.in<float>(p.merged.lse) = weights.lse;
}

template <class T, bool Aligned>
__global__ void __launch_bounds__(kThreads)
    merge_backward_kernel(const __grid_constant__ MergeBackward problem) {
  const Merge& p = problem.forward;
  // Threads past the last head stay for the warp's sum.
  const bool used = head_row_number() < p.head_rows;
  const HeadRow at = p.head_row(used ? head_row_number() : 0);
  const Weights weights = Weights::of(p, at);
  float contrast = 0;
#pragma unroll 1
  for (int first = first_column(); used && first < p.size; first += kLanes * kRun) {
    const Run<T, Aligned> dout(true, problem.dout, at, first, p.size);
    const Run<T, Aligned> a(weights.has_both(), p.a.out, at, first, p.size);
    const Run<T, Aligned> b(weights.has_both(), p.b.out, at, first, p.size);
    Values da, db;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (weights.has_both()) contrast += dout[i] * (a[i] - b[i]);
      da[i] = weights.a.gradient(dout[i]);
      db[i] = weights.b.gradient(dout[i]);
    }
    store_run<T, Aligned>(da, problem.da.out, at, first, p.size);
    store_run<T, Aligned>(db, problem.db.out, at, first, p.size);
  }
  contrast = warp_sum<kLanes>(contrast);
  if (used && first_column() == 0) write_lse_gradients(problem, at, weights, contrast);
}

Grid grid_of(const Merge& p) { return {dim3(ceil_div(p.head_rows, kBlockRows)), kThreads}; }

}  // namespace

template <bool Aligned>
Status merge(const Merge& problem, const Launch& launch) {
  return with_element_type(problem.narrow, [&]<class T>() {
    return launch_kernel<merge_kernel<T, Aligned>>(grid_of(problem), problem, launch);
  });
}

template <bool Aligned>
Status merge_backward(const MergeBackward& problem, const Launch& launch) {
  return with_element_type(problem.forward.narrow, [&]<class T>() {
    return launch_kernel<merge_backward_kernel<T, Aligned>>(grid_of(problem.forward), problem,
                                                            launch);
  });
}

template Status merge<false>(const Merge&, const Launch&);
template Status merge<true>(const Merge&, const Launch&);
template Status merge_backward<false>(const MergeBackward&, const Launch&);
template Status merge_backward<true>(const MergeBackward&, const Launch&);

}  // namespace instride::cache::gpu
