#include <instride/cache.hpp>

#include "bindings/calls/call.hpp"

namespace instride::calls {
namespace {

/// An output that must be given.
Tensor read_cache(Call& call, Name name) {
  return call.caller().view(call.argument(name), name.text, Access::write,
                            Elements::numbers_or_e4m3);
}

void append_to_cache(Call& call) {
  AppendTensors t{call.input("k"),
                  call.input("v"),
                  read_cache(call, "k_cache"),
                  read_cache(call, "v_cache"),
                  {}};
  call.optional_input("slot_mapping", t.slot_mapping);
  if (t.slot_mapping) {
    std::optional<Tensor> lengths;
    call.optional_input("seqlens_k", lengths);
    if (lengths) fail(invalid_value("slot_mapping places every row, so it takes no seqlens_k"));
  } else {
    t.seqlens_k = call.input("seqlens_k");
  }
  call.optional_input("page_table", t.page_table);
  call.optional_input("cu_seqlens_q", t.cu_seqlens_q);
  call.optional_input("seqlens_q", t.seqlens_q);
  call.optional_input("k_scale", t.k_scale);
  call.optional_input("v_scale", t.v_scale);
  const CacheDescription description{t.k.device, t.k.dtype, call.options().engine("engine")};
  call.serve<AppendPlan>(description, t);
}

MergeTensors read_parts(Call& call) {
  return {
      {call.input("out_a"), call.input("lse_a")}, {call.input("out_b"), call.input("lse_b")}, {}};
}

CacheDescription describe(const Call& call, const MergeTensors& t) {
  return {t.a.out.device, t.merged.out.dtype, call.options().engine("engine")};
}

void merge(Call& call) {
  MergeTensors t = read_parts(call);
  call.output("out", t.merged.out);
  call.output("lse", t.merged.lse);
  call.serve<MergePlan>(describe(call, t), t);
}

void merge_backward(Call& call) {
  MergeTensors t = read_parts(call);
  t.merged = {call.input("out"), call.input("lse")};
  MergeGradients g{call.input("dout"), {}, {}, {}};
  call.optional_input("dlse", g.dlse);
  call.output("dout_a", g.da.out);
  call.output("dlse_a", g.da.lse);
  call.output("dout_b", g.db.out);
  call.output("dlse_b", g.db.lse);
  call.serve<MergeBackwardPlan>(describe(call, t), t, g);
}

NewTensor new_out(const Shapes& in) { return {in["out_a"]}; }
NewTensor new_lse(const Shapes& in) { return {in["lse_a"], DType::float32}; }

}  // namespace

std::vector<Operation> cache_operations() {
  const Names parts{"out_a", "lse_a", "out_b", "lse_b"};
  const std::vector<Alias> aliases{
      {"a.out", "out_a"},    {"a.lse", "lse_a"},   {"b.out", "out_b"},   {"b.lse", "lse_b"},
      {"da.out", "dout_a"},  {"da.lse", "dlse_a"}, {"db.out", "dout_b"}, {"db.lse", "dlse_b"},
      {"merged.out", "out"}, {"merged.lse", "lse"}};
  return {{"append_to_cache",
           append_to_cache,
           {{"k_cache"}, {"v_cache"}},
           {"k", "v", "seqlens_k", "page_table", "cu_seqlens_q", "seqlens_q", "k_scale", "v_scale",
            "slot_mapping"},
           {kEngineOption}},
          {"merge_attention",
           merge,
           {{.name = "out", .compact = new_out, .dtype_option = kOutDtypeOption.name},
            {"lse", new_lse}},
           parts,
           {kEngineOption, kOutDtypeOption},
           aliases},
          {"merge_attention_backward",
           merge_backward,
           {gradient("dout_a", "out_a"), gradient("dlse_a", "lse_a"), gradient("dout_b", "out_b"),
            gradient("dlse_b", "lse_b")},
           joined(parts, {"out", "lse", "dout", "dlse"}),
           {kEngineOption},
           aliases}};
}

}  // namespace instride::calls
