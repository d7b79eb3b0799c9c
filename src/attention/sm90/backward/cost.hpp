// Compares the ways in which the Hopper engine can run a backward, from shapes alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention/common/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention::sm90 {

/// Estimates for the two algorithms, without the kernels that both have.
///
/// Two passes take seven GEMMs and write each gradient once. The fused pass takes five, but each
/// query row pays for a float32 accumulator that is zeroed, added to atomically and read back.
struct BackwardCosts {
  struct Estimate {
    double microseconds = 0;
    int splits = 1;  ///< Of each tile of keys.
  };

  Estimate two_passes, fused;  ///< The second means nothing where no fused kernel serves.
  /// Whether rows see so few keys that their preprocess matters, and two passes have so many tiles
  /// that neither needs the other to fill the GPU.
  bool many_short_tiles = false;
  /// Whether the fused pass has so many waves of whole tiles, and such long rows, that it hides the
  /// preprocess and postprocess.
  bool fused_hides_pre_post = false;

  /// `paired` says that the two passes would be a paired kernel's.
  static BackwardCosts of(const Problem& p, bool paired, const DeviceFacts& device) {
    const Load load = Load::of(p, paired ? 64 : 128, device);
    // Nanoseconds of one SM, fitted to head sizes 64 and 128.
    const int size = max(p.head_size, p.value_size);
    const bool general = !p.has_plain_scores();
    const double wide = general && size > 64 ? max(size / 64.0 - 1, 1.0) : max(size - 64, 0) / 64.0;
    // Each pass goes through the options again.
    const double options = p.dropout.on() ? 0.16 : general ? 0.07 : 0;
    const double for_keys = 0.101 + 0.070 * wide + options;
    const double for_queries = 0.073 + 0.051 * wide + options;
    const double row_cost = load.rows_each * (29 + 8 * wide);

    BackwardCosts costs;
    costs.two_passes = load.best_splits([&](int splits) {
      // The dQ pass runs on the SMs that the other leaves.
      const double all = (for_keys + for_queries) * load.scores_each + row_cost +
                         for_queries * load.query_tile / 4;
      return std::max(
          {all, 1.2 * for_keys * load.key_pass(splits, 0.25), for_queries * load.query_tile});
    });
    costs.many_short_tiles = 3 * max(load.key_tile, load.query_tile) <= load.scores_each &&
                             load.scores_each <= 1500 * load.rows_each;
    // The fused pass has few stages, and rows that do not fill their lines of L2 load more slowly.
    const double ragged = size % 64 == 0 ? 1 : size % 16 == 0 ? 1.04 : 1.25;
    const double for_score =
        ragged * (size <= 64 ? 0.140 : 0.256) + (p.dropout.on() ? 0.11 : options);
    const double for_row = ragged * (size <= 64 ? 65 : general ? 150 : 92);
    const auto hides_pre_post = [&](int splits) {
      return splits == 1 && load.key_waves >= 3 && load.scores_each > 1500 * load.rows_each;
    };
    costs.fused = load.best_splits([&](int splits) {
      // Splits of uneven tiles do not meet on the same rows, and dQ's accumulator leaves L2.
      const double scattered = splits > 1 && !load.even ? 1.15 : 1;
      return scattered * for_score * load.key_pass(splits, 0.125) +
             (hides_pre_post(splits) ? 0.7 : 1) * for_row * load.rows_each;
    });
    costs.fused_hides_pre_post = hides_pre_post(costs.fused.splits);
    return costs;
  }

 private:
  /// A call's work, counted in scores. A varlen batch counts as one of equal lengths.
  struct Load {
    double rows_each, scores_each;  ///< For each SM.
    double key_tile, query_tile;    ///< The longest, here taken to see all that it can.
    double rounds;                  ///< Steps of 128 queries in that tile of keys.
    double key_waves;               ///< Tiles of keys for each SM.
    double split_bytes;             ///< Of dk and dv.
    bool even;                      ///< All tiles of keys are about as long.

    static Load of(const Problem& p, int tile_keys, const DeviceFacts& device) {
      const double sequences = max(p.batch, 1), group = 1.0 * p.heads / p.kv_heads;
      const double queries = p.queries.rows / (p.queries.varlen() ? sequences : 1);
      const double keys = p.keys.rows / (p.keys.varlen() ? sequences : 1);
      const double seen =
          mean_keys_seen(p.window, static_cast<int>(queries), static_cast<int>(keys));
      const double reach = 1.0 + p.window.left + p.window.right;
      Load load{};
      load.rows_each = sequences * queries * p.heads / device.sm_count;
      load.scores_each = load.rows_each * seen;
      load.rounds = min(queries, reach) / 128;
      load.key_tile = tile_keys * 128 * load.rounds * group;
      load.query_tile = min(192.0, queries * group) * min(keys, reach);
      load.key_waves = sequences * p.kv_heads * std::ceil(keys / tile_keys) / device.sm_count;
      load.split_bytes = sequences * p.kv_heads * keys * 4 * (p.head_size + p.value_size);
      load.even = seen >= 0.8 * min(keys, reach);
      return load;
    }

    /// The scores of the SM that finishes last. Uneven tiles leave a `tail`, as a share
    /// of the longest.
    double key_pass(int splits, double tail) const {
      const double longest = key_tile / splits;
      return even ? std::ceil(key_waves * splits) * longest
                  : max(scores_each + tail * longest, longest);
    }

    /// `nanoseconds(splits)` leaves out what splitting costs: a kernel, more tiles, and their
    /// results.
    template <class Time>
    Estimate best_splits(const Time& nanoseconds) const {
      constexpr double kKernel = 2500, kTile = 3000, kByte = 0.0003, kMostWaves = 8;
      Estimate best{nanoseconds(1) / 1000};
      for (int splits = 2; splits <= rounds && key_waves * splits <= kMostWaves;
           splits += 1 + splits / 4) {
        const double overhead =
            kKernel + kTile * key_waves * (splits - 1) + kByte * split_bytes * splits;
        const double time = (nanoseconds(splits) + overhead) / 1000;
        if (time < best.microseconds) best = {time, splits};
      }
      return best;
    }
  };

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
