"""The first seven promises of docs/contract.md, each observed on attention in both directions."""

import warnings

import numpy as np
import pytest
import torch

import instride
from instride._errors import warn_of_layouts
from support import observers
from support.harness import (
    NAN,
    Backward,
    Engine,
    Forward,
    directed_engines,
    embed,
    guards_hold,
)
from support.observers import POISONS, capture, guarded, in_new_process


@pytest.fixture(params=directed_engines("cpu", "sm80", "sm90"))
def engine(request):
    return Engine(*request.param)


@pytest.fixture(params=directed_engines("sm80", "sm90"))
def gpu_engine(request):
    return Engine(*request.param)


def busy_call(engine):
    """A packed call with every optional tensor, and with no operand compact."""
    q, k, v = torch.cat(engine.qkv(None, 400, 400, d=72), dim=1).split([4, 2, 2], dim=1)
    options = {
        "causal": True,
        "cu_seqlens_q": embed(engine.ints([2, 140, 150, 390], torch.int64), step=2, fill=0),
        "cu_seqlens_k": embed(engine.ints([0, 200, 200, 400]), step=2, fill=0),
        "seqlens_q": embed(engine.ints([130, 10, 200]), step=2, fill=0),
        "seqlens_k": embed(engine.ints([150, 0, 199], torch.int64), step=2, fill=0),
        "sinks": embed(engine.randn(4), step=2),
        "bias": engine.randn(400, 400).T.expand(3, 4, -1, -1),
        "alibi_slopes": engine.floats([0.01]).expand(4),
        "dropout": 0.1,
        "seed": engine.ints([5], torch.int64),
    }
    return engine.call(q, k, v, use_lse=True, **options)


def long_call(engine):
    """Rows long and plain enough for any algorithm that an engine keeps for them."""
    q, k, v, offsets = engine.packed([70, 9], [4500, 4000], heads=2, kv_heads=1)
    return engine.call(q, k, v, causal=True, **offsets)


def wide_call(engine):
    """More tiles than SMs, so that blocks claim them from a counter."""
    lengths = [70, 0, 9, 1] * 20
    q, k, v, offsets = engine.packed(lengths, lengths, heads=4, kv_heads=4, d=16)
    return engine.call(q, k, v, causal=True, **offsets)


all_calls = pytest.mark.parametrize(
    "make_call", [busy_call, long_call, wide_call], ids=["busy", "long", "wide"]
)


class TestNoAllocationAndNoStagingCopy:
    def test_pytorch_only_allocates_the_outputs_and_the_workspace(self, engine):
        observers.assert_pytorch_only_allocates_outputs_and_workspace(busy_call(engine))

    def test_the_device_allocator_sees_only_the_workspace(self, gpu_engine):
        observers.assert_device_allocator_sees_only_workspace(busy_call(gpu_engine))

    @all_calls
    def test_a_graph_holds_only_kernels(self, gpu_engine, make_call):
        kernels = observers.launched_kernels(make_call(gpu_engine))
        # Forward has its main kernel, one that prepares its schedule, and three for split-KV.
        assert len(kernels) <= (5 if gpu_engine.direction is Forward else 8)

    def test_the_process_does_not_grow_by_a_broadcast_operand(self):
        """A compact k or v would take 128 MB, and one row of scores for each query 64 MB."""
        grown = observers.kilobytes_grown("""
            import numpy as np, instride
            q = np.ones((1, 32, 1, 64), np.float32)
            k = np.broadcast_to(q[:, :1], (1, 2**19, 1, 64))
            dk, dv = np.ones(k.shape, np.float32), np.ones(k.shape, np.float32)
            def step(keys):
                x = k[:, :keys]
                out, lse = instride.attention(q, x, x, return_lse=True)
                instride.attention_backward(q, q, x, x, out, lse, dk=dk[:, :keys], dv=dv[:, :keys])
                assert np.allclose(out, 1) and np.allclose(dv[0, keys - 1], 32 / keys)
        """)
        assert grown < 16_000

    @all_calls
    def test_the_workspace_may_hold_anything(self, engine, make_call):
        observers.assert_workspace_may_hold_anything(make_call(engine))


