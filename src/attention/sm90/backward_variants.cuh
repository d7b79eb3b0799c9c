// The compiled variants of the Hopper backward kernel.
#pragma once

#include "attention/sm90/backward_kernel.cuh"
#include "attention/sm90/round_dq.cuh"

namespace instride::attention::sm90 {

template <class Base, Pass Which, int Warpgroups, int Step>
struct PassConfig : Base, PassTraits<Which> {
  using T = typename Base::Element;
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr int kStep = Step;
  static constexpr int kX = Which != Pass::fused ? 0 : Base::kHeadSize == 64 ? 64 : 32;

  static constexpr int kHeadBytes = sizeof(SharedTile<T, 64, Base::kHeadSize>);
  static constexpr int kValueBytes = sizeof(SharedTile<T, 64, Base::kValueSize>);
  static constexpr int kRowBytes = Warpgroups * (kHeadBytes + (Which == Pass::dv ? 0 : kValueBytes));
  static constexpr int kStepBytes = (kHeadBytes + kValueBytes) / 64 * Step;
  static constexpr bool kTransposeInShared = Base::kHeadSize < 256 && Which != Pass::fused;
  static constexpr int kBudget = (kTransposeInShared ? 216 : 224) * 1024 - (Which == Pass::fused ? 64 * 1024 : 0);
  static constexpr int kRowStages = 2 * kRowBytes + 4 * kStepBytes <= kBudget ? 2 : 1;
  static constexpr int kKeyStages = lesser((kBudget - kRowStages * kRowBytes) / kStepBytes, Which == Pass::fused ? 3 : 4);
  static constexpr int kValueStages = kKeyStages;
};

template <class T, int HeadSize, int ValueSize = HeadSize, bool General = false>
struct BackwardConfig : Variant<T, HeadSize, ValueSize, General> {
  template <Pass Which, int Warpgroups, int Step>
  using For = PassConfig<Variant<T, HeadSize, ValueSize, General>, Which, Warpgroups, Step>;

  static Status launch(const Problem&, const BackwardProblem& problem, const BackwardScratch& scratch,
                       const Launch& launch) {
    PassLauncher passes(problem, scratch, launch);
    if constexpr (HeadSize == 256) {
      INSTRIDE_TRY((passes.launch<For<Pass::dk, 2, General ? 32 : 48>>()));
      INSTRIDE_TRY((passes.launch<For<Pass::dv, 2, General ? 48 : 80>>()));
      return passes.launch<For<Pass::dq, 2, General ? 32 : 48>>();
    } else if constexpr (General || HeadSize == 192) {
      INSTRIDE_TRY((passes.launch<For<Pass::dk_dv, 2, 32>>()));
      return passes.launch<For<Pass::dq, 2, 64>>();
    } else {
      INSTRIDE_TRY((passes.launch<For<Pass::dk_dv, HeadSize == 64 ? 3 : 2, HeadSize == 64 || HeadSize == 128 ? 64 : 96>>()));
      return passes.launch<For<Pass::dq, 3, 64>>();
    }
  }
};

template <class T, int Size>
struct FusedConfig : Variant<T, Size, Size, false> {
  static Status launch(const Problem&, const BackwardProblem& problem, const BackwardScratch& scratch,
                       const Launch& launch) {
    using Config = PassConfig<Variant<T, Size, Size, false>, Pass::fused, 2, 2 * 64 * 64 / Size>;
    INSTRIDE_TRY(PassLauncher(problem, scratch, launch).launch<Config>());
    return round_dq<T, Size>(problem, scratch, launch);
  }
};

template <class T>
Status passes_in(const BackwardProblem& problem, const BackwardScratch& scratch, const Launch& launch) {
  if (scratch.sums != nullptr) {
    return launch_first_serving<FusedConfig<T, 64>, FusedConfig<T, 128>>(problem.forward, problem, scratch, launch);
  }
  return launch_first_serving<BackwardConfig<T, 64>, BackwardConfig<T, 80>, BackwardConfig<T, 96>,
                              BackwardConfig<T, 128>, BackwardConfig<T, 192, 128>, BackwardConfig<T, 256>,
                              BackwardConfig<T, 128, 128, true>, BackwardConfig<T, 256, 256, true>>(
      problem.forward, problem, scratch, launch);
}

}  // namespace instride::attention::sm90
