"""The promises of docs/contract.md, observed on caches, appending and merging."""

import pytest
import torch

from support import observers
from support.harness import NAN, Engine, Operators, guards_hold, same_bits
from support.serving import MIXES, Append, Merge, MergeBackward, on_host, parts, served

LONG = [(1, 2500), (3, 100), (1, 0)]
FORMS = {
    "decode": lambda e: served(e, LONG, packed=False, layout="head-major", d=128),
    "unpaged decode": lambda e: served(e, LONG, page_size=None, gap=2, deterministic=True),
    "mixed": lambda e: served(e, LONG + MIXES["mixed"], page_size=3, gap=1, index=torch.int64),
    "E4M3": lambda e: served(e, MIXES["mixed"], e4m3="each", sinks=e.randn(4), softcap=9.0, d=72),
    "merge": lambda e: Merge(e, parts(e, (2, 30, 3, 72), (torch.float32, torch.bfloat16))),
    "merge backward": lambda e: MergeBackward(e, parts(e, (60, 3, 72))),
}
ATTENTION = list(FORMS)[:4]


@pytest.mark.parametrize("form", FORMS)
def test_pytorch_only_allocates_and_nothing_is_read_or_printed(engine, form, capfd):
    call = FORMS[form](engine)
    observers.assert_pytorch_only_allocates_outputs_and_workspace(call)
    observers.assert_no_value_is_read_through_pytorch(call)
    observers.assert_explain_names_the_engine_that_runs(call)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("form", ATTENTION)
def test_the_workspace_may_hold_anything(engine, form):
    observers.assert_workspace_may_hold_anything(FORMS[form](engine))


@pytest.mark.parametrize("form", ["decode", "unpaged decode", "mixed"])
def test_what_unused_slots_hold_changes_no_bit(engine, form):
    call = FORMS[form](engine)
    expected, given = call.check(), call.arguments
    for poison in [0, *observers.POISONS, 3e38]:
        changes = {x: given[x].clone().masked_fill_(given[x].isnan(), poison) for x in "qkv"}
        assert call.agree(call.run(**changes), expected), poison


@pytest.mark.parametrize("keys", [200, 3000])
def test_poison_in_the_other_sequences_and_heads(engine, keys):
    call = served(engine, [(1, keys), (2, keys), (70, 90), (71, 100)], packed=False)
    expected, (_, k, v) = call.check(), call.qkv
    pages = call.arguments["page_table"][0::2].flatten().long().clamp(0, len(k) - 1)
    for x in (k, v):
        x[pages] = x[:, :, 1] = NAN
    out, lse = call.run()
    assert out[0, 0].isnan().all()
    assert same_bits(
        (out[1::2, :, :2], lse[1::2, :2]), (expected[0][1::2, :, :2], expected[1][1::2, :2])
    )


@pytest.mark.parametrize("offsets", [[90, 2, 1, 0], [0, 3, 0, 3], [0, 2] * 200, [0, 90, 1, 2]])
def test_query_offsets_that_fall_give_nan_and_stay_in_bounds(engine, offsets):
    q, k, v = engine.randn(90, 4, 16), *(engine.randn(1, 64, 2, 16) for _ in "kv")
    table = engine.ints([0]).expand(len(offsets) - 1, 40)
    call = engine.call(q, k, v, cu_seqlens_q=engine.ints(offsets), page_table=table)
    outputs = observers.guarded({name: x.zero_() for name, x in call.blank_outputs().items()})
    workspace = observers.guarded_workspace(call, -1)
    call.judge(call.run_into(workspace=workspace, **outputs))
    assert guards_hold(outputs | {"workspace": workspace})


def test_threads_and_streams_run_at_once(engine):
    calls = [make(Engine(engine.name, seed=seed)) for seed, make in enumerate(FORMS.values())]
    observers.assert_threads_and_streams_run_at_once(calls, times=3)


