// Appending. A warp takes a slice of one new row of the keys or the values, and each of its threads
// a few pieces of that. A piece is 16 bytes of the cache.
#include "cache/common/arithmetic.hpp"
#include "cache/common/engines.hpp"
#include "cache/gpu/access.cuh"
#include "device/launch.cuh"

namespace instride::cache::gpu {
namespace {

using namespace device;

constexpr int kWarps = 4;
constexpr int kMaxSlices = 65535;  // A grid's limit.

template <class T>
struct CopiedPiece {
  static constexpr int kColumns = Chunk<T>::kCount;
  static constexpr int kPerThread = 4;

  Chunk<T> chunk;

  INSTRIDE_DEVICE void load(const Transfer& t, Line line, int first) {
    chunk = load_chunk<T>(t.source, line, first, t.size);
  }

  INSTRIDE_DEVICE void store(const Transfer& t, Line line, int first, std::uint32_t set_bits) {
#pragma unroll
    for (std::uint32_t& word : chunk.words) word |= set_bits;
    store_chunk(chunk, t.cache, line, first, t.size);
  }
};

template <class T>
struct EncodedPiece {
  static constexpr int kColumns = 16;
  static constexpr int kCount = Chunk<T>::kCount;
  static constexpr int kChunks = kColumns / kCount;
  static constexpr int kPerThread = 4 / kChunks;

  Chunk<T> chunks[kChunks];
  float scale;

  INSTRIDE_DEVICE void load(const Transfer& t, Line line, int first) {
    scale = t.scale.of(line.head);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i] = load_chunk<T>(t.source, line, first + i * kCount, t.size);
    }
  }

  INSTRIDE_DEVICE void store(const Transfer& t, Line line, int first,
                             std::uint32_t set_bits) const {
    std::uint32_t words[4] = {set_bits, set_bits, set_bits, set_bits};
#pragma unroll
    for (int i = 0; i < kColumns; i += 2) {
      const Chunk<T>& chunk = chunks[i / kCount];
      words[i / 4] |= encode_pair(chunk[i % kCount], chunk[i % kCount + 1], scale) << i % 4 * 8;
    }
    auto* start = line.in<std::uint8_t>(t.cache);
    if (t.cache.aligned && first + kColumns <= t.size) {
      store_chunk_if(true, reinterpret_cast<uint4*>(start + first), words);
      return;
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const auto code = static_cast<std::uint8_t>(words[i / 4] >> i % 4 * 8);
      if (first + i < t.size) start[(first + i) * t.cache.column] = code;
    }
  }
};

struct Params {
  Append problem;
  Divisor head_pieces[2];
  int row_pieces[2];
};

/// The grid's axes are rows, slices, and keys or values.
template <class Piece>
__global__ void __launch_bounds__(kWarps * 32)
    append_kernel(const __grid_constant__ Params params) {
  constexpr int kSlice = 32 * Piece::kPerThread;
  const Append& p = params.problem;
  const int row = blockIdx.x * kWarps + threadIdx.x / 32;
  if (row >= p.rows) return;
  const Append::Move move = p.move(row);
  if (!move.kept) return;

  const Transfer& transfer = p.transfers[blockIdx.z];
  const Divisor head_pieces = params.head_pieces[blockIdx.z];
  const int count = params.row_pieces[blockIdx.z];
#pragma unroll 1
  for (int own = blockIdx.y * kSlice + lane_index(); own < count; own += gridDim.y * kSlice) {
    const auto for_each_piece = [&](auto work) INSTRIDE_INLINED {
#pragma unroll
      for (int i = 0; i < Piece::kPerThread; ++i) {
        const int number = own + 32 * i;
        const int head = head_pieces.divide(number);
        if (number < count) work(i, head, (number - head * head_pieces.value()) * Piece::kColumns);
      }
    };
    Piece pieces[Piece::kPerThread];
    for_each_piece([&](int i, int head, int first) INSTRIDE_INLINED {
      pieces[i].load(transfer, {move.from.outer, move.from.row, head}, first);
    });
    // Asked while the loads are in flight. All ones are NaN in every type.
    const std::uint32_t set_bits = p.is_spoiled(move.sequence) ? ~0u : 0u;
    for_each_piece([&](int i, int head, int first) INSTRIDE_INLINED {
      pieces[i].store(transfer, {move.to.outer, move.to.row, head}, first, set_bits);
    });
  }
}

template <class Piece>
Status launch_append(const Append& p, const Launch& launch) {
  Params params{p, {}, {}};
  int slices = 1;
  for (int i = 0; i < 2; ++i) {
    const int pieces = ceil_div(p.transfers[i].size, Piece::kColumns);
    params.head_pieces[i] = Divisor(max(pieces, 1));
    params.row_pieces[i] = p.heads * pieces;
    slices = clamp(ceil_div(params.row_pieces[i], 32 * Piece::kPerThread), slices, kMaxSlices);
  }
  const Grid grid{dim3(ceil_div(p.rows, kWarps), slices, 2), kWarps * 32};
  return launch_kernel<append_kernel<Piece>>(grid, params, launch);
}

}  // namespace

Status append(const Append& problem, const Launch& launch) {
  const DType dtype = problem.transfers[0].source.dtype;
  if (problem.transfers[0].cache.dtype != DType::uint8) {
    // A copy moves bits, so one kernel serves both 16-bit types.
    return dtype == DType::float32 ? launch_append<CopiedPiece<float>>(problem, launch)
                                   : launch_append<CopiedPiece<BFloat16>>(problem, launch);
  }
  if (dtype == DType::float32) return launch_append<EncodedPiece<float>>(problem, launch);
  return with_element_type(
      dtype, [&]<class T>() { return launch_append<EncodedPiece<T>>(problem, launch); });
}

}  // namespace instride::cache::gpu
