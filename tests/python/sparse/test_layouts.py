"""The sparse family addresses every tensor through its own strides."""

import warnings

import pytest
import torch

import instride
from support.harness import same_bits
from support.sparse import ALIGNED, FORMS, STRIDED, UNALIGNED, attention, loss, scores, topk

forms = pytest.mark.parametrize("form", FORMS)


def reversed_axes(rank):
    return {"align": 1, "order": list(range(rank))[::-1]}


def agrees_when(call, layouts):
    """`layouts` makes the options of `embed` from a tensor's name and rank."""
    expected = call.run()
    call = call.laid_out(**{name: layouts(name, rank) for name, rank in call.ranks().items()})
    return call.agree(call.check(), expected)


@forms
def test_padded_and_head_major(engine, form):
    def layout(name, rank):
        return {"pad": 3, "shift": 16, "order": [1, 0, 2] if rank == 3 else None}

    assert agrees_when(FORMS[form](engine), layout)


@forms
@pytest.mark.parametrize("kind", ["unaligned", "strided", "transposed"])
def test_any_layout(engine, form, kind):
    def layout(name, rank):
        if engine.name == "sm90" and name in ALIGNED:
            return {}
        return {"unaligned": UNALIGNED, "strided": STRIDED}.get(kind) or reversed_axes(rank)

    assert agrees_when(FORMS[form](engine), layout)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *[("attention", "q"), ("attention", "kv"), ("attention_backward", "dout")],
        *[("scores", "q"), ("scores_e4m3", "k"), ("indexer_topk", "k")],
    ],
)
def test_what_sm90_cannot_address_goes_to_sm80_with_one_warning(
    sm90, form, name, nothing_warned_yet
):
    call = FORMS[form](sm90).laid_out(**{name: UNALIGNED})
    assert call.explain(engine=None).engine == "sm80"
    with pytest.raises(instride.Unsupported, match=rf"\b{name}\b"):
        call.run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call.run(engine=None)
        results = call.run(engine=None)
    assert [w.category for w in caught] == [instride.LayoutWarning]
    assert call.agree(results, call.run(engine="sm80"))


def test_broadcast_inputs(engine):
    """All rows share their indices and length, all heads a query and a sink."""
    call = attention(engine, 5, 17, 70, lengths=[66] * 5, sinks=torch.float32)
    x = call.arguments
    shared = {name: x[name][:1].expand_as(x[name]) for name in ("indices", "lengths", "sinks")}
    call.changed(**shared, q=x["q"][:, :1].expand_as(x["q"])).check_both_ways()
    call = scores(engine, 5, 24, 150)
    call.changed(weights=call.arguments["weights"][:1, :1].expand(5, 24)).check_both_ways()


def test_a_gradient_whose_strides_are_all_zero(any_layout_engine):
    for call, name in [(FORMS["attention"], "dout"), (FORMS["scores"], "dscores")]:
        call = call(any_layout_engine).backward()
        x = call.arguments[name]
        call.changed(**{name: x.new_ones(()).expand_as(x)}).check()


def test_the_stride_of_an_axis_of_size_1_is_ignored(engine):
    for call in (attention(engine, 1, 1, 3, keys=1), scores(engine, 1, 1, 1)):
        odd = {
            name: x.as_strided(x.shape, [1 if size > 1 else 3 for size in x.shape])
            for name, x in call.tensors().items()
        }
        assert same_bits(call.run(**odd), call.check())


def spread(buffer, x, start):
    """A copy of x in `buffer`, whose last row lies 2^31 of the buffer's elements on or more."""
    buffer = buffer.view(x.dtype)
    far = 2**31 * 2 // x.element_size()
    stride = -(-far // (len(x) - 1) // 16) * 16
    strides = (stride, *x.contiguous().stride()[1:])
    return buffer.as_strided(x.shape, strides, start * 2 // x.element_size()).copy_(x)


def test_offsets_past_2_to_the_31(engine, request):
    if engine.device.type == "cuda":
        request.getfixturevalue("gives_memory_back")
    buffer = engine.huge_buffer()
    for form in [
        "attention",
        "attention_backward",
        "scores_e4m3",
        "scores_backward",
        "topk",
        "loss",
    ]:
        call = FORMS[form](engine)
        tensors = [
            (n, x) for n, x in (call.tensors() | call.blank_outputs()).items() if x.dim() > 1
        ]
        far = {name: spread(buffer, x, i << 14) for i, (name, x) in enumerate(tensors)}
        assert call.agree(call.run_into(**far), call.run()), form


def test_more_rows_than_a_grids_second_axis_holds(gpu_engine, gives_memory_back):
    """One row is repeated, so each row's results are its own."""
    attending = attention(gpu_engine, 1, 1, 5, indices=[[0, 1, 2, 3, 4]])
    scoring, learning = scores(gpu_engine, 1, 1, 20), loss(gpu_engine, 1, 1, 1, 20)
    calls = [attending, attending.backward(), scoring, scoring.backward()]
    calls += [topk(gpu_engine, gpu_engine.host_randn(1, 20), 5)]
    for call in [*calls, learning]:
        shared = ("kv", "k", "index_k")
        many = {
            n: x.expand(66_000, *x.shape[1:]) for n, x in call.tensors().items() if n not in shared
        }
        result, alone = call.run(**many)[0], call.check()[0]
        torch.testing.assert_close(result, alone.expand_as(result), rtol=1e-3, atol=0)
