"""Each bad quantised operand, precision or copy is named, and the call writes nothing."""

import copy

import pytest
import torch

from gemm.test_bad_input import Trial
from instride import Unsupported, quantize
from support.gemm import FORMS
from support.precision import BACKWARD, GGUF, ScaledCall

SIZES, H, I = [4, 1, 5], 64, 32  # noqa: E741


def trial_of(engine, form, **options):
    return Trial(ScaledCall(engine, form, SIZES, H, I, **options))


def with_members(q, **members):
    """As a caller might change one after it was checked."""
    other = copy.copy(q)
    vars(other).update(members)
    return other


@pytest.mark.parametrize("form", FORMS)
def test_a_bad_precision(cpu, form):
    trial = trial_of(cpu, form, precision="mxfp8")
    trial.refuses(Unsupported, "precision is 'fp6'.*mxfp8", precision="fp6")
    trial.refuses(TypeError, "precision must be a string", precision=8)
    for format in GGUF:
        trial.refuses(ValueError, f"precision is {format}", precision=format)
    if form in [*BACKWARD, "weight_gradient"]:
        for format in ("mxfp4", "nvfp4"):
            trial.refuses(Unsupported, f"precision is {format}", precision=format)
    assert trial.did_no_harm()


@pytest.mark.parametrize("form", FORMS)
def test_each_operand_with_a_wrong_shape_or_buffer(cpu, form):
    trial = trial_of(cpu, form, without="all")
    names = [n for n in trial.call.operands if n != "dout" or form == "glu_backward"]
    for name in names:
        x = trial.good[name]
        q, packed = quantize(x, "mxfp8"), quantize(x, "mxfp8", scale_layout="packed")
        size, shape = len(packed.scales), ", ".join(map(str, q.scales.shape))
        for error, pattern, bad in [
            (ValueError, "has shape", quantize(x[..., :-2], "mxfp8")),
            (ValueError, rf"^{name}\.scales .*\({shape}\)", with_members(q, scales=q.scales[1:])),
            (ValueError, rf"^{name}\.scales .*{size}", with_members(packed, scales=q.data[0])),
            (TypeError, rf"^{name}\.scales has dtype", with_members(q, scales=q.scales.float())),
            (TypeError, rf"^{name}\.data has dtype", with_members(q, data=q.data.int())),
            (ValueError, rf"^{name}\.scales ", with_members(q, scales=None)),
            (
                ValueError,
                rf"^{name}\.tensor_scale ",
                with_members(quantize(x, "nvfp4"), tensor_scale=None),
            ),
        ]:
            trial.refuses(error, pattern, **{name: bad})
    assert trial.did_no_harm()


@pytest.mark.parametrize("part", ["data", "scales"])
def test_an_output_that_overlaps_a_buffer(cpu, part):
    trial = trial_of(cpu, "matmul", b="mxfp8")
    q = trial.good["b"]
    inside = trial.good["out"][0].view(torch.uint8)[:1].expand_as(getattr(q, part))
    trial.refuses(ValueError, rf"^out .*overlaps b\.{part}", b=with_members(q, **{part: inside}))
    assert trial.did_no_harm()


def test_offsets_that_an_operand_may_not_have(cpu):
    trial = trial_of(cpu, "weight_gradient", a="mxfp8", w="mxfp8", without="all")
    offsets, a = trial.good["offsets"], trial.good["a"]
    other = with_members(a, offsets=offsets.clone())
    trial.refuses(ValueError, r"^a\.offsets is not the call's", a=other)
    across = quantize(a.dequantize(), "mxfp8", axis=-2, offsets=offsets)
    trial.refuses(ValueError, r"^a\.offsets is given", a=across)
    assert trial.did_no_harm()
    for form in ("mlp", "moe_backward"):
        trial = trial_of(cpu, form, poison=None)
        x = quantize(trial.good["x"], "mxfp8", axis=-2, offsets=trial.good.get("offsets", offsets))
        trial.refuses(ValueError, r"^x\.offsets is given", x=x)


@pytest.mark.parametrize(
    ("form", "name", "error", "pattern"),
    [
        ("weight_gradient", "w", ValueError, "dbias is given, but w is quantised"),
        ("glu_backward", "dout", ValueError, "b2 is given, but dout is quantised"),
        ("mlp_backward", "dout", TypeError, "^dout "),
        ("glu_backward", "c", TypeError, "^c "),
        ("mlp", "b1", TypeError, "^b1 "),
        ("matmul", "out", TypeError, "^out "),
    ],
)
def test_a_quantised_tensor_where_a_plain_one_is_needed(cpu, form, name, error, pattern):
    trial = trial_of(cpu, form)
    trial.refuses(error, pattern, **{name: quantize(trial.good[name], "mxfp8")})
    assert trial.did_no_harm()


@pytest.mark.parametrize(
    ("form", "option", "name"),
    [("glu", "a_copies", "out"), ("glu_backward", "dc_copies", "dc")],
)
def test_bad_copies(cpu, form, option, name):
    trial = trial_of(cpu, form)
    x, offsets = getattr(trial.expected, name), trial.good["offsets"]
    rows, columns = quantize(x, "mxfp8"), quantize(x, "mxfp8", axis=-2, offsets=offsets)
    for error, pattern, bad in [
        (ValueError, r"rows\.axis", (quantize(x, "mxfp8", axis=-2), None)),
        (ValueError, r"rows\.axis", (quantize(x, "fp8_block", axis=(-2, -1)), None)),
        (ValueError, r"columns\.axis", (None, rows)),
        (ValueError, "rows has shape", (quantize(x[1:], "mxfp8"), None)),
        (Unsupported, "rows is in nvfp4", (quantize(x, "nvfp4"), None)),
        (ValueError, r"columns\.offsets is missing", (None, quantize(x, "mxfp8", axis=-2))),
        (
            ValueError,
            r"columns\.offsets is not",
            (None, with_members(columns, offsets=offsets + 0)),
        ),
        (ValueError, r"rows\.scales has shape", (with_members(rows, scales=rows.scales[1:]), None)),
        (ValueError, r"\w+\.data .*overlaps", (rows, with_members(columns, data=rows.data))),
    ]:
        trial.refuses(error, rf"^{option}\.{pattern}", **{option: bad})
    assert trial.did_no_harm()


def test_a_buffer_on_another_device(gpu_engine):
    trial = trial_of(gpu_engine, "matmul", b="nvfp4")
    for part in ("data", "scales", "tensor_scale"):
        bad = with_members(trial.good["b"], **{part: getattr(trial.good["b"], part).cpu()})
        trial.refuses(ValueError, rf"^b\.{part} is on cpu", b=bad)
    assert trial.did_no_harm()


@pytest.mark.parametrize("form", ["matmul", "mlp_backward"])
def test_a_workspace_with_no_room_for_the_copies(engine, form):
    trial = trial_of(engine, form, precision="fp8_block")
    needed = trial.call.explain().workspace_bytes
    short = torch.empty((needed - 1) // 4, device=engine.device)
    with pytest.raises(ValueError, match=f"workspace has {short.nbytes} bytes.*needs {needed}"):
        trial.call.run_into(workspace=short, **trial.outputs)
    assert trial.did_no_harm()
