"""What a call does with the state of its thread: signals and CUDA contexts."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import instride
from instride import _core


@contextlib.contextmanager
def alarm(handler, seconds):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def ones(*shape):
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)


def attention(queries, keys):
    return lambda: instride.attention(ones(1, queries, 1, 64), *[ones(1, keys, 1, 64)] * 2)


def attention_backward():
    x = ones(1, 2**17, 1, 64)
    instride.attention_backward(x, x, x, x, x, ones(1, 1, 2**17))


def sparse_attention():
    indices = np.broadcast_to(np.int32(0), (4, 2**28))
    instride.sparse_attention(ones(4, 16, 576), ones(1, 576), indices)


def indexer_topk():
    instride.indexer_topk(ones(2**12, 64, 128), ones(2**22, 128), ones(2**12, 64), 8)


# Each would take minutes.
LONG_CALLS = {
    "attention": attention(2**18, 2**18),
    "attention in one task": attention(1, 2**29),
    "attention_backward": attention_backward,
    "matmul": lambda: instride.matmul(ones(512, 2**24), ones(2**24, 512)),
    "sparse_attention": sparse_attention,
    "indexer_topk": indexer_topk,
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_cpu_call_within_a_second(name):
    attention(300, 300)()
    start = time.monotonic()
    with (
        pytest.raises(KeyboardInterrupt),
        alarm(lambda *_: os.kill(os.getpid(), signal.SIGINT), 0.2),
    ):
        LONG_CALLS[name]()
    assert time.monotonic() - start < 1.2
    assert np.allclose(attention(300, 300)(), 1)


def test_a_signal_handler_may_call_the_library():
    results = []

    def handler(*_):
        results.append(attention(600, 600)())
        raise TimeoutError

    with pytest.raises(TimeoutError), alarm(handler, 0.2):
        LONG_CALLS["attention"]()
    assert np.allclose(results[0], 1)


def test_the_reason_for_no_gpu():
    reason = _core.why_no_gpu()
    assert (reason is None) == (len(_core.devices()) > 1)
    assert reason is None or any(x in reason for x in ("driver", "cpu engine alone", "device"))


@pytest.fixture
def cuda():
    return pytest.importorskip("cuda.bindings.driver")


def checked(result):
    error, *values = result
    assert error == 0, error
    return values[0] if len(values) == 1 else values


def green_context(cuda, sms, flags):
    device = checked(cuda.cuDeviceGet(torch.cuda.current_device()))
    whole = checked(
        cuda.cuDeviceGetDevResource(device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    )
    groups, *_ = checked(cuda.cuDevSmResourceSplitByCount(1, whole, flags, sms))
    description = checked(cuda.cuDevResourceGenerateDesc(groups[:1], 1))
    default_stream = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return checked(
        cuda.cuCtxFromGreenCtx(checked(cuda.cuGreenCtxCreate(description, device, default_stream)))
    )


def every_family(engine):
    """Calls that allocate nothing new on their second run, by name."""
    q, k, v = engine.qkv(2, 300, 300)
    out, lse = instride.attention(q, k, v, return_lse=True)
    long = engine.qkv(1, 1, 5000)
    a, b = engine.randn(64, 8192), engine.randn(8192, 64)  # Split along K, in a large cluster.
    x, w = engine.randn(600, 512), engine.randn(2, 512, 512)
    offsets = engine.ints([200, 600])
    options = {"engine": engine.name}
    return {
        "attention": lambda: instride.attention(q, k, v, **options),
        "backward": lambda: instride.attention_backward(q, q, k, v, out, lse, **options)[2],
        "decode": lambda: instride.attention(*long, **options),
        "matmul": lambda: instride.matmul(a, b, **options),
        "grouped_matmul": lambda: instride.grouped_matmul(x, w, offsets, **options),
    }


@pytest.mark.parametrize("context", ["none", "green", "green of 4 SMs"])
def test_a_call_keeps_the_threads_context(gpu_engine, cuda, context):
    calls = every_family(gpu_engine)
    expected = {name: call().cpu() for name, call in calls.items()}
    torch.cuda.synchronize()
    apart = 1  # CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, whose enum has had two names.
    own = {
        "none": lambda: cuda.CUcontext(0),
        "green": lambda: green_context(cuda, 16, 0),
        "green of 4 SMs": lambda: green_context(cuda, 4, apart),
    }[context]()

    def in_new_thread():
        results = {}
        for name, call in calls.items():
            checked(cuda.cuCtxSetCurrent(own))
            results[name] = call()
            # PyTorch's allocator may give a thread that has no context the primary one.
            assert context == "none" or int(checked(cuda.cuCtxGetCurrent())) == int(own), name
        if context != "none":
            checked(cuda.cuCtxSynchronize())
        return results

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(in_new_thread).result()
    torch.cuda.synchronize()
    for name, result in results.items():
        torch.testing.assert_close(result.cpu(), expected[name], rtol=2**-7, atol=1e-2)
