// Exact top-k, a block to a row and four blocks to an SM.
//
// A sample of a long row gives a threshold that somewhat more than k scores should reach. One pass
// copies those to a list in shared memory, in the order of their indices, and a radix select runs
// on the list. If it comes out too short or too long, or has a NaN, the select runs on the row
// itself.
#include <cfloat>

#include "device/chunk.cuh"
#include "device/launch.cuh"
#include "sparse/launchers.hpp"
#include "sparse/topk/gpu/radix_select.cuh"

namespace instride::sparse::gpu {
namespace {

using namespace device;

constexpr int kThreads = 256, kWarps = kThreads / 32, kCapacity = 39 * kSelectBatch;
using Select = BlockSelect<kThreads>;

struct Storage {
  /// The list's scores, and then the bits of their offsets from the start of the row's range.
  alignas(16) float values[2 * kCapacity];
  Select::Shared select;
  int warp_counts[2][kWarps];  ///< Of alternate steps, so that a step needs one barrier.
};
static_assert(sizeof(Storage) <= 48 * 1024);

template <class T>
struct Row {
  const T* data;
  std::int64_t stride;
  int size;

  INSTRIDE_DEVICE T element(unsigned index) const { return __ldg(data + index * stride); }
  INSTRIDE_DEVICE float value(unsigned index) const { return static_cast<float>(element(index)); }

  INSTRIDE_DEVICE unsigned order(unsigned index) const {
    const unsigned last = size - 1, found = Order::of(value(::min(index, last)));
    return index <= last ? found : Order::kAbsent;
  }
};

/// Has no NaN, and is padded with -inf.
struct List {
  const float* values;
  int size;

  INSTRIDE_DEVICE unsigned order(unsigned index) const { return Order::of_number(values[index]); }
};

/// Of a row that is longer than the list. Any threshold is correct: a poor one only costs time.
/// It is above -inf.
template <class T>
INSTRIDE_DEVICE float estimate_threshold(const Row<T>& row, int count, Select& select,
                                         Storage& storage) {
  // Short runs of neighbours, evenly spread: about a sixteenth of the row.
  constexpr int kRun = 16, kLoads = 4, kBatch = kLoads * kThreads;
  const int samples = clamp(row.size / (16 * kBatch), 1, kCapacity / kBatch) * kBatch;
  const unsigned spacing = row.size / (samples / kRun);
#pragma unroll 2
  for (unsigned first = threadIdx.x; first < samples; first += kBatch) {
#pragma unroll
    for (unsigned i = 0; i < kLoads; ++i) {
      const unsigned sample = first + i * kThreads;
      const unsigned index = sample / kRun * spacing / kRun * kRun + sample % kRun;
      storage.values[sample] = fmaxf(row.value(index), -kInfinity);
    }
  }
  // Four standard deviations to spare, unless that makes too many more likely than too few.
  const float share = __fdividef(samples, row.size), expected = share * count;
  const float wanted = fminf(expected + 4 * sqrtf(expected) + 4, share * (count + kCapacity) / 2);
  const int rank = clamp(__float2int_ru(wanted), 1, samples);
  const Cut cut = select.find<T>(List{storage.values, samples}, rank, rank / 32);
  return fmaxf(Order::score(cut.order), -FLT_MAX);
}

/// A warp's part of one step through a row: a thread has a chunk in each run of 32 chunks.
template <class T>
struct WarpLoad {
  static constexpr int kCount = Chunk<T>::kCount, kChunks = 16 / kCount, kSize = 32 * 16;

  Chunk<T> chunks[kChunks];

  static INSTRIDE_DEVICE unsigned offset(int chunk) { return (32 * chunk + lane_index()) * kCount; }

  /// Bit `kCount * chunk + i` says whether that element reaches `threshold`, as NaN does. The bits
  /// are added up as floats, which halves the integer instructions; their sum is the mantissa of
  /// one past 2^23.
  INSTRIDE_DEVICE unsigned reaching(float threshold) const {
    float bits = 0x1p23F;
#pragma unroll
    for (int i = 0; i < kChunks * kCount; ++i) {
      bits = fmaf(chunks[i / kCount][i % kCount] < threshold ? 0.F : 1.F, 1 << i, bits);
    }
    return __float_as_uint(bits);
  }

  /// From element `first`, which may have wrapped below 0. What is outside the row becomes -inf.
  static INSTRIDE_DEVICE WarpLoad load(const Row<T>& row, unsigned first) {
    WarpLoad loaded;
    const unsigned size = row.size;
    if (row.stride == 1 && first < size && first + kSize <= size) {
      const auto* own = reinterpret_cast<const uint4*>(row.data + first + offset(0));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint4 bits = __ldcs(own + 32 * chunk);
        loaded.chunks[chunk] = {{bits.x, bits.y, bits.z, bits.w}};
      }
      return loaded;
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const unsigned index = first + offset(chunk) + i;
        values[i] = index < size ? row.value(index) : -kInfinity;
      }
      loaded.chunks[chunk] = Chunk<T>::round(values);
    }
    return loaded;
  }
};

