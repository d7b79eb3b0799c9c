"""`merge_attention` and its gradients."""

import itertools

import pytest
import torch

import instride
from support.harness import INF, NAN, blank_like, embed, guards_hold, same_bits
from support.observers import guarded
from support.reference import check_attention, check_gradients
from support.serving import Merge, MergeBackward, on_host, parts

directions = pytest.mark.parametrize("form", [Merge, MergeBackward], ids=["forward", "backward"])


@directions
@pytest.mark.parametrize(
    "shape",
    [
        (2, 9, 3, 64),
        (70, 5, 128),
        (33, 1, 1),
        (1, 5, 71, 72),
        (3, 2, 35),
        (4, 2, 1030),
        (9000, 2, 8),
    ],
    ids=str,
)
def test_shapes(engine, form, shape):
    form(engine, parts(engine, shape)).check()


@directions
def test_each_mix_of_types(engine, form, dtype):
    for *types, out_dtype in itertools.product([dtype, torch.float32], repeat=3):
        form(engine, parts(engine, (2, 9, 3, 40), types), out_dtype).check()


@directions
@pytest.mark.parametrize("shape", [(0, 4, 2, 8), (2, 0, 2, 8), (0, 2, 8)], ids=str)
def test_no_rows(engine, form, shape):
    assert form(engine, parts(engine, shape)).run()[0].shape == shape


@directions
@pytest.mark.parametrize(
    "layout", [{"pad": 1, "shift": 1}, {"step": 2}, {"pad": 8, "align": 8}], ids=str
)
def test_each_tensor_in_its_own_layout(engine, form, layout):
    call = form(engine, parts(engine, (2, 9, 3, 64)))
    compact = dict(call.arguments)
    for name, x in compact.items():
        if torch.is_tensor(x):
            order = [1, 0, *range(2, x.dim())] if x.dim() == 4 else [0, 2, 1]
            call.arguments = compact | {name: embed(x, order=order, **layout)}
            call.check()
    outputs = guarded(call.blank_outputs(), **layout)
    call.check(**outputs)
    assert guards_hold(outputs)


@directions
@pytest.mark.parametrize("spread", [0, 100, 1e30])
def test_equal_and_distant_lses(engine, form, spread):
    form(engine, parts(engine, (50, 3, 64), spread=spread)).check()


def test_backward_with_no_gradient_of_lse_or_a_broadcast_one(engine):
    call = MergeBackward(engine, parts(engine, (2, 9, 3, 64)), use_lse=False)
    call.check()
    call.arguments["dout"] = engine.randn(1).expand(2, 9, 3, 64)
    call.arguments["dlse"] = engine.floats([2]).expand(2, 3, 9)
    call.check()


def test_backward_reads_no_value_of_the_merged_results(engine):
    call = MergeBackward(engine, parts(engine, (2, 9, 3, 64)))
    blanks = {name: blank_like(call.arguments[name]) for name in ("out", "lse")}
    assert same_bits(call.run(**blanks), call.check())


def test_an_empty_part_changes_no_bit(engine):
    out, lse = engine.randn(20, 3, 64), engine.randn(3, 20, dtype=torch.float32)
    empty = [torch.full_like(out, NAN), torch.full_like(lse, -INF)]
    assert same_bits(Merge(engine, [out, lse, *empty]).run(), (out, lse))
    assert same_bits(Merge(engine, [*empty, out, lse]).run(), (out, lse))
    assert same_bits(Merge(engine, empty * 2).run(), (torch.zeros_like(out), empty[1]))


@pytest.mark.parametrize("through", ["out", "lse", "both"])
@pytest.mark.parametrize("cuts", [[0, 90, 150], [0, 0, 150], [0, 40, 41, 150]], ids=str)
def test_merged_parts_are_attention_over_all_keys(engine, dtype, cuts, through):
    """Under the causal mask, the later parts are empty for the first rows."""
    tensors = [*engine.qkv(2, 120, 150, dtype=dtype), engine.randn(4, dtype=torch.float32)]
    q, k, v, sinks = (x.detach().requires_grad_() for x in tensors)
    keep = torch.ones(120, 150, dtype=torch.bool, device=engine.device).tril(30)
    on, merged = {"engine": engine.name}, None
    for first, end in itertools.pairwise(cuts):
        options = {"bias": keep[:, first:end], "sinks": None if merged else sinks, **on}
        part = instride.attention(q, k[:, first:end], v[:, first:end], return_lse=True, **options)
        out_dtype = dtype if end == 150 else torch.float32
        merged = (
            instride.merge_attention(*merged, *part, out_dtype=out_dtype, **on) if merged else part
        )
    whole = on_host({"causal": True, "sinks": tensors[3]})
    check_attention(*on_host((*merged, *tensors[:3])), **whole)

    dout = engine.randn(*q.shape, dtype=dtype) * (through != "lse")
    dlse = engine.randn(2, 4, 120, dtype=torch.float32) * (through != "out")
    used = {"out": slice(1), "lse": slice(1, 2), "both": slice(2)}[through]
    gradients = torch.autograd.grad(merged[used], (q, k, v, sinks), (dout, dlse)[used])
    named = dict(zip(["q", "k", "v", "sinks"], gradients, strict=True))
    check_gradients(*on_host((named, dout, *tensors[:3])), dlse=dlse.cpu(), **whole)


def test_a_shared_prefix_is_read_once_for_the_whole_batch(engine):
    q, k, v = engine.randn(3, 1, 4, 64), *(engine.randn(10, 16, 2, 64) for _ in "kv")
    prefix, own = engine.ints([[7, 0, 4, 2]]), engine.ints([[1, 3], [9, 5], [8, 6]])
    lengths = engine.ints([20, 0, 32])
    out, lse = engine.run(q.transpose(0, 1), k, v, page_table=prefix)
    rest = engine.run(q, k, v, page_table=own, seqlens_k=lengths)
    merged = Merge(engine, [out.transpose(0, 1), lse.transpose(0, 2), *rest]).run()
    table = torch.cat([prefix.expand(3, -1), own], 1)
    engine.call(q, k, v, page_table=table, seqlens_k=64 + lengths).judge(merged)


@directions
def test_the_rule_sees_a_small_error_in_each_result(cpu, form):
    call = form(cpu, parts(cpu, (40, 3, 64)))
    results = call.check()
    for index in range(len(results)):
        with pytest.raises(AssertionError, match="has error"):
            call.judge([x * 1.05 if i == index else x for i, x in enumerate(results)])
