"""Inputs that have broken other libraries' GEMMs, and sizes of 0 and 1."""

import pytest
import torch

import instride
from instride._reference import check_gemm
from support.gemm import FORMS, GROUPED, TRANSPOSED, Call
from support.harness import INF, NAN, embed, same_bits

forms = pytest.mark.parametrize("form", FORMS)
grouped_forms = pytest.mark.parametrize("form", GROUPED)
weight_gradients = pytest.mark.parametrize(
    "form", ["weight_gradient", "mlp_backward", "moe_backward"]
)


def by_group(call, results):
    return [x for name, x in results._asdict().items() if "g" in call.axes[name]]


@weight_gradients
def test_empty_groups_get_exact_zeros_over_nan(engine, dtype, form):
    call = Call(engine, form, [162, 0, 2577, 446, 0, 83], 136, 72, dtype=dtype)
    gradients = by_group(call, call.check())
    assert gradients and all((x[[1, 4]] == 0).all() for x in gradients)


@grouped_forms
@pytest.mark.parametrize("rest", [0, 300], ids=["no rows", "no used rows"])
@pytest.mark.parametrize("groups", [0, 3])
def test_no_rows_at_all(engine, form, groups, rest):
    results = Call(engine, form, [0] * groups, 72, 40, rest=rest).check()
    written = results[:1] if form == "moe" else results
    assert all((x == 0).all() for x in written)


@weight_gradients
def test_no_rows_add_nothing(engine, form):
    adds = {"beta": 1} if form == "weight_gradient" else {"accumulate": True}
    call = Call(engine, form, [0, 0], 72, 40, sums=torch.float32, **adds)
    old = call.blank_outputs()
    assert same_bits(call.check(), tuple(old.values()))


@forms
@pytest.mark.parametrize(("h", "i"), [(0, 24), (24, 0), (1, 1), (1, 139), (139, 1)])
def test_sizes_of_0_and_1(engine, form, h, i):
    Call(engine, form, [70, 0, 3], h, i, rest=9).check()


def test_an_empty_sum_leaves_beta_times_out(engine):
    Call(engine, "matmul", [70], 0, 139, beta=2, whole=True).check()
    Call(engine, "matmul", [0], 72, 139, beta=2, whole=True).check()


@pytest.mark.parametrize("form", ["moe", "moe_backward"])
def test_tokens_with_no_choices(engine, form):
    call = Call(engine, form, [35, 35], 72, 40, k=1, without="all")
    empty = {"expert_ids": call.arguments["expert_ids"][:, :0]}
    if form == "moe_backward":
        empty["c"] = call.arguments["c"][:0]
    assert all((x == 0).all() for x in call.run_into(**call.blank_outputs() | empty))


@grouped_forms
@pytest.mark.parametrize("full", [0, 1023])
def test_all_rows_in_one_of_1024_groups(engine, form, full):
    Call(engine, form, [600 * (g == full) for g in range(1024)], 16, 8).check()


@pytest.mark.parametrize("form", GROUPED[:-2])
def test_one_group_in_a_longer_buffer_gives_the_results_of_an_exact_one(engine, form):
    call = Call(engine, form, [256], 72, 40, rest=256)
    expected = call.check()._asdict()

    def used(tensors):
        return {
            name: x.narrow(call.axes[name].index("m"), 0, 256)
            if "m" in call.axes.get(name, "")
            else x
            for name, x in tensors.items()
        }

    results = call.run_into(**used(call.arguments | call.blank_outputs()))
    assert same_bits(results, tuple(used(expected).values()))


@pytest.mark.parametrize("form", ["mlp", "mlp_backward", "moe", "moe_backward"])
def test_small_inputs_keep_their_relative_accuracy(engine, dtype, form):
    """The results are near 1e-5, which any absolute tolerance would pass."""
    call = Call(engine, form, range(9, 257, 16), 136, 72, dtype=dtype, without="all")
    for name in call.operands:
        call.give(name, 0.02 * engine.host_randn(*call.shape(name)).to(dtype))
    if "c" in call.arguments:
        call.give("c", call.arguments["c"] / 600)
    assert 0 < call.check()[0].abs().max() < 1e-4


@pytest.mark.usefixtures("gives_memory_back")
def test_an_activation_with_row_stride_6208_gives_the_bits_of_the_compact_call(engine):
    m, n = (47, 136) if engine.name == "cpu" else (1199, 2560)
    a, b = engine.randn(m, 6144, dtype=torch.float16), engine.randn(n, 6144, dtype=torch.float16).T
    padded, out = embed(a, pad=64), embed(a.new_full((m, n), NAN), pad=64)
    assert padded.stride(0) == 6208
    expected = instride.matmul(a, b, engine=engine.name)
    check_gemm({"out": expected}, instride.matmul, a, b)
    assert same_bits(instride.matmul(padded, b, engine=engine.name), expected)
    assert same_bits(instride.matmul(padded, b, out=out, engine=engine.name), expected)


@pytest.mark.parametrize("form", ["matmul", "grouped_matmul", "mlp", "moe"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(engine, form, value):
    call = Call(engine, form, [70, 17], 67, 40).laid_out(out=TRANSPOSED)
    expected = call.check().out
    call.arguments[call.operands[0]][20, 66] = value
    out = call.run().out
    assert not out[20].isfinite().any()
    assert same_bits((out[:20], out[21:]), (expected[:20], expected[21:]))
