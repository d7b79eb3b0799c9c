"""GEMMs that are right or NaN: sums that cancel, float16's range, and numbers that are not."""

import pytest
import torch

import instride
from instride._reference import check_gemm, gemm_formula
from support.harness import INF, NAN, embed
from support.precision import EIGHT_BIT, MADE

# 3585 takes more bits than either 16-bit type has. Every 8-bit format holds both terms exactly.
LARGE = 3584
exact_precisions = pytest.mark.parametrize("precision", [None, "mxfp8", "fp8_block"])


def on(engine, dtype, *tensors):
    return [embed(x.to(engine.device, dtype), align=8) for x in tensors]


def operands(engine, dtype, m, k, n):
    """Every element of a @ b is LARGE + 1."""
    a, b = torch.zeros(m, k), torch.ones(k, n)
    a[:, 0], a[:, 1], b[2] = LARGE, 1, 448
    return on(engine, dtype, a, b)


def full(engine, dtype, value, *shape):
    return torch.full(shape, value, dtype=dtype, device=engine.device)


class TestSumsAreRoundedOnce:
    def test_a_bias_of_minus_1000(self, engine):
        a = torch.zeros(4, 64)
        a[:, 0], a[:, 1] = 1000, 1
        a, w, bias = on(engine, torch.bfloat16, a, torch.ones(1, 64, 8), torch.full((1, 8), -1e3))
        out = instride.grouped_matmul(a, w, engine.ints([4]), bias=bias, engine=engine.name)
        assert (out == 1).all()

    @exact_precisions
    def test_a_bias_under_probs(self, engine, dtype, precision):
        a, b = operands(engine, dtype, 300, 128, 264)
        out = instride.grouped_matmul(
            a, b[None], engine.ints([300]), bias=full(engine, dtype, -LARGE / 2, 1, 264),
            probs=full(engine, dtype, 2, 300), precision=precision, engine=engine.name,
        )  # fmt: skip
        assert (out == 1).all()

    @exact_precisions
    @pytest.mark.parametrize(("m", "k", "n"), [(300, 128, 264), (70, 128, 139), (8, 8192, 16)])
    def test_beta(self, engine, dtype, precision, m, k, n):
        """A GPU splits the last along K."""
        out = full(engine, dtype, LARGE / 2, m, n)
        a, b = operands(engine, dtype, m, k, n)
        instride.matmul(a, b, out=out, beta=-2, precision=precision, engine=engine.name)
        assert (out == 1).all()

    def test_a_weight_gradient_and_its_bias_gradient_that_are_added_to(self, engine, dtype):
        dy, x = operands(engine, dtype, 136, 72, 264)
        x[2] = 1
        out, dbias = full(engine, dtype, -LARGE, 1, 264, 136), full(engine, dtype, -LARGE, 1, 136)
        options = {"out": out, "dbias": dbias, "beta": 1, "engine": engine.name}
        instride.grouped_matmul(x.T, dy.T.contiguous(), engine.ints([72]), **options)
        assert (out == 1).all() and (dbias == 1).all()

    @exact_precisions
    @pytest.mark.parametrize("interleave", [None, 1, 3])
    def test_the_first_bias(self, engine, dtype, precision, interleave):
        x, w1 = operands(engine, dtype, 300, 128, 288)
        c = full(engine, dtype, NAN, 300, 288)
        out = instride.grouped_glu(
            x, w1[None], engine.ints([300]), b1=full(engine, dtype, -LARGE, 1, 288), c=c,
            interleave=interleave, precision=precision, engine=engine.name,
        )  # fmt: skip
        assert (c == 1).all() and ((out - 0.731).abs() < 0.004).all()

    @pytest.mark.parametrize("routed", [False, True])
    def test_the_second_bias(self, engine, dtype, routed):
        x, w2 = torch.ones(40, 8), torch.zeros(1, 8, 8)
        w2[:, 0], w2[:, 1] = LARGE, 1
        layer = on(engine, dtype, x, torch.eye(8)[None], w2)
        options = {"b2": full(engine, dtype, -LARGE, 1, 8), "activation": "srelu"}
        options["engine"], probs = engine.name, full(engine, torch.float32, 0.5, 40)
        if routed:
            out = instride.moe(*layer, engine.ints([[0]] * 40), probs[:, None], **options)
        else:
            out = instride.grouped_mlp(*layer, engine.ints([40]), probs=probs, **options)
        assert (out == 0.5).all()

    def test_experts_that_cancel(self, engine):
        """In float16, and on the CPU, whose rows cost nothing more in float32."""
        w2 = torch.zeros(2, 8, 8)
        w2[0, 0], w2[0, 1], w2[1, 0] = LARGE, 1, -LARGE
        for dtype in [torch.float16] + [torch.bfloat16] * (engine.name == "cpu"):
            layer = on(engine, dtype, torch.ones(40, 8), torch.eye(8).repeat(2, 1, 1), w2)
            ids = engine.ints([[0, 1]] * 40)
            out = instride.moe(*layer, ids, None, activation="srelu", engine=engine.name)
            assert (out == 1).all()


