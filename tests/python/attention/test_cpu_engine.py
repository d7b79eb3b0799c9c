"""What only the `cpu` engine has: threads, instruction sets and conversions in software."""

import os

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import instride
from support.gemm import Call
from support.harness import Engine
from support.processes import in_new_process
from support.reference import check_attention, check_gradients

# The thread count and the instruction set are fixed for a process, so each needs its own.
ATTEND = """
import pickle, sys
import instride

dout, dlse, q, k, v, options = pickle.load(sys.stdin.buffer)
attend = lambda: instride.attention(q, k, v, return_lse=True, **options)
results = attend()
extra = {"dsinks": options["sinks"].copy(), "dbias": options["bias"].copy()}
gradients = instride.attention_backward(dout, q, k, v, *results, dlse=dlse, **extra, **options)
pickle.dump((*results, *gradients, *extra.values()), sys.stdout.buffer)
"""

MULTIPLY = """
import pickle, sys
import instride

results = []
for function, arguments, outputs in pickle.load(sys.stdin.buffer):
    if "w2" in arguments:  # A pickle keeps no strides, so this is transposed here.
        arguments["w2"] = arguments["w2"].mT.copy().mT
    getattr(instride, function)(**arguments, **outputs)
    results.append(list(outputs.values()))
pickle.dump(results, sys.stdout.buffer)
"""

FORK_WHILE_BUSY = """
import os, signal, threading

signal.alarm(60)
expected = attend()[0].tobytes()
agreed = []
callers = [
    threading.Thread(target=lambda: agreed.extend(attend()[0].tobytes() == expected for _ in "abc"))
    for _ in range(3)
]
for caller in callers:
    caller.start()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(attend()[0].tobytes() != expected)
for caller in callers:
    caller.join()
assert os.wait()[1] == 0
assert agreed == [True] * 9
"""


@pytest.fixture(scope="module")
def call():
    """A packed batch with every option, and with sequences for both precisions of arithmetic."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, dtype=np.float32)

    options = {
        "cu_seqlens_q": np.array([3, 420, 420, 431, 690]),
        "window": (150, 20),
        "softcap": 5.0,
        "sinks": normal(6),
        "alibi_slopes": np.abs(normal(6)) / 50,
        "bias": normal(300, 250),  # Its last entries serve the later positions.
        "dropout": 0.2,
        "seed": 1,
    }
    dout, dlse = normal(700, 6, 41), normal(6, 700)
    return dout, dlse, normal(700, 6, 72), normal(700, 2, 72), normal(700, 2, 41), options


@pytest.mark.parametrize("ceiling", ["baseline", "avx2", ""])
def test_each_instruction_set_is_accurate_with_the_same_bits_on_any_threads(call, ceiling):
    alone, shared = (
        in_new_process(ATTEND, call, INSTRIDE_CPU_ISA=ceiling, INSTRIDE_NUM_THREADS=threads)
        for threads in ("1", "7")
    )
    assert [x.tobytes() for x in alone] == [x.tobytes() for x in shared]
    *tensors, options = call
    options = {n: torch.tensor(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}
    dout, dlse, *qkv = map(torch.tensor, tensors)
    out, lse, *gradients = map(torch.tensor, alone)
    check_attention(out, lse, *qkv, **options)
    named = dict(zip(["q", "k", "v", "sinks", "bias"], gradients, strict=True))
    check_gradients(named, dout, *qkv, dlse=dlse, **options)


def to_numpy(x):
    if not torch.is_tensor(x):
        return x
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


@pytest.mark.parametrize("ceiling", ["baseline", "avx2", ""])
def test_gemms_on_each_instruction_set_with_the_same_bits_on_any_threads(ceiling):
    """The tiles are 256 by 256, sums are folded every 4096, and thin float32 ones use double."""
    cpu, sizes = Engine("cpu"), [300, 0, 3, 41]
    calls = [
        Call(cpu, "moe", sizes, 267, 141, interleave=3),
        Call(cpu, "moe_backward", sizes, 267, 141, rest=9, dtype=torch.float16, interleave=1),
        Call(cpu, "mlp_backward", sizes, 72, 267, dtype=torch.float32, activation="geglu"),
        Call(cpu, "matmul", [70], 4200, 139, dtype=torch.float32),
    ]
    plain = [
        (call.function.__name__, *tree_map(to_numpy, (call.arguments, call.blank_outputs())))
        for call in calls
    ]
    alone, shared = (
        in_new_process(MULTIPLY, plain, INSTRIDE_CPU_ISA=ceiling, INSTRIDE_NUM_THREADS=threads)
        for threads in ("1", "7")
    )
    for call, results, others in zip(calls, alone, shared, strict=True):
        assert [x.tobytes() for x in results] == [x.tobytes() for x in others]
        types = [x.dtype for x in call.blank_outputs().values()]
        pairs = zip(results, types, strict=True)
        call.judge([torch.from_numpy(x.view(np.uint8)).view(dtype) for x, dtype in pairs])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_serve_concurrent_callers_and_a_forked_child(call):
    in_new_process(ATTEND + FORK_WHILE_BUSY, call, INSTRIDE_NUM_THREADS="4")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_exactly_and_ties_round_to_even(dtype):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)
    for step in (0, 1):
        # Under equal logits the result is the mean: the value, or halfway to its neighbour.
        v = torch.stack([bits, bits + step]).view(dtype).view(2, 1, 128, 512).transpose(0, 1)
        k = torch.zeros(1, 2, 128, 1, dtype=dtype)
        expected = (v.float().sum(1, keepdim=True) / 2).to(dtype)
        out = instride.attention(k[:, :1], k, v)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
