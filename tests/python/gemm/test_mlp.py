"""The MLP in both directions: whole, GEMM by GEMM, and with routing."""

import functools
import random

import pytest
import torch

import instride
from support.gemm import ACTIVATIONS, MLPS, STRIDED, TRANSPOSED, Call, optional_names
from support.harness import blank_like, embed, same_bits

SIZES = [70, 0, 133, 1, 16]
forms = pytest.mark.parametrize("form", MLPS)
activating_forms = pytest.mark.parametrize("form", ["glu", "glu_backward"])
backward_forms = pytest.mark.parametrize("form", ["mlp_backward", "moe_backward"])
routed_forms = pytest.mark.parametrize("form", ["moe", "moe_backward"])


@forms
def test_a_plain_call(engine, dtype, form):
    call = Call(engine, form, SIZES, 136, 200, rest=9, dtype=dtype, without="all")
    results = call.run()
    assert all(x.is_contiguous() for x in results)
    assert same_bits(results, call.check())


@forms
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_every_tensor(engine, form, activation):
    dtype = torch.float16 if activation in ACTIVATIONS[1::2] else torch.bfloat16
    side = dtype if activation in ACTIVATIONS[2:] else torch.float32
    options = {"dtype": dtype, "side": side, "activation": activation}
    Call(engine, form, SIZES, 72, 139, rest=9, **options).check()


@activating_forms
@pytest.mark.parametrize("activation", ACTIVATIONS[:2])
@pytest.mark.parametrize("limit", [0.3, 2.0, 1000.0])
def test_limits(engine, form, activation, limit):
    Call(engine, form, SIZES, 72, 64, activation=activation, limit=limit).check()


@pytest.mark.parametrize("activation", ACTIVATIONS[:2])
def test_a_value_on_the_limit_has_a_gradient_and_the_next_has_none(engine, dtype, activation):
    values = torch.tensor([2, -2, 0], dtype=dtype)
    values = torch.cat([values, values * (1 + torch.finfo(dtype).eps)])
    c = torch.cartesian_prod(values, values).T.flatten().expand(20, -1)
    options = {"dtype": dtype, "activation": activation, "limit": 2.0}
    call = Call(engine, "glu_backward", [20], 72, 36, **options)
    call.give("c", c)
    dgate, dup = call.check().dc.cpu().any(0).chunk(2)
    gate, up = c[0].chunk(2)
    assert not dgate[gate > 2].any() and dgate[(gate == 2) & (up != 0)].all()
    assert not dup[up.abs() > 2].any() and dup[(up.abs() == 2) & (gate != 0)].all()


@pytest.mark.parametrize("activation", ACTIVATIONS[:3])
def test_gates_far_from_zero_give_finite_results(engine, activation):
    """The logistic function's exponential overflows at these."""
    forward = Call(engine, "glu", SIZES, 72, 64, activation=activation)
    forward.give("w1", forward.arguments["w1"] * 1000)
    backward = Call(engine, "glu_backward", SIZES, 72, 64, activation=activation)
    backward.give("c", forward.check().c)
    backward.check()


@activating_forms
@pytest.mark.parametrize(
    ("interleave", "i"),
    [(1, 192), (1, 139), (2, 134), (3, 141), (8, 136), (24, 72), (32, 160), (64, 192), (128, 384)],
)
def test_interleave(engine, form, interleave, i):
    Call(engine, form, SIZES, 72, i, rest=9, interleave=interleave, without="all").check()
    call = Call(engine, form, SIZES, 72, i, rest=9, interleave=interleave)
    call.check()
    call.laid_out(**{call.operands[1]: TRANSPOSED}).check()


@pytest.mark.parametrize("form", MLPS[2:])
@pytest.mark.parametrize(("activation", "interleave"), [("swiglu_oai", 1), ("swiglu", 32)])
def test_weights_stored_as_models_store_them(engine, form, activation, interleave):
    call = Call(engine, form, SIZES, 136, 96, rest=9, activation=activation, interleave=interleave)
    weights = {"w1", "w2", "dw1", "dw2"}.intersection(call.tensor_names())
    call.laid_out(**dict.fromkeys(weights, TRANSPOSED)).check()


@activating_forms
@pytest.mark.parametrize("i", [1, 7, 8, 63, 64, 65, 100, 128, 129, 320])
def test_halves_of_any_width(engine, form, i):
    """Unless I is a multiple of 8, the second half starts off a 16-byte boundary."""
    call = Call(engine, form, [70, 17], 72, i)
    call.check()
    call.laid_out(**{call.operands[1]: TRANSPOSED}).check()


@pytest.mark.parametrize(
    ("form", "name"), [(form, name) for form in MLPS for name in optional_names(form)]
)
def test_each_optional_tensor_left_out(engine, form, name):
    Call(engine, form, [70, 0, 17], 40, 72, rest=9, without=[name]).check()


@backward_forms
def test_an_optional_gradient_alone_has_the_same_bits(engine, form):
    call = Call(engine, form, SIZES, 40, 72, rest=9)
    expected = call.check()._asdict()
    for name in call.output_names[3:]:
        gradient = blank_like(expected[name])
        always = call.function(**call.arguments, **{name: gradient})
        assert same_bits((*always, gradient), (*list(expected.values())[:3], expected[name]))


