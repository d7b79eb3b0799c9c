"""A short tour of the serving kernels' paths, for running under compute-sanitizer."""

import pytest
import torch

from support.harness import Forward
from support.serving import Append, Merge, MergeBackward, on_host, parts, served

pytestmark = pytest.mark.small

LENGTHS = [(1, 1100), (70, 150), (0, 5), (5, 40), (1, 0)]


def check_with_tight_buffers(call):
    """Each cache is an allocation of its own, so the sanitizer sees its ends."""
    compact = {x: call.arguments[x].contiguous().clone() for x in "kv"}
    call.judge(call.run(**compact))


@pytest.mark.parametrize(("d", "dv"), [(32, 32), (64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("e4m3", [None, "each"])
def test_each_tile_shape(engine, d, dv, e4m3):
    dtype = torch.float16 if d in (64, 192) else torch.bfloat16
    check_with_tight_buffers(served(engine, LENGTHS, d=d, dv=dv, dtype=dtype, e4m3=e4m3))


@pytest.mark.parametrize("page_size", [None, 1, 100])
def test_options(engine, page_size):
    options = {"window": (600, None), "softcap": 9.0, "sinks": engine.randn(4)}
    options |= {"bias": engine.randn(70, 1100), "dropout": 0.1, "seed": 1, "deterministic": True}
    check_with_tight_buffers(served(engine, LENGTHS, page_size=page_size, gap=2, **options))


@pytest.mark.parametrize(("d", "e4m3"), [(33, None), (50, "one"), (512, None)])
def test_unaligned_and_wide_rows(any_layout_engine, d, e4m3):
    check_with_tight_buffers(served(any_layout_engine, LENGTHS, d=d, e4m3=e4m3, packed=False))


def test_entries_and_lengths_out_of_range(engine):
    q, k, v = engine.randn(80, 4, 64), *(engine.randn(3, 16, 2, 64) for _ in "kv")
    options = {"page_table": engine.ints([[-7, 3, 2**31 - 1]] * 2)}
    options |= {
        "cu_seqlens_q": engine.ints([-9, 1, 999]),
        "seqlens_k": engine.ints([49, 2**31 - 1]),
    }
    call = Forward(engine, q, k, v, **options)
    Forward(engine, *on_host(call.qkv), **on_host(options)).judge(on_host(call.run()))


@pytest.mark.parametrize("e4m3", [None, "each"])
def test_append(engine, e4m3):
    Append(engine, [(1, 40), (20, 33), (0, 5), (4, 2)], e4m3=e4m3, gap=1).check()
    Append(engine, [(3, 40), (3, 3)], page_size=None, packed=False, e4m3=e4m3, d=24).check()


@pytest.mark.parametrize("d", [7, 128])
def test_merge(engine, d):
    tensors = parts(engine, (2, 9, 3, d), (torch.bfloat16, torch.float32))
    Merge(engine, tensors).check()
    MergeBackward(engine, tensors).check()
