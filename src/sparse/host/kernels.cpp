// The table of named kernels of each operation. docs/sparse-kernels.md describes them.
#include "sparse/host/kernels.hpp"

#include "core/compiled.hpp"
#include "sparse/cpu/engine.hpp"
#include "sparse/host/workspace.hpp"
#include "sparse/launchers.hpp"

namespace instride::sparse {
namespace {

using Facts = const DeviceFacts&;

constexpr bool kSm90 = is_compiled(Family::sparse, Engine::sm90);
constexpr bool kSm80 = is_compiled(Family::sparse, Engine::sm80);
constexpr bool kCpu = is_compiled(Family::sparse, Engine::cpu);

/// An engine's `widest` kernel gives a row as many blocks as its heads need.
bool takes_heads(int heads, int block_heads, int widest, Decline decline) {
  return heads <= block_heads || block_heads == widest ||
         decline("q has ", heads, " heads; the kernel takes at most ", block_heads);
}

/// A `D` of 0 is for the mma.sync kernels, which take both head sizes.
template <int Heads, int D = 0>
bool takes_shape(const Attention& p, Facts /*device*/, Decline decline) {
  return takes_heads(p.heads, Heads, D == 0 ? 32 : 64, decline) &&
         (D == 0 || p.head_size == D ||
          decline("q has head size ", p.head_size, "; the kernel takes ", D));
}

template <int Heads, int D = 0>
bool takes_shape(const AttentionBackward& p, Facts device, Decline decline) {
  return takes_shape<Heads, D>(p.forward, device, decline);
}

template <bool E4m3, int Heads = sm90::kMaxIndexerHeads>
bool takes_indexer(const Scores& p, Facts /*device*/, Decline decline) {
  return takes_heads(p.indexer.heads, Heads, sm90::kMaxIndexerHeads, decline) &&
         (p.indexer.is_e4m3() == E4m3 || decline(E4m3 ? "q is not in E4M3" : "q is in E4M3"));
}

std::size_t backward_bytes(const AttentionBackward& p, Facts device) {
  return BackwardWorkspace(p, device, nullptr).bytes;
}

std::size_t dk_bytes(const ScoresBackward& p, Facts /*device*/) {
  return dk_layout(p.indexer, p.gradients).bytes();
}

std::size_t loss_bytes(const Loss& p, Facts /*device*/) { return LossWorkspace(p, nullptr).bytes; }

template <auto Member, class Problem>
constexpr Kernel<Problem> on_cpu(const char* name) {
  if constexpr (kCpu) {
    return {name, Engine::cpu, nullptr, nullptr, cpu::workspace_bytes<Member>, cpu::launch<Member>};
  } else {
    return {.name = name, .engine = Engine::cpu, .launch = if_compiled<false, nullptr>};
  }
}

template <int Heads, int D>
constexpr Kernel<Attention> wgmma_forward(const char* name) {
  const auto serves = [](const Attention& p, Facts device, Decline decline) {
    return takes_shape<Heads, D>(p, device, decline) &&
           (p.scale > 0 || decline("scale is ", p.scale, "; the kernel needs a positive one"));
  };
  const auto wins = [](const Attention& p, Facts, Decline decline) {
    return p.heads > 16 || decline("up to 16 heads, mma.sync keeps up with the gather");
  };
  return {name, Engine::sm90, serves, wins, nullptr, if_compiled<kSm90, sm90::forward<Heads, D>>};
}

template <int Heads>
constexpr Kernel<Attention> mma_forward(const char* name, Engine engine) {
  constexpr auto kLaunch = if_compiled<kSm80, sm80::forward<Heads>, Attention, Launch>;
  return {name, engine, takes_shape<Heads>, nullptr, nullptr, kLaunch};
}

constexpr Kernel<Attention> kForward[] = {
    wgmma_forward<32, 512>("sparse_fwd_h32_d512"),
    wgmma_forward<32, 576>("sparse_fwd_h32_d576"),
    wgmma_forward<64, 512>("sparse_fwd_h64_d512"),
    wgmma_forward<64, 576>("sparse_fwd_h64_d576"),
    mma_forward<16>("sparse_fwd_mma_h16", Engine::sm90),
    mma_forward<32>("sparse_fwd_mma_h32", Engine::sm90),
    mma_forward<16>("sparse_fwd_mma_h16", Engine::sm80),
    mma_forward<32>("sparse_fwd_mma_h32", Engine::sm80),
    on_cpu<&cpu::Operations::forward, Attention>("sparse_fwd_cpu"),
};

template <int Heads, int D>
constexpr Kernel<AttentionBackward> wgmma_backward(const char* name) {
  constexpr auto kLaunch = if_compiled<kSm90, sm90::backward<Heads, D>, AttentionBackward, Launch>;
  return {name, Engine::sm90, takes_shape<Heads, D>, nullptr, backward_bytes, kLaunch};
}

template <int Heads>
constexpr Kernel<AttentionBackward> mma_backward(const char* name) {
  constexpr auto kLaunch = if_compiled<kSm80, sm80::backward<Heads>, AttentionBackward, Launch>;
  return {name, Engine::sm80, takes_shape<Heads>, nullptr, backward_bytes, kLaunch};
}

constexpr Kernel<AttentionBackward> kBackward[] = {
    wgmma_backward<16, 512>("sparse_bwd_h16_d512"),
    wgmma_backward<16, 576>("sparse_bwd_h16_d576"),
    wgmma_backward<32, 512>("sparse_bwd_h32_d512"),
    wgmma_backward<32, 576>("sparse_bwd_h32_d576"),
    wgmma_backward<64, 512>("sparse_bwd_h64_d512"),
    wgmma_backward<64, 576>("sparse_bwd_h64_d576"),
    mma_backward<16>("sparse_bwd_mma_h16"),
    mma_backward<32>("sparse_bwd_mma_h32"),
    on_cpu<&cpu::Operations::backward, AttentionBackward>("sparse_bwd_cpu"),
};

template <int Heads, bool E4m3>
constexpr Kernel<Scores> wgmma_scores(const char* name) {
  constexpr auto kLaunch = if_compiled<kSm90, sm90::scores<Heads, E4m3>, Scores, Launch>;
  return {name, Engine::sm90, takes_indexer<E4m3, Heads>, nullptr, nullptr, kLaunch};
}

template <bool E4m3>
constexpr Kernel<Scores> mma_scores(const char* name) {
  constexpr auto kLaunch = if_compiled<kSm80, sm80::scores<E4m3>, Scores, Launch>;
  return {name, Engine::sm80, takes_indexer<E4m3>, nullptr, nullptr, kLaunch};
}

constexpr Kernel<Scores> kScores[] = {
    wgmma_scores<32, false>("indexer_fwd_h32"),
    wgmma_scores<32, true>("indexer_fwd_h32_e4m3"),
    wgmma_scores<64, false>("indexer_fwd_h64"),
    wgmma_scores<64, true>("indexer_fwd_h64_e4m3"),
    wgmma_scores<128, false>("indexer_fwd_h128"),
    wgmma_scores<128, true>("indexer_fwd_h128_e4m3"),
    mma_scores<false>("indexer_fwd_mma"),
    mma_scores<true>("indexer_fwd_mma_e4m3"),
    on_cpu<&cpu::Operations::scores, Scores>("indexer_fwd_cpu"),
};

/// The table of an operation that has one kernel for both GPU engines.
template <auto Launcher, class Problem, class Bytes>
constexpr std::array<Kernel<Problem>, 3> shared(const char* name, Bytes bytes,
                                                Kernel<Problem> on_host) {
  return {{{name, Engine::sm90, nullptr, nullptr, bytes, if_compiled<(kSm90 || kSm80), Launcher>},
           {name, Engine::sm80, nullptr, nullptr, bytes, if_compiled<(kSm90 || kSm80), Launcher>},
           on_host}};
}

constexpr auto kScoresBackward = shared<gpu::scores_backward>(
    "indexer_bwd_mma", dk_bytes,
    on_cpu<&cpu::Operations::scores_backward, ScoresBackward>("indexer_bwd_cpu"));
constexpr auto kLoss =
    shared<gpu::loss>("indexer_loss_fwd_mma", loss_bytes,
                      on_cpu<&cpu::Operations::loss, Loss>("indexer_loss_fwd_cpu"));
constexpr auto kLossBackward =
    shared<gpu::loss>("indexer_loss_bwd_mma", loss_bytes,
                      on_cpu<&cpu::Operations::loss_backward, Loss>("indexer_loss_bwd_cpu"));
constexpr auto kTopk = shared<gpu::topk>(
    "topk_radix_select", nullptr,
    Kernel<Topk>{"topk_cpu", Engine::cpu, nullptr, nullptr, nullptr, if_compiled<kCpu, cpu::topk>});

/// How a GPU accumulates the keys' gradients.
bool choose_fixed_point(bool deterministic, Engine engine, const Site& site, Choice* choice) {
  const auto serves = [](const bool& same_bits, Facts, Decline decline) {
    return !same_bits || decline("deterministic is set, and float32 atomics add in any order");
  };
  const Kernel<bool> table[] = {{"key_grad_fp32", engine, serves},
                                {"key_grad_fixed_point", engine}};
  return engine != Engine::cpu &&
         &choose_kernel(table, engine, site, choice, deterministic) != table;
}

/// Whether `sparse_sort_slots` goes before a GPU's backward kernel.
bool choose_sort(const AttentionBackward& problem, Engine engine, const Site& site,
                 Choice* choice) {
  if (engine == Engine::cpu) return false;
  const auto serves = [](const AttentionBackward& p, Facts device, Decline decline) {
    return (p.forward.slots.count > 0 && sortable_rows(p.forward, device) > 0) ||
           decline("there are no slots, or half of dkv's bytes holds those of too few rows");
  };
  const auto wins = [](const AttentionBackward& p, Facts device, Decline decline) {
    return 2 * dkv_layout(p).bytes() > static_cast<std::size_t>(device.l2_bytes) ||
           decline("the accumulators of dkv fit in half of L2");
  };
  const Kernel<AttentionBackward> table[] = {{"sparse_sort_slots", engine, serves, wins},
                                             {"", engine}};
  const bool sorts = &choose_kernel(table, engine, site, choice, problem) == table;
  if (!sorts && choice != nullptr) choice->kernels.pop_back();
  return sorts;
}

}  // namespace

template <class Problem>
Kernels<Problem> Kernels<Problem>::choose(const Support& support, const Problem& p,
                                          const Site& site, Choice* choice) {
  const Engine engine = support.engine;
  const auto from = [&](const auto& table) {
    return &choose_kernel(table, engine, site, choice, p);
  };
  Kernels kernels;
  if constexpr (std::is_same_v<Problem, Attention>) {
    kernels.main = from(kForward);
  } else if constexpr (std::is_same_v<Problem, AttentionBackward>) {
    kernels.fixed_point = choose_fixed_point(p.deterministic, engine, site, choice);
    kernels.sorts_slots = choose_sort(kernels.decided(p), engine, site, choice);
    kernels.main = from(kBackward);
  } else if constexpr (std::is_same_v<Problem, Scores>) {
    kernels.main = from(kScores);
  } else if constexpr (std::is_same_v<Problem, Topk>) {
    kernels.main = from(kTopk);
  } else if constexpr (std::is_same_v<Problem, ScoresBackward>) {
    kernels.fixed_point = choose_fixed_point(p.gradients.deterministic, engine, site, choice);
    kernels.main = from(kScoresBackward);
  } else if (p.dloss != nullptr) {
    kernels.fixed_point = choose_fixed_point(p.gradients.deterministic, engine, site, choice);
    kernels.main = from(kLossBackward);
  } else {
    kernels.main = from(kLoss);
  }
  return kernels;
}

template struct Kernels<Attention>;
template struct Kernels<AttentionBackward>;
template struct Kernels<Scores>;
template struct Kernels<ScoresBackward>;
template struct Kernels<Topk>;
template struct Kernels<Loss>;

}  // namespace instride::sparse
