// The compiled variants of the Hopper backward kernel.
#pragma once

#include "attention/sm90/backward/kernel.cuh"

namespace instride::attention::sm90 {

/// Fills the shared memory that the other buffers leave with stages.
template <class Base, Pass Which, int Warpgroups, int Step>
struct PassConfig : Base, PassTraits<Which> {
  using T = typename Base::Element;
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr int kStep = Step;
  static constexpr bool kTransposeInShared = Base::kHeadSize < 256 && Which != Pass::fused;

  static constexpr int kRowGroups = Which == Pass::paired ? 1 : Warpgroups;  ///< Of 64 rows.
  static constexpr int kHeldColumns = Which == Pass::paired ? 128 : 0;

  static constexpr bool kMayRise = Which != Pass::dq && Warpgroups == 2;
  static constexpr bool kMayLap = Which == Pass::dk_dv && Warpgroups == 3;
  static constexpr bool kStagesBias =
      Base::kGeneral && Base::kHeadSize <= 128 && Which != Pass::fused;

  static constexpr int kBiasBytes =
      kStagesBias ? 4 * Warpgroups * sizeof(SharedBias<Step, Which != Pass::dq>) : 0;
  static constexpr int kKeyBytes = sizeof(SharedTile<T, Step, Base::kHeadSize>);
  static constexpr int kValueBytes = sizeof(SharedTile<T, Step, Base::kValueSize>);
  static constexpr int kRowBytes = Warpgroups * 64 * (kKeyBytes + kValueBytes) / Step;
  static constexpr int kDqBytes = 4 * sizeof(SharedTile<T, 64, Step>) + 8 * sizeof(SharedAdder<64>);
  static constexpr int kBudget = Which == Pass::fused ? 224 * 1024 - kDqBytes
                                 : kTransposeInShared ? 216 * 1024 - kBiasBytes
                                                      : 224 * 1024;

  static constexpr int kRowStages =
      2 * kRowBytes + 4 * (kKeyBytes + kValueBytes) <= kBudget ? 2 : 1;
  static constexpr int kKeyStages =
      min((kBudget - kRowStages * kRowBytes) / (kKeyBytes + kValueBytes), 4);
  /// Three stages of 128 queries' statistics leave no room for the last of v.
  static constexpr int kValueStages = kKeyStages - (Which == Pass::fused && Step == 128 ? 1 : 0);
};

/// A step's queries are held from one consumer's first product to the other's last.
template <class Base>
struct PairedConfig : PassConfig<Base, Pass::paired, 2, 64> {
  static constexpr bool kTransposeInShared = true;
  static constexpr int kRowStages = 1, kKeyStages = Base::kHeadSize == 256 ? 3 : 4;
  static constexpr int kValueStages = kKeyStages - 1;
};

/// A pass takes three consumers where 160 registers hold its accumulators, and then the widest step
/// that they and shared memory allow.
template <class T, int HeadSize, int ValueSize = HeadSize, bool General = false>
struct TwoPasses : Variant<T, HeadSize, ValueSize, General> {
  template <Pass Which, int Warpgroups, int Step>
  using For = PassConfig<Variant<T, HeadSize, ValueSize, General>, Which, Warpgroups, Step>;

  static Status launch(const Problem&, const BackwardProblem& problem,
                       const BackwardScratch& scratch, const Launch& launch) {
    PassLauncher passes(problem, scratch, launch);
    using Paired = PairedConfig<Variant<T, HeadSize, ValueSize, General>>;
    if constexpr (ValueSize >= 192) {
      // The accumulators of dk and dv do not fit one warpgroup.
      return passes.launch<For<Pass::dq, 2, General ? 32 : HeadSize == 256 ? 48 : 64>, Paired>();
    } else if constexpr (General) {
      return passes.launch<For<Pass::dq, 2, 64>, For<Pass::dk_dv, 2, HeadSize == 64 ? 64 : 48>>();
    } else if constexpr (HeadSize > 128) {
      return passes.launch<For<Pass::dq, 2, 64>, For<Pass::dk_dv, 2, 48>>();
    } else if constexpr (HeadSize == 64) {
      return passes.launch<For<Pass::dq, 3, 96>, For<Pass::dk_dv, 3, 64>>();
    } else {
      return passes.launch<For<Pass::dq, 3, 64>, For<Pass::dk_dv, 2, HeadSize == 128 ? 64 : 96>>();
    }
  }
};

template <class T, int Size, bool General = false>
struct FusedPass : Variant<T, Size, Size, General> {
  static Status launch(const Problem&, const BackwardProblem& problem,
                       const BackwardScratch& scratch, const Launch& launch) {
    using Config = PassConfig<Variant<T, Size, Size, General>, Pass::fused, 2, 2 * 64 * 64 / Size>;
    const ChoreParams chores = ChoreParams::of(problem, scratch, launch.device);
    INSTRIDE_TRY(PassLauncher(problem, scratch, launch).launch_one<Config>(&chores));
    return round_dq<T, Size>(chores, launch);
  }
};

template <class T>
Status passes_in(const BackwardProblem& problem, const BackwardScratch& scratch,
                 const Launch& launch) {
  if (scratch.sums != nullptr) {
    return launch_first_serving<FusedPass<T, 64>, FusedPass<T, 128>, FusedPass<T, 64, true>,
                                FusedPass<T, 128, true>>(problem.forward, problem, scratch, launch);
  }
  return launch_first_serving<TwoPasses<T, 64>, TwoPasses<T, 80>, TwoPasses<T, 96>,
                              TwoPasses<T, 128>, TwoPasses<T, 192, 128>, TwoPasses<T, 160>,
                              TwoPasses<T, 192>, TwoPasses<T, 256>, TwoPasses<T, 64, 64, true>,
                              TwoPasses<T, 128, 128, true>, TwoPasses<T, 256, 256, true>>(
      problem.forward, problem, scratch, launch);
}

}  // namespace instride::attention::sm90
