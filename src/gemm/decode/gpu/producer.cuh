// The decode GEMM's producers, which copy bytes and know no format.
//
// A lone warp is slow at arithmetic, and a load from local memory waits behind every copy that is
// in flight. So the lines' addresses wait in shared memory, and only a step at the end of K has
// sizes.
#pragma once

#include "device/copy.cuh"
#include "gemm/decode/gpu/params.cuh"

namespace instride::gemm::decode {

/// Unless the copy is `Whole`, it has `left` bytes and then zeros.
template <int Bytes, bool Whole>
INSTRIDE_DEVICE void start_copy(bool wanted, std::uint32_t target, std::uintptr_t source,
                                int left) {
#define INSTRIDE_COPY(KIND, SIZES)                                                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." KIND " [%0], [%1], " SIZES \
               ";}" ::"r"(target),                                                            \
               "l"(source), "r"(Whole ? 0 : clamp(left, 0, Bytes)), "r"(int{wanted})          \
               : "memory")
  if constexpr (Bytes == 16 && Whole) INSTRIDE_COPY("cg.shared.global.L2::256B", "16");
  if constexpr (Bytes == 16 && !Whole) INSTRIDE_COPY("cg.shared.global", "16, %2");
  if constexpr (Bytes == 4 && Whole) INSTRIDE_COPY("ca.shared.global.L2::128B", "4");
  if constexpr (Bytes == 4 && !Whole) INSTRIDE_COPY("ca.shared.global", "4, %2");
#undef INSTRIDE_COPY
}

/// Copies a step of the first `end` of a source's `width` lines, which start at `table`. A thread
/// has `Count` adjacent lines, and shares them with as many as it takes. What lies past K becomes
/// 0. `place(line, byte)` is where a byte of the step goes in its line, for which
/// only the lowest bit of `line` may count.
template <int Bytes, int Count, class Place>
INSTRIDE_DEVICE void copy_k_major(const Source& s, const std::uintptr_t* table, int width, int end,
                                  int step, std::uint32_t stage, Place place) {
  static_assert(Count % 2 == 0);
  const int thread = unhoisted(threadIdx.x);
  const int shift = floor_log2(kProducerThreads * Count) - floor_log2(width);
  const int line = (thread >> shift) * Count, lane = thread & ((1 << shift) - 1);
  const int first = step * s.step_bytes, pitch = s.pitch;
  const std::uint32_t target = stage + s.offset + line * pitch;
  std::uintptr_t lines[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) lines[i] = table[line + i];

  const auto by_chunks = [&]<bool Whole>() {
    const std::int64_t stride = Bytes == 16 ? 1 : s.k_stride >> s.element_shift;
#pragma unroll 1
    for (int byte = lane * Bytes; byte < s.copied_bytes; byte += Bytes << shift) {
      const auto offset = static_cast<unsigned>(first + byte) * stride;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const std::uintptr_t address = lines[i] + offset;
        const int skew = static_cast<int>(address) & s.skew_mask;
        start_copy<Bytes, Whole>(line + i < end, target + i * pitch + place(i, byte),
                                 address & ~std::uintptr_t{s.skew_mask},
                                 s.line_bytes - first - byte + skew);
      }
    }
  };
  if (s.path == Path::k_major) {
    const int reach = first + (s.copied_bytes + Bytes - 1 & -Bytes);
    return reach <= s.line_bytes ? by_chunks.template operator()<true>()
                                 : by_chunks.template operator()<false>();
  }
#pragma unroll 1
  for (int byte = lane; byte < s.step_bytes; byte += 1 << shift) {
    const int position = first + byte, element = position >> s.element_shift;
    const std::int64_t offset = element * s.k_stride + (position - (element << s.element_shift));
    std::uint8_t values[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const bool exists = line + i < end && position < s.line_bytes;
      values[i] = exists ? *reinterpret_cast<const std::uint8_t*>(lines[i] + offset) : 0;
    }
    auto* own = static_cast<std::uint8_t*>(__cvta_shared_to_generic(target));
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (line + i < end) own[i * pitch + place(i, byte)] = values[i];
    }
  }
}