class TestNoHostRoundTrip:
    def test_no_value_is_read_through_pytorch(self, engine):
        observers.assert_no_value_is_read_through_pytorch(busy_call(engine))

    def test_sync_debug_mode_finds_nothing(self, gpu_engine):
        observers.assert_sync_debug_mode_finds_nothing(busy_call(gpu_engine))

    def test_a_call_returns_while_its_stream_is_busy(self, gpu_engine):
        observers.assert_returns_while_stream_is_busy(busy_call(gpu_engine))

    def test_a_graph_replays_with_new_offsets_and_lengths(self, gpu_engine):
        engine = gpu_engine
        q, k, v = engine.qkv(None, 1500, 2000, heads=8)
        names = ["cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k"]
        batches = [
            ([0, 1, 2, 3], [0, 1, 2, 3], [1, 1, 1], [1, 1, 1]),
            ([0, 700, 701, 1500], [0, 900, 1500, 2000], [700, 1, 799], [900, 600, 500]),
            ([40, 40, 1400, 1410], [0, 0, 1999, 2000], [0, 1300, 3], [0, 1500, 0]),
            ([0, 0, 0, 0], [0, 5, 9, 11], [0, 0, 0], [5, 4, 2]),
        ]
        options = {name: engine.ints(x) for name, x in zip(names, batches[0], strict=True)}
        call = engine.call(q, k, v, causal=True, **options)
        graph, result = capture(call.run)
        for batch in batches + batches[::-1]:
            for name, values in zip(names, batch, strict=True):
                options[name].copy_(engine.ints(values))
            q.copy_(engine.randn(*q.shape))
            call.refresh()
            for output in result:
                output.fill_(NAN)
            graph.replay()
            assert call.agree(result, call.check())

    def test_a_graph_captured_at_cache_length_16_replays_at_3000_and_0(self, gpu_engine):
        engine = gpu_engine
        q, k, v = engine.qkv(2, 1, 4096, heads=8, d=128)
        lengths = engine.ints([16, 16])
        call = engine.call(q, k, v, causal=True, seqlens_k=lengths)
        graph, result = capture(call.run)
        for length in (3000, 0):
            lengths.fill_(length)
            call.refresh()
            graph.replay()
            assert call.agree(result, call.check())


class TestNoCompilation:
    def test_a_new_length_costs_the_host_what_an_old_one_does(self, engine):
        q, k, v = engine.qkv(None, 200, 200, heads=2, d=16)
        offsets = engine.ints([0, 5, 1000])

        def call_of_size(total):
            return engine.call(*(x[:total] for x in (q, k, v)), causal=True, cu_seqlens_q=offsets)

        observers.assert_new_sizes_cost_what_old_ones_do(call_of_size)

    def test_batches_of_any_size_share_an_engine(self, engine):
        explanations = []
        for lengths in ([3], [200, 0, 31, 140]):
            q, k, v, offsets = engine.packed(lengths, lengths)
            engine.check(q, k, v, causal=True, **offsets)
            explanations.append(engine.explain(q, k, v, causal=True, **offsets))
        assert explanations[0].declined == explanations[1].declined
        assert explanations[0].engine == explanations[1].engine


UNALIGNED = {
    "shifted": {"shift": 1},
    "padded": {"pad": 1},
    "every other": {"step": 2},
}


