// The workspace and the entry point of the chosen kernels.
#include "attention/common/backward/workspace.hpp"
#include "attention/decode/splits.hpp"
#include "attention/host/kernels.hpp"
#include "attention/sm90/backward/pre_post_tasks.hpp"
#include "core/compiled.hpp"

namespace instride::attention {
namespace {

constexpr bool kSm90 = is_compiled(Family::attention, Engine::sm90);
constexpr bool kSm80 = is_compiled(Family::attention, Engine::sm80);
constexpr bool kCpu = is_compiled(Family::attention, Engine::cpu);

template <class AnyProblem>
std::size_t cpu_workspace_bytes(const AnyProblem& problem) {
  if constexpr (kCpu) return cpu::workspace_bytes(problem);
  return 0;
}

BackwardScratch carve(const BackwardKernels& kernels, const Problem& p, const DeviceFacts& device,
                      void* workspace) {
  BackwardScratch::Wanted wanted{.splits = kernels.splits,
                                 .inline_preprocess = kernels.inline_preprocess};
  if (kernels.main->has(table::kFused)) {
    wanted.dq_accum_count = sm90::DqAccum::of(p, kernels.main->head_size).count(p.heads);
    if (kernels.inline_preprocess) {
      wanted.counter_count += sm90::PrePostTasks::counter_count(p, device);
    }
  }
  return BackwardScratch::carve(p, wanted, workspace);
}

}  // namespace

std::size_t workspace_bytes(const ForwardKernels& kernels, Problem problem,
                            const DeviceFacts& device) {
  if (kernels.engine == Engine::cpu) return cpu_workspace_bytes(problem);
  problem.max_decode_queries = kernels.max_decode_queries;
  return (kernels.engine == Engine::sm90 ? tile_counter_bytes(problem, device) : 0) +
         (kernels.decode != nullptr ? decode::Scratch::carve(problem, nullptr).bytes : 0);
}

std::size_t workspace_bytes(const BackwardKernels& kernels, const BackwardProblem& problem,
                            const DeviceFacts& device) {
  if (kernels.engine == Engine::cpu) return cpu_workspace_bytes(problem);
  return carve(kernels, problem.forward, device, nullptr).bytes;
}

Status launch(const ForwardKernels& kernels, Problem problem, const Launch& where) {
  if (kernels.engine == Engine::cpu) return if_compiled<kCpu, cpu::forward>(problem, where);
  problem.max_decode_queries = kernels.max_decode_queries;
  if (kernels.main == nullptr) {
    if (kernels.decode->has(table::kMla)) {
      return INSTRIDE_BY_TYPE(kSm90, sm90::mla_forward)(*kernels.decode, problem, where);
    }
    constexpr bool kGpu = kSm90 || kSm80;
    return INSTRIDE_BY_TYPE(kGpu, decode::forward)(*kernels.decode, problem, nullptr, where);
  }
  return kernels.engine == Engine::sm90
             ? INSTRIDE_BY_TYPE(kSm90, sm90::forward)(kernels, problem, where)
             : INSTRIDE_BY_TYPE(kSm80, sm80::forward)(kernels, problem, where);
}

Status launch(const BackwardKernels& kernels, const BackwardProblem& problem, const Launch& where) {
  if (kernels.engine == Engine::cpu) return if_compiled<kCpu, cpu::backward>(problem, where);
  const BackwardScratch scratch = carve(kernels, problem.forward, where.device, where.workspace);
  return kernels.engine == Engine::sm90
             ? INSTRIDE_BY_TYPE(kSm90, sm90::backward)(*kernels.main, problem, scratch, where)
             : INSTRIDE_BY_TYPE(kSm80, sm80::backward)(*kernels.main, problem, scratch, where);
}

}  // namespace instride::attention
