"""NumPy arrays, and the package's surface."""

import inspect
import re
import sys
import tracemalloc
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import instride
from instride._operation import OPERATIONS
from support.reference import check_attention, check_gradients

TYPES = {np.float32: torch.float32, np.float16: torch.float16, ml_dtypes.bfloat16: torch.bfloat16}


def randn(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def qkv(dtype=np.float32):
    q, k = randn(2, 70, 4, 24, dtype=dtype), randn(2, 90, 2, 24, dtype=dtype)
    return q, k, randn(2, 90, 2, 40, dtype=dtype)


def to_torch(x):
    if not isinstance(x, np.ndarray):
        return x
    if x.dtype.type in TYPES:
        return torch.from_numpy(x.astype(np.float32, order="C")).to(TYPES[x.dtype.type])
    return torch.from_numpy(x.copy())


def check(*tensors, out=None, **options):
    results = instride.attention(*tensors, out=out, return_lse=True, **options)
    options = {name: to_torch(x) for name, x in options.items()}
    check_attention(*map(to_torch, (*results, *tensors)), **options)
    return results


each_type = pytest.mark.parametrize("dtype", TYPES)


@each_type
def test_results_are_new_compact_arrays(dtype):
    out, lse = check(*qkv(dtype), causal=True, sinks=randn(4, dtype=dtype))
    assert (type(out), out.dtype, out.shape) == (np.ndarray, dtype, (2, 70, 4, 40))
    assert (type(lse), lse.dtype, lse.shape) == (np.ndarray, np.float32, (2, 4, 70))
    assert all(x.flags.c_contiguous and x.flags.owndata and x.flags.writeable for x in (out, lse))


@each_type
def test_negative_strides_everywhere(dtype):
    q, k, v = (np.flip(x[0]) for x in qkv(dtype))
    out = np.flip(np.full((70, 4, 40), np.nan, dtype))
    result, _ = check(
        *(q, k, v),
        out=out,
        cu_seqlens_q=np.array([68, 30, 1])[::-1],
        cu_seqlens_k=np.array([90, 7, 0], np.int32)[::-1],
        seqlens_k=np.array([80, 5])[::-1],
        bias=np.flip(randn(70, 90) > 0),
        sinks=randn(4)[::-1],
        alibi_slopes=np.flip(abs(randn(2, 4, dtype=dtype))),
    )
    assert result is out


@each_type
def test_read_only_and_broadcast_inputs(dtype):
    q, k, v = qkv(dtype)
    q.flags.writeable = False
    check(q, np.broadcast_to(k[:1], k.shape), v, bias=np.broadcast_to(randn(90), (70, 90)))


@each_type
def test_nothing_is_copied(dtype):
    q = randn(1, 2, 2, 64, dtype=dtype)
    k = np.flip(randn(1, 8192, 4, 64, dtype=dtype)[:, :, ::2])
    workspace = instride.explain(instride.attention, q, k, k).workspace_bytes
    tracemalloc.start()
    try:
        instride.attention(q, k, k)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert workspace <= peak < workspace + k.nbytes // 16


@each_type
def test_backward_writes_a_fused_buffer_through_negative_strides(dtype):
    q, k, v = np.split(np.flip(randn(2, 70, 8, 24, dtype=dtype)), [4, 6], axis=2)
    options = {"causal": True, "sinks": randn(4), "dropout": 0.25, "seed": np.uint64(2**63 + 1)}
    out, lse = instride.attention(q, k, v, return_lse=True, **options)
    dout, dsinks = np.flip(randn(*out.shape, dtype=dtype)), np.full(4, np.nan, np.float32)
    dq, dk, dv = np.split(np.flip(np.full((2, 70, 8, 24), np.nan, dtype)), [4, 6], axis=2)
    outputs = {"dq": dq, "dk": dk, "dv": dv, "dsinks": dsinks}
    assert instride.attention_backward(dout, q, k, v, out, lse, **outputs, **options)[0] is dq
    options |= {"sinks": to_torch(options["sinks"]), "seed": 2**63 + 1}
    gradients = {name[1:]: to_torch(x) for name, x in outputs.items()}
    check_gradients(gradients, *map(to_torch, (dout, q, k, v)), **options)

    dk.flags.writeable = False
    with pytest.raises(ValueError, match="dk is read-only"):
        instride.attention_backward(dout, q, k, v, out, lse, dk=dk)
    with pytest.raises(TypeError, match="dout is a masked array"):
        instride.attention_backward(np.ma.array(dout), q, k, v, out, lse)


def test_new_gradients_follow_dense_inputs_and_are_otherwise_compact():
    q, k = randn(2, 4, 9, 8).transpose(0, 2, 1, 3), randn(2, 8, 9, 8).transpose(0, 2, 1, 3)
    k, v = k[:, :, :4], k[:, :, 4:]
    out, lse = instride.attention(q, k, v, return_lse=True)
    dq, dk, _ = instride.attention_backward(out, q, k, v, out, lse)
    assert dq.strides == q.strides
    assert dk.flags.c_contiguous


def test_dropout_without_a_seed_differs_from_call_to_call():
    first, second = (instride.attention(*qkv(), dropout=0.5) for _ in range(2))
    assert not np.array_equal(first, second)


def test_no_reference_is_kept():
    q, k, v = qkv(ml_dtypes.bfloat16)
    before = sys.getrefcount(q)
    instride.attention(q, k, v)
    with pytest.raises(TypeError, match=r"k must be a numpy\.ndarray .*not torch\.Tensor"):
        instride.attention(q, to_torch(k), v)
    assert sys.getrefcount(q) == before


def test_no_batch_and_no_keys():
    q, k, v = qkv()
    assert check(q[:0], k[:0], v[:0])[0].shape == (0, 70, 4, 40)
    assert (check(q, k[:, :0], v[:, :0])[0] == 0).all()


def test_numpy_scalars_serve_as_options():
    given = {"causal": np.True_, "scale": np.float32(0.25), "window": [np.int64(9), None]}
    expected = instride.attention(*qkv(), causal=True, scale=0.25, window=(9, None))
    np.testing.assert_array_equal(instride.attention(*qkv(), **given), expected)


@each_type
def test_a_read_only_out_is_refused(dtype):
    out = np.zeros((2, 70, 4, 40), dtype)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        instride.attention(*qkv(dtype), out=out)
    assert (out == 0).all()


def odd_address(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    ("error", "pattern", "spoil"),
    [
        (TypeError, "k has dtype float64", lambda k: k.astype(np.float64)),
        (TypeError, "k has dtype uint16", lambda k: k.view(np.uint16)),
        (TypeError, "k .*dtype >f4.*byte order", lambda k: k.astype(">f4")),
        (TypeError, "k .*dtype object", lambda k: k.astype(object)),
        (TypeError, "k .*strides", lambda k: np.zeros(k.shape, "f4,u1")["f0"]),
        (TypeError, "k is a masked array", lambda k: np.ma.masked_less(k, 0)),
        (ValueError, "k is misaligned", odd_address),
    ],
)
def test_arrays_that_cannot_be_read_in_place(error, pattern, spoil):
    q, k, v = qkv()
    with pytest.raises(error, match=pattern):
        instride.attention(q, spoil(k), v)


@pytest.mark.parametrize("module", ["tensorflow", "mlx.core"])
def test_a_framework_without_an_adapter_is_named(module):
    foreign = type("Array", (), {"__module__": module, "__dlpack__": None})()
    with pytest.raises(TypeError, match=f"q must be a torch.Tensor or .*, not {module}.Array"):
        instride.attention(foreign, foreign, foreign)


@pytest.mark.parametrize("name", [name for name, op in OPERATIONS.items() if op.pack is None])
def test_every_argument_reaches_the_extension(name, monkeypatch):
    """Each argument is its own name, and must arrive in the slot of that name."""
    operation, function, arrived = OPERATIONS[name], getattr(instride, name), {}

    def run(_operation, tensors, options):
        arrived.update(zip(operation.tensors + operation.options, tensors + options, strict=True))
        return [None] * len(operation.outputs)

    adapter = types.SimpleNamespace(run=run, IMMUTABLE=False)
    monkeypatch.setitem(instride._adapter._by_type, str, adapter)
    arguments = {parameter: parameter for parameter in inspect.signature(function).parameters}
    function(**arguments)
    assert {slot: value for slot, value in arrived.items() if value is not None} == arguments


def test_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", instride.__version__)
