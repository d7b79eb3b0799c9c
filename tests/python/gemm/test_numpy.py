"""The GEMMs on NumPy arrays."""

import ml_dtypes
import numpy as np
import pytest
import torch

import instride
from frameworks.test_numpy import each_type, randn, to_torch
from instride._reference import check_gemm

M, H, N, G = 37, 24, 10, 3
OFFSETS = np.array([5, 5, 33])
IDS = np.arange(2 * M, dtype=np.int32).reshape(M, 2) % 5 - 1


def judge(results, function, *tensors, **options):
    check_gemm(
        {name: to_torch(x) for name, x in results.items()},
        function,
        *map(to_torch, tensors),
        **{name: to_torch(x) for name, x in options.items()},
    )


def layer(dtype):
    """x, and w1 and w2 as transposed views."""
    w1, w2 = randn(G, 2 * N, H, dtype=dtype), randn(G, H, N, dtype=dtype)
    return randn(M, H, dtype=dtype), w1.swapaxes(1, 2), w2.swapaxes(1, 2)


@each_type
def test_results_are_new_compact_arrays(dtype):
    x, w1, w2 = layer(dtype)
    for function, arguments, shape in [
        (instride.matmul, (x, w1[0]), (M, 2 * N)),
        (instride.grouped_matmul, (x, w1, OFFSETS), (M, 2 * N)),
        (instride.grouped_matmul, (x.T, x[:, :N], OFFSETS), (G, H, N)),
        (instride.grouped_glu, (x, w1, OFFSETS), (M, N)),
        (instride.grouped_mlp, (x, w1, w2, OFFSETS), (M, H)),
        (instride.moe, (x, w1, w2, IDS, None), (M, H)),
    ]:
        out = function(*arguments)
        assert (type(out), out.dtype, out.shape) == (np.ndarray, dtype, shape)
        assert out.flags.c_contiguous and out.flags.owndata
        judge({"out": out}, function, *arguments)
        assert instride.explain(function, *arguments).engine == "cpu"


@each_type
def test_reversed_broadcast_and_read_only_arrays(dtype):
    a, b = np.flip(randn(M, H, dtype=dtype)), np.broadcast_to(randn(N, dtype=dtype), (G, H, N))
    old, bias = randn(M, N), np.flip(randn(G, N))
    out, options = np.flip(np.flip(old).copy()), {"alpha": 2, "beta": np.float32(0.5), "bias": bias}
    offsets = OFFSETS[::-1].copy()[::-1]
    assert instride.grouped_matmul(a, b, offsets, out=out, **options) is out
    judge({"out": out}, instride.grouped_matmul, a, b, offsets, out=old, **options)


@pytest.mark.parametrize("spelling", [np.float32, np.dtype("float32"), "float32"])
def test_out_dtype(spelling):
    a, b = randn(M, H, dtype=np.float16), randn(H, N, dtype=np.float16)
    out = instride.matmul(a, b, out_dtype=spelling)
    assert out.dtype == np.float32
    np.testing.assert_allclose(out, a.astype(np.float64) @ b, atol=1e-5)


@pytest.mark.parametrize(
    "out_dtype, words",
    [
        (np.float64, "out_dtype is float64"),
        (ml_dtypes.bfloat16, "out_dtype is bfloat16; it must be float32 or a's type, float16"),
        (torch.float32, "out_dtype must be a dtype"),
        (3, "out_dtype must be a dtype"),
    ],
)
def test_a_bad_out_dtype_is_named(out_dtype, words):
    a = randn(4, 4, dtype=np.float16)
    with pytest.raises(TypeError, match=words):
        instride.matmul(a, a, out_dtype=out_dtype)


@each_type
@pytest.mark.parametrize("routed", [False, True])
def test_a_training_step(dtype, routed):
    x, w1, w2 = layer(dtype)
    if routed:
        forward, backward, name = instride.moe, instride.moe_backward, "expert_weights"
        rest = {"expert_ids": IDS, name: randn(M, 2)}
    else:
        forward, backward, name = instride.grouped_mlp, instride.grouped_mlp_backward, "probs"
        rest = {"offsets": OFFSETS, name: randn(M)}
    c, dout = np.zeros((rest[name].size, 2 * N), dtype), randn(H, M, dtype=dtype).T
    judge({"out": forward(x, w1, w2, **rest, c=c), "c": c}, forward, x, w1, w2, **rest)

    optional = {"d" + name: np.full_like(rest[name], np.nan)}
    dx, dw1, dw2 = backward(dout, x, w1, w2, c=c, **rest, **optional)
    assert (dw1.strides, dw2.strides) == (w1.strides, w2.strides)
    results = {"dx": dx, "dw1": dw1, "dw2": dw2} | optional
    judge(results, backward, dout, x, w1, w2, c=c, **rest)


def test_the_six_gemms_one_by_one_make_the_mlp():
    x, w1, w2 = layer(np.float32)
    probs, dout = randn(M), randn(H, M).T
    c, again = np.empty((M, 2 * N), np.float32), np.empty((M, N), np.float32)
    a = instride.grouped_glu(x, w1, OFFSETS, probs=probs, c=c)
    out = instride.grouped_matmul(a, w2, OFFSETS)
    judge({"out": out}, instride.grouped_mlp, x, w1, w2, OFFSETS, probs=probs)

    dc = instride.grouped_glu_backward(dout, w2, OFFSETS, c, probs=probs, a=again)
    results = {
        "dx": instride.grouped_matmul(dc, w1.swapaxes(1, 2), OFFSETS),
        "dw1": instride.grouped_matmul(x.T, dc, OFFSETS),
        "dw2": instride.grouped_matmul(again.T, dout, OFFSETS),
    }
    judge(results, instride.grouped_mlp_backward, dout, x, w1, w2, OFFSETS, c, probs=probs)


def test_what_numpy_alone_can_get_wrong_is_named():
    x, w1, w2 = layer(np.float32)
    with pytest.raises(TypeError, match="expert_weights is a masked array"):
        instride.moe(x, w1, w2, IDS, np.ma.masked_less(randn(M, 2), 0))
    with pytest.raises(TypeError, match=r"w must be a numpy\.ndarray in this call"):
        instride.grouped_matmul(x, to_torch(w1), OFFSETS)
    c = np.zeros((M, 2 * N), np.float32)
    c.flags.writeable = False
    with pytest.raises((ValueError, TypeError), match=r"^c .*read-?only"):
        instride.grouped_mlp(x, w1, w2, OFFSETS, c=c)


def test_preferred_row_stride():
    x = randn(M, H)
    assert (instride.preferred_row_stride(x), instride.preferred_row_stride(x, 7)) == (H, 7)
    with pytest.raises(ValueError, match=r"like has shape \(\)"):
        instride.preferred_row_stride(np.zeros((), np.float32))
    with pytest.raises(TypeError, match="columns must be an integer"):
        instride.preferred_row_stride(x, 1.5)
