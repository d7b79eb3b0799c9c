"""The `cpu` engine's reader of quantised weights, and its loop for few rows."""

import io

import pytest
import torch

from support.checkpoints import STORED
from support.harness import Engine, same_bits
from support.precision import WEIGHTS, ScaledCall, k_for, matmul
from support.processes import in_new_process

KINDS = [*WEIGHTS, *STORED, "mxfp4-stored_across", "nvfp4-packed", "q5_k-strided"]
FEW = [1, 2, 3, 4]

MULTIPLY = f"""
import io, pickle, sys
import instride, torch

calls = torch.load(io.BytesIO(pickle.load(sys.stdin.buffer)), weights_only=False)
results = [[instride.matmul(a[:rows], b) for rows in [9, *{FEW}]] for a, b in calls]
pickle.dump(results, sys.stdout.buffer)
"""


@pytest.mark.parametrize("ceiling", ["baseline", "avx2", ""])
def test_few_rows_are_right_and_have_the_bits_of_many_on_each_instruction_set(ceiling):
    """K ends inside a step, and N inside a vector. float32 is summed in double here."""
    calls = [
        matmul(Engine("cpu"), 9, 610, 88, None, kind, dtype=dtype, without="all")
        for kind in KINDS
        for dtype in (torch.bfloat16, torch.float32)
    ]
    operands = io.BytesIO()  # A plain pickle cannot hold float8.
    torch.save([(call.arguments["a"], call.arguments["b"]) for call in calls], operands)
    results = in_new_process(MULTIPLY, operands.getvalue(), INSTRIDE_CPU_ISA=ceiling)
    for call, (whole, *fewer) in zip(calls, results, strict=True):
        call.judge([whole])
        assert all(same_bits(x, whole[: len(x)]) for x in fewer), call.arguments["b"]


@pytest.mark.parametrize("kind", ["mxfp4", "int4_awq-float16", "int4_gptq-float16-stored_across"])
@pytest.mark.parametrize("interleave", [None, 1, 5])
def test_gates_and_ups_that_start_inside_a_vector(cpu, kind, interleave):
    h = k_for(kind, 320)
    ScaledCall(cpu, "glu", [1, 0, 3, 7], h, 140, w1=kind, interleave=interleave).check()
