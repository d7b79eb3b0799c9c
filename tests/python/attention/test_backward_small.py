"""A short tour of the backward kernels' paths, for compute-sanitizer. See test_small.py."""

import pytest
import torch

from support.harness import embed
from support.kernels import forcing

pytestmark = pytest.mark.small


def check_on_cpu(engine, *tensors, step=1, **options):
    call = engine.call(*tensors, **options)
    outputs = call.blank_outputs()
    if step > 1:
        outputs = {name: embed(x, step=step, shift=1) for name, x in outputs.items()}
    results = call.run_into(**outputs)
    call.qkv = [x.cpu() for x in call.qkv]
    for named in (call.arguments, call.options):
        named |= {name: x.cpu() for name, x in named.items() if torch.is_tensor(x)}
    call.judge([x.cpu() for x in results])


@pytest.mark.parametrize(
    ("d", "dv"), [(64, 64), (72, 72), (128, 128), (160, 160), (192, 128), (192, 192), (256, 256)]
)
def test_each_tile_shape(backward, d, dv):
    check_on_cpu(backward, *backward.qkv(1, 130, 270, 2, 1, d, dv), causal=True)
    q, k, v, offsets = backward.packed([70, 0, 3], [150, 2, 0], heads=2, d=d, dv=dv)
    options = {
        "window": (60, 5),
        "softcap": 9.0,
        "sinks": backward.randn(2, dtype=torch.float32),
        "bias": backward.randn(70, 150),
        "alibi_slopes": backward.floats([0.1, 0.0]),
        "dropout": 0.2,
        "seed": backward.ints([1], torch.int64),
    }
    check_on_cpu(backward, q, k, v, use_lse=True, **options, **offsets)


@pytest.mark.parametrize("d", [64, 128])
def test_long_rows(backward, d):
    check_on_cpu(backward, *backward.qkv(1, 70, 4100, 2, 1, d), causal=True)


@pytest.mark.parametrize("kernel", ["attention_bwd_d64", "attention_bwd_d64_fused"])
def test_tiles_of_keys_split_along_the_queries(backward, kernel):
    queries, keys, step = (300, 2100, 1) if "fused" in kernel else (520, 40, 2)
    with forcing(kernel, "attention_bwd_reduce_dkv"):
        check_on_cpu(backward, *backward.qkv(1, queries, keys, 4, 1, 60), step=step)


def test_the_preprocess_inside_the_dq_pass(backward):
    with forcing("attention_bwd_d64", "attention_bwd_inline_preprocess"):
        check_on_cpu(backward, *backward.qkv(90, 15, 50, 16, 16, 8), use_lse=True)


def test_a_mask_whose_last_row_ends_inside_a_chunk(backward):
    check_on_cpu(backward, *backward.qkv(1, 70, 131, 2, 1), bias=backward.keep_mask(70, 131))


def test_unused_rows_corrupt_lengths_and_strided_gradients(backward):
    check_on_cpu(
        backward,
        *backward.qkv(None, 90, 200, heads=6, d=20, dtype=torch.float16),
        step=2,
        cu_seqlens_q=backward.ints([3, 50, 80], torch.int64),
        cu_seqlens_k=backward.ints([-9, 30, 2**31 - 1]),
        seqlens_q=backward.ints([40, 1000]),
        seqlens_k=backward.ints([7, 160]),
    )


def test_no_keys_and_no_queries(backward):
    check_on_cpu(backward, *backward.qkv(2, 5, 0))
    check_on_cpu(backward, *backward.qkv(2, 0, 5))


def test_several_tiles_for_each_block(backward):
    check_on_cpu(backward, *backward.qkv(150, 3, 20, heads=2, d=16), causal=True)


@pytest.mark.parametrize("d", [33, 511])
def test_unaligned_and_wide_rows(any_layout_backward, d):
    q, k, v = (x.contiguous() for x in any_layout_backward.qkv(1, 70, 90, heads=2, d=d))
    dout = any_layout_backward.randn(*q.shape)
    check_on_cpu(any_layout_backward, q, k, v, dout=dout, causal=True)
