"""What is CuPy's own: its streams, its graphs, its pools and its strides."""

import numpy as np
import pytest
import torch

import instride
from instride._reference import check_gemm
from support import frameworks
from support.frameworks import ints, randn
from support.reference import check_attention, check_gradients

pytestmark = pytest.mark.filterwarnings("ignore::instride.LayoutWarning")


@pytest.fixture(params=frameworks.only(frameworks.CuPy))
def fw(request):
    return frameworks.start(request)


def operands():
    return tuple(randn(2, 200, 2, 64, dtype=torch.float16, seed=seed) for seed in range(4))


def step(dout, q, k, v, **options):
    out, lse = instride.attention(q, k, v, return_lse=True, **options)
    return out, lse, *instride.attention_backward(dout, q, k, v, out, lse, **options)


def check_step(results, dout, q, k, v, **options):
    check_attention(*results[:2], q, k, v, **options)
    check_gradients(dict(zip("qkv", results[2:], strict=True)), dout, q, k, v, **options)


def test_work_goes_on_the_current_stream_and_waits_for_nothing(fw):
    cuda, tensors = fw.module.cuda, operands()
    dout, q, k, v = fw.put(tensors)
    late = fw.put(torch.zeros_like(tensors[1]))
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        # A first allocation on a stream can wait for the device, which would hide a race.
        step(dout, late, k, v)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(500_000_000)
        slept = stream.record()
        late.data.copy_from_device_async(q.data, q.nbytes, stream)
        results = step(dout, late, k, v)
        has_waited = slept.done
        stream.synchronize()
    assert not has_waited
    check_step(fw.get(results), *tensors)


def test_a_graph_is_replayed_with_new_lengths(fw):
    cuda, tensors = fw.module.cuda, operands()
    arrays, lengths = fw.put(tensors), fw.put(ints(200, 200))
    cuda.Device().synchronize()
    pool = cuda.MemoryPool()
    with cuda.using_allocator(pool.malloc), cuda.Stream(non_blocking=True) as stream:
        step(*arrays, seqlens_k=lengths)
        stream.begin_capture()
        try:
            results = step(*arrays, seqlens_k=lengths)
        finally:
            graph = stream.end_capture()
    for values in (ints(17, 130), ints(200, 1)):
        lengths.set(values.numpy())
        cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()
        check_step(fw.get(results), *tensors, seqlens_k=values)


def test_a_capture_with_the_default_pool_is_refused(fw):
    cuda, tensors = fw.module.cuda, operands()
    arrays = fw.put(tensors)
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        out, lse, *_ = step(*arrays)
        stream.begin_capture()
        try:
            with pytest.raises(instride.Unsupported, match="default pool"):
                instride.attention(*arrays[1:])
            with pytest.raises(instride.Unsupported, match="default pool"):
                instride.attention_backward(*arrays, out, lse)
        finally:
            stream.end_capture()
        results = step(*arrays)
        stream.synchronize()
    check_step(fw.get(results), *tensors)


def test_results_and_workspace_come_from_the_pool(fw):
    cuda, arrays = fw.module.cuda, fw.put(operands())
    pool = cuda.MemoryPool()
    with cuda.using_allocator(pool.malloc):
        results = step(*arrays)
    cuda.Device().synchronize()
    out, lse = results[:2]
    workspace = instride.explain(instride.attention_backward, *arrays, out, lse).workspace_bytes
    assert pool.used_bytes() == sum(x.data.mem.size for x in results)
    assert pool.total_bytes() >= pool.used_bytes() + workspace


def test_negative_strides(fw):
    a, b = randn(40, 64), randn(64, 48)
    out = instride.matmul(fw.put(a)[::-1], fw.put(b)[::-1, ::-1])
    check_gemm({"out": fw.get(out)}, instride.matmul, a.flip(0), b.flip(0, 1))


def test_a_stride_within_an_element_is_refused(fw):
    a = fw.put(randn(8, 8, dtype=torch.float16))
    odd = fw.module.ndarray((4, 8), np.float16, a.data, (17, 2))
    with pytest.raises(TypeError, match=r"^a .*stride of 17 bytes"):
        instride.matmul(odd, a)