/// Lists the scores that reach `threshold`, and returns their number, or 0 if they do not fit or
/// one is NaN.
template <class T>
INSTRIDE_DEVICE int collect(const Row<T>& row, float threshold, Storage& storage) {
  using Part = WarpLoad<T>;
  // One word counts for all of a thread's chunks, so one scan serves them.
  constexpr int kFieldBits = 32 / Part::kChunks;
  constexpr unsigned kField = (1U << kFieldBits) - 1, kStep = kWarps * Part::kSize;
  const int lane = lane_index(), warp = warp_index();
  const unsigned lead = reinterpret_cast<std::uintptr_t>(row.data) % 16 / sizeof(T);
  unsigned first = warp * Part::kSize - lead;
  int size = 0;
  Part next = Part::load(row, first);
#pragma unroll 1
  for (unsigned steps = ceil_div(row.size + lead, kStep); steps > 0; --steps, first += kStep) {
    const Part part = next;
    if (steps > 1) next = Part::load(row, first + kStep);

    // Compare, and scan the counts across the warp.
    const unsigned kept = part.reaching(threshold);
    unsigned own = 0;
#pragma unroll
    for (int chunk = 0; chunk < Part::kChunks; ++chunk) {
      own += __popc(kept & ((1U << Part::kCount) - 1) << Part::kCount * chunk)
             << kFieldBits * chunk;
    }
    unsigned through = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned other = __shfl_up_sync(kWholeWarp, through, distance);
      if (lane >= distance) through += other;
    }
    const unsigned totals = __shfl_sync(kWholeWarp, through, 31), before = through - own;
    int total = 0;
#pragma unroll
    for (int chunk = 0; chunk < Part::kChunks; ++chunk) {
      total += totals >> kFieldBits * chunk & kField;
    }

    // Find where the warp's scores start in the list.
    int* const counts = storage.warp_counts[steps % 2];
    if (lane == 0) counts[warp] = total;
    __syncthreads();
    const int count = lane < kWarps ? counts[lane] : 0;
    int start = size + __reduce_add_sync(kWholeWarp, lane < warp ? count : 0);
    size += __reduce_add_sync(kWholeWarp, count);
    if (size > kCapacity) return 0;

// Append.
#pragma unroll
    for (int chunk = 0; chunk < Part::kChunks; ++chunk) {
      float* entry = storage.values + start + (before >> kFieldBits * chunk & kField);
      start += totals >> kFieldBits * chunk & kField;
#pragma unroll
      for (int i = 0; i < Part::kCount; ++i) {
        if ((kept & 1U << (Part::kCount * chunk + i)) == 0) continue;
        entry[0] = part.chunks[chunk][i];
        entry[kCapacity] = __uint_as_float(first + Part::offset(chunk) + i);
        ++entry;
      }
    }
  }
  if (threadIdx.x < -size % kSelectBatch) storage.values[size + threadIdx.x] = -kInfinity;
  __syncthreads();
  bool has_nan = false;
  for (int i = 4 * threadIdx.x; i < size; i += 4 * kThreads) {
    const auto four = Chunk<float>::load(storage.values + i);
    has_nan |= isnan(at_least(at_least(four[0], four[1]), at_least(four[2], four[3])));
  }
  return __syncthreads_or(has_nan) != 0 ? 0 : size;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) topk_kernel(const __grid_constant__ Topk p) {
  auto& storage = shared_storage<Storage>();
  const int row_index = static_cast<int>(blockIdx.x);
  const Range range = p.ranges.is_bad(row_index) ? Range{} : p.ranges.of(row_index);
  const Row<T> row{p.scores.at<const T>(row_index, range.begin), p.scores.stride[1], range.size()};
  Select select(storage.select);

  List list{storage.values, 0};
  if (row.size > kCapacity && p.count < kCapacity) {
    list.size = collect(row, estimate_threshold(row, p.count, select, storage), storage);
  }

  T* const values = p.values.at<T>(row_index);
  int* const indices = p.indices.at<int>(row_index);
  const auto write = [&](unsigned place, T value, int index) {
    values[place * p.values.stride[1]] = value;
    indices[place * p.indices.stride[1]] = index;
  };
  if (list.size >= p.count) {
    // The list has no NaN, so its values round to the bits that they came from.
    select.list(list, select.find<T>(list, p.count), [&](int place, unsigned i) {
      const int offset = __float_as_int(storage.values[kCapacity + i]);
      write(place, static_cast<T>(storage.values[i]), range.begin + offset);
    });
    return;
  }
  const Cut cut = row.size > p.count ? select.find<T>(row, p.count) : Cut{};
  select.list(row, cut, [&](int place, unsigned i) {
    write(place, row.element(i), range.begin + static_cast<int>(i));
  });
  const bool bad = row.size == 0 && p.ranges.is_bad(row_index);
  for (unsigned place = row.size + threadIdx.x; place < p.count; place += kThreads) {
    write(place, static_cast<T>(bad ? kNotANumber : -kInfinity), bad ? kBadIndex : -1);
  }
}

}  // namespace

Status topk(const Topk& problem, const Launch& launch) {
  const auto run = [&]<class T>() {
    return launch_kernel<topk_kernel<T>>({dim3(problem.rows), kThreads, sizeof(Storage)}, problem,
                                         launch);
  };
  if (problem.scores.dtype == DType::float32) return run.operator()<float>();
  return with_element_type(problem.scores.dtype, run);
}

}  // namespace instride::sparse::gpu