class TestTheRangeOfFloat16:
    """The plain formula weighs the experts' results, and so it also weighs dout first."""

    @staticmethod
    def layer(engine, routed, sizes):
        c, w2, probs, dout = sizes

        def draw(size, *shape):
            return embed((size * engine.host_randn(*shape)).half().to(engine.device), align=8)

        # Few enough terms, and narrow enough a spread, that no size is far from its aim.
        given = {"x": draw(1, 40, 32), "w1": draw(1 / 8, 4, 32, 64), "w2": draw(w2 / 6, 4, 32, 32)}
        given["w1"] *= min(c, 1)
        given["b1"] = full(engine, torch.float32, c, 4, 64)
        weights = (probs * (1 + engine.host_randn(40, 2).sigmoid()) / 2).to(engine.device)
        if routed:
            ids = engine.ints([[token % 4, (token + 1) % 4] for token in range(40)])
            given |= {"expert_ids": ids, "expert_weights": weights}
        else:
            given |= {"offsets": engine.ints([9, 20, 31, 40]), "probs": weights[:, 0]}
        return given | {"engine": engine.name}, draw(dout, 40, 32)

    @staticmethod
    def run(given, dout, **options):
        routed = "expert_ids" in given
        forward = instride.moe if routed else instride.grouped_mlp
        backward = instride.moe_backward if routed else instride.grouped_mlp_backward
        c = dout.new_empty(80 if routed else 40, 64)
        out = forward(**given, c=c, **options)
        name = "expert_weights" if routed else "probs"
        more = {f"d{n}": torch.empty_like(given[n]) for n in (name, "b1")}
        gradients = backward(dout, **given, c=c, **more, **options)
        gradients = dict(zip(["dx", "dw1", "dw2"], gradients, strict=True)) | more
        return [
            ({"out": out}, forward, given),
            (gradients, backward, given | {"dout": dout, "c": c}),
        ]

    cases = pytest.mark.parametrize(
        "sizes",
        [(141, 2e-3, 16, 1e-3), (0.02, 100, 1e-3, 2e3), (0.1, 1e-3, 2e3, 1e-3)],
        ids=["activations times probs overflow", "dout by w2 overflows", "dout by w2 underflows"],
    )

    @cases
    @pytest.mark.parametrize("routed", [False, True])
    def test_results_are_as_good_as_the_plain_formula(self, engine, routed, sizes):
        for results, function, given in self.run(*self.layer(engine, routed, sizes)):
            plain = gemm_formula(function, dtype=torch.float16, **given)
            assert all(plain[name].isfinite().all() for name in results)
            check_gemm(results, function, **given)

    @cases
    @pytest.mark.parametrize("precision", ["mxfp8", "fp8_block"])
    def test_so_they_are_in_a_precision(self, engine, precision, sizes):
        calls = self.run(*self.layer(engine, True, sizes), precision=precision)
        for results, function, given in calls:
            exact = gemm_formula(function, dtype=torch.float64, **given)
            for name, x in results.items():
                assert (x - exact[name]).norm() < 0.1 * exact[name].norm(), name


@pytest.mark.parametrize("precision", EIGHT_BIT)
@pytest.mark.parametrize("exponent", [-33, -100])
def test_small_gradients(engine, precision, exponent):
    x, w = (full(engine, torch.bfloat16, 1, 128, 128).requires_grad_() for _ in range(2))
    out = instride.matmul(x, w, precision=precision, engine=engine.name)
    out.backward(torch.full_like(out, 2.0**exponent))
    assert (w.grad == 2.0 ** (exponent + 7)).all() and (x.grad == w.grad).all()


@pytest.mark.parametrize("precision", MADE)
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_value_that_is_not_finite_makes_its_row_or_column_nan(engine, dtype, precision, value):
    ones, spoilt = (full(engine, dtype, 1, 32, 32) for _ in range(2))
    spoilt[3, 5] = value
    options = {"precision": precision, "engine": engine.name}
    out = instride.matmul(spoilt, ones, **options)
    assert out[3].isnan().all() and (out[:3] == 32).all() and (out[4:] == 32).all()
    out = instride.matmul(ones, spoilt, **options)
    assert out[:, 5].isnan().all() and (precision == "fp8_block" or (out[:, 6:] == 32).all())


@pytest.mark.parametrize("precision", MADE)
def test_the_largest_numbers_stay_finite_in_a_precision(engine, dtype, precision):
    largest = torch.finfo(dtype).max
    a, b = full(engine, dtype, largest, 32, 32), full(engine, dtype, 2.0**-10, 32, 32)
    out = instride.matmul(a, b, precision=precision, engine=engine.name)
    assert ((out.double() * 32 / largest - 1).abs() <= 0.25).all()


@pytest.mark.parametrize("precision", [None, *MADE])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "geglu", "srelu"])
def test_nan_passes_each_activation_and_its_limit(engine, activation, precision):
    """From the first bias, so that it meets no quantiser before the activation."""
    width = 32 if activation == "srelu" else 64
    x, w1, w2 = engine.randn(40, 32), engine.randn(2, 32, width), engine.randn(2, 32, 32)
    for column in (0, width - 1):
        b1 = full(engine, torch.float32, 0, 2, width)
        b1[1, column] = NAN
        options = {"activation": activation, "precision": precision, "engine": engine.name}
        out = instride.grouped_mlp(x, w1, w2, engine.ints([17, 40]), b1=b1, **options)
        assert out[:17].isfinite().all() and out[17:].isnan().all()


def test_the_derivative_of_geglu_is_finite_at_a_huge_gate(engine):
    dout, w2 = (full(engine, torch.bfloat16, 1, *shape) for shape in [(4, 8), (1, 8, 8)])
    c = full(engine, torch.bfloat16, 1, 4, 16)
    c[:, :8] = 1e25
    options = {"activation": "geglu", "engine": engine.name}
    dc = instride.grouped_glu_backward(dout, w2, engine.ints([4]), c, **options)
    assert (dc[:, :8] == 8).all() and torch.equal(dc[:, 8:], 8 * c[:, :8])
