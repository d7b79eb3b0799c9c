"""A short tour of the kernels' paths, for running under compute-sanitizer.

With PYTORCH_NO_CUDA_MEMORY_CACHING=1 each tensor is an allocation of its own, so the sanitizer
sees its ends. The reference runs on the CPU, where the sanitizer does not slow it.
"""

import pytest
import torch

from support.harness import NAN, embed
from support.reference import check_attention

pytestmark = pytest.mark.small


def check_on_cpu(engine, *tensors, out=None, **options):
    results = engine.run(*tensors, out=out, **options)
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in options.items()}
    check_attention(*(x.cpu() for x in (*results, *tensors)), **options)


@pytest.mark.parametrize(
    ("d", "dv"),
    [(24, 24), (64, 64), (72, 72), (128, 128), (160, 160), (192, 128), (192, 192), (256, 256)],
)
def test_each_tile_shape(engine, dtype, d, dv):
    check_on_cpu(engine, *engine.qkv(1, 130, 270, 2, 2, d, dv, dtype), causal=True)
    q, k, v, offsets = engine.packed([70, 0, 3], [150, 2, 0], d=d, dv=dv, dtype=dtype)
    options = {
        "window": (60, 5),
        "softcap": 9.0,
        "sinks": engine.randn(4, dtype=torch.float32),
        "bias": engine.randn(70, 150, dtype=dtype),
        "alibi_slopes": engine.floats([0.1, 0.2, 0.0, 0.05]),
    }
    check_on_cpu(engine, q, k, v, **options, **offsets)


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("deterministic", [False, True], ids=["128 rows", "192 rows"])
def test_each_height_of_a_plain_tile(engine, d, deterministic):
    check_on_cpu(engine, *engine.qkv(1, 300, 333, d=d), causal=True, deterministic=deterministic)


def test_a_mask_whose_last_row_ends_inside_a_chunk(engine):
    check_on_cpu(engine, *engine.qkv(1, 70, 131, 2, 1), bias=engine.keep_mask(70, 131))


def test_unused_rows_and_a_strided_output(engine):
    q, k, v = engine.qkv(None, 90, 200, heads=6, d=20)
    check_on_cpu(
        engine,
        *(q, k, v),
        out=embed(torch.full_like(q, NAN), step=2, shift=1),
        cu_seqlens_q=engine.ints([3, 50, 80], torch.int64),
        cu_seqlens_k=engine.ints([0, 30, 200]),
        seqlens_q=engine.ints([40, 30]),
        seqlens_k=engine.ints([7, 170]),
        bias=engine.keep_mask(2, 1, 47, 170),
    )


def test_offsets_and_lengths_out_of_range(engine):
    offsets, lengths = engine.ints([-9, 40, 2**31 - 1]), engine.ints([1000, 2**31 - 1])
    check_on_cpu(engine, *engine.qkv(None, 90, 90), cu_seqlens_q=offsets, seqlens_k=lengths)


def test_no_keys(engine):
    check_on_cpu(engine, *engine.qkv(2, 5, 0))


def test_several_tiles_for_each_block(engine):
    check_on_cpu(engine, *engine.qkv(150, 3, 20, heads=2, d=16), causal=True)


@pytest.mark.parametrize("d", [33, 100, 201, 511, 512])
def test_unaligned_and_wide_rows(any_layout_engine, d):
    tensors = any_layout_engine.qkv(1, 70, 90, heads=2, d=d)
    check_on_cpu(any_layout_engine, *(x.contiguous() for x in tensors), causal=True)