def test_a_new_length_costs_the_host_what_an_old_one_does(engine):
    q, k, v = engine.randn(1, 1, 2, 16), *(engine.randn(4, 1, 2, 16) for _ in "kv")
    table = engine.ints([[3] * 200])
    observers.assert_new_sizes_cost_what_old_ones_do(
        lambda size: engine.call(q, k, v, page_table=table[:, :size])
    )


def test_appending_runs_no_operator_and_explaining_it_writes_nothing(engine, capfd):
    call = Append(engine, MIXES["speculative"], e4m3="each", layout="every other")
    before, expected = call.buffers(), call.expected()
    explanation = call.explain()
    assert (explanation.engine, explanation.workspace_bytes) == (engine.name, 0)
    assert same_bits(call.buffers(), before)
    with Operators() as operators:
        observers.assert_no_value_is_read_through_pytorch(call)
    assert operators.seen == []
    assert same_bits(call.buffers(), expected)
    assert capfd.readouterr() == ("", "")


class TestOnAGpu:
    @pytest.mark.parametrize("form", FORMS)
    def test_only_kernels_are_launched_and_nothing_waits(self, gpu_engine, form):
        observers.assert_launches_only_kernels_that_fit(FORMS[form](gpu_engine))

    def test_appending_is_one_kernel(self, gpu_engine):
        assert len(observers.launched_kernels(Append(gpu_engine, MIXES["mixed"]))) == 1

    def test_the_device_allocator_sees_only_the_workspace(self, gpu_engine):
        observers.assert_device_allocator_sees_only_workspace(FORMS["mixed"](gpu_engine))

    def test_work_goes_on_the_current_stream(self, gpu_engine):
        observers.assert_work_goes_on_current_stream(FORMS["mixed"](gpu_engine), "q")

    def test_the_workspace_does_not_grow_with_the_table(self, gpu_engine):
        call = FORMS["decode"](gpu_engine)
        tables = (gpu_engine.ints([0]).expand(3, width) for width in (2**16, 2**24))
        narrow, wide = (call.explain(page_table=table).workspace_bytes for table in tables)
        assert narrow == wide

    def test_a_graph_captured_at_cache_length_16_replays_at_3000_and_0(self, gpu_engine):
        call = served(gpu_engine, [(1, 3000)] * 2, packed=False, d=128)
        lengths = call.arguments["seqlens_k"].fill_(16)
        graph, results = observers.capture(call.run)
        for length in (3000, 0):
            lengths.fill_(length)
            graph.replay()
            assert call.agree(results, call.check())


@pytest.mark.parametrize("e4m3", [None, "each"])
def test_a_step_replays_with_new_tables_lengths_and_scales(engine, e4m3):
    """On the CPU, calls with the same buffers stand for the graph."""
    append = Append(engine, [(50, 1200)] * 4, e4m3=e4m3)
    given = append.arguments
    shared = {name: x for name, x in given.items() if name not in ("k", "v", "k_cache", "v_cache")}
    tensors = engine.randn(200, 4, 64), given["k_cache"], given["v_cache"]
    attend = engine.call(*tensors, causal=True, **shared)

    def step():
        append.run()
        return attend.run()

    if on_gpu := engine.device.type == "cuda":
        graph, results = observers.capture(step)
    for queries, keys in [
        ([1, 1, 1, 1], [1200, 1, 600, 17]),
        ([150, 1, 0, 4], [160, 1100, 50, 900]),
        ([0, 0, 0, 0], [0, 5, 9, 11]),
        ([0, 200, 0, 0], [0, 200, 0, 0]),
    ]:
        given["cu_seqlens_q"].copy_(engine.offsets(queries))
        given["seqlens_k"].copy_(engine.ints(keys))
        given["page_table"].copy_(given["page_table"].roll(31))
        if e4m3:
            given["v_scale"].mul_(1.5)
        expected = append.expected()
        if on_gpu:
            for x in results:
                x.fill_(NAN)
            graph.replay()
        else:
            results = step()
        assert same_bits(append.buffers(), expected)
        engine.call(*on_host(tensors), **on_host(attend.options)).judge(on_host(results))
        assert same_bits(results, attend.run())
