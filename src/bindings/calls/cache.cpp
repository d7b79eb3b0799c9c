#include <instride/cache.hpp>

#include "bindings/calls/call.hpp"

namespace instride::calls {
namespace {

// Only the forward merge has the second.
enum OptionSlot : std::uint8_t { kEngine, kOutDtype };

/// An output that must be given.
Tensor read_cache(Call& call, int slot) {
  return call.caller().view(call.caller().argument(slot), call.name_of(slot), Access::write,
                            Elements::numbers_or_e4m3);
}

void append_to_cache(Call& call) {
  // clang-format off
  enum Slot : std::uint8_t {
    kKCache, kVCache, kK, kV, kSeqlensK, kPageTable, kCuSeqlensQ, kSeqlensQ, kKScale, kVScale,
  };
  // clang-format on
  AppendTensors t{call.input(kK), call.input(kV), read_cache(call, kKCache),
                  read_cache(call, kVCache), call.input(kSeqlensK)};
  call.optional_input(kPageTable, t.page_table);
  call.optional_input(kCuSeqlensQ, t.cu_seqlens_q);
  call.optional_input(kSeqlensQ, t.seqlens_q);
  call.optional_input(kKScale, t.k_scale);
  call.optional_input(kVScale, t.v_scale);
  const CacheDescription description{t.k.device, t.k.dtype, call.options().engine(kEngine)};
  call.serve<AppendPlan>(description, t);
}

// A part takes two slots: its out, then its lse.
AttentionPart read_part(Call& call, int first) {
  return {call.input(first), call.input(first + 1)};
}

CacheDescription describe(const Call& call, const MergeTensors& t) {
  return {t.a.out.device, t.merged.out.dtype, call.options().engine(kEngine)};
}

void merge(Call& call) {
  enum Slot : std::uint8_t { kOut, kLse, kA, kB = kA + 2 };
  MergeTensors t{read_part(call, kA), read_part(call, kB), {}};
  const std::optional<DType> out_dtype = call.options().optional_dtype(kOutDtype);
  Tensor out = t.a.out, lse = t.a.lse;
  out.dtype = out_dtype.value_or(out.dtype);
  lse.dtype = DType::float32;
  call.output(kOut, t.merged.out,
              out.dtype == t.a.out.dtype ? NewTensor::compact(out) : NewTensor::typed(out));
  call.output(kLse, t.merged.lse, NewTensor::compact(lse));
  if (out_dtype && t.merged.out.dtype != out.dtype) {
    fail(invalid_type("out has dtype ", t.merged.out.dtype, ", but out_dtype is ", out.dtype));
  }
  call.serve<MergePlan>(describe(call, t), t);
}

void merge_backward(Call& call) {
  enum Slot : std::uint8_t {
    kDa = 0,
    kDb = 2,
    kA = 4,
    kB = 6,
    kMerged = 8,
    kDout = 10,
    kDlse = 11
  };
  const MergeTensors t{read_part(call, kA), read_part(call, kB), read_part(call, kMerged)};
  MergeGradients g{call.input(kDout), {}, {}, {}};
  call.optional_input(kDlse, g.dlse);
  call.output(kDa, g.da.out, NewTensor::like(kA, t.a.out));
  call.output(kDa + 1, g.da.lse, NewTensor::like(kA + 1, t.a.lse));
  call.output(kDb, g.db.out, NewTensor::like(kB, t.b.out));
  call.output(kDb + 1, g.db.lse, NewTensor::like(kB + 1, t.b.lse));
  call.serve<MergeBackwardPlan>(describe(call, t), t, g);
}

}  // namespace

std::vector<Operation> cache_operations() {
  const Names parts{"out_a", "lse_a", "out_b", "lse_b"};
  const std::vector<Alias> aliases{
      {"a.out", "out_a"},    {"a.lse", "lse_a"},   {"b.out", "out_b"},   {"b.lse", "lse_b"},
      {"da.out", "dout_a"},  {"da.lse", "dlse_a"}, {"db.out", "dout_b"}, {"db.lse", "dlse_b"},
      {"merged.out", "out"}, {"merged.lse", "lse"}};
  return {
      {"append_to_cache",
       append_to_cache,
       {"k_cache", "v_cache"},
       {"k", "v", "seqlens_k", "page_table", "cu_seqlens_q", "seqlens_q", "k_scale", "v_scale"},
       {kEngineOption}},
      {"merge_attention", merge, {"out", "lse"}, parts, {kEngineOption, kOutDtypeOption}, aliases},
      {"merge_attention_backward",
       merge_backward,
       {"dout_a", "dlse_a", "dout_b", "dlse_b"},
       joined(parts, {"out", "lse", "dout", "dlse"}),
       {kEngineOption},
       aliases}};
}

}  // namespace instride::calls
