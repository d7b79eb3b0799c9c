"""With `deterministic=True` a row's bits do not depend on the batch."""

import pytest
import torch

import instride
from support.harness import same_bits
from support.precision import ScaledCall, k_for, matmul

BATCHES = [1, 2, 9, 17, 64, 130]
KINDS = [None, "mxfp4", "fp8_block-squares", "q4_k", "int4_awq-float16"]


def check_first_rows(call, *names, judges=True):
    options = {"deterministic": True}
    whole = call.check(**options).out if judges else call.run(**options).out
    for rows in BATCHES:
        fewer = {name: call.arguments[name][:rows] for name in names}
        assert same_bits(call.run(**fewer, **options).out, whole[:rows]), rows


@pytest.mark.parametrize("kind", KINDS)
def test_a_linear_layer(engine, kind):
    k = k_for(kind or "mxfp8", 5000)
    check_first_rows(ScaledCall(engine, "matmul", [300], k, 96, b=kind), "a")


@pytest.mark.parametrize("precision", ["mxfp8", "fp8_block"])
def test_a_precision(engine, precision):
    """Its judge wants the bits of the same GEMM with split-K, so a short K stands in for that."""
    options = {"precision": precision, "deterministic": True}
    ScaledCall(engine, "matmul", [300], 128, 96, **options).check()
    check_first_rows(ScaledCall(engine, "matmul", [300], 5120, 96, **options), "a", judges=False)


@pytest.mark.parametrize("kind", KINDS)
def test_moe(engine, kind):
    call = ScaledCall(engine, "moe", [250, 3, 90, 57], 768, 256, w1=kind, w2=kind, without=["c"])
    check_first_rows(call, "x", "expert_ids", "expert_weights")


def test_float32_on_the_cpu(cpu):
    check_first_rows(ScaledCall(cpu, "matmul", [300], 700, 96, dtype=torch.float32), "a")


def test_a_precision_that_scales_by_the_whole_batch_is_refused(cpu):
    with pytest.raises(instride.Unsupported, match=r"^precision is nvfp4.*deterministic"):
        matmul(cpu, 4, 64, 8, None, "nvfp4").run(precision="nvfp4", deterministic=True)


def test_pytorchs_flag_asks_for_no_batch_invariance(cpu):
    call = ScaledCall(cpu, "matmul", [4], 64, 8, precision="nvfp4")
    expected = call.run()
    torch.use_deterministic_algorithms(True)
    try:
        assert call.gives(expected)
    finally:
        torch.use_deterministic_algorithms(False)
