// The workspaces of the GPU kernels. With a null workspace only `bytes` means anything.
#pragma once

#include "core/carver.hpp"
#include "core/launch.hpp"
#include "sparse/gpu/fixed_point.hpp"

namespace instride::sparse {

/// The accumulators of dkv or dk, which start a workspace.
struct KeyGradLayout {
  int keys = 0;
  int columns = 0;  ///< A multiple of 16.
  bool fixed_point = false;

  std::size_t entry_bytes() const {
    return static_cast<std::size_t>(keys) * columns * (fixed_point ? 8 : 4);
  }

  /// A multiple of 16.
  std::size_t bytes() const {
    return entry_bytes() + (fixed_point ? sizeof(KeyBound) * 2 * ceil_div(keys, 2) : 0);
  }
};

inline KeyGradLayout dkv_layout(const AttentionBackward& p) {
  return {p.forward.slots.keys, p.forward.head_size, p.deterministic};
}

inline KeyGradLayout dk_layout(const Indexer& p, const IndexerGradients& gradients) {
  return {p.ranges.keys, kIndexSize, gradients.deterministic};
}

/// How many rows' sorted slots half of dkv's bytes hold, or 0 if that is too few.
inline int sortable_rows(const Attention& p, const DeviceFacts& device) {
  const int wave = device.sm_count;
  const std::int64_t room = std::int64_t{p.slots.keys} * p.head_size / 4 / (p.slots.count + 1);
  // Each launch ends with SMs idle, so it takes whole waves, and several.
  return room >= p.rows ? p.rows : room / 2 >= wave ? static_cast<int>(room) / wave * wave : 0;
}

struct BackwardWorkspace {
  int sorted_rows;              ///< At once. 0 if slots are not sorted.
  void* lse_delta;              ///< (T, H) pairs of float32.
  float* sink_terms = nullptr;  ///< (T, H), with dsinks.
  int* sorted;                  ///< Their lengths, and then their slots.
  std::size_t bytes;

  BackwardWorkspace(const AttentionBackward& p, const DeviceFacts& device, void* workspace)
      : sorted_rows(p.sorts_slots ? sortable_rows(p.forward, device) : 0) {
    const std::size_t heads = static_cast<std::size_t>(p.forward.rows) * p.forward.heads;
    Carver carver(workspace);
    carver.array<std::byte>(dkv_layout(p).bytes());
    lse_delta = carver.array<float>(2 * heads);
    if (p.dsinks.present()) sink_terms = carver.array<float>(heads);
    sorted = carver.array<int>(sorted_rows * (p.forward.slots.count + std::size_t{1}));
    bytes = carver.bytes();
  }
};

struct LossWorkspace {
  int chunk_rows;
  float* divergences = nullptr;  ///< Backward has the accumulators of dk in their place.
  float *targets, *scores;       ///< Of a chunk.
  std::size_t bytes;

  LossWorkspace(const Loss& p, void* workspace) {
    constexpr int kMaxChunkEntries = 1 << 25;  // Two float32 matrices of these take 256 MiB.
    const Slots& slots = p.attention.slots;
    const int width = slots.indices.present() ? slots.count : p.indexer.ranges.keys;
    chunk_rows = min(p.indexer.rows, max(kMaxChunkEntries / max(width, 1), 1));
    Carver carver(workspace);
    if (p.dloss != nullptr) {
      carver.array<std::byte>(dk_layout(p.indexer, p.gradients).bytes());
    } else {
      divergences = carver.array<float>(p.indexer.rows);
    }
    const std::size_t entries = static_cast<std::size_t>(chunk_rows) * width;
    targets = carver.array<float>(entries);
    scores = carver.array<float>(entries);
    bytes = carver.bytes();
  }
};

}  // namespace instride::sparse
