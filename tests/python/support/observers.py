"""Watches a call of any family from outside, for the promises of docs/contract.md.

A call has the methods of `harness.Forward`.
"""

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

import pytest
import torch
from torch.overrides import TorchFunctionMode

import instride
from instride._operation import OPERATIONS
from support.harness import GUARD, INF, NAN, Operators, blank_like, embed, surroundings_hold

INT32_MAX = 2**31 - 1
POISONS = [NAN, INF, 6e4]


def guarded(outputs, **layout):
    return {name: embed(x, fill=GUARD, **layout) for name, x in outputs.items()}


def guarded_workspace(call, word=0, **changes):
    words = -(-call.explain(**changes).workspace_bytes // 4)
    return embed(call.engine.ints([word]).expand(words).view(torch.float32), fill=GUARD)


def record_operations(monkeypatch):
    """Returns a list, which gains an operation's name whenever the extension runs it."""
    calls = []
    for name, operation in OPERATIONS.items():

        def spy(*arguments, name=name, run=operation.run):
            calls.append(name)
            return run(*arguments)

        monkeypatch.setattr(operation, "run", spy)
    return calls


def record_option(monkeypatch, name, option):
    """Returns a list, which gains this option's value whenever the extension runs the operation."""
    operation, values = OPERATIONS[name], []

    def spy(*arguments, run=operation.run):
        values.append(arguments[2][operation.options.index(option)])
        return run(*arguments)

    monkeypatch.setattr(operation, "run", spy)
    return values


@contextlib.contextmanager
def deterministic_algorithms(setting=True):
    torch.use_deterministic_algorithms(setting)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def in_new_process(code):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def kilobytes_grown(code):
    """How far a new process's peak memory rises in `step(2**19)`, which `code` defines."""
    measurement = """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        step(1000)
        before = peak()
        step(2**19)
        print(peak() - before)
    """
    return int(in_new_process(textwrap.dedent(code) + textwrap.dedent(measurement)))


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


def launched_kernels(call):
    """The launch parameters of each node of the call's graph, all of which must be kernels."""
    driver = pytest.importorskip("cuda.bindings.driver")
    graph, _ = capture(call.run)
    handle = driver.CUgraph(graph.raw_cuda_graph())
    _, count = ask_driver(driver.cuGraphGetNodes, handle)
    nodes = ask_driver(driver.cuGraphGetNodes, handle, count)[0]
    types = {ask_driver(driver.cuGraphNodeGetType, node)[0].name for node in nodes}
    assert types == {"CU_GRAPH_NODE_TYPE_KERNEL"}
    return [ask_driver(driver.cuGraphKernelNodeGetParams, node)[0] for node in nodes]


def assert_launches_only_kernels_that_fit(call):
    """And waits for nothing. sm80's must fit the smallest shared memory of its cards."""
    kernels = launched_kernels(call)
    if call.engine.name == "sm80":
        assert max(kernel.sharedMemBytes for kernel in kernels) <= 99 * 1024
    assert_sync_debug_mode_finds_nothing(call)
    assert_may_be_a_threads_first_cuda_work(call)


def _occupy_current_stream():
    """For about a quarter of a second."""
    torch.cuda._sleep(500_000_000)


class _Methods(TorchFunctionMode):
    """Records each tensor method that is called. Some, such as tolist, run no operator."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.__name__)
        return function(*args, **(kwargs or {}))


def assert_pytorch_only_allocates_outputs_and_workspace(call):
    workspace = call.explain().workspace_bytes
    with Operators() as operators:
        results = call.run()
    assert {name for name, _ in operators.seen} <= {"empty", "new_empty", "empty_like"}
    assert sum(size for _, size in operators.seen) == sum(x.nbytes for x in results) + workspace


def assert_device_allocator_sees_only_workspace(call):
    outputs, workspace = call.blank_outputs(), call.explain().workspace_bytes
    gc.collect()
    before = torch.cuda.memory_stats()
    call.run_into(**outputs)
    after = torch.cuda.memory_stats()
    grown = {name: after[name] - before[name] for name in before}
    assert grown["requested_bytes.all.allocated"] == workspace
    assert grown["requested_bytes.all.current"] == 0


def assert_explain_names_the_engine_that_runs(call):
    with Operators() as operators:
        assert call.explain().engine == call.engine.name
    assert operators.seen == []
    assert call.agree(call.run(engine=None), call.run(engine=call.explain(engine=None).engine))
    with pytest.raises(instride.Unsupported):
        call.run(engine="sm80" if call.engine.name == "cpu" else "cpu")


def assert_workspace_may_hold_anything(call):
    expected = call.check()
    for garbage in [0, -1, 0x7FC07FC0, 3, INT32_MAX]:
        workspace = guarded_workspace(call, garbage)
        for _ in range(2):
            results = call.run_into(workspace=workspace, **call.blank_outputs())
            assert call.agree(results, expected), garbage
        assert surroundings_hold(workspace, GUARD)


def assert_no_value_is_read_through_pytorch(call):
    with _Methods() as methods:
        call.run()
    layout, allocation = (
        {"__get__", "is_neg", "is_contiguous", "stride"},
        {"new_empty", "empty_like"},
    )
    assert methods.seen <= layout | allocation


def assert_sync_debug_mode_finds_nothing(call):
    probe = call.engine.ints([0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        result = call.run()
        with pytest.raises(RuntimeError, match="synchroniz"):
            probe.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    call.judge(result)


def assert_returns_while_stream_is_busy(call):
    """Sync debug mode sees only PyTorch's waits. This would see the library's own."""
    call.run()
    earlier_work = torch.cuda.Event()
    _occupy_current_stream()
    earlier_work.record()
    call.run()
    assert not earlier_work.query()


def assert_new_sizes_cost_what_old_ones_do(call_of_size):
    def seconds(size):
        call = call_of_size(size)
        start = time.perf_counter()
        call.run()
        return time.perf_counter() - start

    seconds(200)
    new, old = zip(*((seconds(size), seconds(size)) for size in range(20, 81)), strict=True)
    assert statistics.median(new) < 2 * statistics.median(old)


def assert_explain_allocates_and_writes_nothing(call, outputs):
    with Operators() as operators:
        explanation = call.explain()
        assert call.explain(**outputs) == explanation
    assert operators.seen == []
    assert all(x.isnan().all() for x in outputs.values())
    assert explanation.engine == call.engine.name


def assert_work_goes_on_current_stream(call, name):
    """The argument `name` gets its values late, on a side stream."""
    expected = call.check()
    late = blank_like(call.arguments[name])
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        # A first allocation on a stream can wait for the device, which would hide a race.
        call.run(**{name: late})
        torch.cuda.synchronize()
        _occupy_current_stream()
        result = call.run(**{name: late.copy_(call.arguments[name])})
    side.synchronize()
    assert call.agree(result, expected)


def assert_threads_and_streams_run_at_once(calls, times):
    expected = [call.check() for call in calls]
    on_gpu = calls[0].engine.device.type == "cuda"
    together = threading.Barrier(len(calls))

    def work(call):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            return [call.run() for _ in range(times)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(work, calls))
    if on_gpu:
        torch.cuda.synchronize()
    for call, repeats, wanted in zip(calls, results, expected, strict=True):
        stacked = tuple(torch.stack(outputs) for outputs in zip(*repeats, strict=True))
        assert call.agree(stacked, tuple(x.expand(times, *x.shape) for x in wanted))


def assert_may_be_a_threads_first_cuda_work(call):
    workspace = guarded_workspace(call)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(call.run_into, workspace=workspace, **call.blank_outputs())
    call.judge(work.result())


def assert_other_threads_run_during(work):
    finished = []
    worker = threading.Thread(target=lambda: finished.append(work()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now a thread keeps the interpreter until it lets go.
    try:
        worker.start()
        ran_meanwhile = not finished
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile and finished
