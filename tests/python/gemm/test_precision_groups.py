"""Groups of rows and of K with quantised operands: ragged, empty, and beside poison.

Every call has NaN in the codes and scales of its empty groups and unused rows, and 0xFF in every
byte that stands for nothing.
"""

import pytest
import torch

from support.harness import INF, NAN, Engine, same_bits
from support.observers import INT32_MAX
from support.precision import EIGHT_BIT, MADE, SAME, WEIGHTS, ScaledCall, k_for, pairs

pytestmark = pytest.mark.usefixtures("both_weight_only_kernels")
RAGGED = [70, 0, 133, 1, 0, 300, 31, 33]
TRAINED = ["mxfp8", "fp8_block"]


@pairs(*WEIGHTS, *SAME, "mxfp8-packed*mxfp8-packed-stored_across", "nvfp4-flat*nvfp4-flat")
def test_ragged_groups_of_rows(engine, a, b):
    ScaledCall(engine, "grouped_matmul", RAGGED, k_for(b, 200), 139, rest=50, a=a, w=b).check()


@pairs("mxfp4", "q4_k", "mxfp8*mxfp8", "fp8_block*fp8_block-squares")
def test_a_few_rows_in_each_group_as_in_decoding(engine, a, b):
    sizes = [1, 0, 2, 1, 0, 0, 5, 1, 17, 1, 0, 64]
    ScaledCall(engine, "grouped_matmul", sizes, 768, 136, a=a, w=b).check()


@pairs(
    *(f"{format}*{format}" for format in EIGHT_BIT),
    "mxfp8-packed*mxfp8_e5m2-flat",
    "fp8_block*mxfp8",
    "mxfp8-packed*fp8_block",
)
@pytest.mark.parametrize("sums", [None, torch.float32], ids=["narrow", "float32"])
def test_ragged_groups_along_k(engine, a, b, sums):
    options = {"dtype": torch.float16, "alpha": 0.3, "beta": 1} if sums else {}
    options |= {"sums": sums, "without": "all", "a": a, "w": b}
    ScaledCall(engine, "weight_gradient", RAGGED, 139, 200, rest=50, **options).check()


@pytest.mark.parametrize("format", TRAINED)
def test_groups_of_every_k(engine, format):
    sizes, options = [*range(36), 63, 64, 65, 127, 128, 129], {"whole": True, "without": "all"}
    ScaledCall(engine, "weight_gradient", sizes, 24, 40, a=format, w=format, **options).check()


@pytest.mark.parametrize(
    ("a", "w"),
    [
        ("mxfp8", None),
        (None, "fp8_block"),
        ("mxfp8-stored_along", "mxfp8-stored_along-packed"),
        ("mxfp8-ungrouped", "mxfp8"),
        ("mxfp8-blocks_across", "fp8_block-blocks_across"),
        ("nvfp4", "mxfp4-packed"),
        ("fp8_block-squares", "fp8_block-ungrouped"),
    ],
)
def test_any_operands_may_be_grouped_along_k(any_layout_engine, a, w):
    options = {"a": a, "w": w, "without": "all" if w else ()}
    ScaledCall(any_layout_engine, "weight_gradient", RAGGED, 67, 139, rest=50, **options).check()


@pytest.mark.parametrize("form", ["grouped_matmul", "weight_gradient"])
@pytest.mark.parametrize("format", TRAINED)
def test_nan_in_the_codes_and_scales_of_the_other_groups(engine, form, format):
    call = ScaledCall(engine, form, [70, 141, 9], 136, 72, without="all")
    expected = call.with_kinds(a=format, w=format).check().out
    for name in call.operands:
        call.arguments[name].masked_fill_(~call.used_by([1], name).to(engine.device), NAN)
    own = call.used_by([1], "out").to(engine.device)
    out = call.with_kinds(a=format, w=format).run().out
    assert same_bits(out.where(own, 0), expected.where(own, 0))
    assert out.where(~own, NAN).isnan().all()


@pytest.mark.parametrize("precision", TRAINED)
@pytest.mark.parametrize("form", ["weight_gradient", "mlp", "mlp_backward", "moe_backward"])
def test_with_a_precision_poison_in_the_other_groups(engine, form, precision):
    call = ScaledCall(engine, form, [70, 141, 9], 136, 72, k=1, precision=precision)
    own = {name: call.used_by([1], name).to(engine.device) for name in call.tensor_names()}

    def own_results(results):
        return tuple(x.where(own[name], 0) for name, x in results._asdict().items())

    expected = own_results(call.check())
    for poison in (NAN, INF, 6e4):
        for name in call.arguments.keys() & own.keys() - {"offsets", "expert_ids"}:
            call.arguments[name].masked_fill_(~own[name], poison)
        assert same_bits(own_results(call.run_into(**call.blank_outputs())), expected), poison


@pytest.mark.parametrize(
    ("form", "precision"),
    [
        *((form, format) for form in ("grouped_matmul", "mlp", "moe") for format in MADE[2:]),
        *((form, format) for form in ("mlp_backward", "moe_backward") for format in TRAINED),
    ],
)
def test_with_a_precision_poison_in_the_unused_rows(engine, form, precision):
    """It must not reach the tensor's scale of nvfp4 either."""

    def call_with(poison):
        options = {"rest": 150, "poison": poison, "precision": precision}
        return ScaledCall(Engine(engine.name), form, [70, 141, 9], 136, 72, **options)

    expected = call_with(0).check()
    for poison in (NAN, INF, 6e4):
        assert call_with(poison).gives(expected), poison


@pytest.mark.parametrize("precision", TRAINED)
@pytest.mark.parametrize("form", ["grouped_matmul", "weight_gradient", "mlp", "mlp_backward"])
def test_results_are_nan_from_the_first_bad_offset_on(engine, form, precision):
    call = ScaledCall(engine, form, [75] * 4, 72, 40, poison=None, precision=precision)
    for corrupt in ([-5, 100, 200, 300], [150, 150, 20, 290], [9, INT32_MAX + 61, -(2**63), 300]):
        call.give("offsets", engine.ints(corrupt, torch.int64))
        assert call.check()[0][-1].isnan().all(), corrupt


@pytest.mark.parametrize("kind", ["mxfp8", "mxfp8-flat", "fp8_block"])
def test_a_bad_offset_of_a_quantised_operand(engine, kind):
    options = {"a": kind, "w": kind, "without": "all"}
    call = ScaledCall(engine, "weight_gradient", [0, 150, 0, 150], 72, 40, **options)
    expected = call.check().out
    call.arguments["offsets"].copy_(engine.ints([0, 150, 20, INT32_MAX]))
    out = call.run().out
    assert same_bits(out[:2], expected[:2]) and out[2:].isnan().all()


@pytest.mark.parametrize("name", ["a", "w"])
def test_a_group_whose_packed_scales_are_missing_is_nan(engine, name):
    options = {"a": "mxfp8-flat", "w": "mxfp8-flat", "without": "all"}
    call = ScaledCall(engine, "weight_gradient", [150, 0, 150], 72, 40, **options)
    expected = call.check().out
    call.arguments[name].scales = call.arguments[name].scales[: 3 * 512]
    out = call.run().out
    assert same_bits(out[:2], expected[:2]) and out[2].isnan().all()


@pytest.mark.parametrize("precision", TRAINED)
@pytest.mark.parametrize("form", ["mlp_backward", "moe"])
def test_very_many_groups(engine, form, precision):
    ScaledCall(engine, form, [1, 0, 0, 3, 0, 20] * 100, 16, 8, rest=9, precision=precision).check()