@pytest.mark.usefixtures("nothing_warned_yet")
class TestServeOrDecline:
    def test_explain_allocates_and_writes_nothing(self, engine):
        call = busy_call(engine)
        outputs = call.blank_outputs()
        if engine.direction is Forward:
            del outputs["lse"]
        observers.assert_explain_allocates_and_writes_nothing(call, outputs)

    @pytest.mark.filterwarnings("ignore::instride.LayoutWarning")
    @pytest.mark.parametrize("variant", ["compact", "d320", *UNALIGNED])
    def test_explain_agrees_with_dispatch(self, engine, variant):
        q, k, v = engine.qkv(2, 70, 150, d=320 if variant == "d320" else 64)
        call = Engine("sm80" if q.is_cuda else "cpu", engine.direction).call(q, k, v)
        if variant in UNALIGNED:
            name = "k" if engine.direction is Forward else "dout"
            call.arguments[name] = embed(call.arguments[name], **UNALIGNED[variant])
        explanation = call.explain(engine=None)
        fastest_first = ["sm90", "sm80", "cpu"]
        assert (
            list(explanation.declined) == fastest_first[: fastest_first.index(explanation.engine)]
        )
        if engine.name == "sm90":
            assert explanation.engine == ("sm90" if variant == "compact" else "sm80")

        results = call.run(engine=None)
        call.judge(results)
        call.engine = Engine(explanation.engine)
        assert call.agree(results, call.run(engine=explanation.engine))
        for name, reason in explanation.declined.items():
            with pytest.raises(instride.Unsupported) as refusal:
                call.run(engine=name)
            assert reason in str(refusal.value)
            assert reason in str(explanation)

    def test_a_declined_layout_warns_once(self, sm90):
        q, k, v = sm90.qkv(2, 70, 150)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            instride.attention(q, k, v)
            instride.attention(q, embed(k, shift=1), v, engine="sm80")
            instride.explain(instride.attention, q, embed(k, shift=1), v)
            instride.attention(*sm90.qkv(1, 5, 5, d=320))
            assert caught == []
            for shift in (1, 1, 3):
                instride.attention(q, embed(k, shift=shift), v)
            instride.attention(q, embed(k, step=2), v)
            instride.attention(q, k, embed(v, shift=1))
        assert [(w.category, w.filename) for w in caught] == [
            (instride.LayoutWarning, __file__)
        ] * 3
        for warning, words in zip(caught, ["k starts", "k has stride 2", "v starts"], strict=True):
            assert words in str(warning.message)

    def test_a_layout_that_backward_declines_warns_once(self, sm90):
        q, k, v = sm90.qkv(2, 70, 150)
        call = Backward(sm90, q, k, v)
        elsewhere = {name: embed(call.arguments[name], step=2) for name in ("out", "lse")}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call.run(engine=None, dq=embed(q, shift=1), **elsewhere)
            assert caught == []
            for shift in (1, 3):
                call.run(engine=None, dout=embed(call.arguments["dout"], shift=shift))
            for _ in range(2):
                instride.attention(q.requires_grad_(), k, v).sum().backward()
        messages = [str(w.message) for w in caught if w.category is instride.LayoutWarning]
        for message, words in zip(messages, ["dout starts", "dout has stride 0"], strict=True):
            assert words in message

    def test_reasons_that_differ_only_in_figures_warn_once(self):
        reasons = [("k", "stride 3"), ("k", "stride -50"), ("v", "stride 3"), ("k", "odd address")]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for operand, reason in [*reasons, *reasons, ("", "head size 320")]:
                warn_of_layouts("sm80", [("sm90", operand, reason)])
        assert len(caught) == 3

    def test_nothing_is_printed(self, engine, capfd):
        q, k, v = engine.qkv(1, 9, 9)
        call = engine.call(q, k, v)
        call.check()
        with pytest.raises(instride.Unsupported):
            call.run(**dict(zip("qkv", engine.qkv(1, 9, 9, d=520), strict=True)))
        assert capfd.readouterr() == ("", "")

    @pytest.mark.parametrize("gpu_engine", directed_engines("sm80"), indirect=True)
    @pytest.mark.parametrize("d", [128, 256, 512])
    def test_sm80_fits_gpus_with_99_kb_of_shared_memory(self, gpu_engine, d):
        q, k, v = gpu_engine.qkv(1, 300, 300, d=d)
        launches = observers.launched_kernels(gpu_engine.call(q, k, v))
        assert max(launch.sharedMemBytes for launch in launches) <= 99 * 1024


variants = pytest.mark.parametrize("general", [False, True], ids=["plain", "bias"])


