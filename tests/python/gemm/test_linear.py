"""matmul as a linear layer: with a bias, and with leading axes on a."""

import contextlib
import math

import pytest
import torch

import instride
from gemm.test_bad_input import Trial
from instride import Unsupported
from support import observers
from support.gemm import STRIDED, TRANSPOSED, UNALIGNED, Call, judge_gemm
from support.harness import GUARD, embed, same_bits, surroundings_hold
from support.kernels import running
from support.precision import MADE, ScaledCall, exact_if_possible, k_for

K, N = 64, 40
F32 = torch.float32

# The kinds of a and b, and the kernel that reads them on sm90.
OPERANDS = {
    "16-bit": (None, None, "gemm_16bit"),
    "mxfp8": (None, "mxfp8", "gemm_dequant"),
    "nvfp4": (None, "nvfp4", "gemm_dequant"),
    "q4_k": (None, "q4_k", "gemm_dequant_gguf"),
    "mxfp8 by mxfp8": ("mxfp8", "mxfp8", "gemm_dequant"),
    "fp8_block by fp8_block": ("fp8_block", "fp8_block-squares", "gemm_fp8"),
}
each_kernel = pytest.mark.parametrize("operands", OPERANDS)
each_split = pytest.mark.parametrize("splits", [False, True], ids=["whole K", "split-K"])


def biased(engine, operands, m, k, n, **options):
    """The result must be exact, and so rounded once, unless b is in a GGUF format."""
    a, b, _ = OPERANDS[operands]
    k, whole = k_for(b, k) if b else k, exact_if_possible(b)["whole"]
    return ScaledCall(engine, "linear", [m], k, n, a=a, b=b, whole=whole, **options)


def on_its_kernel(call, operands, splits):
    if call.engine.name == "cpu":
        return contextlib.nullcontext()
    _, b, kernel = OPERANDS[operands]
    if call.engine.name == "sm80" and b:
        kernel = "gemm_dequant"
    return running(call, kernel, *["split_k_reduce"] * splits)


class TestBias:
    @pytest.mark.small
    @each_kernel
    @each_split
    def test_on_each_kernel(self, engine, dtype, operands, splits):
        """A bias of the operands' type, on rows that are whole chunks and rows that are not."""
        for m, n in ((1, 264), (133, 139)):
            k = 600 if splits else 136
            call = biased(engine, operands, m, k, n, dtype=dtype, side=dtype, guard=0)
            with on_its_kernel(call, operands, splits):
                call.check()

    @each_kernel
    @each_split
    @pytest.mark.parametrize("sums", [None, F32], ids=["narrow", "float32"])
    @pytest.mark.parametrize("beta", [0, 1, -2])
    def test_with_alpha_and_beta_in_any_layout(self, engine, operands, splits, sums, beta):
        """Neither alpha nor nvfp4's tensor scale may reach the bias, which is float32."""
        k = 600 if splits else 136
        call = biased(engine, operands, 70, k, 139, sums=sums, alpha=0.5, beta=beta)
        with on_its_kernel(call, operands, splits):
            expected = call.check()
            assert call.laid_out(out=TRANSPOSED, bias=STRIDED).gives(expected)
            assert call.laid_out(out=UNALIGNED, bias=UNALIGNED).gives(expected)

    @each_split
    @pytest.mark.parametrize("turned", ["a", "b", "a b out"])
    def test_with_operands_in_either_major_order(self, engine, splits, turned):
        call = biased(engine, "16-bit", 300, 136, 267)
        call = call.laid_out(**dict.fromkeys(turned.split(), TRANSPOSED))
        with on_its_kernel(call, "16-bit", splits):
            call.check()

    @each_split
    def test_it_is_added_in_float32(self, engine, splits):
        """1001 is no bfloat16, and neither is the bias."""
        call = biased(engine, "16-bit", 5, 136, 24)
        call.give("a", torch.tensor([1000, 1] + [0] * 134).bfloat16().expand(5, -1))
        call.give("b", torch.ones(136, 24).bfloat16())
        call.give("bias", torch.full((24,), -1000.5))
        with on_its_kernel(call, "16-bit", splits):
            assert (call.run().out == 0.5).all()

    @each_kernel
    def test_with_no_k_it_is_the_result(self, engine, operands):
        call = biased(engine, operands, 9, 0, 40, sums=F32)
        assert torch.equal(call.check().out, call.arguments["bias"].expand(9, -1))

    def test_one_value_for_every_column(self, engine):
        call = biased(engine, "16-bit", 9, K, N)
        call.arguments["bias"] = engine.floats([3]).expand(N)
        call.check()

    @pytest.mark.parametrize("precision", MADE)
    def test_with_a_precision(self, engine, precision):
        ScaledCall(engine, "linear", [70], 136, 139, precision=precision, alpha=2, beta=1).check()

    def test_a_bad_one_is_refused(self, engine):
        trial = Trial(Call(engine, "linear", [10], K, N))
        bias, out = trial.good["bias"], trial.good["out"]
        trial.refuses(TypeError, "^bias must be.*not float", bias=1.0)
        trial.refuses(TypeError, "^bias has dtype float16", bias=bias.half())
        trial.refuses(ValueError, r"^bias has shape \(1,\).*\(N,\) = \(40,\)", bias=bias[:1])
        trial.refuses(ValueError, r"^bias has shape \(10, 40\)", bias=bias.expand(10, -1))
        trial.refuses(ValueError, "^out .*overlaps bias ", bias=out[0])
        assert trial.did_no_harm()


def layer(engine):
    return {"b": engine.randn(N, K).T, "bias": engine.randn(N), "engine": engine.name}


