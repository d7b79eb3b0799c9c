// The decode GEMM's producers, which copy bytes and know no format.
#pragma once

#include "device/copy.cuh"
#include "gemm/decode/gpu/params.cuh"

namespace instride::gemm::decode {

template <int Bytes>
INSTRIDE_DEVICE void copy_or_zero(bool wanted, std::uint32_t target, const std::uint8_t* source,
                                  int left) {
  if constexpr (Bytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %3, 0;"
        "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;}" ::"r"(target),
        "l"(source), "r"(clamp(left, 0, 16)), "r"(int{wanted})
        : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target), "l"(source),
                 "r"(clamp(left, 0, 4))
                 : "memory");
  }
}

/// A thread's share of a source's lines: `Count` adjacent ones, which 2^`shift` threads copy
/// together, `Bytes` at a time.
template <int Bytes, int Count>
class Lines {
 public:
  /// `address(i)` is that of line i, of the `width` that the producers have between them.
  template <class Address>
  INSTRIDE_DEVICE Lines(int width, Address address)
      : shift_(floor_log2(kProducerThreads * Count) - floor_log2(width)),
        first_((threadIdx.x >> shift_) * Count) {
#pragma unroll
    for (int i = 0; i < Count; ++i) lines_[i] = address(first_ + i);
  }

  /// Copies a step of the lines below `end`. What lies past K becomes 0. `place(byte)` is where a
  /// byte of the step goes in its line.
  template <class Place>
  INSTRIDE_DEVICE void copy(const Source& s, int end, int step, int stage, Place place) const {
    const int lane = threadIdx.x & ((1 << shift_) - 1), first = step * s.step_bytes;
    const int target = stage + s.offset + first_ * unhoisted(s.pitch);
    const auto by_chunks = [&](unsigned skew_mask) {
      const std::int64_t stride = Bytes == 16 ? 1 : s.k_stride >> s.element_shift;
#pragma unroll 1
      for (int byte = lane * Bytes; byte < s.copied_bytes; byte += Bytes << shift_) {
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          const int position = first + byte - ((low_bits(lines_[i]) + first) & skew_mask);
          copy_or_zero<Bytes>(first_ + i < end,
                              shared_address(first_stage()) + target + i * s.pitch + place(byte),
                              lines_[i] + position * stride, s.line_bytes - position);
        }
      }
    };
    if (s.path == Path::k_major) return s.skew_mask == 0 ? by_chunks(0) : by_chunks(Bytes - 1);
#pragma unroll 1
    for (int byte = lane; byte < s.step_bytes; byte += 1 << shift_) {
      const int position = first + byte, element = position >> s.element_shift;
      const std::int64_t offset = element * s.k_stride + (position - (element << s.element_shift));
      std::uint8_t values[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = position < s.line_bytes ? lines_[i][offset] : 0;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (first_ + i < end) first_stage()[target + i * s.pitch + place(byte)] = values[i];
      }
    }
  }

 private:
  const int shift_, first_;
  const std::uint8_t* lines_[Count];
};

/// The same into an N-major stage, which has a gap after every 2^`run_shift` rows.
template <int Bytes>
INSTRIDE_DEVICE void copy_n_major(const Source& s, const Params& p, const BlockTile& tile, int step,
                                  int stage, int run_shift) {
  const int shift = floor_log2(s.pitch / Bytes), own = threadIdx.x * Bytes & (s.pitch - 1);
  const std::int64_t column = p.columns.at(tile.column, 8 * own >> floor_log2(s.line_bits));
  const std::uint8_t* source = s.data + tile.group * s.group_stride +
                               (column * s.line_bits >> (3 + s.element_shift)) * s.line_stride;
  const int left = clamp(p.columns.count - static_cast<int>(column), 0, 32) * s.line_bits / 8;
#pragma unroll 2
  for (int row = threadIdx.x >> shift; row < s.step_bytes; row += kProducerThreads >> shift) {
    const int position = step * s.step_bytes + row;
    copy_or_zero<Bytes>(true,
                        shared_address(first_stage()) + stage + s.offset + row * s.pitch +
                            (row >> run_shift) * kGapBytes + own,
                        source + position * s.k_stride, position < s.line_bytes ? left : 0);
  }
}

/// The block's first `kProducerThreads` threads.
template <int MostRows>
INSTRIDE_DEVICE void produce(const Params& p, const BlockTile& tile) {
  const Layout& layout = p.layout;
  auto& pipeline = shared_storage<Header>().pipeline;
  const int width = p.columns.width;
  const Lines<16, 8> data(width, [&](int i) {
    return layout.data_line(tile.group, p.columns.existing(tile.column, i));
  });
  const Lines<4, 2> scales(width, [&](int i) {
    return layout.scales_line(tile.group, p.columns.existing(tile.column, i));
  });
  const Lines<16, MostRows / 8> rows(MostRows, [&](int i) {
    const int row = tile.first_row + min(i, tile.rows - 1);
    return layout.a.data + (p.tokens != nullptr ? p.tokens[row] : row) * layout.a.line_stride;
  });

  // Weights that are ready fill the stages while the kernel before is still making the activations.
  const int ahead = p.weights_are_ready ? min(p.stages, tile.steps.size()) : 0;
  const auto as_it_is = [](int byte) { return byte; };
  PipelineState<kMostStages> state;
#pragma unroll 1
  for (int i = -ahead; i < tile.steps.size(); ++i) {
    const int step = tile.steps.begin + (i < 0 ? i + ahead : i);
    const int stage = (i < 0 ? i + ahead : state.stage()) * layout.stage_bytes;
    if (i >= p.stages) pipeline.acquire(state);

    // Weights and their scales.
    if (i < 0 || i >= ahead) {
      if (layout.data.path == Path::n_major) {
        copy_n_major<16>(layout.data, p, tile, step, stage, floor_log2(layout.thread_bytes));
      } else if (layout.data.path == Path::wordwise) {
        copy_n_major<4>(layout.data, p, tile, step, stage, floor_log2(layout.thread_bytes));
      } else if (layout.scales_place == Scales::none) {
        data.copy(layout.data, INT_MAX, step, stage, Layout::a_place);
      } else {
        data.copy(layout.data, INT_MAX, step, stage, as_it_is);
      }
      if (layout.scales.path == Path::n_major) {
        copy_n_major<4>(layout.scales, p, tile, step, stage, 30);
      } else {
        scales.copy(layout.scales, INT_MAX, step, stage, as_it_is);
      }
    }
    if (i < 0) continue;

    // Activations.
    if (i == 0) wait_for_previous_kernel();
    rows.copy(layout.a, tile.rows, step, stage, Layout::a_place);
    pipeline.commit_copies_and_stores(state);
    state.advance_within(p.stages);
  }
}

}  // namespace instride::gemm::decode
