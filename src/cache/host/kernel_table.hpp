// The named kernels that append and merge, fastest first. sm90 runs the rows of sm80.
#pragma once

#include "cache/common/problem.hpp"
#include "core/compiled.hpp"
#include "core/kernel_choice.hpp"

namespace instride::cache {

inline constexpr bool kGpu =
    is_compiled(Family::attention, Engine::sm90) || is_compiled(Family::attention, Engine::sm80);
inline constexpr bool kCpu = is_compiled(Family::attention, Engine::cpu);

template <bool E4m3>
bool cache_is(const Append& p, const DeviceFacts& /*device*/, Decline decline) {
  return (p.transfers[0].cache.dtype == DType::uint8) == E4m3 ||
         decline("the KV cache is ", E4m3 ? "not " : "", "E4M3");
}

inline bool are_aligned(const Merge& p, bool others, Decline decline) {
  return (others && p.a.out.aligned && p.b.out.aligned && p.size % 8 == 0) ||
         decline("not every head is contiguous, 16-byte aligned and a multiple of 8 elements");
}
inline bool is_aligned(const Merge& p, const DeviceFacts& /*device*/, Decline decline) {
  return are_aligned(p, p.merged.out.aligned, decline);
}
inline bool is_aligned(const MergeBackward& p, const DeviceFacts& /*device*/, Decline decline) {
  return are_aligned(p.forward, p.dout.aligned && p.da.out.aligned && p.db.out.aligned, decline);
}

template <class Call, auto Function, bool Compiled = kGpu>
constexpr Kernel<Call> row(const char* name, Engine engine,
                           typename Kernel<Call>::Rule serves = {}) {
  return {name, engine, serves, nullptr, nullptr, if_compiled<Compiled, Function>};
}

inline constexpr std::tuple kTables{
    std::array{row<Append, gpu::append_copy>("append_copy", Engine::sm80, cache_is<false>),
               row<Append, gpu::append_e4m3>("append_e4m3", Engine::sm80, cache_is<true>),
               row<Append, cpu::append, kCpu>("append", Engine::cpu)},
    std::array{row<Merge, gpu::merge<true>>("merge_aligned", Engine::sm80, is_aligned),
               row<Merge, gpu::merge<false>>("merge_strided", Engine::sm80),
               row<Merge, cpu::merge, kCpu>("merge", Engine::cpu)},
    std::array{row<MergeBackward, gpu::merge_backward<true>>("merge_bwd_aligned", Engine::sm80,
                                                             is_aligned),
               row<MergeBackward, gpu::merge_backward<false>>("merge_bwd_strided", Engine::sm80),
               row<MergeBackward, cpu::merge_backward, kCpu>("merge_bwd", Engine::cpu)}};

}  // namespace instride::cache