def of_the_rows(a, **arguments):
    """What the same call gives for a compact matrix."""
    rows = a.reshape(math.prod(a.shape[:-1]), K).contiguous()
    return instride.matmul(rows, **arguments).view(*a.shape[:-1], N)


# Views of a compact (4, 6, 2 * K) whose leading axes fold.
FOLDING = {
    "padded rows": lambda x: x[..., :K],
    "every other row": lambda x: x[:, ::2, K:],
    "the last token": lambda x: x[:, -1:, :K],
    "a part of one sequence": lambda x: x[2:3, 1:4, :K],
    "an axis of size 1 between": lambda x: x.as_strided((4, 1, 6, K), (6 * K, 7, K, 1)),
    "K outermost": lambda x: x.view(-1, 4, 6)[:K].permute(1, 2, 0),
}
NOT_FOLDING = {
    "a part of each sequence": lambda x: x[:, 1:],
    "exchanged": lambda x: x.transpose(0, 1),
    "one sequence for all": lambda x: x[:1].expand(4, -1, -1),
}


class TestLeadingAxes:
    @pytest.mark.parametrize(
        "leading", [(), (1, 1), (3, 45), (2, 1, 3, 2, 5), (0, 4), (4, 0)], ids=str
    )
    def test_they_count_rows(self, engine, leading):
        arguments = layer(engine) | {"a": engine.randn(*leading, K)}
        out = instride.matmul(**arguments)
        assert out.shape == (*leading, N) and out.is_contiguous()
        assert same_bits(out, of_the_rows(**arguments))
        judge_gemm({"out": out}, instride.matmul, arguments)

    @pytest.mark.parametrize("view", FOLDING)
    def test_any_that_fold(self, engine, view):
        arguments = layer(engine) | {"a": FOLDING[view](engine.randn(4, 6, 2 * K))}
        judge_gemm({"out": instride.matmul(**arguments)}, instride.matmul, arguments)

    def test_one_row_for_all(self, any_layout_engine):
        e = any_layout_engine
        arguments = layer(e) | {"a": e.randn(K).expand(4, 6, K)}
        judge_gemm({"out": instride.matmul(**arguments)}, instride.matmul, arguments)

    @pytest.mark.parametrize("leading", [(), (3, 5)], ids=str)
    @pytest.mark.parametrize("sums", [torch.bfloat16, F32], ids=["narrow", "float32"])
    def test_adding_to_a_strided_out(self, engine, leading, sums):
        old = engine.randn(*leading, N, dtype=sums)
        arguments = layer(engine) | {"a": engine.randn(*leading, K), "alpha": 0.5, "beta": 2}
        out = embed(old, step=2, fill=GUARD)
        assert instride.matmul(**arguments, out=out) is out and surroundings_hold(out, GUARD)
        judge_gemm({"out": out}, instride.matmul, arguments | {"out": old})

    @pytest.mark.parametrize("leading", [(), (3, 45)], ids=str)
    @pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_block"])
    def test_with_a_quantised_weight_or_a_precision(self, engine, leading, format):
        plain = layer(engine) | {"a": engine.randn(*leading, K)}
        for changes in (
            {"b": instride.quantize(plain["b"].T, format).T},
            {"b": instride.quantize_weight(plain["b"], format), "precision": format},
            {"precision": format},
        ):
            assert same_bits(instride.matmul(**plain | changes), of_the_rows(**plain | changes))

    def test_with_no_k_the_strides_of_a_do_not_matter(self, engine):
        a, bias = engine.randn(4, 6, 8)[:, 1:, :0], engine.randn(N)
        out = instride.matmul(a, engine.randn(0, N), bias=bias, engine=engine.name)
        assert torch.equal(out, bias.expand(4, 5, N))

    def test_nothing_is_copied(self, engine):
        call = Call(engine, "linear", [24], K, N)
        call.arguments["a"] = call.arguments["a"].unflatten(0, (4, 6))
        call._stand_ins["out"] = call._stand_ins["out"].unflatten(0, (4, 6))
        observers.assert_pytorch_only_allocates_outputs_and_workspace(call)

    @pytest.mark.parametrize("view", NOT_FOLDING)
    def test_those_that_do_not_fold_are_refused(self, engine, view):
        a, arguments = NOT_FOLDING[view](engine.randn(4, 6, K)), layer(engine)
        with pytest.raises(Unsupported, match=r"must fold.*contiguous copy") as raised:
            instride.matmul(a, **arguments)
        assert f"a has shape {tuple(a.shape)} and strides {a.stride()}" in str(raised.value)

    def test_a_bad_call_is_refused(self, engine):
        trial = Trial(Call(engine, "linear", [10], K, N))
        a, out = (trial.good[name].unflatten(0, (2, 5)) for name in ("a", "out"))
        turned = trial.good["out"].unflatten(0, (5, 2)).transpose(0, 1)
        trial.refuses(Unsupported, r"^out has shape \(2, 5, 40\) and strides", a=a, out=turned)
        trial.refuses(ValueError, r"^out has shape \(10, 40\).*\(..., N\) = \(2, 5, 40\)", a=a)
        trial.refuses(ValueError, r"^out has shape \(2, 5, 40\).*\(M, N\)", out=out)
        trial.refuses(ValueError, r"^a has shape \(\).*rank 1 or more", a=a[0, 0, 0], out=None)
        trial.refuses(ValueError, "^a has rank 7", a=a[None, None, None, None])
        stack = instride.quantize(a, "mxfp8")
        trial.refuses(ValueError, "^a has shape.*quantised one must have rank 2", a=stack, out=out)
        many = a[0, 0].expand(2**16, 2**15, K)
        trial.refuses(Unsupported, "^a has 2147483648 rows; the limit is", a=many, out=None)
        assert trial.did_no_harm()
