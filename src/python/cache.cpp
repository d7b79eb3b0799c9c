#include <instride/cache.hpp>

#include "families.hpp"
#include "operation.hpp"
#include "options.hpp"

namespace instride::python {
namespace {

// Only the forward merge has the second.
enum Option : std::uint8_t { kEngine, kOutDtype };

/// An output that must be given.
Tensor read_cache(Invocation& call, int slot) {
  return call.framework_call().view(call.object(slot), call.name_of(slot), Access::write,
                                    Elements::numbers_or_e4m3);
}

nb::object append(Invocation& call) {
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
  const CacheDescription description{t.k.device, t.k.dtype, to_engine(call.option(kEngine))};
  return call.serve<AppendPlan>(description, t);
}

// A part takes two slots: its out, then its lse.
AttentionPart read_part(Invocation& call, int first) {
  return {call.input(first), call.input(first + 1)};
}

CacheDescription describe(const Invocation& call, const MergeTensors& t) {
  return {t.a.out.device, t.merged.out.dtype, to_engine(call.option(kEngine))};
}

nb::object merge(Invocation& call) {
  enum Slot : std::uint8_t { kOut, kLse, kA, kB = kA + 2 };
  MergeTensors t{read_part(call, kA), read_part(call, kB), {}};
  const nb::handle out_dtype = call.option(kOutDtype);
  Tensor out = t.a.out, lse = t.a.lse;
  if (!out_dtype.is_none()) out.dtype = call.framework_call().dtype(out_dtype, "out_dtype");
  lse.dtype = DType::float32;
  call.output(kOut, t.merged.out,
              out.dtype == t.a.out.dtype ? NewTensor::compact(out) : NewTensor::typed(out));
  call.output(kLse, t.merged.lse, NewTensor::compact(lse));
  if (!out_dtype.is_none() && t.merged.out.dtype != out.dtype) {
    raise_status({Status::Code::invalid_type, std::string("out has dtype ") +
                                                  name(t.merged.out.dtype) + ", but out_dtype is " +
                                                  name(out.dtype)});
  }
  return call.serve<MergePlan>(describe(call, t), t);
}

nb::object merge_backward(Invocation& call) {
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
  return call.serve<MergeBackwardPlan>(describe(call, t), t, g);
}

}  // namespace

void bind_cache(nb::module_& module) {
  bind_operation(module, {"append_to_cache",
                          append,
                          {"k_cache", "v_cache"},
                          {"k", "v", "seqlens_k", "page_table", "cu_seqlens_q", "seqlens_q",
                           "k_scale", "v_scale"},
                          {"engine"}});

  const Names parts{"out_a", "lse_a", "out_b", "lse_b"};
  const std::vector<Alias> aliases{
      {"a.out", "out_a"},    {"a.lse", "lse_a"},   {"b.out", "out_b"},   {"b.lse", "lse_b"},
      {"da.out", "dout_a"},  {"da.lse", "dlse_a"}, {"db.out", "dout_b"}, {"db.lse", "dlse_b"},
      {"merged.out", "out"}, {"merged.lse", "lse"}};
  bind_operation(
      module, {"merge_attention", merge, {"out", "lse"}, parts, {"engine", "out_dtype"}, aliases});
  bind_operation(module, {"merge_attention_backward",
                          merge_backward,
                          {"dout_a", "dlse_a", "dout_b", "dlse_b"},
                          joined(parts, {"out", "lse", "dout", "dlse"}),
                          {"engine"},
                          aliases});
}

}  // namespace instride::python
