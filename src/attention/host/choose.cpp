// The rules by which a call gets its rows of common/kernel_table.hpp.
#include "attention/decode/splits.hpp"
#include "attention/host/kernels.hpp"
#include "attention/sm90/backward/cost.hpp"
#include "attention/sm90/backward/dq_accum.hpp"
#include "attention/sm90/forward/cost.hpp"

namespace instride::attention {
namespace {

using Table = std::span<const NamedKernel>;

bool serves_scores(const NamedKernel& kernel, const Problem& p, Decline decline) {
  return kernel.has(table::kGeneral) || p.has_plain_scores() ||
         decline("it takes no softcap, bias, ALiBi, dropout, E4M3 or scale of 0 or less");
}

/// For the main kernels of both directions.
bool serves(const NamedKernel& kernel, const Problem& p, Decline decline) {
  if (kernel.has(table::kKvCache) != p.has_kv_cache()) {
    return decline("k and v are ", p.has_kv_cache() ? "" : "not ", "a paged or E4M3 KV cache");
  }
  if (!serves_scores(kernel, p, decline)) return false;
  if (kernel.has(table::kFused)) {
    if (p.deterministic) return decline("deterministic is set, and it adds to dq atomically");
    if (p.bias.present() && p.bias.stride[kQuery] != 0) {
      return decline("the bias differs by query, and it has no shared memory left to stage one");
    }
    if (sm90::DqAccum::of(p).head_m_blocks == 0) return decline("there are no queries");
  }
  return fits(kernel, p.head_size, p.value_size, decline);
}

bool serves_decode(const NamedKernel& kernel, const Problem& p, Decline decline) {
  if (kernel.has(table::kE4m3) != p.e4m3) {
    return decline("k and v are ", p.e4m3 ? "" : "not ", "E4M3");
  }
  if (!kernel.has(table::kGeneral)) {
    if (p.has_positional_options()) return decline("it takes no bias, ALiBi or dropout");
    const int bytes = p.e4m3 ? 1 : 2;
    if (!p.k.has_aligned_rows(bytes) || !p.v.has_aligned_rows(bytes)) {
      return decline("the rows of k and v are not all contiguous and 16-byte aligned");
    }
  }
  return fits(kernel, p.head_size, p.value_size, decline);
}

/// `Problem::max_decode_queries`. With `deterministic` it depends on neither the batch's size, its
/// keys, nor a varlen batch's rows.
int max_decode_queries(const Problem& p, bool forced, Decline decline) {
  // Past this many rows of a KV head, reading its keys once for all of them wins.
  constexpr int kMostRows = 64;
  // Up to this many keys, a sequence is over before more launches would pay.
  constexpr int kFewKeys = 512;
  // Up to this many tiles, all of them read their keys sooner than one SM would.
  constexpr int kFewTiles = 160;
  // With more rows than a warp takes, each key would be read again. KV heads enough for about half
  // a GPU read them once, and as fast, in the main kernel.
  constexpr int kWarpRows = 32, kManyKvHeads = 64;
  const auto none = [&](const auto&... reason) { return decline(reason...), 0; };

  const Side& queries = p.queries;
  const int size = max(p.head_size, p.value_size);
  if (size > decode::kMaxHeadSize) {
    return none("the head size is ", size, "; the limit is ", decode::kMaxHeadSize);
  }
  if (p.batch == 0) return none("there are no sequences");
  const auto packing = decode::Packing::of(p, decode::max_block_m(size));
  const int most = max(kMostRows / (packing.group_packs.value() << packing.head_shift), 1);
  const bool same_lengths = !queries.varlen() && queries.lengths.data == nullptr;

  if (!forced && !p.deterministic && !p.has_kv_cache() && same_lengths &&
      std::int64_t{queries.rows} * p.heads > kWarpRows * std::int64_t{p.kv_heads} &&
      std::int64_t{p.batch} * p.kv_heads >= kManyKvHeads) {
    return none("the batch has enough queries and KV heads to fill the GPU without split-KV");
  }

  // A short chunk of a long context.
  const int mean_queries = ceil_div(queries.rows, queries.varlen() ? p.batch : 1);
  const int mean_keys = p.keys.rows / (p.keys.varlen() ? p.batch : 1);
  const int seen_keys = min(mean_keys, p.window.left + p.window.right);
  if (!p.deterministic && seen_keys >= 4 * kFewKeys && seen_keys / 8 >= queries.rows) {
    const std::int64_t tiles =
        std::int64_t{packing.tiles(queries.rows)} * (queries.varlen() ? 1 : p.batch);
    if (tiles <= kFewTiles / packing.packs.value()) return max(most, queries.rows);
  }

  if (same_lengths && queries.rows > most) {
    return none("each sequence has ", queries.rows, " queries; the limit is ", most);
  }
  if (forced || p.has_kv_cache()) return most;
  if (p.deterministic) {
    return queries.varlen() ? none("a deterministic varlen batch is taken for training") : most;
  }
  if (mean_queries > most) {
    return none("sequences have ", mean_queries, " queries on average; it wins up to ", most);
  }
  // A padded batch's keys are as many as its longest sequence has.
  if (mean_keys > kFewKeys) return most;
  return none("sequences have ", mean_keys, " keys on average; it wins above ", kFewKeys);
}

/// Against the next row of the table, whose tiles are taller.
bool short_tiles_win(const NamedKernel& kernel, const Problem& p, const DeviceFacts& device,
                     Decline decline) {
  if (p.deterministic) return decline("deterministic is set, and a row's bits depend on its tile");
  if (p.queries.varlen()) return decline("the host does not see a varlen batch's lengths");
  // Microseconds. A step of either tall kernel takes 1.
  const double step = kernel.head_size == 64 ? 1.03 : 1.42;
  constexpr double kMargin = 0.97;
  const NamedKernel& tall = (&kernel)[1];
  return sm90::forward_cost(p, device, kernel.tile.m, kernel.tile.n, step) <
             kMargin * sm90::forward_cost(p, device, tall.tile.m, tall.tile.n, 1) ||
         decline("tiles of ", tall.tile.m, " rows should be as fast");
}

BackwardKernels choose_sm90_backward(const BackwardProblem& backward, const Site& site,
                                     Choice* explained) {
  const Problem& p = backward.forward;
  const auto first = [&](const auto& rows, const auto& serves_call, const auto& wins) {
    return first_kernel(rows, Engine::sm90, site, explained, serves_call, wins);
  };
  const auto serving = [&](bool fused) {
    return std::ranges::find_if(table::kSm90Backward, [&](const NamedKernel& kernel) {
      return kernel.has(table::kFused) == fused && serves(kernel, p, {Engine::sm90, nullptr});
    });
  };
  const auto costs = sm90::BackwardCosts::of(p, serving(false)->has(table::kPaired), site.facts);

  // One pass or two.
  BackwardKernels kernels{Engine::sm90};
  kernels.main = first(
      table::kSm90Backward, [&](const auto& row, Decline why) { return serves(row, p, why); },
      [&](const NamedKernel& kernel, Decline decline) {
        return !kernel.has(table::kFused) ||
               costs.fused.microseconds < costs.two_passes.microseconds ||
               decline("two passes should be as fast");
      });
  const bool fused = kernels.main->has(table::kFused);
  if (explained != nullptr) {
    auto& estimates = explained->estimates = {{"two passes", costs.two_passes.microseconds}};
    if (serving(true) != std::end(table::kSm90Backward)) {
      estimates.insert(fused ? estimates.begin() : estimates.end(),
                       {"fused", costs.fused.microseconds});
    }
  }

  // Whether tiles of keys are split along the queries.
  const int best_splits = (fused ? costs.fused : costs.two_passes).splits;
  const auto splits_win = [&](const NamedKernel& /*kernel*/, Decline decline) {
    if (fused && is_forced(table::kInlinePreprocess->name, site))
      return decline("a forced kernel bars it");
    return best_splits > 1 || decline("splitting the tiles of keys would not fill the GPU better");
  };
  constexpr int kForcedSplits = 3;
  if (first(table::kReduceDkv, kAlways, splits_win) != nullptr) {
    kernels.splits = best_splits > 1 ? best_splits : kForcedSplits;
  }

  // Whether the first pass preprocesses.
  const auto inline_serves = [&](const NamedKernel& /*kernel*/, Decline decline) {
    if (is_forced(table::kPreprocess->name, site)) return decline("a forced kernel bars it");
    if (!fused) {
      return (p.out.has_aligned_rows(2) && p.value_size % 8 == 0) ||
             decline("the rows of out are not whole, aligned chunks of 16 bytes");
    }
    return (kernels.splits == 1 && p.keys.total_rows(p.batch) > 0 && p.batch > 0) ||
           decline("the fused pass has no whole tile of keys");
  };
  const auto inline_wins = [&](const NamedKernel& /*kernel*/, Decline decline) {
    if (fused) return costs.fused_hides_pre_post || decline("it wins with many waves of long rows");
    return costs.many_short_tiles || decline("it wins with many rows that see few keys");
  };
  kernels.inline_preprocess =
      first(table::kInlinePreprocess, inline_serves, inline_wins) != nullptr;
  return kernels;
}

}  // namespace

bool fits(const NamedKernel& kernel, std::int64_t head_size, std::int64_t value_size,
          Decline decline) {
  return (head_size <= kernel.head_size ||
          decline("q has head size ", head_size, "; the limit is ", kernel.head_size)) &&
         (value_size <= kernel.value_size ||
          decline("v has head size ", value_size, "; the limit is ", kernel.value_size));
}

ForwardKernels choose_kernels(Engine engine, const Problem& problem, const Site& site,
                              Choice* explained) {
  ForwardKernels kernels{engine};
  if (engine == Engine::cpu) {
    kernels.main = first_kernel(table::kCpuForward, engine, site, explained, kAlways, kAlways);
    return kernels;
  }
  if (engine == Engine::sm90 && problem.head_size > sm90::kMaxHeadSize) {
    const auto mla_serves = [&](const NamedKernel& kernel, Decline why) {
      return fits(kernel, problem.head_size, problem.value_size, why) &&
             serves_scores(kernel, problem, why);
    };
    kernels.max_decode_queries = problem.queries.rows;
    kernels.decode = first_kernel(table::kSm90Mla, engine, site, explained, mla_serves, kAlways);
    return kernels;
  }
  Problem p = problem;
  const Table mains = engine == Engine::sm90 ? Table(table::kSm90Forward) : table::kSm80Forward;
  const auto main_serves = [&](const auto& row, Decline why) { return serves(row, p, why); };
  const auto decode_serves = [&](const auto& row, Decline why) {
    return serves_decode(row, p, why);
  };
  const auto any_forced = [&](Table rows, const auto& serves_call) {
    return std::ranges::any_of(rows, [&](const NamedKernel& kernel) {
      return is_forced(kernel.name, site) && serves_call(kernel, {engine, nullptr});
    });
  };

  // The decode kernels win or lose together, so they decline under one name.
  const Decline decline(engine, explained ? &explained->declined_kernels : nullptr,
                        "attention_decode");
  const bool decode_forced = any_forced(table::kDecode, decode_serves);
  if (!decode_forced && any_forced(mains, main_serves)) {
    decline("a forced kernel takes every sequence");
  } else {
    p.max_decode_queries = max_decode_queries(p, decode_forced, decline);
  }
  kernels.max_decode_queries = p.max_decode_queries;
  if (p.max_decode_queries > 0) {
    kernels.decode = first_kernel(table::kDecode, engine, site, explained, decode_serves, kAlways);
    if (p.max_decode_queries >= p.queries.rows) return kernels;
  }
  const auto main_wins = [&](const NamedKernel& kernel, Decline why) {
    return !kernel.has(table::kShort) || short_tiles_win(kernel, p, site.facts, why);
  };
  kernels.main = first_kernel(mains, engine, site, explained, main_serves, main_wins);
  return kernels;
}

BackwardKernels choose_kernels(Engine engine, const BackwardProblem& problem, const Site& site,
                               Choice* explained) {
  const auto first = [&](const auto& rows, const auto& serves_call) {
    return first_kernel(rows, engine, site, explained, serves_call, kAlways);
  };
  if (engine == Engine::cpu) return {engine, first(table::kCpuBackward, kAlways)};
  const auto sm80_serves = [&](const NamedKernel& kernel, Decline decline) {
    return serves(kernel, problem.forward, decline);
  };
  const BackwardKernels kernels =
      engine == Engine::sm90 ? choose_sm90_backward(problem, site, explained)
                             : BackwardKernels{engine, first(table::kSm80Backward, sm80_serves)};
  if (!kernels.inline_preprocess) first(table::kPreprocess, kAlways);
  // The preprocess is chosen last, and runs first.
  if (explained != nullptr) {
    auto& names = explained->kernels;
    std::rotate(names.begin(), names.end() - 1, names.end());
  }
  return kernels;
}

}  // namespace instride::attention
