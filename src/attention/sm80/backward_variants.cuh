// The compiled variants of the Ampere backward kernel.
#pragma once

#include "attention/common/variant.cuh"
#include "attention/sm80/backward.cuh"

namespace instride::attention::sm80 {

template <class T, int Size, bool General, Pass Which>
struct PassConfig : Variant<T, Size, Size, General>, PassTraits<Which> {
  static constexpr int kWarps = Size > 256 ? 2 : 4;
  static constexpr int kStep = Size > 128 ? 16 : Size > 64 || General ? 32 : 64;
  static constexpr int kStages = Size > 256 ? 1 : 2;
  static constexpr int kPartColumns = 256;
};

template <class T, int Size, bool General = false>
struct BackwardConfig : Variant<T, Size, Size, General> {
  static Status launch(const Problem&, const BackwardProblem& problem,
                       const BackwardScratch& scratch, const Launch& launch) {
    if constexpr (Size <= 128) {
      INSTRIDE_TRY(
          (launch_pass<PassConfig<T, Size, General, Pass::dk_dv>>(problem, scratch, launch)));
    } else {
      INSTRIDE_TRY((launch_pass<PassConfig<T, Size, General, Pass::dk>>(problem, scratch, launch)));
      INSTRIDE_TRY((launch_pass<PassConfig<T, Size, General, Pass::dv>>(problem, scratch, launch)));
    }
    return launch_pass<PassConfig<T, Size, General, Pass::dq>>(problem, scratch, launch);
  }
};

template <class T>
Status passes_in(const BackwardProblem& problem, const BackwardScratch& scratch,
                 const Launch& launch) {
  return launch_first_serving<BackwardConfig<T, 64>, BackwardConfig<T, 128>,
                              BackwardConfig<T, 128, true>, BackwardConfig<T, 256, true>,
                              BackwardConfig<T, 512, true>>(problem.forward, problem, scratch,
                                                            launch);
}

}  // namespace instride::attention::sm80
