// What the roles of Hopper's sparse backward share.
#pragma once

#include "device/pipeline.cuh"
#include "sparse/attention/gpu/backward.cuh"
#include "sparse/attention/sm90/gather.cuh"

namespace instride::sparse::sm90 {

constexpr int kDqThreads = 2 * kWarpgroupThreads;

template <class T, int Heads, int D>
struct BackwardStorage {
  SharedTile<T, kTileKeys, D> kv;
  SharedTile<T, Heads, D> q;
  SharedTile<T, Heads, kValueSize> dout;
  SharedTile<T, Heads, kTileKeys> p;
  SharedTile<T, Heads, kTileKeys> ds;  ///< Without the scale, under which float16 would underflow.
  alignas(16) LseDelta lse_delta[Heads];
  int keys[2][kTileKeys];
  Pipeline<1> pipeline;
};

/// Waits for all the warps that hold dQ.
INSTRIDE_DEVICE void sync_dq_warps() { named_sync<kDqThreads>(2); }

}  // namespace instride::sparse::sm90
