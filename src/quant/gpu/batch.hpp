// The problems of one launch, and which tile of which each of its blocks takes.
#pragma once

#include <span>

#include "quant/problem.hpp"

namespace instride::quant::gpu {

inline constexpr int kMaxProblems = 5;

template <int Capacity>
struct Batch {
  struct Share {
    int problem, tile;
  };

  Problem problems[Capacity];
  /// The problem before this one crosses it, and is made by this one's blocks.
  bool crossed[Capacity] = {};
  int ends[Capacity] = {};  ///< Of each problem's blocks.
  unsigned* maxima;         ///< For a tensor scale: the bits of each problem's amax.

  Batch(std::span<const Problem* const> list, unsigned* workspace) : maxima(workspace) {
    const int count = static_cast<int>(list.size());
    int end = 0;
    for (int i = 0; i < Capacity; ++i) {
      if (i < count) problems[i] = *list[i];
      if (i + 1 < min(count, Capacity) && list[i]->crosses(*list[i + 1])) {
        crossed[i + 1] = true;
        problems[i].lengthwise = !list[i + 1]->lengthwise;
      } else if (i < count) {
        end += max(list[i]->tiles, 1);  // An empty tensor still has a tensor scale.
      }
      ends[i] = end;
    }
  }

  int blocks() const { return ends[Capacity - 1]; }

  INSTRIDE_PORTABLE Share share(int block) const {
    Share share{0, block};
    for (int i = 0; i + 1 < Capacity; ++i) {
      if (block >= ends[i]) share = {i + 1, block - ends[i]};
    }
    return share;
  }
};

}  // namespace instride::quant::gpu
