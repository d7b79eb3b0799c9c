"""The seven promises of docs/contract.md, each observed from outside."""

import contextlib
import gc
import statistics
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import INF, NAN, embed, engines, lse_shape, same_bits, surroundings_hold
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import instride
from instride._errors import warn_of_layouts
from instride._reference import check_attention

INT32_MAX = 2**31 - 1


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
    }
    return (q, k, v), options


def in_new_process(code):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


class Operators(TorchDispatchMode):
    """Records each operator that PyTorch runs, with the bytes that it returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen.append((operator.overloadpacket.__name__, getattr(result, "nbytes", 0)))
        return result


class Methods(TorchFunctionMode):
    """Records each tensor method that is called. Some, such as tolist, run no operator."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.__name__)
        return function(*args, **(kwargs or {}))


def capture(call):
    """Returns a graph of `call()`, and the result that its replays write."""
    call()
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        result = call()
    graph.instantiate()
    return graph, result


def ask_driver(function, *args):
    error, *values = function(*args)
    assert int(error) == 0, error
    return values


def graph_nodes(graph):
    driver = pytest.importorskip("cuda.bindings.driver")
    handle = driver.CUgraph(graph.raw_cuda_graph())
    _, count = ask_driver(driver.cuGraphGetNodes, handle)
    return driver, ask_driver(driver.cuGraphGetNodes, handle, count)[0]


def node_types(graph):
    driver, nodes = graph_nodes(graph)
    return [ask_driver(driver.cuGraphNodeGetType, node)[0].name for node in nodes]


def occupy_current_stream():
    """For about a quarter of a second."""
    torch.cuda._sleep(500_000_000)