class TestUnusedMemoryHasNoEffect:
    @variants
    @pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
    @pytest.mark.parametrize("d", [20, 64, 128, 250])
    def test_poison_in_padding_and_unused_rows(self, engine, general, packed, d):
        used_q, used_k = [130, 0, 1, 70], [129, 50, 0, 199]
        tensors = engine.qkv(4, 140, 200, d=d)
        bias = engine.randn(4, 1, 140, 200)
        options = {"seqlens_q": engine.ints(used_q), "seqlens_k": engine.ints(used_k)}
        if packed:
            options["cu_seqlens_q"] = engine.offsets([140] * 4)
            options["cu_seqlens_k"] = engine.offsets([200] * 4)

        def call_with(fill):
            for x, lengths in zip(tensors, [used_q, used_k, used_k], strict=True):
                for index, length in enumerate(lengths):
                    x[index, length:] = fill
            for index, (queries, keys) in enumerate(zip(used_q, used_k, strict=True)):
                bias[index, :, queries:] = bias[index, :, :, keys:] = fill
            views = [x.flatten(0, 1) if packed else x for x in tensors]
            views = [embed(x, pad=1, align=8, fill=fill) for x in views]
            extras = {"bias": bias if general else None, "use_lse": general}
            return engine.call(*views, causal=d > 64, **extras, **options)

        expected = call_with(0).check()
        for poison in POISONS:
            call = call_with(poison)
            assert call.agree(call.run_into(**call.blank_outputs()), expected), poison

    @variants
    def test_poison_in_the_other_sequences_and_heads(self, engine, general):
        q, k, v, options = engine.packed([70, 141, 9], [33, 530, 150], d=128)
        options |= {"scale": 1.0, "softcap": 50.0 if general else None}
        rows, keys = (slice(70, 211), slice(0, 2)), (slice(33, 563), slice(0, 1))
        clean_places = {"q": rows, "k": keys, "v": keys, "dout": rows, "lse": rows[::-1]}
        clean_places |= {"out": rows, "dq": rows, "dk": keys, "dv": keys}
        call = engine.call(q, k, v, **options)
        names = list(call.blank_outputs())

        def clean_parts(results):
            return tuple(x[clean_places[name]] for name, x in zip(names, results, strict=True))

        expected = clean_parts(call.check())
        for poison in POISONS:
            dirty = {}
            for name in clean_places.keys() & call.arguments.keys():
                dirty[name] = torch.full_like(call.arguments[name], poison)
                dirty[name][clean_places[name]] = call.arguments[name][clean_places[name]]
            assert call.agree(clean_parts(call.run(**dirty)), expected), poison

    @pytest.mark.parametrize(("d", "dv"), [(64, 1), (24, 24), (64, 64), (3, 130)])
    def test_guard_bands_around_the_outputs(self, engine, d, dv):
        q, k, v = engine.qkv(None, 150, 150, d=d, dv=dv)
        call = engine.call(q, k, v, cu_seqlens_q=engine.ints([3, 4, 133, 141]))
        for layout in ({}, {"pad": 1, "align": 8}):
            outputs = guarded(call.blank_outputs(), **layout)
            call.check(**outputs)
            assert guards_hold(outputs)


class TestNoFavouriteFramework:
    def test_importing_loads_no_framework(self):
        loaded = in_new_process("""
            import sys, instride
            frameworks = sys.modules.keys() & {"torch", "numpy", "jax", "paddle", "cupy"}
            print(list(frameworks), "libtorch" in open("/proc/self/maps").read())
        """)
        assert loaded == "[] False"

    def test_a_numpy_call_does_not_load_pytorch(self):
        loaded = in_new_process("""
            import sys, numpy, instride
            x = numpy.ones((1, 2, 1, 8), numpy.float32)
            out, lse = instride.attention(x, x, x, return_lse=True)
            dv = instride.attention_backward(x, x, x, x, out, lse)[2]
            print(round(out.sum()), round(dv.sum()), "torch" in sys.modules)
        """)
        assert loaded == "16 16 False"

    def test_work_goes_on_the_current_stream(self, gpu_engine):
        call = gpu_engine.call(*gpu_engine.qkv(2, 300, 300))
        observers.assert_work_goes_on_current_stream(call, "q")

    @pytest.mark.parametrize(("length", "calls_each"), [(60, 200), (600, 5)])
    def test_threads_and_streams_run_at_once(self, engine, length, calls_each):
        """Small cpu calls run side by side on their callers' threads; large ones share a pool."""
        batches = [engine.packed([length, 7 * i, 9], [length, 30, i]) for i in range(4)]
        calls = [engine.call(q, k, v, causal=True, **offsets) for q, k, v, offsets in batches]
        observers.assert_threads_and_streams_run_at_once(calls, calls_each)

    def test_a_threads_first_cuda_work_may_be_attention(self, gpu_engine):
        call = gpu_engine.call(*gpu_engine.qkv(1, 100, 100))
        observers.assert_may_be_a_threads_first_cuda_work(call)

    @pytest.mark.parametrize("direction", [Forward, Backward])
    def test_other_threads_run_while_the_cpu_engine_works(self, direction):
        x = np.ones((1, 2048, 4, 64), np.float32)
        out, lse = instride.attention(x, x, x, return_lse=True)  # Imports let go of the GIL too.
        results = [np.empty_like(x) for _ in range(3)]

        def work():
            if direction is Forward:
                instride.attention(x, x, x, out=results[2])
            else:
                dq, dk, dv = results
                instride.attention_backward(x, x, x, x, out, lse, dq=dq, dk=dk, dv=dv)

        observers.assert_other_threads_run_during(work)
        assert np.allclose(results[2], 1, atol=1e-4)
