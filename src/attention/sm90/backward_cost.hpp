// Chooses between the Hopper engine's two backward algorithms, from shapes alone.
#pragma once

#include <optional>

#include "attention/problem.hpp"
#include "core/launch.hpp"

namespace instride::attention::sm90 {

/// Estimated microseconds, without the kernels that both algorithms share.
///
/// Two passes take seven products and write each gradient once. The fused pass takes five, but each
/// query row pays for float32 sums that are zeroed, added to atomically and read back.
struct BackwardCosts {
  double two_passes = 0;
  std::optional<double> fused;  ///< Absent where it does not serve.

  bool prefer_fused() const { return fused && *fused < two_passes; }

  static BackwardCosts of(const BackwardProblem& backward, const DeviceFacts& device) {
    const Problem& p = backward.forward;
    // A packed batch counts as one of equal lengths.
    const double sequences = greater(p.batch, 1);
    const double queries = p.queries.rows / (p.queries.packed() ? sequences : 1);
    const double keys = p.keys.rows / (p.keys.packed() ? sequences : 1);
    const double rows = sequences * queries * p.heads;
    const double keys_seen =
        mean_keys_seen(p.window, static_cast<int>(queries), static_cast<int>(keys));
    const double scores = rows * keys_seen;

    // A pass with too few tiles takes as long as its longest, here taken to see all that it can.
    const auto pass = [&](double per_score, double tile_scores) {
      return per_score * greater(scores / device.multiprocessors, lesser(tile_scores, scores));
    };
    const double reach = 1.0 + p.window.left + p.window.right;
    const double key_tile = 128.0 * lesser(queries, reach) * p.heads / p.kv_heads;
    const double query_tile = lesser(192.0, queries * p.heads / p.kv_heads) * lesser(keys, reach);
    const auto total = [&](double passes, double per_row) {
      return (passes + per_row * rows / device.multiprocessors) / 1000;
    };

    // Nanoseconds of one multiprocessor, fitted to head sizes 64 and 128 on an H200.
    const int size = greater(p.head_size, p.value_size);
    const double wide = greater(size - 64, 0) / 64.0;
    BackwardCosts costs;
    costs.two_passes =
        total(pass(0.101 + 0.070 * wide, key_tile) + pass(0.073 + 0.051 * wide, query_tile),
              29 + 8 * wide);
    if (!p.deterministic && p.has_plain_scores() && size <= 128) {
      costs.fused =
          size <= 64 ? total(pass(0.140, key_tile), 65) : total(pass(0.256, key_tile), 92);
    }
    return costs;
  }

 private:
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