class TestNoAllocationAndNoStagingCopy:
    def test_pytorch_only_allocates_the_outputs_and_the_workspace(self, engine):
        tensors, options = busy_call(engine)
        workspace = engine.explain(*tensors, **options).workspace_bytes
        with Operators() as operators:
            out, lse = engine.run(*tensors, **options)
        assert {name for name, _ in operators.seen} <= {"empty", "new_empty"}
        assert sum(size for _, size in operators.seen) == out.nbytes + lse.nbytes + workspace

    def test_the_device_allocator_sees_only_the_workspace(self, gpu_engine):
        tensors, options = busy_call(gpu_engine)
        out, _ = gpu_engine.run(*tensors, **options)
        workspace = gpu_engine.explain(*tensors, **options).workspace_bytes
        gc.collect()
        before = torch.cuda.memory_stats()
        instride.attention(*tensors, out=out, engine=gpu_engine.name, **options)
        after = torch.cuda.memory_stats()
        grown = {name: after[name] - before[name] for name in before}
        assert grown["requested_bytes.all.allocated"] == workspace
        assert grown["requested_bytes.all.current"] == 0

    def test_a_graph_holds_only_kernels(self, gpu_engine):
        tensors, options = busy_call(gpu_engine)
        graph, _ = capture(lambda: gpu_engine.run(*tensors, **options))
        types = node_types(graph)
        assert set(types) == {"CU_GRAPH_NODE_TYPE_KERNEL"}
        assert len(types) <= 2, "the main kernel, and at most one that prepares its schedule"

    def test_the_process_does_not_grow_by_a_broadcast_operand(self):
        """A compact k or v would take 128 MB, and one row of scores for each query 64 MB."""
        grown_kilobytes = in_new_process("""
            import numpy as np, instride
            def peak():
                return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
            q = np.ones((1, 32, 1, 64), np.float32)
            k = np.broadcast_to(q[:, :1], (1, 2**19, 1, 64))
            instride.attention(q, k[:, :1000], k[:, :1000])
            before = peak()
            assert np.allclose(instride.attention(q, k, k), 1)
            print(peak() - before)
        """)
        assert int(grown_kilobytes) < 16_000

    @pytest.mark.parametrize("garbage", [0, -1, 0x7FC07FC0, 3, INT32_MAX])
    def test_the_workspace_may_hold_anything(self, engine, garbage):
        tensors, options = busy_call(engine)
        expected = engine.check(*tensors, **options)
        words = -(-engine.explain(*tensors, **options).workspace_bytes // 4)
        workspace = embed(engine.ints([garbage]).expand(words).view(torch.float32), fill=7)
        for _ in range(2):
            out, lse = (torch.full_like(x, NAN) for x in expected)
            engine.run_into(*tensors, out=out, lse=lse, workspace=workspace, **options)
            assert same_bits((out, lse), expected)
        assert surroundings_hold(workspace, 7)


class TestNoHostRoundTrip:
    def test_no_value_is_read_through_pytorch(self, engine):
        tensors, options = busy_call(engine)
        with Methods() as methods:
            engine.run(*tensors, **options)
        assert methods.seen <= {"__get__", "is_neg", "new_empty"}

    def test_sync_debug_mode_finds_nothing(self, gpu_engine):
        tensors, options = busy_call(gpu_engine)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
        try:
            result = gpu_engine.run(*tensors, **options)
            with pytest.raises(RuntimeError, match="synchroniz"):
                options["seqlens_q"][0].item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        check_attention(*result, *tensors, **options)

    def test_a_call_returns_while_its_stream_is_busy(self, gpu_engine):
        """Sync debug mode sees only PyTorch's waits. This would see the library's own."""
        tensors, options = busy_call(gpu_engine)
        gpu_engine.run(*tensors, **options)
        earlier_work = torch.cuda.Event()
        occupy_current_stream()
        earlier_work.record()
        gpu_engine.run(*tensors, **options)
        assert not earlier_work.query()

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
        graph, result = capture(lambda: engine.run(q, k, v, causal=True, **options))
        for batch in batches + batches[::-1]:
            for name, values in zip(names, batch, strict=True):
                options[name].copy_(engine.ints(values))
            q.copy_(engine.randn(*q.shape))
            for output in result:
                output.fill_(NAN)
            graph.replay()
            assert same_bits(result, engine.check(q, k, v, causal=True, **options))

    def test_a_graph_captured_at_cache_length_16_replays_at_3000_and_0(self, gpu_engine):
        engine = gpu_engine
        q, k, v = engine.qkv(2, 1, 4096, heads=8, d=128)
        lengths = engine.ints([16, 16])
        graph, result = capture(lambda: engine.run(q, k, v, causal=True, seqlens_k=lengths))
        for length in (3000, 0):
            lengths.fill_(length)
            graph.replay()
            assert same_bits(result, engine.check(q, k, v, causal=True, seqlens_k=lengths))


class TestNoCompilation:
    def test_a_new_length_costs_the_host_what_an_old_one_does(self, engine):
        q, k, v = engine.qkv(None, 200, 200, heads=2, d=16)
        offsets = engine.ints([0, 5, 1000])

        def seconds(total):
            tensors = [x[:total] for x in (q, k, v)]
            start = time.perf_counter()
            engine.run(*tensors, causal=True, cu_seqlens_q=offsets)
            return time.perf_counter() - start

        seconds(200)
        new, old = zip(*((seconds(total), seconds(total)) for total in range(20, 81)), strict=True)
        assert statistics.median(new) < 2 * statistics.median(old)

    def test_batches_of_any_size_share_an_engine_and_a_workspace_size(self, engine):
        explanations = []
        for lengths in ([3], [200, 0, 31, 140]):
            q, k, v, offsets = engine.packed(lengths, lengths)
            engine.check(q, k, v, causal=True, **offsets)
            explanations.append(engine.explain(q, k, v, causal=True, **offsets))
        assert explanations[0] == explanations[1]


UNALIGNED = {
    "shifted": {"shift": 1},
    "padded": {"pad": 1},
    "every other": {"step": 2},
}


@pytest.mark.usefixtures("nothing_warned_yet")
class TestServeOrDecline:
    def test_explain_allocates_and_writes_nothing(self, engine):
        tensors, options = busy_call(engine)
        out = torch.full_like(tensors[0], 7)
        with Operators() as operators:
            explanation = engine.explain(*tensors, return_lse=True, **options)
            assert engine.explain(*tensors, out=out, **options) == explanation
        assert operators.seen == []
        assert (out == 7).all()
        assert explanation.engine == engine.name

    @pytest.mark.filterwarnings("ignore::instride.LayoutWarning")
    @pytest.mark.parametrize("variant", ["compact", "d320", *UNALIGNED])
    def test_explain_agrees_with_dispatch(self, engine, variant):
        q, k, v = engine.qkv(2, 70, 150, d=320 if variant == "d320" else 64)
        if variant in UNALIGNED:
            k = embed(k, **UNALIGNED[variant])
        explanation = instride.explain(instride.attention, q, k, v)
        fastest_first = ["sm90", "sm80", "cpu"]
        assert (
            list(explanation.declined) == fastest_first[: fastest_first.index(explanation.engine)]
        )
        if engine.name == "sm90":
            assert explanation.engine == ("sm90" if variant == "compact" else "sm80")

        out = instride.attention(q, k, v)
        check_attention(out, None, q, k, v)
        assert same_bits(out, instride.attention(q, k, v, engine=explanation.engine))
        for name, reason in explanation.declined.items():
            with pytest.raises(instride.Unsupported) as refusal:
                instride.attention(q, k, v, engine=name)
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

    def test_reasons_that_differ_only_in_figures_warn_once(self):
        reasons = [("k", "stride 3"), ("k", "stride -50"), ("v", "stride 3"), ("k", "odd address")]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for operand, reason in [*reasons, *reasons, ("", "head size 320")]:
                warn_of_layouts("sm80", [("sm90", operand, reason)])
        assert len(caught) == 3

    def test_nothing_is_printed(self, engine, capfd):
        q, k, v = engine.qkv(1, 9, 9)
        engine.check(q, k, v)
        with pytest.raises(instride.Unsupported):
            engine.run(*engine.qkv(1, 9, 9, d=520))
        assert capfd.readouterr() == ("", "")

    @pytest.mark.parametrize("gpu_engine", engines("sm80"), indirect=True)
    @pytest.mark.parametrize("d", [128, 256, 512])
    def test_sm80_fits_cards_with_99_kb_of_shared_memory(self, gpu_engine, d):
        q, k, v = gpu_engine.qkv(1, 300, 300, d=d)
        graph, _ = capture(lambda: gpu_engine.run(q, k, v))
        driver, nodes = graph_nodes(graph)
        launches = [ask_driver(driver.cuGraphKernelNodeGetParams, node)[0] for node in nodes]
        assert max(launch.sharedMemBytes for launch in launches) <= 99 * 1024


poisons = pytest.mark.parametrize("poison", [NAN, INF, 6e4])
variants = pytest.mark.parametrize("general", [False, True], ids=["plain", "bias"])


class TestUnusedMemoryHasNoEffect:
    @poisons
    @variants
    @pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
    @pytest.mark.parametrize("d", [20, 64, 128, 250])
    def test_poison_in_padding_and_unused_rows(self, engine, poison, general, packed, d):
        used_q, used_k = [130, 0, 1, 70], [129, 50, 0, 199]
        tensors = engine.qkv(4, 140, 200, d=d)
        bias = engine.randn(4, 1, 140, 200)
        options = {"seqlens_q": engine.ints(used_q), "seqlens_k": engine.ints(used_k)}
        if packed:
            options["cu_seqlens_q"] = engine.offsets([140] * 4)
            options["cu_seqlens_k"] = engine.offsets([200] * 4)

        def run_with(fill):
            for x, lengths in zip(tensors, [used_q, used_k, used_k], strict=True):
                for index, length in enumerate(lengths):
                    x[index, length:] = fill
            for index, (queries, keys) in enumerate(zip(used_q, used_k, strict=True)):
                bias[index, :, queries:] = bias[index, :, :, keys:] = fill
            views = [x.flatten(0, 1) if packed else x for x in tensors]
            views = [embed(x, pad=1, align=8, fill=fill) for x in views]
            return engine.check(*views, bias=bias if general else None, causal=d > 64, **options)

        assert same_bits(run_with(poison), run_with(0))

    @poisons
    @variants
    def test_poison_in_the_other_sequences_and_heads(self, engine, poison, general):
        q, k, v, options = engine.packed([70, 141, 9], [33, 530, 150], d=128)
        options |= {"scale": 1.0, "softcap": 50.0 if general else None}
        out, lse = engine.check(q, k, v, **options)
        rows, keys = slice(70, 211), slice(33, 563)
        dirty = [torch.full_like(x, poison) for x in (q, k, v)]
        dirty[0][rows, :2] = q[rows, :2]
        dirty[1][keys, :1], dirty[2][keys, :1] = k[keys, :1], v[keys, :1]
        dirty_out, dirty_lse = engine.run(*dirty, **options)
        assert same_bits((dirty_out[rows, :2], dirty_lse[:2, rows]), (out[rows, :2], lse[:2, rows]))

    @pytest.mark.parametrize("dv", [1, 24, 64, 130])
    def test_guard_bands_around_the_outputs(self, engine, dv):
        q, k, v = engine.qkv(None, 150, 150, dv=dv)
        offsets = engine.ints([3, 4, 133, 141])
        for layout in ({}, {"pad": 1, "align": 8}):
            out = embed(q.new_full((150, 4, dv), NAN), fill=7, **layout)
            lse = embed(q.new_full(lse_shape(q), NAN, dtype=torch.float32), fill=7, **layout)
            engine.run_into(q, k, v, out=out, lse=lse, cu_seqlens_q=offsets)
            check_attention(out, lse, q, k, v, cu_seqlens_q=offsets)
            assert surroundings_hold(out, 7)
            assert surroundings_hold(lse, 7)

    @pytest.mark.parametrize(
        ("name", "values"),
        [
            ("cu_seqlens_q", [-5, 100, 200, 10_000]),
            ("cu_seqlens_q", [-(2**63), 50, 2**32 + 60, 2**63 - 1]),
            ("cu_seqlens_q", [INT32_MAX] * 4),
            ("cu_seqlens_k", [-(2**31), -1, 250, INT32_MAX]),
            ("cu_seqlens_k", [280, 10, 290, 0]),
            ("seqlens_q", [-1, 101, INT32_MAX]),
            ("seqlens_k", [2**32 + 5, -(2**63), 2**63 - 1]),
        ],
        ids=str,
    )
    def test_corrupt_offsets_and_lengths_are_clamped(self, engine, name, values):
        q, k, v, options = engine.packed([100] * 3, [100] * 3)
        wide = not all(-(2**31) <= value <= INT32_MAX for value in values)
        options[name] = engine.ints(values, torch.int64 if wide else torch.int32)
        out = embed(torch.full_like(q, NAN), fill=7)
        engine.check(*(embed(x) for x in (q, k, v)), out=out, causal=True, **options)
        assert surroundings_hold(out, 7)

    @pytest.mark.parametrize(
        "offsets", [[300, 200, 100, 0], [0, 300, 0, 300], [0, 300] * 200, [150, -7, 10**9, 20]]
    )
    def test_query_offsets_that_fall_stay_in_bounds(self, engine, offsets):
        """Such sequences share rows, so the values are unspecified. NaN would show a stray read."""
        q, k, v = (embed(x) for x in engine.qkv(None, 300, 300, d=16))
        out = embed(torch.zeros_like(q), fill=7)
        lse = embed(q.new_zeros(lse_shape(q), dtype=torch.float32), fill=7)
        engine.run_into(q, k, v, out=out, lse=lse, cu_seqlens_q=engine.ints(offsets))
        assert out.isfinite().all()
        assert surroundings_hold(out, 7)
        assert surroundings_hold(lse, 7)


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
            print(instride.attention(x, x, x).sum(), "torch" in sys.modules)
        """)
        assert loaded == "16.0 False"

    def test_work_goes_on_the_current_stream(self, gpu_engine):
        q, k, v = gpu_engine.qkv(2, 300, 300)
        expected = gpu_engine.check(q, k, v)
        late_q = torch.full_like(q, NAN)
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            # A first allocation on a stream can wait for the device, which would hide a race.
            gpu_engine.run(late_q, k, v)
            torch.cuda.synchronize()
            occupy_current_stream()
            result = gpu_engine.run(late_q.copy_(q), k, v)
        side.synchronize()
        assert same_bits(result, expected)

    @pytest.mark.parametrize(("length", "calls_each"), [(60, 400), (600, 10)])
    def test_threads_and_streams_run_at_once(self, engine, length, calls_each):
        """Small cpu calls run side by side on their callers' threads; large ones share a pool."""
        threads = 4
        calls = [engine.packed([length, 7 * i, 9], [length, 30, i]) for i in range(threads)]
        expected = [engine.check(q, k, v, causal=True, **offsets) for q, k, v, offsets in calls]
        together = threading.Barrier(threads)

        def work(call):
            q, k, v, offsets = call
            together.wait()
            with torch.cuda.stream(torch.cuda.Stream()) if q.is_cuda else contextlib.nullcontext():
                return [engine.run(q, k, v, causal=True, **offsets) for _ in range(calls_each)]

        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(work, calls))
        if engine.device.type == "cuda":
            torch.cuda.synchronize()
        for repeats, wanted in zip(results, expected, strict=True):
            for outputs, one in zip(zip(*repeats, strict=True), wanted, strict=True):
                assert same_bits(torch.stack(outputs), one.expand(calls_each, *one.shape))

    def test_a_threads_first_cuda_work_may_be_attention(self, gpu_engine):
        q, k, v = gpu_engine.qkv(1, 100, 100)
        out, lse = (torch.full_like(x, NAN) for x in gpu_engine.run(q, k, v))
        workspace = gpu_engine.floats([0] * (gpu_engine.explain(q, k, v).workspace_bytes // 4))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(
                gpu_engine.run_into, q, k, v, out=out, lse=lse, workspace=workspace
            ).result()
        check_attention(out, lse, q, k, v)

    def test_other_threads_run_while_the_cpu_engine_works(self):
        x = np.ones((1, 2048, 8, 64), np.float32)
        instride.attention(x[:, :1], x, x)  # Imports let go of the interpreter too.
        out, finished = np.empty_like(x), []
        worker = threading.Thread(
            target=lambda: finished.append(instride.attention(x, x, x, out=out))
        )
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1000)  # Now a thread keeps the interpreter until it lets go.
        try:
            worker.start()
            ran_meanwhile = not finished
            worker.join()
        finally:
            sys.setswitchinterval(interval)
        assert ran_meanwhile
        assert np.allclose(out, 1)