@backward_forms
@pytest.mark.parametrize("accumulate", [False, True], ids=["overwrite", "accumulate"])
@pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])
def test_weight_gradients(engine, dtype, form, accumulate, sums):
    """dx and dprobs start as NaN, since they are overwritten in any case."""
    options = {"dtype": dtype, "side": dtype, "sums": sums, "accumulate": accumulate}
    Call(engine, form, SIZES, 136, 72, rest=9, **options).check()


@backward_forms
def test_accumulating_into_float32_keeps_what_16_bits_would_lose(engine, form):
    call = Call(engine, form, SIZES, 72, 40, sums=torch.float32)
    once = call.check()._asdict()
    totals = {name: torch.full_like(once[name], 4097) for name in ("dw1", "dw2", "db1", "db2")}
    for _ in range(2):
        call.run_into(accumulate=True, **call.blank_outputs() | totals)
    for name, total in totals.items():
        torch.testing.assert_close(total, 4097 + 2 * once[name], rtol=0, atol=2**-9)


@pytest.mark.parametrize(
    "options", [{}, {"activation": "swiglu_oai", "interleave": 1}, {"activation": "srelu"}], ids=str
)
def test_the_six_gemms_chained_give_the_mlp(engine, options):
    forward = Call(engine, "mlp", SIZES, 136, 72, rest=9, **options)
    backward = Call(engine, "mlp_backward", SIZES, 136, 72, rest=9, **options)
    x, w1, w2, b1, b2, probs, offsets = (
        forward.arguments[name] for name in ("x", "w1", "w2", "b1", "b2", "probs", "offsets")
    )
    dout, options = backward.arguments["dout"], options | {"probs": probs, "engine": engine.name}
    times = functools.partial(instride.grouped_matmul, offsets=offsets, engine=engine.name)
    c = forward.blank_outputs()["c"]
    db1, db2, dprobs = map(blank_like, (b1, b2, probs))

    a = instride.grouped_glu(x, w1, offsets, b1=b1, c=c, **options)
    out = times(a, w2, bias=b2, probs=probs)
    again = blank_like(a)
    dc = instride.grouped_glu_backward(
        dout, w2, offsets, c, b2=b2, a=again, dprobs=dprobs, **options
    )
    dx = times(dc, w1.mT)
    dw1 = times(x.T, dc, dbias=db1)
    dw2 = times(again.T, dout, dbias=db2, probs=probs)

    assert same_bits((out, c), forward.check())
    backward.arguments |= forward.arguments | {"c": c}
    assert same_bits((dx, dw1, dw2, db1, db2, dprobs), backward.check())


@forms
def test_float32_on_the_cpu(cpu, form):
    Call(cpu, form, SIZES, 136, 72, rest=9, dtype=torch.float32, activation="geglu").check()


@routed_forms
@pytest.mark.parametrize("k", range(1, 9))
def test_choices_for_each_token(engine, form, k):
    """The entries are shuffled, so some tokens repeat an expert and some have skipped ones."""
    Call(engine, form, [150, 0, 77, 3], 267 if k == 3 else 72, 24, rest=60, k=k).check()


@routed_forms
@pytest.mark.parametrize(
    ("experts", "entries"),
    [(1, 1), (1, 2100), (8, 9000), (33, 1025), (257, 4096), (1024, 5000), (8192, 9000)],
)
def test_many_experts_and_tokens(engine, form, experts, entries):
    """8192 experts are the most that a GPU engine routes to."""
    chance = random.Random(0)
    popularity = [chance.random() ** (experts / 64) for _ in range(experts)]
    chosen = chance.choices(range(experts), popularity, k=entries)
    sizes = torch.tensor(chosen).bincount(minlength=experts).tolist()
    Call(engine, form, sizes, 16, 8, rest=entries // 10, k=min(entries, 4)).check()


@routed_forms
def test_ids_of_either_width_in_any_layout(engine, form):
    call = Call(engine, form, SIZES, 40, 24, rest=30, k=3)
    expected, ids = call.check(), call.arguments["expert_ids"]
    for dtype in (torch.int32, torch.int64):
        call.give("expert_ids", ids.to(dtype))
        for layout in ({"align": 1}, TRANSPOSED, STRIDED):
            assert call.laid_out(expert_ids=layout, expert_weights=layout).gives(expected)


@routed_forms
def test_every_token_with_the_same_choices(engine, form):
    call = Call(engine, form, [150, 150, 150], 40, 24, k=3, poison=None)
    call.arguments["expert_ids"] = engine.ints([2, 0, 2]).expand(150, 3)
    call.arguments["expert_weights"] = engine.floats([0.5]).expand(150, 3)
    call.check()


def test_moe_is_the_mlp_of_its_sorted_rows(engine):
    call = Call(engine, "moe", SIZES, 72, 40, k=1)
    out, c = call.check()
    given = dict(call.arguments)
    order = given.pop("expert_ids").flatten().sort(stable=True).indices
    given |= {"x": given["x"][order], "probs": given.pop("expert_weights")[order, 0]}
    sorted_c = embed(blank_like(c))
    sorted_out = instride.grouped_mlp(**given, offsets=engine.offsets(SIZES)[1:], c=sorted_c)
    assert same_bits(c, sorted_c)
    assert torch.equal(out[order], sorted_out)
