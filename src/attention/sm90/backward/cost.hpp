// Chooses how the Hopper engine runs a backward, from shapes alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "attention/common/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention::sm90 {

/// Estimates for the two algorithms, without the kernels that both have.
///
/// Two passes take seven products and write each gradient once. The fused pass takes five, but each
/// query row pays for float32 sums that are zeroed, added to atomically and read back.
struct BackwardCosts {
  struct Estimate {
    double microseconds = 0;
    int parts = 1;  ///< Of each tile of keys.
  };

  Estimate two_passes;
  std::optional<Estimate> fused;  ///< Absent where it does not serve.
  /// Whether rows see so few keys that their statistics matter, and two passes have so many tiles
  /// that neither needs the other to fill the card.
  bool many_short_tiles = false;
  /// Whether the fused pass has so many waves of whole tiles, and such long rows, that it hides its
  /// chores.
  bool fused_does_chores = false;

  bool prefer_fused() const { return fused && fused->microseconds < two_passes.microseconds; }
  const Estimate& chosen() const { return prefer_fused() ? *fused : two_passes; }

  static BackwardCosts of(const BackwardProblem& backward, const DeviceFacts& device) {
    const Problem& p = backward.forward;
    const Load load = Load::of(p, device);
    // Nanoseconds of one multiprocessor, fitted to head sizes 64 and 128.
    const int size = max(p.head_size, p.value_size);
    const bool general = !p.has_plain_scores();
    const double wide = general && size > 64 ? max(size / 64.0 - 1, 1.0) : max(size - 64, 0) / 64.0;
    // Each pass goes through the options again.
    const double options = p.dropout.on() ? 0.16 : general ? 0.07 : 0;
    const double for_keys = 0.101 + 0.070 * wide + options;
    const double for_queries = 0.073 + 0.051 * wide + options;
    const double row_cost = load.rows_each * (29 + 8 * wide);

    BackwardCosts costs;
    costs.two_passes = load.best_parts([&](int parts) {
      // The pass for dq runs on the multiprocessors that the other leaves.
      const double all = (for_keys + for_queries) * load.scores_each + row_cost +
                         for_queries * load.query_tile / 4;
      return std::max(
          {all, 1.2 * for_keys * load.key_pass(parts, 0.25), for_queries * load.query_tile});
    });
    costs.many_short_tiles = 3 * max(load.key_tile, load.query_tile) <= load.scores_each &&
                             load.scores_each <= 1500 * load.rows_each;
    // It has no shared memory left in which to stage a bias.
    if (p.deterministic || size > 128 || (p.bias.data != nullptr && p.bias.query != 0))
      return costs;
    // It has few stages, and rows that do not fill their lines of L2 load more slowly.
    const double ragged = size % 64 == 0 ? 1 : size % 16 == 0 ? 1.04 : 1.25;
    const double for_score =
        ragged * (size <= 64 ? 0.140 : 0.256) + (p.dropout.on() ? 0.11 : options);
    const double for_row = ragged * (size <= 64 ? 65 : general ? 150 : 92);
    const auto does_chores = [&](int parts) {
      return parts == 1 && load.key_waves >= 3 && load.scores_each > 1500 * load.rows_each;
    };
    costs.fused = load.best_parts([&](int parts) {
      // Parts of uneven tiles do not meet on the same rows, and the sums leave L2.
      const double scattered = parts > 1 && !load.even ? 1.15 : 1;
      return scattered * for_score * load.key_pass(parts, 0.125) +
             (does_chores(parts) ? 0.7 : 1) * for_row * load.rows_each;
    });
    costs.fused_does_chores = does_chores(costs.fused->parts);
    return costs;
  }

 private:
  /// A call's work, counted in scores. A packed batch counts as one of equal lengths.
  struct Load {
    double rows_each, scores_each;  ///< For each multiprocessor.
    double key_tile, query_tile;    ///< The longest, here taken to see all that it can.
    double rounds;                  ///< Steps of 128 queries in that tile of keys.
    double key_waves;               ///< Tiles of keys for each multiprocessor.
    double part_bytes;              ///< Of dk and dv.
    bool even;                      ///< All tiles of keys are about as long.

    static Load of(const Problem& p, const DeviceFacts& device) {
      const double sequences = max(p.batch, 1), group = 1.0 * p.heads / p.kv_heads;
      const double queries = p.queries.rows / (p.queries.packed() ? sequences : 1);
      const double keys = p.keys.rows / (p.keys.packed() ? sequences : 1);
      const double seen =
          mean_keys_seen(p.window, static_cast<int>(queries), static_cast<int>(keys));
      const double reach = 1.0 + p.window.left + p.window.right;
      Load load{};
      load.rows_each = sequences * queries * p.heads / device.sm_count;
      load.scores_each = load.rows_each * seen;
      load.rounds = min(queries, reach) / 128;
      const int tile_keys = is_paired(p) ? 64 : 128;
      load.key_tile = tile_keys * 128 * load.rounds * group;
      load.query_tile = min(192.0, queries * group) * min(keys, reach);
      load.key_waves = sequences * p.kv_heads * std::ceil(keys / tile_keys) / device.sm_count;
      load.part_bytes = sequences * p.kv_heads * keys * 4 * (p.head_size + p.value_size);
      load.even = seen >= 0.8 * min(keys, reach);
      return load;
    }

    /// The scores of the multiprocessor that finishes last. Uneven tiles leave a `tail`, as a share
    /// of the longest.
    double key_pass(int parts, double tail) const {
      const double longest = key_tile / parts;
      return even ? std::ceil(key_waves * parts) * longest
                  : max(scores_each + tail * longest, longest);
    }

    /// `nanoseconds(parts)` leaves out what cutting costs: a kernel, more tiles, and their results.
    template <class Time>
    Estimate best_parts(const Time& nanoseconds) const {
      constexpr double kKernel = 2500, kTile = 3000, kByte = 0.0003, kMostWaves = 8;
      Estimate best{nanoseconds(1) / 1000};
      for (int parts = 2; parts <= rounds && key_waves * parts <= kMostWaves;
           parts += 1 + parts / 4) {
        const double cutting =
            kKernel + kTile * key_waves * (parts - 1) + kByte * part_bytes * parts;
        const double time = (nanoseconds(parts) + cutting) / 1000;
        if (time < best.microseconds) best = {time, parts};
      }
      return best;
    }
  };

  /// As backward_variants.cuh chooses.
  static bool is_paired(const Problem& p) {
    const int size = max(p.head_size, p.value_size);
    return p.has_plain_scores() ? size > 192 || (size > 160 && p.value_size > 128) : size > 128;
  }

  static double mean_keys_seen(const Window& window, int queries, int keys) {
    constexpr int kSamples = 16;
    const Mask mask = Mask::of(window, queries, keys);
    double sum = 0;
    for (int i = 0; i < kSamples; ++i) {
      sum += mask.seen_by(window, static_cast<int>((i + 0.5) * queries / kSamples)).size();
    }
    return sum / kSamples;
  }
};

}  // namespace instride::attention::sm90