/// The same into an N-major stage, which has a gap after every 2^`run_shift` rows. A row that
/// has more copies than there are threads is copied in two `part`s.
template <int Bytes>
INSTRIDE_DEVICE void copy_n_major(const Source& s, const Params& p, const BlockTile& tile, int step,
                                  std::uint32_t stage, int run_shift, int part = 0) {
  const int thread = unhoisted(threadIdx.x), pitch = s.pitch;
  const int shift = floor_log2(min(pitch / Bytes, kProducerThreads));
  const int own = (thread + part * kProducerThreads) * Bytes & (pitch - 1);
  const int column = p.columns.at(tile.column, 8 * own >> floor_log2(s.line_bits));
  const int left = clamp(p.columns.count - column, 0, 32) * s.line_bits / 8;
  const int first = step * s.step_bytes, apart = kProducerThreads >> shift;
  const std::uint32_t target = stage + s.offset + own;
  std::uintptr_t source =
      reinterpret_cast<std::uintptr_t>(s.data) + tile.group * s.group_stride +
      (std::int64_t{column} * s.line_bits >> (3 + s.element_shift)) * s.line_stride +
      (first + (thread >> shift)) * s.k_stride;
  const auto by_rows = [&]<bool Whole>() {
    constexpr int kAtOnce = Whole ? 4 : 1;
#pragma unroll 1
    for (int row = thread >> shift; row < s.step_bytes;) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, row += apart, source += apart * s.k_stride) {
        start_copy<Bytes, Whole>(row < s.step_bytes,
                                 target + row * pitch + (row >> run_shift) * kGapBytes, source,
                                 first + row < s.line_bytes ? left : 0);
      }
    }
  };
  left >= Bytes&& first + s.step_bytes <= s.line_bytes ? by_rows.template operator()<true>()
                                                       : by_rows.template operator()<false>();
}

/// A step of the weights, and of their scales if those pass through the stage.
INSTRIDE_DEVICE void copy_weights(const Params& p, const BlockTile& tile, int step,
                                  std::uint32_t stage) {
  const Header& header = shared_storage<Header>();
  const Layout& layout = p.layout;
  const int width = p.columns.width, run_shift = floor_log2(layout.thread_bytes);
  if (!layout.data.is_n_major()) {
    const bool swizzles = layout.scales_place == Scales::none;
    copy_k_major<16, 16>(
        layout.data, header.data_lines, width, INT_MAX, step, stage,
        [&](int line, int byte) { return swizzles ? Layout::swizzled(line, byte) : byte; });
  } else if (layout.data.path == Path::n_major) {
    copy_n_major<16>(layout.data, p, tile, step, stage, run_shift);
  } else {
#pragma unroll 1
    for (int part = 0; 4 * kProducerThreads * part < layout.data.pitch; ++part) {
      copy_n_major<4>(layout.data, p, tile, step, stage, run_shift, part);
    }
  }
  if (layout.scales_place != Scales::in_stage) return;
  if (layout.scales.is_n_major()) return copy_n_major<4>(layout.scales, p, tile, step, stage, 30);
  copy_k_major<4, 4>(layout.scales, header.scale_lines, width, INT_MAX, step, stage,
                     [](int /*line*/, int byte) { return byte; });
}

/// The block's first `kProducerThreads` threads.
template <int MostRows>
INSTRIDE_DEVICE void produce(const Params& p, const BlockTile& tile) {
  constexpr int kProducersBarrier = 1;
  const Layout& layout = p.layout;
  Header& header = shared_storage<Header>();
  const auto address = [](const void* line) { return reinterpret_cast<std::uintptr_t>(line); };
#pragma unroll 1
  for (int i = threadIdx.x; i < p.columns.width; i += kProducerThreads) {
    const int column = p.columns.existing(tile.column, i);
    header.data_lines[i] = address(layout.data_line(tile.group, column));
    header.scale_lines[i] = address(layout.scales_line(tile.group, column));
  }
  named_sync<kProducerThreads>(kProducersBarrier);

  // The first weights start before the rows are known, or even made if the weights are ready.
  const int steps = tile.steps.size(), ahead = min(min(2, p.stages), steps);
  PipelineState<kMostStages> state;
#pragma unroll 1
  for (int i = -ahead; i < steps; ++i) {
    const int step = tile.steps.begin + (i < 0 ? i + ahead : i);
    const std::uint32_t stage =
        shared_address(first_stage()) + (i < 0 ? i + ahead : state.stage()) * layout.stage_bytes;
    if (i >= p.stages) header.pipeline.acquire(state);
    if (i < 0 || i >= ahead) copy_weights(p, tile, step, stage);
    if (i < 0) continue;

    if (i == 0) {
      wait_for_previous_kernel();
      if (threadIdx.x < tile.rows) {
        const int row = tile.first_row + threadIdx.x;
        const int source = p.tokens != nullptr ? p.tokens[row] : row;
        header.rows[threadIdx.x] = address(layout.a.data + source * layout.a.line_stride);
      }
      named_sync<kProducerThreads>(kProducersBarrier);
    }
    copy_k_major<16, MostRows / 8>(layout.a, header.rows, MostRows, tile.rows, step, stage,
                                   Layout::swizzled);
    header.pipeline.commit_copies_and_stores(state);
    state.advance_within(p.stages);
  }
}

}  // namespace instride::gemm::decode
